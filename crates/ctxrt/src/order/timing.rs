//! Device time, for the trace and the statistics.
//!
//! Each timed command runs between two timestamps, and one that follows a running command begins at that one's end.
//! Devices tell only the time between two timestamps, in single precision, so each start is measured from the end before
//! it, and the first is set to the host's clock. Nobody watches for their end: they are read with the stream's next timed
//! command, or when somebody asks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Count;
use super::timeline::Timeline;
use super::trace::Slice;
use crate::base::lock::{Mutex, rank};
use crate::base::threads::run_within;
use crate::native::Timer;

/// How long a reader waits for a worker's timers.
const WORKER_PATIENCE: Duration = Duration::from_secs(1);

/// One stream's timed commands.
#[derive(Default)]
pub struct Timings(Mutex<Option<Box<Unread>>, { rank::TRACK }>);

#[derive(Default)]
struct Unread {
    /// By rising number.
    commands: VecDeque<Timed>,
    last_end: Option<End>,
}

/// The end of the last command that was read.
struct End {
    timer: Timer,
    time: Instant,
}

pub struct Timed {
    /// That of its second timestamp.
    pub number: u64,
    pub submitted_at: Instant,
    /// `None` if it starts at the end of the command before it.
    pub start: Option<Timer>,
    pub end: Timer,
    /// `None` if the back end refused it. Its timers must be kept all the same.
    pub report: Option<Report>,
}

/// What to make of a command's times.
pub struct Report {
    pub before: Gap,
    /// Whether they count in the statistics.
    pub is_measured: bool,
    pub slice: Option<Slice>,
}

/// What the stream did between the last timed command and this one.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Gap {
    #[default]
    Idle,
    Wait,
    ForeignWork,
}

impl Timings {
    pub fn add(&self, timeline: &Arc<Timeline>, command: Timed) {
        let mut unread = self.0.lock();
        let unread = unread.get_or_insert_default();
        unread.commands.push_back(command);
        unread.read_ended(timeline);
    }

    /// Whether the last timed command ends with `number`, and has a timestamp there that is yet to be read.
    pub fn ends_with(&self, number: u64) -> bool {
        let unread = self.0.lock();
        let last = unread.as_ref().and_then(|unread| unread.commands.back());
        last.is_some_and(|last| last.number == number && last.report.is_some())
    }

    /// Reports the commands that are known to have ended, and returns whether some may be left.
    ///
    /// Its callers read every context's, so a stopped worker delays them once and briefly.
    pub fn read(&self, timeline: &Arc<Timeline>) -> bool {
        if self.0.try_lock().is_some_and(|unread| unread.as_ref().is_none_or(|unread| unread.commands.is_empty())) {
            return false;
        }
        let in_worker = timeline.stream().ok().filter(|stream| stream.native.hal.calls().is_some());
        let Some(native) = in_worker.map(|stream| stream.native.clone()) else { return self.read_here(timeline) };
        if native.overdue_timings.lock().strong_count() > 0 {
            return true;
        }
        let (timeline, reading) = (timeline.clone(), Arc::new(()));
        let watched = Arc::downgrade(&reading);
        let read = move || {
            let _reading = reading;
            timeline.timings.read_here(&timeline)
        };
        run_within(native.id, WORKER_PATIENCE, read).unwrap_or_else(|| {
            *native.overdue_timings.lock() = watched;
            true
        })
    }

    fn read_here(&self, timeline: &Timeline) -> bool {
        self.0.lock().as_mut().is_some_and(|unread| {
            unread.read_unless_destroyed(timeline);
            !unread.commands.is_empty()
        })
    }

    /// For a stream that is idle or has faulted. Its timers would keep the native context.
    pub fn close(&self, timeline: &Timeline) {
        let unread = self.0.lock().take();
        unread.into_iter().for_each(|mut unread| unread.read_unless_destroyed(timeline));
    }
}

impl Unread {
    /// Timers go with their driver context, which other code may have reset since they were used.
    fn read_unless_destroyed(&mut self, timeline: &Timeline) {
        if self.commands.front().is_some_and(|command| !command.end.native.hal.is_destroyed()) {
            self.read_ended(timeline);
        }
    }

    fn read_ended(&mut self, timeline: &Timeline) {
        while self.commands.front().is_some_and(|command| timeline.has_ended(command.number))
            && let Some(command) = self.commands.pop_front()
        {
            self.read(timeline, command);
        }
    }

    fn read(&mut self, timeline: &Timeline, command: Timed) {
        let Some(Report { before, is_measured, slice }) = command.report else { return };
        let last_end = self.last_end.take();
        let began = command.start.as_ref().or(last_end.as_ref().map(|end| &end.timer));
        let duration = began.map_or(Duration::ZERO, |began| elapsed(began, &command.end));
        let last_end = last_end.filter(|_| slice.is_some() || before == Gap::ForeignWork);
        let gap = (last_end.as_ref().zip(command.start.as_ref()))
            .map_or(Duration::ZERO, |(end, start)| elapsed(&end.timer, start));
        let free_at = last_end.map_or(command.submitted_at, |end| end.time);
        // Nothing starts before it was submitted, which also takes out the drift between the two clocks.
        let start = (free_at + gap).max(command.submitted_at);
        if is_measured {
            let foreign = if before == Gap::ForeignWork { gap } else { Duration::ZERO };
            timeline.counters.add_time(Count::DeviceNanoseconds, foreign + duration);
        }
        if let Some(slice) = slice {
            match before {
                Gap::Idle => {}
                Gap::Wait => slice.add_gap("wait", "wait for another stream", free_at.max(command.submitted_at)..start),
                Gap::ForeignWork => slice.add_gap("foreign", "foreign work", start - gap..start),
            }
            slice.add(start..start + duration);
        }
        self.last_end = Some(End { timer: command.end, time: start + duration });
    }
}

fn elapsed(from: &Timer, to: &Timer) -> Duration {
    // SAFETY: both timers are alive, of this native context, and have ended.
    unsafe { to.native.hal.elapsed(from.id, to.id) }.unwrap_or_default()
}
