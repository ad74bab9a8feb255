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
use crate::base::lock::Mutex;
use crate::base::protocol::Polling;

/// The two clocks agree if they differ by no more than this part.
const TOLERANCE: u32 = 10;
const AGREEMENTS_FOR_TRUST: u32 = 8;
const BURSTS_BETWEEN_CHECKS: u32 = 15;
/// A shorter burst is mostly the wait's own delay, and a longer one hardly notices its timestamps.
const BURST_LENGTHS: Range<Duration> = Duration::from_micros(100)..Duration::from_millis(5);
/// A shorter wait may have found the work long ended.
const SHORTEST_BLOCK: Duration = Duration::from_micros(20);
/// How long the poller keeps a stream after its last burst began, so that it need not be woken for each.
const POLLED_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct HostClock(Mutex<State>);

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
    /// When it was last known not to have ended.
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
            // Idle time within a burst goes unseen, so it must not grow without end.
            let joins = !burst.is_followed && now - burst.began < state.expected;
            burst.last_number = if joins { number } else { burst.last_number };
            return joins;
        }
        if !timeline.is_idle() {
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

    /// Call it for a wait that has lasted from `start` until `now`.
    pub fn note_wait(&self, timeline: &Arc<Timeline>, start: Instant, now: Instant) {
        if !timeline.is_idle() {
            return;
        }
        let mut state = self.0.lock();
        let is_seen_to_end = |burst: &mut Burst| {
            timeline.has_ended(burst.last_number) && !burst.is_followed && now - start >= SHORTEST_BLOCK
        };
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
        let mut state = self.0.lock();
        state.settle(timeline, now);
        state.burst.iter_mut().for_each(|burst| burst.seen_running = now);
    }
}

impl State {
    /// Counts a burst that has ended unseen, as long as expected if that can be.
    fn settle(&mut self, timeline: &Timeline, now: Instant) {
        let is_over = |burst: &mut Burst| timeline.has_ended(burst.last_number) || timeline.has_faulted();
        if let Some(Burst { began, seen_running, .. }) = self.burst.take_if(is_over) {
            let length = self.expected.max(seen_running - began).min(now - began);
            timeline.counters.add_time(Count::DeviceNanoseconds, length);
            self.distrust();
        }
    }

    fn note_agreement(&mut self, length: Duration) {
        (self.agreements, self.expected) = (self.agreements.saturating_add(1), length);
        if self.agreements >= AGREEMENTS_FOR_TRUST {
            self.trusted_for = BURSTS_BETWEEN_CHECKS;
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
        let is_overdue = now - burst.began > 2 * state.expected;
        drop(state);
        if is_overdue {
            // A fault is latched, and ends the burst.
            let _ = timeline.observe();
            timeline.host_clock.note_poll(&timeline, now);
        }
        Polling::On
    }

    fn resume_after_fault(&self) -> bool {
        false
    }
}

#[cfg(all(test, feature = "cpu"))]
mod tests;
