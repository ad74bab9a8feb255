//! A scratch folder with the kernels and two arrays, and the outcome of a command in it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

pub const KERNELS: &str = include_str!("kernels.ptx");
pub const X: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
/// `2 * X + 10`.
pub const RESULT: [f32; 6] = [12.0, 14.0, 16.0, 18.0, 20.0, 22.0];
pub const ARGUMENTS: &str = "i32:6 f32:2 in:x.npy inout:y.npy:result.npy";

pub fn saxpy(options: &str) -> String {
    format!("run kernels.ptx saxpy --grid 2 --block 4 {ARGUMENTS} {options}")
}

pub fn npy(format: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    let width = if format == 1 { 2 } else { 4 };
    let header = format!("{header:0$}\n", 119 - width);
    [b"\x93NUMPY", &[format, 0][..], &header.len().to_le_bytes()[..width], header.as_bytes(), data].concat()
}

pub fn matrix(values: [f32; 6]) -> Vec<u8> {
    npy(1, "<f4", "False", "(2, 3)", &values.map(f32::to_le_bytes).concat())
}

pub struct Folder {
    root: TempDir,
    variables: Vec<(&'static str, PathBuf)>,
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        let folder = Self { root: tempfile::tempdir().unwrap(), variables: Vec::new() };
        folder.write("kernels.ptx", KERNELS);
        folder.write("x.npy", matrix(X));
        folder.write("y.npy", matrix([10.0; 6]));
        fs::create_dir(folder.path("cache")).unwrap();
        let cache = folder.path("cache");
        folder.with("CTXRT_DEVICE", "cpu").with("CTXRT_CACHE_DIR", cache)
    }

    /// Sets an environment variable for each command.
    pub fn with(mut self, name: &'static str, value: impl Into<PathBuf>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ctxrt"));
        command.args(line.split_whitespace()).current_dir(&self.root).envs(self.variables.clone());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Ran { status: output.status.code().unwrap_or_else(|| panic!("{}: {stderr}", output.status)), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.status, 0, "{line}: {ran:?}");
        ran
    }

    /// Checks and removes `result.npy`.
    #[track_caller]
    pub fn gives(&self, line: &str, expected: [f32; 6]) -> Ran {
        let ran = self.succeeds(line);
        assert_eq!(self.read("result.npy"), matrix(expected), "{line}");
        fs::remove_file(self.path("result.npy")).unwrap();
        ran
    }

    /// Also checks that the command left no file behind.
    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, causes: &[&str]) -> Ran {
        let files = || self.root.path().read_dir().unwrap().count();
        let (before, ran) = (files(), self.run(line));
        assert!(ran.status == status && causes.iter().all(|cause| ran.stderr.contains(cause)), "{line}: {ran:?}");
        assert_eq!(files(), before, "{line} left a file");
        ran
    }
}
