use super::*;
use crate::order::fixture::{Fixture, run_to};
use crate::order::{OwnedQueue, Point};

const MS: Duration = Duration::from_millis(1);

/// A stream whose time is made up. That lies ahead, so the poller finds nothing overdue.
struct Loop {
    queue: OwnedQueue,
    now: Instant,
}

impl Loop {
    fn new() -> Self {
        Self { queue: Fixture::new().queue(), now: Instant::now() + Duration::from_secs(3600) }
    }

    fn trusted() -> Self {
        let mut stream = Self::new();
        assert_eq!(stream.by_host(AGREEMENTS_FOR_TRUST, MS, MS), 0);
        stream
    }

    fn timeline(&self) -> &Arc<Timeline> {
        &self.queue.0.timeline
    }

    fn counted(&self) -> Duration {
        Duration::from_nanos(self.timeline().counters.get(Count::DeviceNanoseconds))
    }

    /// The next command, and whether the host's clock takes it.
    fn begin(&self) -> (Point, bool) {
        let point = self.queue.0.point(self.timeline().issued() + 1);
        let is_taken = self.timeline().host_clock.takes(self.timeline(), point.number, self.now);
        (point, is_taken)
    }

    fn wait(&mut self, point: &Point, time: Duration) {
        run_to(point);
        self.timeline().host_clock.note_wait(self.timeline(), self.now, self.now + time);
        self.now += time;
    }

    fn poll_after(&mut self, time: Duration) {
        self.now += time;
        self.timeline().host_clock.note_poll(self.timeline(), self.now);
    }

    /// Runs bursts and waits for each. Returns how many had no timestamps.
    fn by_host(&mut self, bursts: u32, on_device: Duration, on_host: Duration) -> u32 {
        let mut run = || {
            let (point, is_taken) = self.begin();
            if !is_taken {
                self.timeline().counters.add_time(Count::DeviceNanoseconds, on_device);
            }
            self.wait(&point, on_host);
            u32::from(is_taken)
        };
        (0..bursts).map(|_| run()).sum()
    }
}

#[test]
fn a_stream_whose_clocks_agree_is_checked_at_varying_intervals() {
    let (mut stream, longer) = (Loop::trusted(), MS + Duration::from_nanos(1));
    assert_eq!(stream.by_host(18, longer, longer), 17);
    assert_eq!(stream.by_host(19, MS, MS), 18);
    assert_eq!(stream.by_host(1, 300 * MS, 300 * MS), 1);
    assert_eq!(stream.counted(), 18 * longer + 327 * MS);
}

#[test]
fn other_streams_keep_their_timestamps() {
    for (on_device, on_host) in [(MS, MS * 6 / 5), (MS * 6 / 5, MS), (MS / 20, MS / 20), (6 * MS, 6 * MS)] {
        let mut stream = Loop::new();
        assert_eq!(stream.by_host(40, on_device, on_host), 0);
        assert_eq!(stream.counted(), 40 * on_device);
    }
}

#[test]
fn a_failed_check_ends_the_trust() {
    let mut stream = Loop::trusted();
    assert_eq!(stream.by_host(40, MS, 2 * MS), 17);
}

#[test]
fn a_burst_that_nobody_waits_for_counts_while_it_is_seen_to_run() {
    for (seen_running, counts) in [(Duration::ZERO, MS), (50 * MS, 50 * MS)] {
        let mut stream = Loop::trusted();
        let (before, (point, is_taken)) = (stream.counted(), stream.begin());
        assert!(is_taken);
        stream.poll_after(seen_running);
        stream.now += 900 * MS;
        stream.wait(&point, Duration::from_micros(1));
        assert_eq!(stream.counted() - before, counts);
        assert_eq!(stream.by_host(AGREEMENTS_FOR_TRUST, MS, MS), 0);
    }
}

#[test]
fn late_or_unmeasured_work_is_no_part_of_a_burst() {
    let late = |stream: &mut Loop| stream.now += MS / 5;
    let unmeasured = |stream: &mut Loop| stream.queue.0.stop_measuring();
    for interruption in [late as fn(&mut Loop), unmeasured] {
        let mut stream = Loop::trusted();
        let (before, (point, _)) = (stream.counted(), stream.begin());
        assert!(stream.begin().1);
        interruption(&mut stream);
        assert!(!stream.begin().1);
        stream.timeline().host_clock.interrupt(stream.timeline());
        stream.wait(&point, 700 * MS);
        assert_eq!(stream.counted() - before, MS);
    }
}

#[test]
fn foreign_code_ends_a_burst_at_once_and_for_good() {
    let mut stream = Loop::trusted();
    let (before, (point, _)) = (stream.counted(), stream.begin());
    stream.queue.0.meet_foreign_code();
    assert!(stream.timeline().host_clock.0.lock().burst.is_none(), "the poller could ruin a capture");
    stream.wait(&point, 700 * MS);
    assert_eq!(stream.counted() - before, MS);
    assert_eq!(stream.by_host(40, MS, MS), 0);
}
