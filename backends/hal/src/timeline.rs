//! A stream's completion number, built from a driver's events.
//!
//! Submitting costs one atomic store. An event is recorded only for a mark, or when another stream must wait and no
//! mark covers the number. No lock is held across a driver call, since those can block on a full queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Result;

/// Marks are pruned each time this many more are pending, so that a stream nobody polls keeps few events.
const PRUNE_INTERVAL: usize = 64;

/// The calls that a timeline makes on its stream. Events are the driver's handles.
pub trait EventDriver {
    /// Makes an event that streams can wait on.
    fn create_event(&self) -> Result<u64>;
    /// Records an event on the stream, replacing its earlier record.
    fn record_event(&self, event: u64) -> Result<()>;
    /// Whether the event has been reached.
    fn event_ended(&self, event: u64) -> Result<bool>;
    /// Blocks until the event is reached.
    fn wait_event(&self, event: u64) -> Result<()>;
    /// Whether the stream is idle.
    fn stream_idle(&self) -> Result<bool>;
    /// Blocks until the work queued so far has ended.
    fn wait_stream(&self) -> Result<()>;
    /// Writes out what ended kernels have printed, for a driver that does so in its waits and not in its queries.
    fn flush_output(&self) -> Result<()> {
        Ok(())
    }
}

/// A recorded event. While a clone is in use, the event is not recorded again.
#[derive(Clone, Debug)]
struct Mark {
    number: u64,
    event: Arc<u64>,
}

#[derive(Debug, Default)]
struct Marks {
    /// By rising number.
    pending: VecDeque<Mark>,
    spare: Vec<Arc<u64>>,
}

/// The numbering of one stream.
#[derive(Debug, Default)]
pub struct EventTimeline {
    submitted: AtomicU64,
    ended: AtomicU64,
    /// The highest number that has had a mark.
    marked: AtomicU64,
    marks: Mutex<Marks>,
}

impl EventTimeline {
    /// Notes that the driver call for `number` has returned. Not for a captured command.
    #[inline]
    pub fn submitted(&self, number: u64) {
        self.submitted.store(number, Ordering::Release);
    }

    /// Whether all that was submitted is known to have ended.
    pub fn is_idle(&self) -> bool {
        self.ended.load(Ordering::Acquire) >= self.submitted.load(Ordering::Acquire)
    }

    /// Implements [`Context::mark`](crate::Context::mark).
    pub fn mark(&self, driver: &impl EventDriver) -> Result<()> {
        self.with_event(driver, self.submitted.load(Ordering::Acquire), |_| Ok(()))
    }

    /// Calls `wait` with the earliest event that covers `number`, unless that is known to have ended.
    pub fn with_event(
        &self,
        driver: &impl EventDriver,
        number: u64,
        wait: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if self.ended.load(Ordering::Acquire) >= number {
            return Ok(());
        }
        let mark = match self.covering(number) {
            Some(mark) => mark,
            None => self.record(driver)?,
        };
        wait(*mark.event)
    }

    /// Implements [`Context::poll`](crate::Context::poll).
    pub fn poll(&self, driver: &impl EventDriver) -> Result<u64> {
        let submitted = self.submitted.load(Ordering::Acquire);
        while self.ended.load(Ordering::Acquire) < submitted {
            match self.covering(self.ended.load(Ordering::Acquire) + 1) {
                Some(mark) if driver.event_ended(*mark.event)? => self.advance(mark.number),
                None if driver.stream_idle()? => self.advance(submitted),
                _ => break,
            };
        }
        Ok(self.ended.load(Ordering::Acquire))
    }

