//! The machinery behind a stream.
//!
//! # Who holds a queue
//!
//! - Each public stream handle. They share an [`OwnedQueue`], so the last one to go [retires](Queue::retire) the queue.
//! - Its [`Tenant`], until it has retired. That is how queued work outlives its handles.
//! - Each [`Point`]: in a tracker, a cached block, an event or another queue's held work. A retired queue has given its
//!   native stream back, and only answers that its work has ended.
//!
//! # Who may touch what
//!
//! | Part | Who, and when |
//! |---|---|
//! | `id`, `tenant` | anybody: they never change |
//! | `timeline` | anybody reads, polls and watches it. Only a [`Submission`] issues and releases numbers |
//! | `state` | only through a [`Submission`], which holds its lock. A thread holds two only if the second queue is its own |
//! | `batch_owner` | a thread sets it from 0 to its own token, and only that thread clears it |
//! | `exposed` | set by whoever hands out the native stream, and cleared when the queue retires |
//! | `exemption` | anybody: its numbers only rise |
//! | `callbacks` | added under the lock of `state`, which orders them, and run by one pool thread at a time |
//! | `failures` | anybody opens a span. Only a [`Submission`] closes one |
//!
//! Nobody waits for the device while holding `state`: see `window`. But a driver can stall in any call, so `Drop` and the
//! poller take it only once the queue is idle, and a call with a time-out gives up on it.

mod batch;
mod dispatcher;
mod exemption;
mod failures;
mod held;
mod pacer;
mod recording;
mod registration;
mod reservation;
mod stopwatch;
mod submission;
mod temporaries;
mod window;

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use held::{HeldWork, Step};
pub use recording::Recording;
pub use reservation::{Request, Reservation};

use super::callbacks::{CallbackFn, CallbackKind, CallbackQueue};
use super::poller::Watcher;
use super::timeline::Timeline;
use super::{Fallible, Loans, Point, Region, Tenant, Work, after, trace};
use crate::base::deadline::{Deadline, deadline_in};
use crate::base::error::timed_out;
use crate::base::lock::{Mutex, rank, spin_until};
use crate::base::{life, rarely, threads, unique_id};
use crate::hal;
use crate::native::{NativeGraph, RawStream};
use batch::BatchOwner;
use exemption::Exemption;
use failures::Failures;
use submission::{State, Submission};

/// How long a call that must not wait tries for the lock, which is held longer only if the driver stalls.
pub const BRIEFLY: Duration = Duration::from_millis(2);

/// A thread that has queued nothing for this long has ended its burst of launches.
const END_OF_BURST: Duration = Duration::from_micros(15);
const LONGEST_BURST: Duration = Duration::from_micros(300);

/// Aligned so that threads with a stream each share no cache line.
#[repr(align(128))]
pub struct Queue {
    pub id: u64,
    pub tenant: Arc<Tenant>,
    pub(super) timeline: Arc<Timeline>,
    state: Mutex<State, { rank::QUEUE }>,
    batch_owner: BatchOwner,
    /// Foreign code may queue work at any time, so an up-to-date number does not prove the stream idle.
    exposed: AtomicBool,
    exemption: Exemption,
    pub(super) failures: Failures,
    pub(super) callbacks: CallbackQueue,
}

/// A queue that retires when this is dropped.
pub struct OwnedQueue(pub Arc<Queue>);

/// An open batch. Dropping it releases what was collected.
pub struct BatchScope<Q: Borrow<Arc<Queue>>>(Option<Q>);

impl Queue {
    pub fn new(tenant: &Arc<Tenant>, stream: RawStream) -> hal::Result<Arc<Self>> {
        let (id, stream) = (unique_id(), Arc::new(stream));
        // SAFETY: `stream` keeps the id alive.
        stream.native.hal.calls().inspect(|calls| unsafe { calls.assign_stream(stream.id, tenant.id, &tenant.name) });
        let timeline = Timeline::new(stream.clone());
        let queue = Arc::new(Self {
            id,
            tenant: tenant.clone(),
            state: Mutex::new(State::new(id, tenant, &timeline, stream)),
            timeline,
            batch_owner: BatchOwner::default(),
            exposed: false.into(),
            exemption: Exemption::default(),
            failures: Failures::default(),
            callbacks: CallbackQueue::default(),
        });
        tenant.add_queue(&queue)?;
        if trace::enabled() {
            // Sets the track's clock while nothing can delay the stream.
            let _ = queue.submit(Work::nothing(&[]));
        }
        Ok(queue)
    }

