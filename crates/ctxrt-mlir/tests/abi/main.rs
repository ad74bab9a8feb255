//! Calls the built library as a compiled program does, each test in a process of its own.
//!
//! They run on the CPU device, or on the one in `CTXRT_DEVICE`. Those in `driver` run on the stand-in for CUDA.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test plays a compiled program, and keeps its own memory")]

mod driver;
mod errors;
mod memory;
mod modules;
mod ordering;
mod support;

use std::process::Command;

#[test]
#[ignore = "needs MLIR and Python: .ci/steps/50-mlir.sh installs them and runs the MLIR programs"]
fn mlir_programs() {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs.py"));
    assert!(script.args(["run", "--library"]).arg(support::library_path()).status().unwrap().success());
}
