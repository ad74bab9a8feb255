#!/usr/bin/env python3
"""Runs MLIR programs against the library: through mlir-runner, or compiled ahead of time for a host with no MLIR.

Comments in a program say what it needs and gives:
  // LOWER: OPTIONS   one run of mlir-opt, in place of the usual pipeline; LOWER-19 replaces those for LLVM 19
  // NEEDS: WHAT      `gpu`, `cpu`, or the LLVM release
  // OUT: LINE        the next line of stdout
  // FAILS: TEXT      the status is 1, and stderr holds this; otherwise the status is 0, and stderr is empty
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PIPELINE = '-gpu-lower-to-nvvm-pipeline="cubin-format=isa cubin-chip=sm_80 cubin-features=+ptx76"'
UTILITIES = ["mlir_c_runner_utils", "mlir_runner_utils", "mlir_async_runtime"]
RUNTIME = "libmlir_cuda_runtime.so"
TIME_LIMIT = 60


def tool(*command: str | Path, source: str = "") -> str:
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


@dataclass
class Llvm:
    release: int
    libraries: Path

    def utilities(self) -> list[Path]:
        return [self.libraries / f"lib{name}.so.{self.release}.1" for name in UTILITIES]

    def runner(self, library: Path) -> list[str]:
        name = "mlir-cpu-runner" if self.release < 20 else "mlir-runner"
        libraries = ",".join(map(str, [library, *self.utilities()]))
        return [f"{name}-{self.release}", "-O0", "--entry-point-result=void", f"--shared-libs={libraries}"]

    def pack_libraries(self, folder: Path, library: Path) -> None:
        """Copies the libraries. They list all of LLVM, and use a few functions of it."""
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder / RUNTIME)
        version, llvm = f"LLVM_{self.release}.1", f"libLLVM.so.{self.release}.1"
        used: list[str] = []
        helpers = [path for part in ("float16", "apfloat") for path in self.libraries.glob(f"libmlir_{part}_*.so.*")]
        for source in self.utilities() + helpers:
            copy = shutil.copy(source, folder)
            tool("patchelf", "--remove-needed", f"libMLIR.so.{self.release}.1", "--set-rpath", "$ORIGIN", copy)
            used += re.findall(rf"(\w+)@{version}", tool("nm", "-Du", copy))
        script = folder / "exports"
        script.write_text(f"{version} {{ global: {'; '.join(used)}; local: *; }};")
        archives = [self.libraries / f"libLLVM{part}.a" for part in ("Support", "Demangle")]
        options = ["-shared", "-s", f"-Wl,--gc-sections,--version-script={script}", *(f"-u{name}" for name in used)]
        tool("c++", *options, *archives, "-o", folder / llvm)
        script.unlink()

    def link(self, lowered: str, executable: Path) -> None:
        """Makes an executable beside the packed libraries. MLIR's `main` returns no status, so it gets a wrapper."""
        module = tool(f"mlir-translate-{self.release}", "--mlir-to-llvmir", source=lowered)
        module = module.replace("@main(", "@mlir_main(")
        module += "define i32 @main() {\n  call void @mlir_main()\n  ret i32 0\n}\n"
        # This lowers the coroutines of the async dialect.
        module = tool(f"opt-{self.release}", "-O0", "-S", source=module)
        code = executable.with_name(executable.name + ".o")
        tool(f"llc-{self.release}", "-relocation-model=pic", "-filetype=obj", "-o", code, source=module)
        libraries = [f"-l:{path.name}" for path in sorted(executable.parent.glob("libmlir_*.so*"))]
        options = ["-s", f"-L{executable.parent}", "-Wl,--as-needed,--enable-new-dtags,-rpath,$ORIGIN"]
        tool("cc", code, *options, *libraries, "-lm", "-o", executable)
        code.unlink()


@dataclass
class Program:
    path: Path

    def notes(self, key: str) -> list[str]:
        return re.findall(rf"^ *// {key}: (.*)$", self.path.read_text(), re.MULTILINE)

    def lower(self, llvm: Llvm) -> str:
        text = self.path.read_text()
        if llvm.release < 20:
            text = re.sub(r'(gpu\.printf ".*"),', r"\1", text)
        for options in self.notes(f"LOWER-{llvm.release}") or self.notes("LOWER") or [PIPELINE]:
            text = tool(f"mlir-opt-{llvm.release}", *shlex.split(options), source=text)
        return text

    def judge(self, command: list[str], source: str, device: str) -> str | None:
        """What is wrong with a run, if anything."""
        environment = {**os.environ, "CTXRT_DEVICE": device}
        try:
            run = subprocess.run(
                command, input=source, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            return f"it ran for more than {TIME_LIMIT} s"
        failures = self.notes("FAILS")
        stderr_fits = all(text in run.stderr for text in failures) if failures else not run.stderr
        if stderr_fits and run.returncode == bool(failures) and run.stdout.splitlines() == self.notes("OUT"):
            return None
        return f"status {run.returncode}\n-- stdout\n{run.stdout}-- stderr\n{run.stderr}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "pack", "run-packed"])
    parser.add_argument("programs", nargs="*", type=Path, help="by default, those beside this file")
    parser.add_argument("--library", type=Path, help="libctxrt_mlir.so, for run and pack")
    parser.add_argument("--folder", type=Path, help="where the executables are, for pack and run-packed")
    parser.add_argument("--llvm", type=int, default=22, help="the release")
    parser.add_argument("--llvm-libraries", type=Path, help="the folder of its runner utilities")
    options = parser.parse_intermixed_args()
    if (options.action != "run-packed" and not options.library) or (options.action != "run" and not options.folder):
        parser.error("run and pack need --library; pack and run-packed need --folder")
    llvm = Llvm(options.llvm, options.llvm_libraries or Path(f"/usr/lib/llvm-{options.llvm}/lib"))
    paths = options.programs or sorted(Path(__file__).with_name("programs").glob("*.mlir"))
    programs = [Program(path) for path in paths]

    if options.action == "pack":
        llvm.pack_libraries(options.folder, options.library)
        for program in programs:
            llvm.link(program.lower(llvm), options.folder / program.path.stem)
        return 0

    device = os.environ.get("CTXRT_DEVICE") or "cpu"
    present = {"cpu" if device == "cpu" else "gpu", str(llvm.release)}
    passed = failed = 0
    for program in programs:
        name = program.path.stem
        if missing := set(program.notes("NEEDS")) - present:
            # It still has to compile.
            if options.action == "run" and missing == {"gpu"}:
                program.lower(llvm)
            print(f"skipped {name}: needs {', '.join(sorted(missing))}")
            continue
        if options.action == "run":
            problem = program.judge(llvm.runner(options.library.resolve()), program.lower(llvm), device)
        else:
            problem = program.judge([str(options.folder.resolve() / name)], "", device)
        print(f"FAILED {name}: {problem}" if problem else f"passed {name}", flush=True)
        passed, failed = passed + (not problem), failed + bool(problem)
    skipped = len(programs) - passed - failed
    print(f"LLVM {llvm.release} on {device}: {passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
