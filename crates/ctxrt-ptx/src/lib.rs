//! A PTX parser, and an executor that runs kernels on the CPU with every access checked.

mod api;
mod error;
mod host;
pub mod limits;

pub use api::*;
pub use error::{Fault, FaultKind, ParseError, SetupError, Unsupported};
pub use host::{Host, Region};
