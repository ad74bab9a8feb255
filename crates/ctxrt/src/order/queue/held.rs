//! Work that waits on the host: behind a host task, behind a transfer whose pieces are still to come, behind work that
//! the device cannot be told to wait for, for room in the back end's queue, or, under fair scheduling, for
//! the stream's earlier work to end.
//!
//! The driver's own ways to wait for the host stall other streams or can deadlock. Once one entry is held, all that
//! follow are, so the stream stays in order.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Queue;
use super::batch::Batch;
use super::dispatcher::Dispatcher;
use super::pacer::needs_pacing;
use crate::hal::{self, Command, ErrorKind, OwnedCommand};
use crate::order::sending::SendingGate;
use crate::order::{Code, Point, Points, trace};

const MAX_HELD: usize = 65_536;
/// Past this many entries that only fair scheduling holds, the stream counts as flooded.
const MAX_PACED: usize = 1024;
/// The most held launches that go as one graph.
const LONGEST_RUN: usize = 256;

/// By rising number.
#[derive(Default)]
pub struct HeldWork {
    entries: VecDeque<Entry>,
    /// The id of the queue, and the number, at whose end a watcher will look at the first entry again.
    watched: Option<(u64, u64)>,
    /// Whether fair scheduling holds the first entry.
    is_paced: bool,
    /// The last number of a run whose graph the driver refused. Its launches go singly, with no new attempt for each.
    refused_until: u64,
}

pub struct Entry {
    /// The first number that cannot be released before this entry is.
    pub number: u64,
    pub step: Step,
}

pub enum Step {
    /// A wait for another queue's work.
    Wait {
        point: Point,
    },
    HostTask,
    Command {
        command: OwnedCommand,
        kernel: Option<Box<str>>,
        /// Of a launch's module, if a graph may stand in for it.
        serial: Option<u64>,
    },
    Mark,
    Reserved(Box<Reserved>),
}

/// The place of a transfer, whose thread adds its pieces over time.
pub struct Reserved {
    /// Those that came before it was first in line.
    pieces: HeldWork,
    /// What its thread may wait for before it adds the next.
    awaited: Points,
    is_complete: bool,
}

impl Step {
    pub(super) fn command(command: &Command<'_>, code: Option<Code<'_>>) -> Self {
        let kernel = code.filter(|_| trace::enabled()).map(|code| code.name.into());
        Self::Command { command: command.into(), kernel, serial: code.map(|code| code.serial) }
    }

    pub(super) fn reserved(awaited: Points) -> Self {
        Self::Reserved(Box::new(Reserved { pieces: HeldWork::default(), awaited, is_complete: false }))
    }
}

impl Reserved {
    /// The work on other queues that it cannot end before.
    pub fn needs(&self) -> impl Iterator<Item = Point> {
        let waits = self.pieces.entries.iter().filter_map(|entry| match &entry.step {
            Step::Wait { point } => Some(point),
            _ => None,
        });
        waits.chain(self.awaited.iter().filter(|_| !self.is_complete)).cloned()
    }
}

impl HeldWork {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn first(&self) -> Option<&Entry> {
        self.entries.front()
    }

