//! Blocking the host until queued work has ended.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::held::Held;
use super::{Point, Queue, lane};
use crate::error::{fail, timed_out};
use crate::spin::spin_until;
use crate::{ErrorKind, hal, life, trace, unique_id};

/// A callback's wait. It counts until it is dropped or the callback returns.
pub struct Waiting {
    caller: Arc<Queue>,
    id: u64,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if !life::forked() {
            self.caller.lane.waiting_for.lock().retain(|(id, _)| *id != self.id);
        }
    }
}

impl Point {
    /// Blocks until the work has ended, and fails if it did not all run.
    pub fn wait(&self, deadline: Option<Instant>) -> hal::Result<()> {
        self.await_end(deadline)?;
        self.queue.outcome(self.number)
    }

    /// Like `wait`, but does not ask how the work went.
    pub fn await_end(&self, deadline: Option<Instant>) -> hal::Result<()> {
        if self.has_ended() { Ok(()) } else { self.block(deadline) }
    }

    /// Like `wait`, and kernels' `printf` output has been written by then.
    #[inline]
    pub fn synchronize(&self, deadline: Option<Instant>) -> hal::Result<()> {
        self.flush(deadline)?;
        self.queue.outcome(self.number)
    }

    /// Like `synchronize`, but does not ask how the work went.
    #[inline]
    pub fn flush(&self, deadline: Option<Instant>) -> hal::Result<()> {
        if self.queue.flushed.load(Ordering::Acquire) < self.number { self.block(deadline) } else { Ok(()) }
    }

    /// Whether the work has ended, without blocking.
    pub fn query(&self) -> hal::Result<bool> {
        if !self.has_ended() {
            self.queue.release_open_batch(self.number);
            self.queue.wanted.fetch_max(self.number, Ordering::Relaxed);
            self.queue.poll()?;
        }
        if self.has_ended() {
            self.queue.outcome(self.number).map(|()| true)
        } else {
            self.queue.tenant.health().map(|()| false)
        }
    }

    /// Blocks until the work has ended, whatever its outcome. Fails only if that cannot be told.
    fn block(&self, deadline: Option<Instant>) -> hal::Result<()> {
        let Self { queue, number } = self;
        let _span = trace::Span::start(queue, "wait");
        if !queue.is_released(*number) {
            crate::rarely();
            self.await_release(deadline)?;
        }
        let Ok(raw) = queue.raw() else { return queue.tenant.first_fault() };
        // SAFETY: `raw` keeps the stream alive, and the number has been released.
        queue.progress.advance(unsafe { raw.native.hal.wait(raw.id, *number, deadline) }?);
        if !self.has_ended() {
            return queue.tenant.fault.check().and_then(|()| timed_out());
        }
        // A race may lower it, which costs only a needless wait.
        queue.flushed.store(*number, Ordering::Release);
        Ok(())
    }

    /// Blocks until the back end has the work.
    pub fn await_release(&self, deadline: Option<Instant>) -> hal::Result<()> {
        let released = || self.queue.is_released(self.number);
        if released() {
            return Ok(());
        }
        self.queue.release_open_batch(self.number);
        let _waiting = self.announce_wait()?;
        let in_time = hal::poll_until(deadline, || {
            if life::exiting() {
                return fail(ErrorKind::WouldDeadlock, "the process is exiting, so held work will not run");
            }
            self.queue.tenant.fault.check().map(|()| released())
        })?;
        if in_time { Ok(()) } else { timed_out() }
    }

    /// Inside a callback, tells others that it waits for this work, or fails if the work waits for the callback.
    pub fn announce_wait(&self) -> hal::Result<Option<Waiting>> {
        let Some(caller) = lane::running() else { return Ok(None) };
        let id = unique_id();
        // Published before the search, so that of two callbacks that wait for each other, the later one sees it.
        caller.lane.waiting_for.lock().push((id, self.clone()));
        let waiting = Waiting { caller, id };
        self.refuse_deadlock().map(|()| Some(waiting))
    }

    /// Fails inside a callback that this work waits for.
    fn refuse_deadlock(&self) -> hal::Result<()> {
        if lane::running().is_some_and(|caller| self.needs_callbacks_of(&caller)) {
            return fail(
                ErrorKind::WouldDeadlock,
                "the work is held behind a host task that cannot end before this callback does",
            );
        }
        Ok(())
    }

    /// Whether this point lies behind a host task of `caller`, directly or through other queues and their callbacks.
    fn needs_callbacks_of(&self, caller: &Queue) -> bool {
        let (mut open, mut seen) = (vec![self.clone()], HashSet::new());
        while let Some(Point { queue, number }) = open.pop() {
            if queue.is_released(number) || !seen.insert((queue.id, number)) {
                continue;
            }
            let state = queue.state.lock();
            if queue.is_released(number) {
                continue;
            }
            for entry in &state.held {
                match entry {
                    Held::Behind(point, _) => open.push(point.clone()),
                    Held::Task(task) if queue.lane.has_finished_task(*task) => {}
                    Held::Task(_) if queue.id == caller.id => return true,
                    Held::Task(_) => open.extend(queue.lane.waiting_for.lock().iter().map(|(_, point)| point.clone())),
                    Held::Command(..) | Held::Mark => {}
                }
                if matches!(entry, Held::Task(own) | Held::Command(own, ..) if *own >= number) {
                    break;
                }
            }
        }
        false
    }
}

impl Queue {
    /// How the work up to `number` went, once it has ended or the context has faulted.
    #[inline]
    pub fn outcome(&self, number: u64) -> hal::Result<()> {
        // The back end can report a command that it refused as ended a moment before that failure is kept.
        if !self.is_released(number) {
            spin_until(|| self.is_released(number) || self.tenant.fault.check().is_err());
        }
        self.tenant.health()?;
        self.lane.take_report(number)
    }

    /// Fails inside a callback that this queue's work, or the wait of its running callback, cannot end before.
    pub fn refuse_deadlock(self: &Arc<Self>) -> hal::Result<()> {
        let awaited = self.lane.waiting_for.lock().clone();
        awaited.into_iter().map(|(_, point)| point).chain([self.last()]).try_for_each(|point| point.refuse_deadlock())
    }

    fn release_open_batch(self: &Arc<Self>, number: u64) {
        if !self.is_released(number) && self.batch_owner.load(Ordering::Acquire) != 0 {
            self.release_ready();
        }
    }
}
