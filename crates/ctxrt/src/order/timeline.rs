//! How far a stream has come.
//!
//! Every command gets a number. It is *issued* when the call that queues it takes that number, *released* when the
//! back end has it, and has *ended* when the device is done. The first two coincide unless the command is held on the
//! host or collected in a batch.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use super::counters::{Counters, ReservedNumbers};
use super::host_clock::HostClock;
use super::poller::{self, Polled, Watcher};
use super::timing::Timings;
use crate::base::deadline::{Deadline, wait_until};
use crate::base::error::{closed, fail, timed_out};
use crate::base::life;
use crate::base::lock::Mutex;
use crate::base::protocol::{Polling, Progress, Signal};
use crate::hal::{self, ErrorKind};
use crate::native::RawStream;

/// The step between two commands' numbers. The gaps number the timestamps of a trace.
pub const STRIDE: u64 = 3;

/// A driver that fails this many queries in a row is taken for lost, so that waits end.
const MAX_FAILED_POLLS: u32 = 8;

/// Any thread may use it, and none of its methods waits for a thread that queues work.
///
/// Aligned so that threads with a stream each share no cache line, and ordered so that a launch touches one.
#[repr(C, align(128))]
pub struct Timeline {
    issued: AtomicU64,
    released: AtomicU64,
    /// The highest number that somebody needs to see end, even if the stream never falls idle.
    wanted: AtomicU64,
    /// The highest number that another queue has held its work for.
    awaited: AtomicU64,
    /// A recent number that the back end has waited for, which flushes `printf`.
    flushed: AtomicU64,
    progress: Progress<Watcher>,
    pub counters: Counters,
    reserved: ReservedNumbers,
    pub timings: Timings,
    pub host_clock: HostClock,
    /// Each becomes wanted once it is released.
    wanted_later: Mutex<BTreeSet<u64>>,
    /// Whether work is held on the host. Whoever releases any of that calls `announce_release`.
    is_holding: AtomicBool,
    has_met_foreign_code: AtomicBool,
    released_late: Signal,
    failed_polls: AtomicU32,
    fault: Arc<hal::FaultLatch>,
    /// `None` once the queue is retired.
    stream: Mutex<Option<Arc<RawStream>>>,
}

/// The first fault. A back end may latch `ContextClosed` as it goes, which is after all work has ended, and is none.
#[inline]
pub fn first_fault(latch: &hal::FaultLatch) -> hal::Result<()> {
    latch.check().or_else(|error| if error.kind() == ErrorKind::ContextClosed { Ok(()) } else { Err(error) })
}

impl Timeline {
    pub fn new(stream: Arc<RawStream>) -> Arc<Self> {
        let start = stream.last_number.load(Ordering::Relaxed);
        Arc::new(Self {
            issued: start.into(),
            released: start.into(),
            wanted: start.into(),
            awaited: start.into(),
            flushed: start.into(),
            progress: Progress::new(start),
            counters: Counters::default(),
            reserved: ReservedNumbers::default(),
            timings: Timings::default(),
            host_clock: HostClock::default(),
            wanted_later: Mutex::default(),
            is_holding: false.into(),
            has_met_foreign_code: false.into(),
            released_late: Signal::default(),
            failed_polls: 0.into(),
            fault: stream.native.fault.clone(),
            stream: Mutex::new(Some(stream)),
        })
    }

    #[inline]
    pub fn issued(&self) -> u64 {
        self.issued.load(Ordering::Acquire)
    }

    /// Only for the holder of the queue's lock.
    #[inline]
    pub fn set_issued(&self, number: u64) {
        self.issued.store(number, Ordering::Release);
    }

    #[inline]
    pub fn released(&self) -> u64 {
        self.released.load(Ordering::Acquire)
    }

    /// Only for the holder of the queue's lock.
    #[inline]
    pub fn set_released(&self, number: u64) {
        self.released.store(number, Ordering::Release);
    }

    #[inline]
    pub fn is_released(&self, number: u64) -> bool {
        self.released() >= number
    }

    #[inline]
    pub fn has_ended(&self, number: u64) -> bool {
        self.progress.has_ended(number)
    }

    /// The highest number that is known to have ended.
    pub fn ended(&self) -> u64 {
        self.progress.ended()
    }

