//! Issuing work: the one path that every launch, copy and fill takes.
//!
//! A submission numbers the work, has it registered, orders it behind what conflicts, and passes each command to one of
//! three places: the held work, the open batch, or the back end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Queue;
use super::batch::Batch;
use super::dispatcher::Dispatcher;
use super::held::{HeldWork, Step};
use super::pacer::needs_pacing;
use super::recording::Recording;
use super::registration::{KeptModules, Registered, SharedRegions, register, register_repeat};
use crate::base::deadline::Deadline;
use crate::base::error::closed;
use crate::base::lock::{MutexGuard, rank};
use crate::base::rarely;
use crate::hal::{self, Command, ErrorKind};
use crate::native::{NativeGraph, RawStream};
use crate::order::callbacks::{self, Callback, CallbackFn, CallbackKind};
use crate::order::timeline::{STRIDE, Timeline};
use crate::order::work::Uses;
use crate::order::{Code, Count, Point, Points, Tenant, Work};

/// How long to wait for another thread to finish the call that queues our dependency, before holding ours on the host.
const RELEASE_PATIENCE: Duration = Duration::from_micros(100);

/// What a queue's lock guards.
pub struct State {
    dispatcher: Dispatcher,
    held: HeldWork,
    batch: Batch,
    recording: Option<Box<Recording>>,
    kept_modules: KeptModules,
    /// Those of the last command.
    shared_regions: SharedRegions,
    /// Each in the slot of its queue's id. Forgetting one costs a needless wait.
    recent_waits: [RecentWait; 16],
}

#[derive(Clone, Copy, Default)]
struct RecentWait {
    queue_id: u64,
    number: u64,
}

/// A queue, locked.
pub struct Submission<'a> {
    queue: &'a Arc<Queue>,
    state: MutexGuard<'a, State, { rank::QUEUE }>,
}

impl State {
    pub fn new(queue_id: u64, tenant: &Arc<Tenant>, timeline: &Arc<Timeline>, stream: Arc<RawStream>) -> Self {
        Self {
            dispatcher: Dispatcher::new(queue_id, tenant, timeline, stream),
            held: HeldWork::default(),
            batch: Batch::default(),
            recording: None,
            kept_modules: KeptModules::default(),
            shared_regions: SharedRegions::new(),
            recent_waits: Default::default(),
        }
    }
}

impl<'a> Submission<'a> {
    #[inline(always)]
    pub fn new(queue: &'a Arc<Queue>, state: MutexGuard<'a, State, { rank::QUEUE }>) -> Self {
        Self { queue, state }
    }

    pub fn is_open(&self) -> bool {
        self.state.dispatcher.is_open()
    }

    pub fn held(&self) -> &HeldWork {
        &self.state.held
    }

    /// The fast path, for one command that repeats the queue's last uses. Does nothing and gives `None` for other work.
    #[inline(always)]
    pub fn submit_repeat(&mut self, command: &Command<'_>, work: &Work<'_>) -> Option<hal::Result<u64>> {
        let (queue, state) = (self.queue, &mut *self.state);
        let number = queue.timeline.issued() + STRIDE;
        let repeats = state.dispatcher.is_open()
            && state.recording.is_none()
            && state.held.is_empty()
            && !queue.failures.has_any()
            && state.dispatcher.has_room()
            && work.code.is_none_or(|code| state.kept_modules.keeps(queue, code.module))
            && register_repeat(queue, work.uses, number, &state.shared_regions);
        if repeats { Some(self.enqueue(number, command, work.code).map(|()| number)) } else { None }
    }

    #[inline(never)]
    pub fn submit_in_general(queue: &'a Arc<Queue>, work: &Work<'_>) -> hal::Result<u64> {
        let mut uses = Uses::new();
        work.distinct_uses(&mut uses);
        let mut submission = Self::with_room(queue, work.commands.len(), work.waits_for_room, work.deadline)?;
        if let State { dispatcher, recording: Some(recording), .. } = &mut *submission.state {
            return recording.add(&queue.tenant, dispatcher.stream()?, work, &uses).map(|()| 0);
        }
        let (previous, mut found) = (queue.timeline.issued(), Registered::default());
        let last = previous + STRIDE * work.commands.len() as u64;
        register(queue, &uses, previous + STRIDE..=last, &mut found)?;
        work.after.inspect(|point| point.pass_failure_to(queue, previous + STRIDE));
        found.conflicts.extend(work.after.filter(|point| point.queue.id != queue.id).cloned());
        if work.commands.len() > 1 {
            queue.timeline.count_as_one(previous + STRIDE, last);
        }
        let outcome = submission.issue(work, previous, &mut found);
        drop(submission);
        queue.exempt_if_exposed(work.deadline);
        outcome.map(|()| last)
    }

