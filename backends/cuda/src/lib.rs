//! The CUDA back end of ctxrt. Programs use the `ctxrt` crate instead.
//!
//! - **The driver loads at run time**, so one binary serves CUDA 12 and 13 and builds with no toolkit.
//!   `CTXRT_CUDA_LIBRARY` names another library file. A function that the driver lacks fails only what needs it.
//! - **Queuing work switches no context**, since a stream knows its own. Calls that create something bind the context
//!   and put the thread's own back.
//! - **No call disturbs a stream capture**, ours or another library's: nothing synchronizes a whole context, and calls
//!   that a capture could forbid run in the relaxed mode.
//! - **A fault sets every context's latch**, because it breaks every CUDA context of the process. A reset by other code
//!   sets only that of the context which it destroyed.

mod binding;
mod cluster;
mod context;
mod copy;
mod device;
mod fault;
mod graph;
mod graph_reserve;
mod image;
mod launch;
mod library;
mod mapping;
mod memory;
mod module;
mod pages;
mod partition;
mod peers;
mod services;
mod stack;
mod status;
mod stream;
mod sys;
mod throttle;
mod timestamp;

pub use device::devices;
pub use library::library_search;
