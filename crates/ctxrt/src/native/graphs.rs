//! Executable graphs, and the driver's room for them.
//!
//! A driver can stall every launch while it makes room for more graphs. Fair scheduling builds graphs that the user never
//! asked for, and at the very time when long kernels run, so it has the room made beforehand.

use std::sync::Arc;
use std::time::Duration;

use super::Native;
use crate::base::threads::Blocking;
use crate::hal;

const RESERVED_GRAPHS: usize = 512;
/// Each step waits for the running kernels, so beside long ones it stops early.
const LONGEST_RESERVING: Duration = Duration::from_millis(500);

/// How far reserving has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reserve {
    #[default]
    Untried,
    /// The device was full or busy. Graphs work all the same.
    Partial,
    Whole,
}

/// An executable graph. Drop it only once its last run has ended.
pub struct NativeGraph {
    pub native: Arc<Native>,
    pub id: hal::GraphId,
}

impl Native {
    /// Makes the room, unless that has been tried.
    pub fn reserve_graphs_once(&self) {
        self.reserve_graphs_if(|reserve| reserve == Reserve::Untried);
    }

    /// Makes the room, unless it is there.
    pub fn reserve_graphs(&self) {
        self.reserve_graphs_if(|reserve| reserve != Reserve::Whole);
    }

    fn reserve_graphs_if(&self, is_due: impl FnOnce(Reserve) -> bool) {
        let Some(sequences) = self.hal.sequences().filter(|_| !self.is_lost()) else { return };
        // Other callers wait, so that their kernels do not hold this up.
        let mut reserve = self.graph_reserve.lock();
        if is_due(*reserve) {
            let is_whole = matches!(sequences.reserve_graphs(RESERVED_GRAPHS, LONGEST_RESERVING), Ok(true));
            *reserve = if is_whole { Reserve::Whole } else { Reserve::Partial };
        }
    }
}

impl Drop for NativeGraph {
    fn drop(&mut self) {
        let id = self.id;
        // SAFETY: the graph is ours and idle.
        let destroy = move |graphs: &dyn hal::Graphs| unsafe { graphs.destroy_graph(id) };
        self.native.clean_up(Blocking::Briefly, move |hal| _ = hal.graphs().map(destroy));
    }
}