    #[inline(always)]
    fn lock<'a>(self: &'a Arc<Self>) -> Submission<'a> {
        Submission::new(self, self.state.lock())
    }

    #[inline(always)]
    fn lock_until<'a>(self: &'a Arc<Self>, deadline: Deadline) -> hal::Result<Submission<'a>> {
        let Some(deadline) = deadline else { return Ok(self.lock()) };
        rarely();
        self.state.try_lock_until(deadline).map_or_else(timed_out, |state| Ok(Submission::new(self, state)))
    }

    /// Orders `work` behind whatever conflicts with it and queues it. Returns its last number.
    #[inline(always)]
    pub fn submit(self: &Arc<Self>, work: Work<'_>) -> hal::Result<u64> {
        if Loans::are_needed(self, work.uses) { self.submit_on_loan(&work) } else { self.submit_now(&work) }
    }

    #[inline(never)]
    fn submit_on_loan(self: &Arc<Self>, work: &Work<'_>) -> hal::Result<u64> {
        let _loans = Loans::take(self, work.uses)?;
        self.submit_now(work)
    }

    #[inline(always)]
    fn submit_now(self: &Arc<Self>, work: &Work<'_>) -> hal::Result<u64> {
        if let ([command], None, false) = (work.commands, work.after, work.mark)
            && let Some(outcome) = self.lock_until(work.deadline)?.submit_repeat(command, work)
        {
            return outcome;
        }
        rarely();
        Submission::submit_in_general(self, work)
    }

    pub fn submit_point(self: &Arc<Self>, work: Work<'_>) -> hal::Result<Point> {
        self.submit(work).map(|number| self.point(number))
    }

    /// Holds back later work until the command `number` of a stream that is no queue's has ended.
    ///
    /// # Safety
    /// The stream is a live one of the same native context, and has been given that command.
    #[cfg(feature = "process")]
    pub unsafe fn follow(self: &Arc<Self>, other: hal::StreamId, number: u64) -> hal::Result<()> {
        let (stream, _submission) = (self.raw()?, self.lock());
        // SAFETY: the caller's promise, and the lock excludes submissions.
        unsafe { stream.native.hal.wait_on_device(stream.id, other, number) }
    }

    /// Makes the end of everything issued so far visible on its own. Does not wait.
    pub fn mark(self: &Arc<Self>) -> hal::Result<()> {
        match self.lock_until(deadline_in(BRIEFLY)) {
            Ok(mut submission) => submission.mark_tail(),
            Err(_) => {
                self.timeline.want(self.timeline.issued());
                Ok(())
            }
        }
    }

    /// Like `mark`, but costs nothing if no work follows `number`.
    pub(super) fn mark_before_later_work(self: &Arc<Self>, number: u64) {
        self.timeline.want(number);
        if self.exposed.load(Ordering::Relaxed) {
            let _ = self.mark();
        }
    }

    /// Queues a callback, which is taken only on success.
    pub fn add_callback(self: &Arc<Self>, kind: CallbackKind, run: &mut Option<CallbackFn>) -> hal::Result<()> {
        self.lock().add_callback(kind, run)
    }

    /// Opens a batch for this thread. Inside another batch, of any thread, it changes nothing.
    pub fn open_batch<Q: Borrow<Arc<Self>>>(queue: Q) -> BatchScope<Q> {
        BatchScope(queue.borrow().batch_owner.try_open().then_some(queue))
    }

    /// From now on the queue collects its work for a graph instead of running it. The queue must be new.
    pub fn begin_recording(self: &Arc<Self>) -> hal::Result<()> {
        // A traced stream starts with a command.
        self.last().await_end(None)?;
        self.lock().begin_recording()
    }

    /// In a recording: memory of at least `bytes` that it has used and its user has dropped, or else what `allocate` gives.
    /// `side` is the queue that has done what could not wait for a replay.
    pub fn temporary(
        self: &Arc<Self>,
        side: &Self,
        bytes: usize,
        allocate: impl FnOnce() -> hal::Result<Arc<Region>>,
    ) -> hal::Result<Arc<Region>> {
        if let Some(region) = self.lock().recording().and_then(|recording| recording.reuse(side.id, bytes)) {
            return Ok(region);
        }
        let region = allocate()?;
        self.lock().recording().into_iter().for_each(|recording| recording.temporaries.add(&region, bytes));
        Ok(region)
    }

    /// In a recording: notes that the graph has an operation of `fallible`.
    pub fn record_fallible(self: &Arc<Self>, fallible: &Arc<Fallible>) {
        if let Some(Recording { fallible: known, .. }) = self.lock().recording()
            && !known.iter().any(|known| Arc::ptr_eq(&known.fallible, fallible))
        {
            known.push(fallible.recorded());
        }
    }

    /// Ends the recording and the queue, and returns the back end's graph where it captures.
    pub fn end_recording(self: &Arc<Self>) -> hal::Result<(Recording, Option<NativeGraph>)> {
        let ended = self.lock().end_recording();
        self.retire_now();
        ended
    }

    #[inline]
    pub fn point(self: &Arc<Self>, number: u64) -> Point {
        Point { queue: self.clone(), number }
    }

    /// The last command issued.
    pub fn last(self: &Arc<Self>) -> Point {
        self.point(self.timeline.issued())
    }

    /// The last command that another queue has held its work for.
    pub fn last_awaited(self: &Arc<Self>) -> Point {
        self.point(self.timeline.awaited())
    }

    /// A point behind everything queued so far, by foreign code too.
    pub fn tail(self: &Arc<Self>, deadline: Deadline) -> hal::Result<Point> {
        // A queue that has retired meanwhile has covered that work itself.
        if self.exposed.load(Ordering::Relaxed)
            && let Err(error) = self.submit(Work { deadline, ..Work::nothing(&[]) })
            && (error.kind() == hal::ErrorKind::TimedOut || self.lock().is_open())
        {
            return Err(error);
        }
        Ok(self.last())
    }

    pub fn expose(self: &Arc<Self>) {
        self.meet_foreign_code();
        if !self.exposed.swap(true, Ordering::Relaxed) && self.tenant.device.fairness.has_been_on() {
            // Another thread may be about to hold a launch.
            drop(self.lock());
        }
        self.exempt_if_exposed(None);
    }

    /// Whether fair scheduling may hold its work.
    #[inline(always)]
    fn is_paced(&self) -> bool {
        self.tenant.device.fairness.is_on()
            && self.tenant.capabilities.work_queues > 0
            && !self.exposed.load(Ordering::Relaxed)
            && self.timeline.is_released(self.exemption.last_number())
    }

    /// Call it just before submitting the command that foreign work will follow.
    pub fn expect_foreign_work(self: &Arc<Self>, deadline: Deadline) -> hal::Result<()> {
        self.lock_until(deadline).map(|mut submission| submission.expect_foreign_work())
    }

    /// Call it if that work will not come after all.
    pub fn forget_foreign_work(self: &Arc<Self>) {
        // If the driver stalls, some idle time may be taken for that work.
        let _ = self.lock_until(deadline_in(BRIEFLY)).map(|mut submission| submission.forget_foreign_work());
    }

    /// Brings its statistics up to date, and returns how many operations have not ended.
    pub fn refresh(&self) -> u64 {
        self.timeline.want(self.timeline.released());
        if self.timeline.observe().is_err() {
            return 0;
        }
        self.timeline.timings.read(&self.timeline);
        self.timeline.host_clock.note_poll(&self.timeline, Instant::now());
        self.timeline.depth()
    }

    /// Keeps later work out of the device time of what is running.
    pub fn stop_measuring(&self) {
        self.timeline.host_clock.interrupt(&self.timeline);
    }

    /// See [`Timeline::meet_foreign_code`].
    pub fn meet_foreign_code(&self) {
        self.timeline.meet_foreign_code();
    }

    pub fn raw(&self) -> hal::Result<Arc<RawStream>> {
        self.timeline.stream()
    }

    /// Asks the back end how far the stream has come.
    pub fn poll(&self) -> hal::Result<()> {
        self.timeline.poll()
    }

    /// How the work up to `number` went, once it has ended or the context has faulted.
    #[inline]
    pub(super) fn outcome(self: &Arc<Self>, number: u64) -> hal::Result<()> {
        // The back end can report a command that it refused as ended a moment before that failure is kept.
        if !self.timeline.is_released(number) {
            spin_until(|| self.timeline.is_released(number) || self.tenant.fault.check().is_err());
        }
        self.tenant.health()?;
        if self.failures.has_any() {
            self.report_failure(number)?;
        }
        self.callbacks.unreported.take(number)
    }

    /// Runs `watcher` on the poller once `number` has ended or the context has faulted.
    pub fn watch(self: &Arc<Self>, number: u64, watcher: Watcher) {
        if self.may_be_in_batch(number) {
            self.release_soon();
        }
        self.timeline.watch(number, watcher);
    }

    fn may_be_in_batch(&self, number: u64) -> bool {
        !self.timeline.is_released(number) && self.batch_owner.is_open()
    }

    /// Sees to it that an open batch does not keep `number` from running.
    pub(super) fn release_batch_without_waiting(self: &Arc<Self>, number: u64) {
        if self.may_be_in_batch(number) && self.release_unheld(deadline_in(BRIEFLY)).is_err() {
            self.release_soon();
        }
    }

    /// When this succeeds, whatever was issued before it is either released or held.
    pub(super) fn release_unheld(self: &Arc<Self>, deadline: Deadline) -> hal::Result<()> {
        // The batch keeps its own error.
        self.lock_until(deadline).map(|mut submission| drop(submission.flush_batch()))
    }

    /// The first held command, if what it waits for in the end is a transfer, on this queue or another.
    fn first_held_behind_transfer(self: &Arc<Self>) -> Option<Point> {
        let (mut queue, mut first) = (self.clone(), None);
        loop {
            let next = queue.inspect_held(|held| {
                let entry = held.first()?;
                // What follows a reservation is released only with its end.
                let behind = held.steps_needed_for(entry.number, u64::MAX).next().unwrap_or(entry);
                first.get_or_insert_with(|| self.point(behind.number));
                match &entry.step {
                    Step::Reserved(_) => Some(None),
                    Step::Wait { point } if !point.is_released() => Some(Some(point.queue.clone())),
                    _ => None,
                }
            })?;
            let Some(next) = next else { return first };
            queue = next;
        }
    }

    /// Hands the back end the open batch, and the held work that need wait no longer.
    pub(super) fn release_ready(self: &Arc<Self>) {
        self.lock().release_ready();
    }

    /// Like `release_ready`, once a burst of launches has ended. Cut at random, it would need a new graph each time.
    fn release_after_burst(self: &Arc<Self>) {
        let (start, mut seen) = (Instant::now(), 0);
        let mut last_news = start;
        while last_news.elapsed() < END_OF_BURST && start.elapsed() < LONGEST_BURST {
            std::thread::yield_now();
            let issued = self.timeline.issued();
            if std::mem::replace(&mut seen, issued) != issued {
                last_news = Instant::now();
            }
        }
        self.release_ready();
    }

    /// Does `release_ready` on a pool thread, for a caller that must not block.
    fn release_soon(self: &Arc<Self>) {
        self.in_background(Self::release_ready);
    }

    fn in_background(self: &Arc<Self>, job: fn(&Arc<Self>)) {
        let queue = self.clone();
        threads::RELEASERS.spawn(self.tenant.id, move || match life::background_pass() {
            Some(_pass) => job(&queue),
            // A queue that has not retired and its tenant hold each other.
            None => life::abandon(queue),
        });
    }

    /// Looks at the held work, which does not change meanwhile.
    pub(super) fn inspect_held<T>(self: &Arc<Self>, inspect: impl FnOnce(&HeldWork) -> T) -> T {
        inspect(self.lock().held())
    }

    /// Gives the native stream back once its work has ended. Nothing may be issued after this.
    pub fn retire(self: &Arc<Self>) {
        if life::forked() {
            return;
        }
        if self.exposed.swap(false, Ordering::Relaxed) {
            // Covering foreign work takes a command, and that can block.
            self.in_background(|queue| {
                let _ = queue.submit(Work::nothing(&[]));
                queue.retire();
            });
            return;
        }
        let (queue, last) = (self.clone(), self.last());
        last.poll();
        after([last].into_iter().collect(), move || queue.retire_now());
    }

    /// Gives back the native stream of a queue that is idle or has faulted.
    pub fn retire_now(self: &Arc<Self>) {
        let leftovers = self.lock().retire();
        drop(leftovers);
        self.timeline.retire();
        self.tenant.remove_queue(self.id);
    }
}

impl Drop for OwnedQueue {
    fn drop(&mut self) {
        self.0.retire();
    }
}

impl<Q: Borrow<Arc<Queue>>> Drop for BatchScope<Q> {
    fn drop(&mut self) {
        if let Some(queue) = self.0.as_ref().filter(|_| !life::forked()) {
            queue.borrow().lock().close_batch();
        }
    }
}
