//! Ordering one queue behind another: marks that can be waited for, and the waits themselves.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::held::Held;
use super::{Point, Queue, State};
use crate::{error, hal};

/// How long to wait for another thread to finish the call that queues our dependency, before holding ours on the host.
const RELEASE_PATIENCE: Duration = Duration::from_micros(100);

impl Queue {
    /// Makes the end of everything issued so far visible on its own.
    pub fn mark(self: &Arc<Self>) -> hal::Result<()> {
        self.mark_tail(&mut self.state.lock())
    }

    pub(super) fn mark_tail(self: &Arc<Self>, state: &mut State) -> hal::Result<()> {
        if !state.held.is_empty() {
            if !matches!(state.held.back(), Some(Held::Mark)) {
                state.held.push_back(Held::Mark);
            }
            return Ok(());
        }
        self.flush_batch(state)?;
        self.mark_released(state)
    }

    pub(super) fn mark_released(&self, state: &mut State) -> hal::Result<()> {
        let released = self.released.load(Ordering::Relaxed);
        if let Some(raw) = state.raw.as_ref().filter(|_| released > state.marked && !self.has_ended(released)) {
            // SAFETY: `raw` keeps the stream alive.
            unsafe { raw.native.hal.mark(raw.id) }?;
        }
        state.marked = released;
        Ok(())
    }

    /// Holds back what is issued next until `point`, of another queue, has ended.
    pub(super) fn wait_for(self: &Arc<Self>, state: &mut State, point: Point) -> hal::Result<()> {
        let slot = point.queue.id as usize % state.waited.len();
        let (waited_queue, waited_number) = state.waited[slot];
        if point.has_ended() || (waited_queue == point.queue.id && waited_number >= point.number) {
            return Ok(());
        }
        state.waited[slot] = (point.queue.id, point.number);
        state.track.iter_mut().for_each(|track| track.waited = true);
        // Nobody who waits for our earlier work should come to wait for another tenant's.
        let foreign = point.queue.tenant.id != self.tenant.id;
        let outcome = if foreign { self.mark_tail(state) } else { self.flush_batch(state) };

        let same_native = point.queue.tenant.native_id == self.tenant.native_id;
        let released = || {
            let patience = Some(Instant::now() + RELEASE_PATIENCE);
            hal::poll_until(patience, || Ok(point.queue.is_released(point.number))).unwrap_or(false)
        };
        let on_device = state.held.is_empty() && same_native && released();
        // If the driver refuses the wait, the host can still keep the order.
        let waiting = on_device && self.wait_on_device(state, &point).is_ok();
        if !waiting && !point.poll() {
            self.hold_behind(state, point);
        }
        outcome
    }

    pub(super) fn wait_on_device(&self, state: &State, point: &Point) -> hal::Result<()> {
        let raw = state.raw.as_ref().ok_or_else(error::closed)?;
        // A retired queue has ended.
        let Ok(other) = point.queue.raw() else { return Ok(()) };
        // SAFETY: both streams are alive and of one native context, and the state lock excludes other submissions.
        unsafe { raw.native.hal.wait_on_device(raw.id, other.id, point.number) }
    }
}