    /// Locks a queue that is open and can take `commands`. A caller that `waits` does so with the lock released.
    pub fn with_room(queue: &'a Arc<Queue>, commands: usize, waits: bool, deadline: Deadline) -> hal::Result<Self> {
        loop {
            let mut submission = queue.lock_until(deadline)?;
            if !submission.is_open() {
                return Err(queue.tenant.check().err().unwrap_or_else(recording_has_ended));
            }
            if queue.failures.has_any() {
                queue.failures.close_spans(queue.timeline.issued());
            }
            // Held work that lacked only room goes first, or a flood would pile up behind it.
            if !submission.state.held.is_empty() && !submission.state.held.is_paced() && waits {
                submission.release_held();
            }
            if let Some(number) = submission.state.held.flooded_until().filter(|_| waits) {
                drop(submission);
                queue.point(number).await_release(deadline)?;
                continue;
            }
            if let Some(number) = submission.state.dispatcher.flooded_until().filter(|_| waits) {
                drop(submission);
                queue.point(number).await_end(deadline)?;
                continue;
            }
            let Err(refusal) = submission.state.held.check_room(commands) else { return Ok(submission) };
            drop(submission);
            // A transfer ends by itself, unlike a host task, so what piles up behind one waits as on a flooded stream.
            match queue.first_held_behind_transfer().filter(|_| waits) {
                Some(point) => point.await_release(deadline)?,
                None => {
                    queue.lock_until(deadline)?.state.held.check_room(commands).map_err(|_| refusal)?;
                }
            }
        }
    }

    /// Queues registered work. Its numbers are used up whatever fails, since other queues may wait for them already.
    #[inline]
    fn issue(&mut self, work: &Work<'_>, previous: u64, found: &mut Registered) -> hal::Result<()> {
        let (mut outcome, mut number) = (self.order_behind(previous, found), previous);
        for command in work.commands {
            number += STRIDE;
            let command = if outcome.is_ok() { command } else { &Command::Nothing };
            outcome = outcome.and(self.enqueue_or_hold(number, command, work.code));
        }
        if work.mark { outcome.and_then(|()| self.mark_tail()) } else { outcome }
    }

    /// Like `enqueue`, but holds the command on the host if the stream is flooded.
    fn enqueue_or_hold(&mut self, number: u64, command: &Command<'_>, code: Option<Code<'_>>) -> hal::Result<()> {
        let State { dispatcher, held, batch, .. } = &mut *self.state;
        let Some(awaited) = held.is_empty().then(|| dispatcher.flooded_until()).flatten() else {
            return self.enqueue(number, command, code);
        };
        let flushed = batch.cut(dispatcher, Count::CutsByWaits);
        held.push(self.queue, number, Step::command(command, code));
        held.watch_first(self.queue, &self.queue.point(awaited));
        flushed
    }

    /// Issues the number `start` of a registered reservation, and holds the place behind it.
    pub fn reserve(&mut self, start: u64, found: &mut Registered, awaited: Points) -> hal::Result<()> {
        let outcome = self.order_behind(start - STRIDE, found).and(self.enqueue(start, &Command::Nothing, None));
        self.state.held.push(self.queue, start + STRIDE, Step::reserved(awaited));
        outcome
    }

    /// Queues and marks a command of the reservation whose entry has the number `key`.
    pub fn add_piece(&mut self, key: u64, number: u64, command: &Command<'_>) -> hal::Result<()> {
        let State { dispatcher, held, .. } = &mut *self.state;
        if let Some(line) = held.line_for_piece(key) {
            line.push(self.queue, number, Step::command(command, None));
            line.push_mark(self.queue);
            return Ok(());
        }
        let outcome = dispatcher.release(number, command, None).and_then(|()| dispatcher.mark());
        self.queue.timeline.announce_release(true);
        outcome
    }

