//! The parent's side.

mod calls;
mod context;
mod history;
mod link;
mod memory;
mod monitor;
mod pages;
mod quota;
mod sequences;
mod stream;

use std::ffi::OsString;
use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ctxrt_hal::{Context, Error, ErrorKind, Result, Settings};

use super::{ARGUMENT, VARIABLE, server};
use context::RemoteContext;

/// A worker holds many tenants, and they hold each other up once its CUDA driver has no work queue left.
const WORK_QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// The driver's default is 8 and its most 32, with which it takes three times as long to report a kernel's trap.
const WORK_QUEUES: &str = "16";
/// Without it the driver makes as many queues for each copy engine. It sets each up at a start, and resets each after a fault.
const COPY_QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_COPY_CONNECTIONS";
const REMEDY: &str = "call `ctxrt::serve_if_worker()` first in `main`, or name the `ctxrt` program as the worker";

/// A worker process whose native context is open. Dropping it ends the process, without blocking.
pub struct Worker(RemoteContext);

impl Worker {
    /// Starts `program`, or else this program again, and blocks until it has opened a context on `device`.
    ///
    /// It gets `arguments` before the one that makes it a worker. `environment` sets variables for it, or with `None` removes them.
    pub fn spawn(
        program: Option<&Path>,
        arguments: &[OsString],
        device: &str,
        settings: Settings,
        environment: &[(&str, Option<String>)],
    ) -> Result<Self> {
        if std::env::var_os(VARIABLE).is_some() {
            return Err(no_worker("this process was started as a worker, so it may not start one".into()));
        }
        if program.is_none() && !server::can_serve() {
            return Err(no_worker("this program has not called `serve_if_worker`, so it cannot be a worker".into()));
        }
        // The link still leads to this very program after its file is replaced or deleted.
        let mut command = Command::new(program.unwrap_or(Path::new("/proc/self/exe")));
        let path = program.map_or_else(|| std::env::current_exe().unwrap_or_default(), Path::to_path_buf);
        // In its own group, Ctrl-C does not end a worker under a parent that handles the signal.
        command.arg0(&path).args(arguments).arg(ARGUMENT).env(VARIABLE, "1").process_group(0);
        if std::env::var_os(WORK_QUEUES_VARIABLE).is_none() {
            command.env(WORK_QUEUES_VARIABLE, WORK_QUEUES);
            command.env(COPY_QUEUES_VARIABLE, std::env::var_os(COPY_QUEUES_VARIABLE).unwrap_or("8".into()));
        }
        for (name, value) in environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let owner = monitor::start(command, path.display().to_string())?;
        RemoteContext::open(owner, device, settings).map(Self)
    }

    /// Whether the worker can still run work.
    pub fn is_alive(&self) -> bool {
        self.0.probe().is_ok()
    }

    /// The worker's context. Dropping it ends the process.
    pub fn into_context(self) -> Box<dyn Context> {
        Box::new(self.0)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("alive", &self.is_alive()).finish()
    }
}

fn no_worker(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message).with_remedy(REMEDY)
}
