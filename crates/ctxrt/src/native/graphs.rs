//! Executable graphs, and the driver's room for them.
//!
//! A driver can stall every launch while it makes room for more graphs. Fair scheduling builds graphs that the user never
//! asked for, and at the very time when long kernels run, so it has the room made beforehand.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Native;
use crate::base::threads::Blocking;
use crate::hal;

const RESERVED_GRAPHS: usize = 512;
/// Bounds the stall if kernels are running already.
const LONGEST_RESERVING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Room {
    /// How reserving went. With less room, as on a full device, graphs work all the same.
    reserved: OnceLock<hal::Result<()>>,
    live_graphs: AtomicUsize,
}

/// An executable graph. Drop it only once its last run has ended.
pub struct NativeGraph {
    pub native: Arc<Native>,
    pub id: hal::GraphId,
}

impl Native {
    /// Only the first call does it. Others wait for that one, so that their kernels do not hold it up.
    pub fn reserve_graphs(&self) {
        if let Some(sequences) = self.hal.sequences().filter(|_| !self.is_lost()) {
            let reserve = || sequences.reserve_graphs(RESERVED_GRAPHS, Instant::now() + LONGEST_RESERVING);
            self.graphs.reserved.get_or_init(reserve);
        }
    }

    /// Whether the rest of the reserve should be left to streams that have few graphs.
    pub fn has_many_graphs(&self) -> bool {
        self.graphs.live_graphs.load(Ordering::Relaxed) >= RESERVED_GRAPHS / 2
    }
}

impl NativeGraph {
    pub fn new(native: &Arc<Native>, id: hal::GraphId) -> Self {
        native.graphs.live_graphs.fetch_add(1, Ordering::Relaxed);
        Self { native: native.clone(), id }
    }
}

impl Drop for NativeGraph {
    fn drop(&mut self) {
        self.native.graphs.live_graphs.fetch_sub(1, Ordering::Relaxed);
        let id = self.id;
        // SAFETY: the graph is ours and idle.
        let destroy = move |graphs: &dyn hal::Graphs| unsafe { graphs.destroy_graph(id) };
        self.native.clean_up(Blocking::Briefly, move |hal| _ = hal.graphs().map(destroy));
    }
}