    pub fn add_wait(&mut self, key: u64, number: u64, point: Point) {
        if let Some(pieces) = self.state.held.pieces_of(key) {
            pieces.push(self.queue, number, Step::Wait { point });
        }
    }

    pub fn complete(&mut self, key: u64, end: u64) {
        if let Some(pieces) = self.state.held.pieces_of(key) {
            pieces.push(self.queue, end, Step::command(&Command::Nothing, None));
        }
        self.state.held.complete(key);
        self.release_held();
    }

    /// Puts the marks and waits that newly registered work needs behind the number `previous`.
    #[inline]
    fn order_behind(&mut self, previous: u64, found: &mut Registered) -> hal::Result<()> {
        let mut outcome = Ok(());
        // An event recorded late would also cover this work, and tie the other users of a shared buffer to it.
        if self.state.shared_regions.iter().any(|region| !found.shared_regions.contains(region)) {
            if self.state.batch.is_empty() {
                outcome = self.mark_tail();
            } else {
                // A mark now would cut the batch at every launch that reads other weights, so it follows the batch.
                self.queue.timeline.want(previous);
            }
        }
        std::mem::swap(&mut self.state.shared_regions, &mut found.shared_regions);
        for conflict in found.conflicts.drain(..) {
            outcome = outcome.and(self.wait_for(previous + STRIDE, conflict));
        }
        outcome
    }

    #[inline(always)]
    fn enqueue(&mut self, number: u64, command: &Command<'_>, code: Option<Code<'_>>) -> hal::Result<()> {
        let State { dispatcher, held, batch, .. } = &mut *self.state;
        if !held.is_empty() {
            rarely();
            held.push(self.queue, number, Step::command(command, code));
            return Ok(());
        }
        // A batch goes in several parts, so it takes a turn.
        if self.queue.is_paced()
            && needs_pacing(command)
            && !(self.queue.batch_owner.is_this_thread() && dispatcher.has_turn())
        {
            return self.enqueue_paced(number, command, code);
        }
        if let (Command::Launch(launch), Some(code)) = (command, code)
            && self.queue.batch_owner.is_this_thread()
            && Batch::can_hold(dispatcher, launch)
        {
            rarely();
            return batch.collect(dispatcher, number, code, launch);
        }
        let flushed = batch.cut(dispatcher, Count::CutsByOtherWork);
        dispatcher.release(number, command, code.map(|code| code.name)).and(flushed)
    }

    #[cold]
    fn enqueue_paced(&mut self, number: u64, command: &Command<'_>, code: Option<Code<'_>>) -> hal::Result<()> {
        let State { dispatcher, held, batch, .. } = &mut *self.state;
        let flushed = batch.cut(dispatcher, Count::CutsByOtherWork);
        if dispatcher.admits(command) {
            return dispatcher.release(number, command, code.map(|code| code.name)).and(flushed);
        }
        held.push(self.queue, number, Step::command(command, code));
        held.pace(self.queue);
        flushed
    }

    /// Holds back the command `next` until `point`, of another queue, has ended.
    fn wait_for(&mut self, next: u64, point: Point) -> hal::Result<()> {
        let slot = point.queue.id as usize % self.state.recent_waits.len();
        let recent = &mut self.state.recent_waits[slot];
        if point.has_ended() || (recent.queue_id == point.queue.id && recent.number >= point.number) {
            return Ok(());
        }
        *recent = RecentWait { queue_id: point.queue.id, number: point.number };
        self.state.dispatcher.note_wait();
        // Nobody who waits for our earlier work should come to wait for another tenant's.
        let (own, other) = (&self.queue.tenant, &point.queue.tenant);
        let outcome = if other.id != own.id { self.mark_tail() } else { self.flush_batch() };

        let is_released = || {
            let patience = Some(Instant::now() + RELEASE_PATIENCE);
            hal::poll_until(patience, || Ok(point.is_released() || point.queue.timeline.is_holding())).is_ok()
                && point.is_released()
        };
        let on_device = self.state.held.is_empty()
            && other.native_id == own.native_id
            && is_released()
            && (!self.queue.is_paced() || self.state.dispatcher.has_turn());
        // If the driver refuses the wait, the host can still keep the order.
        let is_waiting = on_device && self.state.dispatcher.wait_on_device(&point).is_ok();
        if !is_waiting && !point.poll() {
            let held = &mut self.state.held;
            if held.is_empty() {
                held.watch_first(self.queue, &point);
            }
            held.push(self.queue, next, Step::Wait { point });
        }
        outcome
    }