    /// Whether all that the back end has been given is known to have ended.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.has_ended(self.released())
    }

    /// Whether foreign code has ever had the native stream, and may queue work between any two commands.
    pub fn has_met_foreign_code(&self) -> bool {
        self.has_met_foreign_code.load(Ordering::Relaxed)
    }

    /// Call it before handing out the native stream.
    pub fn meet_foreign_code(&self) {
        if !self.has_met_foreign_code() {
            self.has_met_foreign_code.store(true, Ordering::Relaxed);
            self.host_clock.give_up(self);
        }
    }

    pub fn has_faulted(&self) -> bool {
        self.fault.check().is_err()
    }

    /// Notes that these numbers are one operation's. Only for the holder of the queue's lock.
    pub fn count_as_one(&self, first: u64, last: u64) {
        self.reserved.add(first..=last, self.ended());
    }

    /// How many operations are not known to have ended.
    pub fn depth(&self) -> u64 {
        self.reserved.operations(self.ended(), self.issued())
    }

    #[inline]
    pub fn wanted(&self) -> u64 {
        self.wanted.load(Ordering::Relaxed)
    }

    /// Asks for a mark before the next command, so that `number` can be seen to end.
    pub fn want(&self, number: u64) {
        self.wanted.fetch_max(number, Ordering::Relaxed);
    }

    /// Like `want`, for a number that may be held. No later command joins it in a graph, whatever else is wanted.
    pub fn want_when_released(&self, number: u64) {
        self.wanted_later.lock().insert(number);
        self.next_wanted();
    }

    /// The first of those that is not released. Whoever releases held work calls it between commands, and after the last.
    pub fn next_wanted(&self) -> Option<u64> {
        let mut numbers = self.wanted_later.lock();
        while let Some(&first) = numbers.first().filter(|&&first| self.is_released(first)) {
            numbers.remove(&first);
            self.want(first);
        }
        numbers.first().copied()
    }

    pub fn awaited(&self) -> u64 {
        self.awaited.load(Ordering::Relaxed)
    }

    pub fn note_awaited(&self, number: u64) {
        self.awaited.fetch_max(number, Ordering::Relaxed);
        self.want_when_released(number);
    }

    #[inline]
    pub fn is_flushed(&self, number: u64) -> bool {
        self.flushed.load(Ordering::Acquire) >= number
    }

    pub fn stream(&self) -> hal::Result<Arc<RawStream>> {
        self.stream.lock().clone().ok_or_else(closed)
    }

    /// Asks the back end how far the stream has come.
    pub fn poll(&self) -> hal::Result<()> {
        // A retired queue has nothing left to report.
        let Ok(stream) = self.stream() else { return first_fault(&self.fault) };
        if self.has_faulted() && stream.native.hal.is_destroyed() {
            return self.fault.check();
        }
        // SAFETY: `stream` keeps the id alive.
        self.progress.advance(unsafe { stream.native.hal.poll(stream.id) }?);
        Ok(())
    }

    /// Like `poll`, for an observer, who cannot know whether other code has reset the driver's context.
    pub fn observe(&self) -> hal::Result<()> {
        if self.stream().is_ok_and(|stream| stream.native.hal.is_destroyed()) {
            self.fault.check()
        } else {
            self.poll()
        }
    }

    /// Blocks until the released command `number` has ended, and its `printf` output is written.
    #[inline]
    pub fn wait(&self, number: u64, deadline: Deadline) -> hal::Result<()> {
        let Ok(stream) = self.stream() else { return first_fault(&self.fault) };
        // SAFETY: `stream` keeps the id alive, and the number has been released.
        self.progress.advance(unsafe { stream.native.hal.wait(stream.id, number, deadline) }?);
        if !self.has_ended(number) {
            return self.fault.check().and_then(|()| timed_out());
        }
        // A race may lower it, which costs only a needless wait.
        self.flushed.store(number, Ordering::Release);
        Ok(())
    }

    /// Runs `watcher` on the poller once `number` has ended or the context has faulted.
    pub fn watch(self: &Arc<Self>, number: u64, watcher: Watcher) {
        self.want(number);
        let is_new = self.progress.watch(number, watcher);
        poller::notify(is_new.then(|| self.clone() as _));
    }

    pub fn is_holding(&self) -> bool {
        self.is_holding.load(Ordering::Acquire)
    }

    pub fn start_holding(&self) {
        self.is_holding.store(true, Ordering::Release);
    }

    /// Wakes whoever waits for held work, some of which has just been released.
    pub fn announce_release(self: &Arc<Self>, is_still_holding: bool) {
        self.next_wanted();
        self.is_holding.store(is_still_holding, Ordering::Release);
        self.released_late.notify();
        if self.progress.resume() {
            poller::notify(Some(self.clone()));
        }
    }

    /// Blocks until the held command `number` has been released.
    pub fn await_release(&self, number: u64, deadline: Deadline) -> hal::Result<()> {
        wait_until(&self.released_late, deadline, || {
            if life::exiting() {
                return fail(ErrorKind::WouldDeadlock, "the process is exiting, so held work will not run");
            }
            self.fault.check().map(|()| self.is_released(number))
        })
    }

    /// Lets go of the native stream, whose numbering its next user continues.
    pub fn retire(&self) {
        self.timings.close(self);
        self.host_clock.note_poll(self, Instant::now());
        let stream = self.stream.lock().take();
        if let Some(stream) = stream {
            stream.last_number.store(self.released(), Ordering::Relaxed);
        }
    }
}

impl Polled for Timeline {
    fn collect_due(&self, due: &mut Vec<Watcher>) -> Polling {
        match self.poll() {
            Ok(()) => self.failed_polls.store(0, Ordering::Relaxed),
            Err(error) if self.failed_polls.fetch_add(1, Ordering::Relaxed) >= MAX_FAILED_POLLS => {
                self.fault.latch(error);
            }
            Err(_) => {}
        }
        // Work that is still running is polled all the same, or its fault would go unnoticed.
        let is_held = |number| {
            let (is_holding, released) = (self.is_holding(), self.released());
            is_holding && number > released && self.has_ended(released)
        };
        self.progress.take_due(self.fault.check().is_err(), due, is_held)
    }

    fn resume_after_fault(&self) -> bool {
        self.fault.check().is_err() && self.progress.resume()
    }
}
