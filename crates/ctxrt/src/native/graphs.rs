//! Executable graphs, and the driver's room for them.
//!
//! A driver can stall every launch while it makes room for more graphs. Fair scheduling builds graphs that the user never
//! asked for, and at the very time when long kernels run, so it has the room made beforehand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Native;
use crate::base::threads::Blocking;
use crate::hal;

const RESERVED_GRAPHS: usize = 512;
/// Each step waits for the running kernels, so beside long ones it stops early.
const LONGEST_RESERVING: Duration = Duration::from_millis(500);

/// How far reserving has come.
#[derive(Default)]
pub enum Reserve {
    #[default]
    Untried,
    /// The device was full or busy. Graphs work all the same.
    Partial {
        ended: Instant,
    },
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
        self.advance_reserve(None);
    }

    /// Makes the room, unless it is there.
    pub fn reserve_graphs(&self) {
        self.advance_reserve(Some(Instant::now()));
    }

    fn advance_reserve(&self, retry_asked: Option<Instant>) {
        let Some(sequences) = self.hal.sequences().filter(|_| !self.is_lost()) else { return };
        // Other callers wait, so that their kernels do not hold this up.
        let mut reserve = self.graph_reserve.lock();
        reserve
            .advance(retry_asked, || matches!(sequences.reserve_graphs(RESERVED_GRAPHS, LONGEST_RESERVING), Ok(true)));
    }
}

impl Reserve {
    /// Makes an `attempt` if one is due. It returns whether the room is whole.
    fn advance(&mut self, retry_asked: Option<Instant>, attempt: impl FnOnce() -> bool) {
        let is_due = match *self {
            Self::Untried => true,
            // Callers that have waited through an attempt share it, or each would stall the device in turn.
            Self::Partial { ended } => retry_asked.is_some_and(|asked| ended <= asked),
            Self::Whole => false,
        };
        if is_due {
            *self = if attempt() { Self::Whole } else { Self::Partial { ended: Instant::now() } };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_that_wait_through_an_attempt_share_it() {
        let (mut reserve, mut attempts) = (Reserve::default(), 0);
        let mut attempts_after = |asked| {
            reserve.advance(Some(asked), || {
                attempts += 1;
                std::thread::sleep(Duration::from_millis(1));
                false
            });
            attempts
        };
        assert_eq!([Instant::now(); 3].map(&mut attempts_after), [1, 1, 1]);
        assert_eq!(attempts_after(Instant::now()), 2);
    }
}