    /// The entries that `number` needs and `earlier` does not.
    pub fn steps_needed_for(&self, earlier: u64, number: u64) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.count_up_to(earlier)..self.count_up_to(number))
    }

    fn count_up_to(&self, number: u64) -> usize {
        self.entries.partition_point(|entry| entry.number <= number)
    }

    #[inline]
    pub(super) fn check_room(&self, commands: usize) -> hal::Result<()> {
        if !self.is_empty() && self.entries.len() + commands > MAX_HELD {
            let message =
                format!("the stream already holds {MAX_HELD} operations behind a host task or another context");
            return Err(hal::Error::new(ErrorKind::LimitExceeded, message).with_remedy("synchronize it first"));
        }
        Ok(())
    }

    /// Adds an entry. Somebody must call `release_ready` once the first can go: see `watch_first`.
    pub(super) fn push(&mut self, queue: &Queue, number: u64, step: Step) {
        if let Step::Wait { point } = &step {
            point.queue.timeline.note_awaited(point.number);
        }
        queue.timeline.start_holding();
        self.entries.push_back(Entry { number, step });
    }

    pub(super) fn push_mark(&mut self, queue: &Queue) {
        if let Some(last) = self.entries.back().filter(|last| !matches!(last.step, Step::Mark)) {
            self.push(queue, last.number, Step::Mark);
        }
    }

    /// Has the held work looked at again once `point` has ended.
    pub(super) fn watch_first(&mut self, queue: &Arc<Queue>, point: &Point) {
        self.watch(queue, point, Queue::release_ready);
    }

    /// Like `watch_first`, for a first entry that fair scheduling holds until the stream is idle.
    pub(super) fn pace(&mut self, queue: &Arc<Queue>) {
        self.is_paced = true;
        self.watch(queue, &queue.point(queue.timeline.released()), Queue::release_after_burst);
    }

    fn watch(&mut self, queue: &Arc<Queue>, point: &Point, release: fn(&Arc<Queue>)) {
        let awaited = (point.queue.id, point.number);
        if self.watched.replace(awaited) != Some(awaited) {
            let queue = queue.clone();
            point.queue.watch(point.number, Box::new(move || queue.in_background(release)));
        }
    }

    pub(super) fn is_paced(&self) -> bool {
        self.is_paced
    }

    /// If fair scheduling holds too much: the number that must be released before the stream takes another command.
    pub(super) fn flooded_until(&self) -> Option<u64> {
        self.first().filter(|_| self.is_paced && self.entries.len() >= MAX_PACED).map(|first| first.number)
    }

    /// Where the next piece of the reservation `number` has to wait, or `None` if nothing is ahead of it.
    pub(super) fn line_for_piece(&mut self, number: u64) -> Option<&mut Self> {
        let is_first = self.first().is_some_and(|first| first.number == number);
        self.pieces_of(number).filter(|pieces| !is_first || !pieces.is_empty())
    }

    pub(super) fn pieces_of(&mut self, number: u64) -> Option<&mut Self> {
        self.reserved(number).map(|reserved| &mut reserved.pieces)
    }

    pub(super) fn complete(&mut self, number: u64) {
        self.reserved(number).into_iter().for_each(|reserved| reserved.is_complete = true);
    }

    fn reserved(&mut self, number: u64) -> Option<&mut Reserved> {
        // Only marks can share its number, and they come behind it.
        let index = self.count_up_to(number - 1);
        match &mut self.entries.get_mut(index)?.step {
            Step::Reserved(reserved) => Some(reserved),
            _ => None,
        }
    }

    /// Hands the back end the entries that need wait no longer, and returns whether that was all of them.
    ///
    /// `batch` is given, empty, if fair scheduling applies.
    pub(super) fn release_ready(
        &mut self,
        queue: &Arc<Queue>,
        dispatcher: &mut Dispatcher,
        mut batch: Option<&mut Batch>,
    ) -> bool {
        self.is_paced = false;
        while let Some(Entry { number, step }) = self.entries.front_mut() {
            let next_wanted = queue.timeline.next_wanted();
            let outcome = match step {
                Step::Wait { point } if may_pass(queue, dispatcher, point, batch.is_some()) => Ok(()),
                Step::Wait { point } => {
                    let point = point.clone();
                    self.watch_first(queue, &point);
                    return false;
                }
                Step::HostTask if !queue.callbacks.has_finished_task(*number) => return false,
                Step::HostTask => dispatcher.release_late(*number, &Command::Nothing, None),
                Step::Command { command, kernel, .. } => {
                    if let Some(awaited) = dispatcher.flooded_until() {
                        self.watch_first(queue, &queue.point(awaited));
                        return false;
                    }
                    let command = command.as_command();
                    match batch.as_deref_mut().filter(|_| needs_pacing(&command)) {
                        None => dispatcher.release_late(*number, &command, kernel.as_deref()),
                        Some(_) if !dispatcher.admits(&command) => {
                            self.pace(queue);
                            return false;
                        }
                        Some(batch) => {
                            self.release_run(&queue.tenant.device.fairness.sending, dispatcher, batch, next_wanted)
                        }
                    }
                }
                Step::Mark => dispatcher.mark(),
                Step::Reserved(reserved) => {
                    if !(reserved.pieces.release_ready(queue, dispatcher, None) && reserved.is_complete) {
                        return false;
                    }
                    Ok(())
                }
            };
            self.entries.pop_front();
            self.watched = None;
            // The call that queued it has long returned, and later work would use results that never came.
            if let Err(error) = outcome {
                queue.tenant.lost_work.latch(error);
            }
        }
        true
    }

    /// Releases the first entry, a command, in one graph with the launches that follow it. Leaves one entry in their place.
    fn release_run(
        &mut self,
        gate: &SendingGate,
        dispatcher: &mut Dispatcher,
        batch: &mut Batch,
        next_wanted: Option<u64>,
    ) -> hal::Result<()> {
        // What somebody waits for must be seen to end before later work does.
        let last_wanted = Some(dispatcher.timeline.wanted()).filter(|&wanted| !dispatcher.timeline.is_released(wanted));
        let wanted = next_wanted.into_iter().chain(last_wanted).min();
        // Gathered only once, since a trace that starts meanwhile changes what a graph can hold.
        let mut run = Vec::new();
        for (number, serial, launch) in self.entries.iter().map_while(|entry| entry.as_launch(dispatcher)) {
            run.push((number, serial, launch));
            let is_wanted = wanted.is_some_and(|wanted| wanted <= number);
            if is_wanted || number <= self.refused_until || run.len() == LONGEST_RUN {
                break;
            }
        }
        let length = run.len();
        if length > 1 {
            run.into_iter().for_each(|(number, serial, launch)| batch.push(number, serial, None, &launch));
            if batch.flush_held(dispatcher, gate) {
                self.entries.drain(1..length);
                dispatcher.note_run(length);
                return Ok(());
            }
            // Sent all at once, its launches would block a work queue without a turn.
            self.refused_until = self.entries[length - 1].number;
        }
        if length > 0 {
            dispatcher.note_run(1);
        }
        match self.first() {
            Some(Entry { number, step: Step::Command { command, kernel, .. } }) => {
                let command = command.as_command();
                // A copy can keep its thread in the driver for as long as it takes.
                let is_copy = matches!(command, Command::Copy { .. } | Command::Write { .. });
                let _pass = (!is_copy).then(|| gate.enter());
                dispatcher.release_late(*number, &command, kernel.as_deref())
            }
            _ => Ok(()),
        }
    }
}

impl Entry {
    /// Its number, its module's serial and its launch, if it is one that a graph can hold.
    fn as_launch(&self, dispatcher: &Dispatcher) -> Option<(u64, u64, hal::Launch<'_>)> {
        let Step::Command { command, serial: Some(serial), .. } = &self.step else { return None };
        let Command::Launch(launch) = command.as_command() else { return None };
        Batch::can_hold(dispatcher, &launch).then_some((self.number, *serial, launch))
    }
}

/// Whether work behind `point` can go to the back end now, if need be with a wait on the device.
fn may_pass(queue: &Queue, dispatcher: &mut Dispatcher, point: &Point, is_paced: bool) -> bool {
    let other = &point.queue.tenant;
    if point.has_ended() {
        return true;
    }
    if let Err(fault) = other.fault.check() {
        let message = format!("the stream waited for context {:?}, which failed: {fault}", other.name);
        queue.callbacks.unreported.keep(queue.timeline.released() + 1, hal::Error::new(fault.kind(), message));
        return true;
    }
    other.native_id == queue.tenant.native_id
        && point.is_released()
        && (!is_paced || dispatcher.has_turn())
        && dispatcher.wait_on_device(point).is_ok()
}
