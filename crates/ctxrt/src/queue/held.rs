//! Work that waits on the host: behind a host task, or behind work that the device cannot be told to wait for.
//!
//! The driver's own ways to wait for the host stall other streams or can deadlock. Once one entry is held, all that
//! follow are, so the stream stays in order.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Point, Queue, State};
use crate::error::fail;
use crate::hal::{self, Command, OwnedCommand};
use crate::{ErrorKind, background, life};

const MAX_HELD: usize = 65_536;

pub enum Held {
    /// Another queue's work, and whether a watcher is set on it.
    Behind(Point, bool),
    /// A host task, by its number.
    Task(u64),
    Command(u64, OwnedCommand, Option<Box<str>>),
    Mark,
}

impl Held {
    pub fn command(number: u64, command: &Command<'_>, kernel: Option<&str>) -> Self {
        Self::Command(number, command.into(), kernel.filter(|_| crate::trace::enabled()).map(Box::from))
    }
}

impl Queue {
    #[inline]
    pub(super) fn check_room(&self, state: &State, commands: usize) -> hal::Result<()> {
        if !state.held.is_empty() && state.held.len() + commands > MAX_HELD {
            let message =
                format!("the stream already holds {MAX_HELD} operations behind a host task or another context");
            return fail(ErrorKind::LimitExceeded, message).map_err(|error| error.with_remedy("synchronize it first"));
        }
        Ok(())
    }

    pub(super) fn hold_behind(self: &Arc<Self>, state: &mut State, point: Point) {
        point.queue.awaited.fetch_max(point.number, Ordering::Relaxed);
        let first = state.held.is_empty();
        if first {
            self.release_after(&point);
        }
        state.held.push_back(Held::Behind(point, first));
    }

    fn release_after(self: &Arc<Self>, point: &Point) {
        let queue = self.clone();
        point.queue.watch(point.number, Box::new(move || queue.release_soon()));
    }

    pub(super) fn release_soon(self: &Arc<Self>) {
        let queue = self.clone();
        background::RELEASERS.spawn(move || {
            if let Some(_pass) = life::background_pass() {
                queue.release_ready();
            }
        });
    }

    /// Hands the back end the open batch, and the held work that need wait no longer.
    pub(super) fn release_ready(self: &Arc<Self>) {
        let mut state = self.state.lock();
        // `flush_batch` has kept its own error.
        let _ = self.flush_batch(&mut state);
        while let Some(entry) = state.held.pop_front() {
            let outcome = match entry {
                Held::Behind(point, watched) => {
                    if self.may_pass(&state, &point) {
                        continue;
                    }
                    if !watched {
                        self.release_after(&point);
                    }
                    return state.held.push_front(Held::Behind(point, true));
                }
                Held::Task(number) if !self.lane.has_finished_task(number) => return state.held.push_front(entry),
                Held::Task(number) => self.release_late(&mut state, number, &Command::Nothing, None),
                Held::Command(number, command, name) => {
                    self.release_late(&mut state, number, &command.as_command(), name.as_deref())
                }
                Held::Mark => self.mark_released(&mut state),
            };
            // The call that queued it has long returned, and later work would use results that never came.
            if let Err(error) = outcome {
                self.tenant.lost_work.latch(error);
            }
        }
    }

    fn may_pass(&self, state: &State, point: &Point) -> bool {
        if point.has_ended() {
            return true;
        }
        if let Err(fault) = point.queue.tenant.fault.check() {
            let message = format!("the stream waited for context {:?}, which failed: {fault}", point.queue.tenant.name);
            let next = self.released.load(Ordering::Relaxed) + 1;
            self.lane.report_once(next, hal::Error::new(fault.kind(), message));
            return true;
        }
        point.queue.tenant.native_id == self.tenant.native_id
            && point.queue.is_released(point.number)
            && self.wait_on_device(state, point).is_ok()
    }
}
