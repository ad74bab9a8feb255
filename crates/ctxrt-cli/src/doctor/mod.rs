//! `ctxrt doctor`. What is not installed is reported; only what is installed and fails is a problem.

mod self_test;

use ctxrt::{Backend, Device, ErrorKind, LibrarySearch, Source};
use indicatif::BinaryBytes;

use crate::outcome::{Failure, Outcome, cause, print};

#[derive(Default)]
struct Report {
    problems: usize,
}

pub fn examine() -> Outcome {
    let (mut report, mut working) = (Report::default(), Vec::new());
    print(concat!("ctxrt ", env!("CARGO_PKG_VERSION")))?;
    for &backend in Backend::ALL {
        print(format_args!("\n{backend}"))?;
        backend.library_search().map_or(Ok(()), show_search)?;
        let Some(devices) = report.installed(backend.devices())? else { continue };
        if devices.is_empty() {
            line("absent", "the driver works, and finds no device")?;
            line("to fix", "check that the card is passed to this container, and any *_VISIBLE_DEVICES variable")?;
        }
        for device in devices {
            let properties = device.properties();
            let (units, memory) = (properties.units, BinaryBytes(properties.total_memory as u64));
            line("found", format_args!("{device}: {units} units, {memory}, version {}", properties.driver_version))?;
            show_scheduling(&device)?;
            if report.tested(&device, self_test::run(&device))? {
                working.push(device);
            }
        }
    }

    print("\nnvrtc (needed only for CUDA source)")?;
    show_search(Source::library_search())?;
    if let Some((major, minor)) = report.installed(Source::compiler_version())? {
        line("found", format_args!("NVRTC {major}.{minor}"))?;
        for device in working.iter().filter(|device| device.properties().compute_capability.is_some()) {
            report.tested(device, self_test::run_source(device))?;
        }
    }

    print("\nnccl (needed only for collectives)")?;
    show_search(ctxrt_nccl::library_search())?;
    if let Some((major, minor, patch)) = report.installed(ctxrt_nccl::version())? {
        line("found", format_args!("NCCL {major}.{minor}.{patch}"))?;
    }

    print("\ndefault device")?;
    match Device::best() {
        Ok(device) => line("found", device)?,
        Err(error) => report.problem(&error)?,
    }
    match report.problems {
        0 => print("\nNo problem found."),
        1 => Err(Failure::Device("found 1 problem".into())),
        count => Err(Failure::Device(format!("found {count} problems"))),
    }
}

impl Report {
    fn installed<T>(&mut self, result: ctxrt::Result<T>) -> Outcome<Option<T>> {
        match result {
            Ok(found) => return Ok(Some(found)),
            Err(error) if error.kind() == ErrorKind::NoDriver => explain("absent", &error)?,
            Err(error) => self.problem(&error)?,
        }
        Ok(None)
    }

    /// Returns whether the test passed.
    fn tested(&mut self, device: &Device, verdict: ctxrt::Result<self_test::Verdict>) -> Outcome<bool> {
        match verdict {
            Ok(Ok(covered)) => {
                line("passed", format_args!("{}: {covered}", device.id()))?;
                return Ok(true);
            }
            Ok(Err(wrong)) => {
                self.problems += 1;
                line("PROBLEM", format_args!("{}: {wrong}", device.id()))?;
                line("to fix", "run the vendor's diagnostics on this device")?;
            }
            Err(error) => self.problem(&error)?,
        }
        Ok(false)
    }

    fn problem(&mut self, error: &ctxrt::Error) -> Outcome {
        self.problems += 1;
        explain("PROBLEM", error)
    }
}

fn explain(label: &str, error: &ctxrt::Error) -> Outcome {
    let cause = cause(error);
    // The heading says what was being done, and the lines above what was tried.
    let cause = cause.strip_prefix(&format!("{} failed: ", error.operation())).unwrap_or(&cause);
    line(label, cause.split_once("; tried ").map_or(cause, |(cause, _)| cause))?;
    // The usual advice for a broken driver is to run this command.
    let is_circular = |remedy: &&str| remedy.contains("ctxrt doctor");
    line("to fix", error.remedy().filter(|remedy| !is_circular(remedy)).unwrap_or("correct the above, or reinstall it"))
}

fn show_scheduling(device: &Device) -> Outcome {
    let queues = device.properties().work_queues;
    if queues == 0 {
        return Ok(());
    }
    let state = if device.has_fair_scheduling() { "on" } else { "off" };
    line("queues", format_args!("{queues} here. Once that many streams have kernels waiting, every stream waits"))?;
    line("", "this command asks for 32 and workers for 16; other programs get 8, or CUDA_DEVICE_MAX_CONNECTIONS")?;
    line("fair", format_args!("scheduling is {state}. It keeps half of them free by holding work on the host"))?;
    line("", "CTXRT_FAIR_SCHEDULING=1 or Device::set_fair_scheduling turns it on")
}

fn show_search(search: LibrarySearch) -> Outcome {
    for (name, reason) in &search.failed {
        let reason = reason.strip_prefix(&format!("{name}: ")).unwrap_or(reason);
        line("tried", format_args!("{name}: {}", reason.trim_start_matches("cannot open shared object file: ")))?;
    }
    search.loaded.map_or(Ok(()), |name| line("loaded", name))
}

fn line(label: &str, text: impl std::fmt::Display) -> Outcome {
    print(format_args!("  {label:8}{text}"))
}