    pub fn mark_tail(&mut self) -> hal::Result<()> {
        if !self.state.held.is_empty() {
            self.state.held.push_mark(self.queue);
            return Ok(());
        }
        self.flush_batch()?;
        self.state.dispatcher.mark()
    }

    pub fn add_callback(&mut self, kind: CallbackKind, run: &mut Option<CallbackFn>) -> hal::Result<()> {
        self.state.held.check_room(2)?;
        self.mark_tail()?;
        self.queue.tenant.callbacks.admit()?;
        let after = self.queue.timeline.issued();
        let task = (kind == CallbackKind::HostTask).then_some(after + STRIDE);
        if let Some(number) = task {
            self.state.held.push(self.queue, number, Step::HostTask);
            self.queue.timeline.set_issued(number);
        }
        callbacks::add(self.queue, Callback { after, task, run: run.take() });
        Ok(())
    }

    pub fn release_ready(&mut self) {
        // The batch has kept its own error.
        let _ = self.flush_batch();
        self.release_held();
    }

    fn release_held(&mut self) {
        let State { dispatcher, held, batch, .. } = &mut *self.state;
        let before = self.queue.timeline.released();
        // A batch is empty while work is held.
        let is_all = held.release_ready(self.queue, dispatcher, self.queue.is_paced().then_some(batch));
        if is_all || self.queue.timeline.released() != before {
            self.queue.timeline.announce_release(!is_all);
        }
    }

    pub fn flush_batch(&mut self) -> hal::Result<()> {
        let State { dispatcher, batch, .. } = &mut *self.state;
        batch.cut(dispatcher, Count::CutsByWaits)
    }

    /// Gets the open batch out of the way of foreign work, which will follow the next command.
    pub fn expect_foreign_work(&mut self) {
        let (State { dispatcher, batch, .. }, next) = (&mut *self.state, self.queue.timeline.issued() + STRIDE);
        // The batch has kept its own error.
        let _ = batch.cut(dispatcher, Count::CutsByForeignWork);
        dispatcher.note_foreign_work_after(next);
        self.queue.exemption.extend_to(next);
    }

    pub fn forget_foreign_work(&mut self) {
        self.state.dispatcher.forget_foreign_work();
    }

    pub fn close_batch(&mut self) {
        let State { dispatcher, batch, .. } = &mut *self.state;
        // The context keeps the error, and `Stream::batch` reports it.
        let _ = batch.flush(dispatcher);
        batch.restart();
        self.queue.batch_owner.close();
    }

    pub fn recording(&mut self) -> Option<&mut Recording> {
        self.state.recording.as_deref_mut()
    }

    pub fn begin_recording(&mut self) -> hal::Result<()> {
        // SAFETY: the queue is new, so its stream is idle, and the lock excludes submissions.
        let recording = unsafe { Recording::begin(self.state.dispatcher.stream()?) }?;
        self.state.recording = Some(Box::new(recording));
        Ok(())
    }

    pub fn end_recording(&mut self) -> hal::Result<(Recording, Option<NativeGraph>)> {
        // Closed under the same lock, so that a stray handle can never run work on this stream.
        let stream = self.state.dispatcher.close();
        let (recording, stream) = self.state.recording.take().zip(stream).ok_or_else(closed)?;
        recording.end(&stream)
    }

    /// Refuses all later work, and returns what the caller should drop once it holds no lock.
    pub fn retire(&mut self) -> impl Sized + use<> {
        let State { dispatcher, held, batch, .. } = &mut *self.state;
        (std::mem::take(batch), std::mem::take(held), dispatcher.close())
    }
}

fn recording_has_ended() -> hal::Error {
    hal::Error::new(ErrorKind::InvalidArgument, "the stream's recording has ended")
}
