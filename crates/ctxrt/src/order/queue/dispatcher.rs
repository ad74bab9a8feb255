//! The part of a queue that talks to the back end: commands, marks and waits on the device.

use std::sync::Arc;

use super::pacer::Pacer;
use super::stopwatch::{self, Lap, Stopwatch};
use super::window::Window;
use crate::base::error::closed;
use crate::base::rarely;
use crate::hal::{self, Command};
use crate::native::RawStream;
use crate::order::timeline::Timeline;
use crate::order::{Count, Point, Tenant};

/// Its owner has the stream to itself, as the back end demands of whoever queues work.
pub struct Dispatcher {
    /// `None` once the queue takes no more work.
    stream: Option<Arc<RawStream>>,
    pub timeline: Arc<Timeline>,
    tenant: Arc<Tenant>,
    /// The last number that has a mark.
    marked: u64,
    window: Window,
    pacer: Pacer,
    stopwatch: Stopwatch,
}

impl Dispatcher {
    pub fn new(queue_id: u64, tenant: &Arc<Tenant>, timeline: &Arc<Timeline>, stream: Arc<RawStream>) -> Self {
        Self {
            window: Window::new(stream.native.capabilities.queue_depth),
            pacer: Pacer::new(stream.priority),
            stream: Some(stream),
            timeline: timeline.clone(),
            tenant: tenant.clone(),
            marked: timeline.released(),
            stopwatch: Stopwatch::new(queue_id),
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.stream.is_some()
    }

    #[inline]
    pub fn stream(&self) -> hal::Result<&Arc<RawStream>> {
        self.stream.as_ref().ok_or_else(closed)
    }

    /// Refuses all later work, and returns what the caller should drop once it holds no lock.
    pub fn close(&mut self) -> Option<Arc<RawStream>> {
        self.stream.take()
    }

    #[inline(always)]
    fn is_timed(&self) -> bool {
        stopwatch::is_timed(&self.tenant)
    }

    /// Tells the stopwatch that the next command follows a wait for another stream.
    pub fn note_wait(&mut self) {
        if self.is_timed() {
            self.stopwatch.note_wait();
            self.timeline.host_clock.interrupt(&self.timeline);
        }
    }

    pub fn note_foreign_work_after(&mut self, number: u64) {
        if self.is_timed() {
            self.stopwatch.note_foreign_work_after(number);
        }
    }

    pub fn forget_foreign_work(&mut self) {
        self.stopwatch.forget_foreign_work();
    }

    /// See [`Pacer::has_turn`].
    pub fn has_turn(&mut self) -> bool {
        self.pacer.has_turn(&self.tenant, &self.timeline)
    }

    /// See [`Pacer::admits`].
    pub fn admits(&mut self, command: &Command<'_>) -> bool {
        self.pacer.admits(&self.tenant, &self.timeline, command)
    }

    /// See [`Pacer::note_run`].
    pub fn note_run(&mut self, launches: usize) {
        self.pacer.note_run(launches);
    }

    /// Whether the next command surely finds room.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.window.due().is_none()
    }

    /// If the stream is flooded: the number that must end before it takes another command.
    pub fn flooded_until(&mut self) -> Option<u64> {
        let awaited = self.window.due()?;
        // After a failure the next command reports it, or the poller does.
        if !self.timeline.has_ended(awaited) && self.timeline.poll().is_ok() && !self.timeline.has_ended(awaited) {
            return Some(awaited);
        }
        // Without the mark, a wait for this checkpoint lasts until a later one.
        let _ = self.mark();
        self.window.checkpoint(self.timeline.released());
        None
    }

    /// Releases one graph in place of the launches with these `numbers`. If this fails, those are still unused.
    pub fn release_as_graph(&mut self, numbers: &[u64], graph: hal::GraphId) -> hal::Result<()> {
        let (Some(&first), Some(&last), command) = (numbers.first(), numbers.last(), Command::Graph(graph)) else {
            return Ok(());
        };
        self.before_command();
        let lap = self.begin_lap(first, &command, Some("batch"));
        let submit = |number, command: &Command<'_>| self.submit(number, command);
        match lap {
            None => {
                submit(first - 1, &command)?;
                // It fails only after a fault, which every wait reports.
                let _ = submit(last, &Command::Nothing);
            }
            Some(mut lap) => match lap.run(&command, submit) {
                Ok(()) => lap.finish(&self.timeline, last, submit),
                Err(error) => {
                    lap.abandon(&self.timeline);
                    return Err(error);
                }
            },
        }
        self.timeline.counters.add(Count::Launches, numbers.len() as u64);
        self.timeline.set_released(last);
        Ok(())
    }

