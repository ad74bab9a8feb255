//! Putting commands between [timestamps](crate::order::timing).

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::hal::{self, Command};
use crate::native::Native;
use crate::order::Tenant;
use crate::order::timeline::{STRIDE, Timeline};
use crate::order::timing::{Gap, Report, Timed};
use crate::order::trace::{self, Track};

pub struct Stopwatch {
    queue_id: u64,
    track: Option<Track>,
    gap: Gap,
    /// The number of the command that foreign work follows.
    foreign_after: Option<u64>,
    /// The last number that a timestamp or a timed command has taken.
    used_up: u64,
}

/// A command that is being timed.
pub struct Lap(Timed);

/// Whether the tenant's commands are timed now.
#[inline(always)]
pub fn is_timed(tenant: &Tenant) -> bool {
    trace::enabled() || tenant.measures_device_time.load(Ordering::Relaxed)
}

impl Stopwatch {
    pub fn new(queue_id: u64) -> Self {
        Self { queue_id, track: None, gap: Gap::Idle, foreign_after: None, used_up: 0 }
    }

    pub fn note_wait(&mut self) {
        self.gap = Gap::Wait;
    }

    pub fn note_foreign_work_after(&mut self, number: u64) {
        self.foreign_after = Some(number);
    }

    pub fn forget_foreign_work(&mut self) {
        self.foreign_after = None;
    }

    /// Gets ready to time `command`, which takes `number - 1`, behind any timestamp, which takes `number - 2`.
    ///
    /// `None` if the command is to go plainly. What cannot be timed is left out, and changes no result.
    #[inline(never)]
    pub fn begin(
        &mut self,
        tenant: &Tenant,
        timeline: &Arc<Timeline>,
        native: &Arc<Native>,
        number: u64,
        command: &Command<'_>,
        name: Option<&str>,
    ) -> Option<Box<Lap>> {
        let is_new_track = Track::follow_trace(&mut self.track, tenant, self.queue_id, timeline);
        // If timing was off for the command that ended the foreign work, nothing tells how long that took.
        if self.foreign_after.take_if(|after| *after < number).is_some() && self.used_up + 1 + STRIDE == number {
            self.gap = Gap::ForeignWork;
        }
        // An empty command is timed only to set a new track's clock, or to bound a gap.
        let is_worth_it = !matches!(command, Command::Nothing)
            || is_new_track
            || self.gap != Gap::Idle
            || self.foreign_after == Some(number);
        // A graph that was refused has used up the numbers before its first launch.
        if !is_worth_it || number - 2 <= self.used_up {
            return None;
        }
        // A worker's progress is known only late, and foreign work not at all.
        let is_plain = self.gap == Gap::Idle && native.hal.calls().is_none() && !timeline.has_met_foreign_code();
        // Only a device with work queues is known to be slowed by timestamps.
        let may_do_without = is_plain && self.track.is_none() && native.capabilities.work_queues > 0;
        if may_do_without && timeline.host_clock.takes(timeline, number, Instant::now()) {
            return None;
        }
        timeline.host_clock.interrupt(timeline);
        let follows_on = is_plain && !is_new_track && has_timestamp_ahead(timeline);
        let (start, end) = (if follows_on { None } else { Some(native.timer().ok()?) }, native.timer().ok()?);
        self.used_up = number - 1;
        let report = Some(Report {
            before: std::mem::take(&mut self.gap),
            is_measured: tenant.measures_device_time.load(Ordering::Relaxed),
            slice: self.track.as_ref().map(|track| track.slice(command, name)),
        });
        Some(Box::new(Lap(Timed { number, submitted_at: Instant::now(), start, end, report })))
    }
}

/// Whether the stream's last command is a timestamp that the device has yet to reach, so that the next can start there.
fn has_timestamp_ahead(timeline: &Timeline) -> bool {
    !timeline.is_idle()
        && timeline.timings.ends_with(timeline.released())
        && timeline.poll().is_ok()
        && !timeline.is_idle()
}

impl Lap {
    /// Submits the first timestamp if it has one, and then the command.
    pub fn run(
        &mut self,
        command: &Command<'_>,
        submit: impl Fn(u64, &Command<'_>) -> hal::Result<()>,
    ) -> hal::Result<()> {
        let began =
            self.0.start.as_ref().map_or(Ok(()), |start| submit(self.0.number - 2, &Command::StartTimestamp(start.id)));
        let outcome = submit(self.0.number - 1, command);
        self.0.report.take_if(|_| began.is_err() || outcome.is_err());
        outcome
    }

    /// Submits the second timestamp, as `number`.
    pub fn finish(
        mut self,
        timeline: &Arc<Timeline>,
        number: u64,
        submit: impl Fn(u64, &Command<'_>) -> hal::Result<()>,
    ) {
        let ended = submit(number, &Command::Timestamp(self.0.end.id));
        self.0.report.take_if(|_| ended.is_err());
        timeline.timings.add(timeline, Timed { number, ..self.0 });
    }

    /// For a command that has failed, and whose number others will use.
    pub fn abandon(self, timeline: &Arc<Timeline>) {
        timeline.timings.add(timeline, self.0);
    }
}
