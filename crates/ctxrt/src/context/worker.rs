//! Starting the worker processes of `Isolation::Process`, and being one.

#[cfg(feature = "process")]
pub use enabled::{SpareWorker, start};

use super::ContextBuilder;
use crate::hal;

/// Turns this process into a worker, if it was started as one for an [`Isolation::Process`](crate::Isolation) context.
///
/// Call it first thing in `main`. In a worker it never returns; otherwise it does nothing.
pub fn serve_if_worker() {
    #[cfg(feature = "process")]
    ctxrt_worker::serve_if_worker(crate::backend::open_in_worker);
}

#[cfg(not(feature = "process"))]
#[derive(Default)]
pub struct SpareWorker {}

#[cfg(not(feature = "process"))]
pub fn start(_: &ContextBuilder) -> hal::Result<Box<dyn hal::Context>> {
    Err(hal::Error::unsupported("Isolation::Process").with_remedy("build ctxrt with its `process` feature"))
}

#[cfg(feature = "process")]
mod enabled {
    use std::path::PathBuf;
    use std::sync::atomic::{AtomicBool, Ordering};

    use ctxrt_worker::Worker;
    use parking_lot::Mutex;

    use super::{ContextBuilder, hal};

    type Recipe = (Option<PathBuf>, hal::Settings);

    /// A device's warm spare.
    #[derive(Default)]
    pub struct SpareWorker {
        ready: Mutex<Option<(Recipe, Worker)>>,
        starting: AtomicBool,
    }

    pub fn start(builder: &ContextBuilder) -> hal::Result<Box<dyn hal::Context>> {
        let (spare, wanted) = (builder.device.spare_worker(), recipe(builder));
        let take_spare = || spare.ready.lock().take_if(|(recipe, _)| *recipe == wanted).map(|(_, worker)| worker);
        let (worker, was_spare) = match take_spare().filter(Worker::is_alive) {
            Some(worker) => (worker, true),
            None => (spawn(builder)?, false),
        };
        if builder.warm_spare && !spare.starting.swap(true, Ordering::AcqRel) {
            let builder = builder.clone();
            // The caller that had to wait anyway waits for the spare too, and so can count on it.
            if was_spare { crate::background::RELEASERS.spawn(move || refill(&builder)) } else { refill(&builder) }
        }
        Ok(worker.into_context())
    }

    /// A spare that fails to start is left out. The next `build` then meets the cause itself.
    fn refill(builder: &ContextBuilder) {
        let (spare, worker) = (builder.device.spare_worker(), spawn(builder).ok());
        *spare.ready.lock() = worker.map(|worker| (recipe(builder), worker));
        spare.starting.store(false, Ordering::Release);
    }

    fn recipe(builder: &ContextBuilder) -> Recipe {
        (builder.worker_program.clone(), builder.settings)
    }

    fn spawn(builder: &ContextBuilder) -> hal::Result<Worker> {
        Worker::spawn(builder.worker_program.as_deref(), builder.device.name_for_worker(), builder.settings)
    }
}
