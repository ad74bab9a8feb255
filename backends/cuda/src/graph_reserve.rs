//! Growing the driver's tables for graphs ahead of need.
//!
//! On an H200 with CUDA 13.0, one grows at every 43rd executable graph and another at every 4,096th launch in them. Each
//! step waits for the running kernels, and stalls every launch meanwhile. Neither table shrinks again.

use std::time::{Duration, Instant};

use ctxrt_hal::{Geometry, KernelId, Launch, Result};

use crate::binding::Native;
use crate::graph::Graph;
use crate::module;
use crate::status::output;
use crate::sys::{self, Handle};

const LAUNCHES_IN_A_GRAPH: usize = 32;
const FILLER: &str = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry filler() { ret; }";

/// Builds `count` graphs, or as many as `patience` allows, and destroys them. Returns whether that was all.
pub fn reserve(native: Native, count: usize, patience: Duration) -> Result<bool> {
    let _bound = native.bind()?;
    let module = module::load_checked(FILLER.as_bytes(), None)?;
    // SAFETY: the module is the filler, and nothing uses it once the graphs have gone.
    unsafe {
        let outcome = build_graphs(native, module, count, patience).map(|graphs| graphs.len() == count);
        sys::cuModuleUnload(module).ignore();
        outcome
    }
}

/// # Safety
/// The module is a live [`FILLER`] of this context.
unsafe fn build_graphs(native: Native, module: Handle, count: usize, patience: Duration) -> Result<Vec<Graph>> {
    // SAFETY: the module is live, and the call writes one handle.
    let kernel = output(|kernel| unsafe { sys::cuModuleGetFunction(kernel, module, c"filler".as_ptr()) })?;
    let geometry = Geometry::default();
    let launch = Launch { kernel: KernelId(kernel as u64), geometry, arguments: &[], parameters: &[], uses: &[] };
    // From here, since loading has waited for the kernels that were running.
    let start = Instant::now();
    let in_time = (0..count).take_while(|_| start.elapsed() < patience);
    // SAFETY: the kernel takes no arguments.
    in_time.map(|_| unsafe { Graph::sequence(native, None, &[launch; LAUNCHES_IN_A_GRAPH]) }).collect()
}