    /// Releases a command whose caller is still there to hear of a failure.
    #[inline(always)]
    pub fn release(&mut self, number: u64, command: &Command<'_>, kernel: Option<&str>) -> hal::Result<()> {
        let outcome = self.hand_over(number, command, kernel);
        self.timeline.set_released(number);
        outcome
    }

    /// Releases a command whose call has already returned `Ok`. Its failure is kept before it counts as released.
    pub fn release_late(&mut self, number: u64, command: &Command<'_>, kernel: Option<&str>) -> hal::Result<()> {
        let outcome = self.hand_over(number, command, kernel).map_err(|error| self.tenant.lost_work.latch(error));
        self.timeline.set_released(number);
        outcome
    }

    /// Makes the end of everything released so far visible on its own.
    pub fn mark(&mut self) -> hal::Result<()> {
        let released = self.timeline.released();
        if let Some(stream) = &self.stream
            && released > self.marked
            && !self.timeline.has_ended(released)
        {
            // SAFETY: `stream` keeps the id alive.
            unsafe { stream.native.hal.mark(stream.id) }?;
        }
        self.marked = released;
        Ok(())
    }

    /// Has the device hold back later commands until `point`, which is released and of the same native context.
    pub fn wait_on_device(&mut self, point: &Point) -> hal::Result<()> {
        // Work that was held has had its note taken by an earlier command.
        self.note_wait();
        // Behind the wait, a mark would tell of the earlier work only once the other stream's has ended.
        self.mark_if_wanted();
        let stream = self.stream()?;
        // A retired queue has ended.
        let Ok(other) = point.queue.raw() else { return Ok(()) };
        // SAFETY: both streams are alive and of one native context, and `&mut self` excludes other submissions.
        unsafe { stream.native.hal.wait_on_device(stream.id, other.id, point.number) }
    }

    #[inline(always)]
    fn hand_over(&mut self, number: u64, command: &Command<'_>, kernel: Option<&str>) -> hal::Result<()> {
        self.before_command();
        match self.begin_lap(number, command, kernel) {
            None => self.submit(number, command),
            Some(lap) => self.submit_timed(*lap, number, command),
        }?;
        self.timeline.counters.add_command(command);
        Ok(())
    }

    #[inline(always)]
    fn mark_if_wanted(&mut self) {
        if self.timeline.wanted() > self.marked {
            rarely();
            // Only a help to watchers, and the next command tries again.
            let _ = self.mark();
        }
    }

    #[inline(always)]
    fn before_command(&mut self) {
        self.mark_if_wanted();
        // A program that waits for its work now and then needs no checkpoint.
        if self.timeline.is_idle() {
            self.window.restart();
        }
        self.window.count(1);
    }

    #[inline(always)]
    fn begin_lap(&mut self, number: u64, command: &Command<'_>, name: Option<&str>) -> Option<Box<Lap>> {
        if !self.is_timed() {
            return None;
        }
        rarely();
        // For its two timestamps.
        self.window.count(2);
        let lap =
            self.stopwatch.begin(&self.tenant, &self.timeline, &self.stream.as_ref()?.native, number, command, name);
        self.mark_if_wanted();
        lap
    }

    #[cold]
    fn submit_timed(&self, mut lap: Lap, number: u64, command: &Command<'_>) -> hal::Result<()> {
        let submit = |number, command: &Command<'_>| self.submit(number, command);
        let outcome = lap.run(command, submit);
        lap.finish(&self.timeline, number, submit);
        outcome
    }

    /// Only for a method that has `&mut self`.
    #[inline(always)]
    fn submit(&self, number: u64, command: &Command<'_>) -> hal::Result<()> {
        let stream = self.stream()?;
        // SAFETY: the caller's `&mut self` excludes other submissions, and the trackers keep what the command names alive.
        unsafe { stream.native.hal.submit(stream.id, number, command) }
    }
}
