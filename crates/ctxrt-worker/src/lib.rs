//! The ctxrt back end that runs another back end in a worker process. Programs use the `ctxrt` crate instead.

mod unsupported;

pub use unsupported::{Worker, serve_if_worker};

/// Finds the device that [`Worker::spawn`] was given the name of.
type OpenDevice = fn(&str) -> ctxrt_hal::Result<std::sync::Arc<dyn ctxrt_hal::Device>>;
