//! Device time by the host's clock, for a stream whose thread waits for each burst of work.
//!
//! On a busy GPU each timestamp costs such a loop about 2% of its rate. But the time from a burst's first command to the
//! end of the wait is nearly its device time. Once timestamps have shown that for a stream, most of its bursts go
//! without them. A burst that nobody waits for ends this, and the poller finds out how long that one took.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Count;
use super::poller::{self, Polled, Watcher};
use super::timeline::Timeline;
use crate::base::lock::{Mutex, rank};
use crate::base::protocol::Polling;

/// The two clocks agree if they differ by no more than this part. It is also the longest pause within a burst.
const TOLERANCE: u32 = 10;
const AGREEMENTS_FOR_TRUST: u32 = 8;
/// It varies, or a loop with the same period would always be checked at the same step.
const BURSTS_BETWEEN_CHECKS: Range<u32> = 8..25;
/// A shorter burst is mostly the wait's own delay, and a longer one hardly notices its timestamps.
const BURST_LENGTHS: Range<Duration> = Duration::from_micros(250)..Duration::from_millis(5);
/// How long the poller keeps a stream after its last burst began, so that it need not be woken for each.
const POLLED_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct HostClock(Mutex<State, { rank::TRACK }>);

#[derive(Default)]
struct State {
    check: Option<Check>,
    agreements: u32,
    /// How many more bursts go without timestamps.
    trusted_for: u32,
    /// The length of the last burst that was checked.
    expected: Duration,
    burst: Option<Burst>,
    polled_until: Option<Instant>,
}

/// A burst that both clocks measure.
struct Check {
    began: Instant,
    device_time_before: u64,
}

/// A burst with no timestamps.
struct Burst {
    began: Instant,
    last_number: u64,
    /// When it last got a command, or was found not to have ended.
    seen_running: Instant,
    /// Whether other work may follow it, so that the end of a wait is not its own.
    is_followed: bool,
}

impl HostClock {
    /// Whether it measures the command `number`, which is about to be released. If not, call `interrupt`.
    pub fn takes(&self, timeline: &Arc<Timeline>, number: u64, now: Instant) -> bool {
        let state = &mut *self.0.lock();
        state.settle(timeline, now);
        if let Some(burst) = &mut state.burst {
            // Idle time within a burst goes unseen, so its commands must come closely, and not without end.
            let is_close = now - burst.seen_running <= state.expected / TOLERANCE;
            let joins = is_close && !burst.is_followed && now - burst.began < state.expected;
            if joins {
                (burst.last_number, burst.seen_running) = (number, now);
            }
            return joins;
        }
        // Asked under the lock, so that `give_up` misses no burst.
        if !timeline.is_idle() || timeline.has_met_foreign_code() {
            return false;
        }
        if state.trusted_for == 0 {
            let check = Check { began: now, device_time_before: timeline.counters.get(Count::DeviceNanoseconds) };
            if state.check.replace(check).is_some() {
                state.distrust();
            }
            return false;
        }
        state.trusted_for -= 1;
        state.burst = Some(Burst { began: now, last_number: number, seen_running: now, is_followed: false });
        if state.polled_until.replace(now + POLLED_FOR).is_none() {
            poller::notify(Some(Arc::new(Overdue(Arc::downgrade(timeline)))));
        }
        true
    }

    /// Call it before anything that it does not measure. It may then want a mark.
    pub fn interrupt(&self, timeline: &Timeline) {
        if let Some(burst) = &mut self.0.lock().burst {
            burst.is_followed = true;
            timeline.want(burst.last_number);
        }
    }

    /// Counts any burst at once, since foreign code may begin a capture, which polling the stream would ruin.
    pub fn give_up(&self, timeline: &Timeline) {
        self.0.lock().count_by_estimate(timeline, Duration::MAX);
    }

    /// Call it for a wait that has lasted from `start` until `now`.
    pub fn note_wait(&self, timeline: &Arc<Timeline>, start: Instant, now: Instant) {
        if !timeline.is_idle() {
            return;
        }
        let mut state = self.0.lock();
        // A short wait may have found the work long ended.
        let has_blocked = now - start >= state.expected / TOLERANCE;
        let is_seen_to_end =
            |burst: &mut Burst| has_blocked && !burst.is_followed && timeline.has_ended(burst.last_number);
        if let Some(burst) = state.burst.take_if(is_seen_to_end) {
            timeline.counters.add_time(Count::DeviceNanoseconds, now - burst.began);
        }
        state.settle(timeline, now);
        let Some(check) = state.check.take() else { return };
        drop(state);

        let on_host = now - check.began;
        let agrees = BURST_LENGTHS.contains(&on_host) && {
            timeline.timings.read(timeline);
            let on_device = timeline.counters.get(Count::DeviceNanoseconds) - check.device_time_before;
            on_host.abs_diff(Duration::from_nanos(on_device)) <= on_host / TOLERANCE
        };
        let mut state = self.0.lock();
        if agrees { state.note_agreement(on_host) } else { state.distrust() }
    }

    /// Call it after polling the stream `now`.
    pub fn note_poll(&self, timeline: &Timeline, now: Instant) {
        self.0.lock().note_poll(timeline, now);
    }
}

impl State {
    fn note_poll(&mut self, timeline: &Timeline, now: Instant) {
        self.settle(timeline, now);
        self.burst.iter_mut().for_each(|burst| burst.seen_running = now);
    }

    /// Counts a burst that has ended unseen.
    fn settle(&mut self, timeline: &Timeline, now: Instant) {
        if let Some(burst) = &self.burst
            && (timeline.has_ended(burst.last_number) || timeline.has_faulted())
        {
            self.count_by_estimate(timeline, now - burst.began);
        }
    }

    fn count_by_estimate(&mut self, timeline: &Timeline, longest: Duration) {
        if let Some(Burst { began, seen_running, .. }) = self.burst.take() {
            timeline.counters.add_time(Count::DeviceNanoseconds, self.expected.max(seen_running - began).min(longest));
            self.distrust();
        }
    }

    fn note_agreement(&mut self, length: Duration) {
        (self.agreements, self.expected) = (self.agreements.saturating_add(1), length);
        if self.agreements >= AGREEMENTS_FOR_TRUST {
            self.trusted_for = BURSTS_BETWEEN_CHECKS.start + length.subsec_nanos() % BURSTS_BETWEEN_CHECKS.len() as u32;
        }
    }

    fn distrust(&mut self) {
        (self.agreements, self.trusted_for) = (0, 0);
    }
}

/// Polls a stream whose burst has outlasted what was expected.
struct Overdue(Weak<Timeline>);

impl Polled for Overdue {
    fn collect_due(&self, _: &mut Vec<Watcher>) -> Polling {
        let Some(timeline) = self.0.upgrade() else { return Polling::Off };
        let (mut state, now) = (timeline.host_clock.0.lock(), Instant::now());
        let Some(burst) = &state.burst else {
            state.polled_until.take_if(|until| *until < now);
            return if state.polled_until.is_some() { Polling::On } else { Polling::Off };
        };
        if now - burst.began > 2 * state.expected {
            // Under the lock, for `give_up`. A fault is latched, and ends the burst.
            let _ = timeline.observe();
            state.note_poll(&timeline, now);
        }
        Polling::On
    }

    fn resume_after_fault(&self) -> bool {
        false
    }
}

#[cfg(all(test, feature = "cpu"))]
mod tests;
