//! Positions in queues, and waiting for them on the host.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{Queue, trace};
use crate::base::deadline::Deadline;
use crate::base::error::timed_out;
use crate::base::rarely;
use crate::hal::{self, WaitPolicy};

/// How long a wait under `WaitPolicy::Block` sleeps at a time: within these bounds, a sixteenth of the time so far.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// A position in a queue.
#[derive(Clone)]
pub struct Point {
    pub queue: Arc<Queue>,
    pub number: u64,
}

pub type Points = SmallVec<[Point; 2]>;

/// Runs `then` once each point has ended or its context has faulted. That may be on the poller, so `then` must not
/// block or run user code.
pub fn after(mut points: Points, then: impl FnOnce() + Send + 'static) {
    points.retain(|point| !point.has_ended() && point.queue.tenant.fault.check().is_ok());
    match points.pop() {
        Some(point) => point.queue.watch(point.number, Box::new(|| after(points, then))),
        None => then(),
    }
}

/// Leaves the last point of each queue, unless it is known to have ended.
pub(super) fn keep_last_unfinished(points: &mut Points) {
    points.retain(|point| !point.has_ended());
    points.sort_unstable_by_key(|point| (point.queue.id, std::cmp::Reverse(point.number)));
    points.dedup_by_key(|point| point.queue.id);
}

impl Point {
    /// Whether the work is known to have ended.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.queue.timeline.has_ended(self.number)
    }

    #[inline]
    pub(super) fn is_released(&self) -> bool {
        self.queue.timeline.is_released(self.number)
    }

    /// Like `has_ended`, but asks the back end. A fault counts as no.
    pub fn poll(&self) -> bool {
        self.has_ended() || {
            self.queue.timeline.want(self.number);
            self.queue.poll().is_ok() && self.has_ended()
        }
    }

    /// Blocks until the work has ended, and fails if it did not all run.
    pub fn wait(&self, deadline: Deadline) -> hal::Result<()> {
        self.await_end(deadline)?;
        self.queue.outcome(self.number)
    }

    /// Like `wait`, but does not ask how the work went.
    pub fn await_end(&self, deadline: Deadline) -> hal::Result<()> {
        if self.has_ended() { Ok(()) } else { self.block(deadline) }
    }

    /// Like `wait`, and kernels' `printf` output has been written by then.
    #[inline]
    pub fn synchronize(&self, deadline: Deadline) -> hal::Result<()> {
        self.flush(deadline)?;
        self.queue.outcome(self.number)
    }

    /// Like `synchronize`, but does not ask how the work went.
    #[inline]
    pub fn flush(&self, deadline: Deadline) -> hal::Result<()> {
        if self.queue.timeline.is_flushed(self.number) { Ok(()) } else { self.block(deadline) }
    }

    /// Whether the work has ended, without blocking.
    pub fn query(&self) -> hal::Result<bool> {
        if !self.has_ended() {
            self.queue.release_batch_without_waiting(self.number);
            self.queue.timeline.want(self.number);
            self.queue.poll()?;
        }
        if self.has_ended() {
            self.queue.outcome(self.number).map(|()| true)
        } else {
            self.queue.tenant.health().map(|()| false)
        }
    }

    /// Blocks until the back end has the work.
    pub fn await_release(&self, deadline: Deadline) -> hal::Result<()> {
        if self.is_released() {
            return Ok(());
        }
        self.queue.release_unheld(deadline)?;
        if self.is_released() {
            return Ok(());
        }
        let _announced = self.announce_wait()?;
        self.queue.timeline.await_release(self.number, deadline)
    }

    /// Blocks until the work has ended, whatever its outcome. Fails only if that cannot be told.
    fn block(&self, deadline: Deadline) -> hal::Result<()> {
        let _span = trace::Span::start(self.queue.tenant.id, self.queue.id, "wait");
        let start = Instant::now();
        let outcome = self.block_untimed(start, deadline);
        let (Queue { tenant, timeline, .. }, end) = (&*self.queue, Instant::now());
        tenant.count_wait(end - start);
        if tenant.measures_device_time.load(Ordering::Relaxed) {
            timeline.host_clock.note_wait(timeline, start, end);
        }
        outcome
    }

    fn block_untimed(&self, start: Instant, deadline: Deadline) -> hal::Result<()> {
        if !self.is_released() {
            rarely();
            if self.queue.timeline.is_holding() {
                self.queue.timeline.want_when_released(self.number);
                self.queue.timeline.host_clock.interrupt(&self.queue.timeline);
            }
            self.await_release(deadline)?;
        }
        if let Some(&policy) = self.queue.tenant.wait_policy.get() {
            self.poll_by_policy(policy, start, deadline)?;
        }
        self.queue.timeline.wait(self.number, deadline)
    }

    /// The driver's own way to wait belongs to its whole context, so a tenant with another way polls.
    #[cold]
    fn poll_by_policy(&self, policy: WaitPolicy, start: Instant, deadline: Deadline) -> hal::Result<()> {
        self.queue.timeline.want(self.number);
        while self.queue.poll().map(|()| !self.has_ended())? {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            match policy {
                _ if left.is_zero() => return timed_out(),
                WaitPolicy::Spin => std::hint::spin_loop(),
                WaitPolicy::Yield => std::thread::yield_now(),
                _ => std::thread::sleep((start.elapsed() / 16).clamp(SHORTEST_SLEEP, LONGEST_SLEEP).min(left)),
            }
        }
        Ok(())
    }
}