    /// Implements [`Context::wait`](crate::Context::wait).
    pub fn wait(&self, driver: &impl EventDriver, number: u64, deadline: Option<Instant>) -> Result<u64> {
        let submitted = self.submitted.load(Ordering::Acquire);
        if deadline.is_none() && number >= submitted {
            driver.wait_stream()?;
            return Ok(self.advance(submitted));
        }
        // A zero time-out is a query, which must not cost an event.
        let settled = deadline.is_some() && (self.poll(driver)? >= number || deadline <= Some(Instant::now()));
        let mut waited = false;
        if !settled {
            self.with_event(driver, number, |event| {
                waited = deadline.is_none() || poll_until(deadline, || driver.event_ended(event))?;
                if waited {
                    driver.wait_event(event)?;
                    self.advance(number);
                }
                Ok(())
            })?;
        }
        let ended = self.ended.load(Ordering::Acquire);
        if ended >= number && !waited {
            driver.flush_output()?;
        }
        Ok(ended)
    }

    /// Every event made so far, for the back end to destroy with the stream.
    pub fn take_events(&mut self) -> Vec<u64> {
        let Marks { pending, spare } = std::mem::take(self.marks.get_mut());
        pending.into_iter().map(|mark| mark.event).chain(spare).map(|event| *event).collect()
    }

    fn covering(&self, number: u64) -> Option<Mark> {
        let marks = self.marks.lock();
        marks.pending.get(marks.pending.partition_point(|mark| mark.number < number)).cloned()
    }

    fn record(&self, driver: &impl EventDriver) -> Result<Mark> {
        let (spare, pending) = {
            let mut marks = self.marks.lock();
            let unused = marks.spare.iter_mut().rposition(|event| Arc::get_mut(event).is_some());
            (unused.map(|index| marks.spare.swap_remove(index)), marks.pending.len())
        };
        let event = match spare {
            Some(event) => event,
            None => Arc::new(driver.create_event()?),
        };
        // Read first: the event then covers at least this number, whatever is submitted meanwhile.
        let mark = Mark { number: self.submitted.load(Ordering::Acquire), event };
        if let Err(error) = driver.record_event(*mark.event) {
            self.marks.lock().spare.push(mark.event);
            return Err(error);
        }
        {
            let mut marks = self.marks.lock();
            let index = marks.pending.partition_point(|other| other.number <= mark.number);
            marks.pending.insert(index, mark.clone());
            self.marked.fetch_max(mark.number, Ordering::Relaxed);
        }
        if pending % PRUNE_INTERVAL == PRUNE_INTERVAL - 1 {
            self.prune(driver)?;
        }
        Ok(mark)
    }

    /// Finds a recent mark that has ended, with a number of queries logarithmic in those pending.
    fn prune(&self, driver: &impl EventDriver) -> Result<()> {
        let mut back = PRUNE_INTERVAL / 8;
        loop {
            let candidate = self.marks.lock().pending.iter().nth_back(back).cloned();
            match candidate {
                Some(mark) if driver.event_ended(*mark.event)? => {
                    self.advance(mark.number);
                    return Ok(());
                }
                Some(_) => back *= 2,
                None => return Ok(()),
            }
        }
    }

    #[inline]
    fn advance(&self, number: u64) -> u64 {
        let before = self.ended.fetch_max(number, Ordering::AcqRel);
        let ended = before.max(number);
        // A mark that this misses in a race is recycled with the next one.
        if self.marked.load(Ordering::Relaxed) > before {
            self.recycle_marks(ended);
        }
        ended
    }

    fn recycle_marks(&self, ended: u64) {
        let mut marks = self.marks.lock();
        let passed = marks.pending.partition_point(|mark| mark.number <= ended);
        let Marks { pending, spare } = &mut *marks;
        spare.extend(pending.drain(..passed).map(|mark| mark.event));
    }
}

/// Asks `done` until it says yes or `deadline` passes, and returns its last answer.
///
/// Short waits spin. Longer ones sleep for a sixteenth of the time waited so far, and at most 2 ms.
pub fn poll_until(deadline: Option<Instant>, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    if done()? {
        return Ok(true);
    }
    let start = Instant::now();
    loop {
        let now = Instant::now();
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
        if left.is_zero() {
            return Ok(false);
        }
        match now - start {
            waited if waited < Duration::from_micros(200) => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 16).min(Duration::from_millis(2)).min(left)),
        }
        if done()? {
            return Ok(true);
        }
    }
}
