//! Graphs that are built from a list of launches.

use std::time::Duration;

use crate::{GraphId, Graphs, Launch, Result, StreamId};

/// Runs a batch of launches with one driver call. Without it, the core submits them one by one.
pub trait Sequences: Graphs {
    /// Builds a graph that runs launches one after another as `stream` would, in its partition and at its priority.
    /// None is cooperative or names a cluster.
    unsafe fn build_sequence(&self, stream: StreamId, launches: &[Launch<'_>]) -> Result<GraphId>;

    /// Changes the geometry and arguments of one launch of a sequence, for later runs only. The kernel is the same.
    unsafe fn patch_sequence(&self, graph: GraphId, index: usize, launch: &Launch<'_>) -> Result<()>;

    /// Makes room for `count` graphs now, if the driver would stall other streams to make it later.
    ///
    /// Returns whether it has all been made. No further step begins once `patience` has gone on earlier ones.
    fn reserve_graphs(&self, _count: usize, _patience: Duration) -> Result<bool> {
        Ok(true)
    }
}
