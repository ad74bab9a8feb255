//! The machinery behind a stream.
//!
//! Every command gets a number. It is *issued* when the call that queues it takes that number, *released* when the
//! back end has it, and has *ended* when the device is done. The first two coincide unless the command is held on the
//! host (`held`) or collected in a batch (`batch`).
//!
//! Lock order: a queue's `state`, then buffers' trackers by address. No thread holds two queues' states. A full driver
//! queue blocks the holder of `state`, so `Drop` and the poller take it only once the queue is idle.

mod batch;
mod held;
mod lane;
mod ordering;
mod recording;
mod submit;
mod wait;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

pub use lane::{Lanes, callback_tenant, in_callback};
pub use recording::Recording;
pub use submit::Work;
pub use wait::Waiting;

use crate::background::{self, poller};
use crate::context::Tenant;
use crate::memory::Region;
use crate::native::RawStream;
use crate::protocol::Progress;
use crate::{error, hal, life, trace, unique_id};

/// The step between two commands' numbers. The gaps number the timestamps of a trace.
const STRIDE: u64 = 3;

/// A driver that fails this many queries in a row is taken for lost, so that waits end.
const MAX_FAILED_POLLS: u32 = 8;

/// Runs on the poller, so it must not block or run user code.
type Watcher = Box<dyn FnOnce() + Send>;

/// Aligned so that threads with a stream each share no cache line.
#[repr(align(128))]
pub struct Queue {
    pub id: u64,
    pub tenant: Arc<Tenant>,
    state: Mutex<State>,
    /// A second handle, for those who must not wait for `state`.
    raw: Mutex<Option<Arc<RawStream>>>,
    issued: AtomicU64,
    released: AtomicU64,
    progress: Progress<Watcher>,
    /// The highest number that somebody needs to see end, even if the stream never falls idle.
    wanted: AtomicU64,
    /// The highest number that another queue has held its work for.
    awaited: AtomicU64,
    /// A recent number that the back end has waited for, which flushes `printf`.
    flushed: AtomicU64,
    failed_polls: AtomicU32,
    /// The thread that has a batch open, or 0.
    batch_owner: AtomicUsize,
    /// Foreign code may queue work at any time, so an up-to-date number does not prove the stream idle.
    exposed: AtomicBool,
    lane: lane::Lane,
}

struct State {
    /// `None` once the queue is retired.
    raw: Option<Arc<RawStream>>,
    marked: u64,
    /// Recent waits, as (queue, number), in the slot of the queue's id. Forgetting one costs a needless wait.
    waited: [(u64, u64); 16],
    /// The buffers of the last command that other contexts use too.
    shared_regions: SmallVec<[usize; 4]>,
    /// Tokens of modules that outlive this queue's work. Each is weak, and only keeps its address from being reused.
    kept_modules: Vec<Weak<Region>>,
    held: VecDeque<held::Held>,
    batch: batch::Batch,
    recording: Option<Box<Recording>>,
    track: Option<trace::Track>,
}

/// A position in a queue.
#[derive(Clone)]
pub struct Point {
    pub queue: Arc<Queue>,
    pub number: u64,
}

pub type Points = SmallVec<[Point; 2]>;

impl Point {
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.queue.has_ended(self.number)
    }

    /// Like `has_ended`, but asks the back end. A fault counts as no.
    pub fn poll(&self) -> bool {
        self.has_ended() || {
            self.queue.wanted.fetch_max(self.number, Ordering::Relaxed);
            self.queue.poll().is_ok() && self.has_ended()
        }
    }
}

/// Runs `then`, under the rules of a [`Watcher`], once each point has ended or its context has faulted.
pub fn after(mut points: Points, then: impl FnOnce() + Send + 'static) {
    points.retain(|point| !point.has_ended() && point.queue.tenant.fault.check().is_ok());
    match points.pop() {
        Some(point) => point.queue.watch(point.number, Box::new(|| after(points, then))),
        None => then(),
    }
}

impl Queue {
    pub fn new(tenant: &Arc<Tenant>, raw: RawStream) -> hal::Result<Arc<Self>> {
        let (id, start) = (unique_id(), raw.last_number.load(Ordering::Relaxed));
        let raw = Some(Arc::new(raw));
        let queue = Arc::new(Self {
            id,
            tenant: tenant.clone(),
            state: Mutex::new(State {
                raw: raw.clone(),
                marked: start,
                waited: Default::default(),
                shared_regions: SmallVec::new(),
                kept_modules: Vec::new(),
                held: VecDeque::new(),
                batch: Default::default(),
                recording: None,
                track: trace::Track::new(tenant, id),
            }),
            raw: Mutex::new(raw),
            issued: start.into(),
            released: start.into(),
            progress: Progress::new(start),
            wanted: start.into(),
            awaited: start.into(),
            flushed: start.into(),
            failed_polls: 0.into(),
            batch_owner: 0.into(),
            exposed: false.into(),
            lane: Default::default(),
        });
        tenant.add_queue(&queue)?;
        if trace::enabled() {
            // Sets the track's clock while nothing can delay the stream.
            let _ = queue.submit(Work::nothing(&[]));
        }
        Ok(queue)
    }

    #[inline]
    pub fn has_ended(&self, number: u64) -> bool {
        self.progress.has_ended(number)
    }

    fn is_released(&self, number: u64) -> bool {
        self.released.load(Ordering::Acquire) >= number
    }

    /// The last command issued.
    pub fn last(self: &Arc<Self>) -> Point {
        Point { queue: self.clone(), number: self.issued.load(Ordering::Acquire) }
    }

    /// The last command that another queue has held its work for.
    pub fn last_awaited(self: &Arc<Self>) -> Point {
        Point { queue: self.clone(), number: self.awaited.load(Ordering::Relaxed) }
    }

    /// A point behind everything queued so far, by foreign code too.
    pub fn tail(self: &Arc<Self>) -> hal::Result<Point> {
        // A queue that has retired meanwhile has covered that work itself.
        if self.exposed.load(Ordering::Relaxed)
            && let Err(error) = self.submit(Work::nothing(&[]))
            && self.state.lock().raw.is_some()
        {
            return Err(error);
        }
        Ok(self.last())
    }

    pub fn expose(&self) {
        self.exposed.store(true, Ordering::Relaxed);
    }

    pub fn raw(&self) -> hal::Result<Arc<RawStream>> {
        self.raw.lock().clone().ok_or_else(error::closed)
    }

    /// Asks the back end how far the stream has come.
    pub fn poll(&self) -> hal::Result<()> {
        // A retired queue has nothing left to report.
        let Ok(raw) = self.raw() else { return self.tenant.first_fault() };
        // SAFETY: `raw` keeps the stream alive.
        self.progress.advance(unsafe { raw.native.hal.poll(raw.id) }?);
        Ok(())
    }

    /// Runs `watcher` on the poller once `number` has ended or the context has faulted.
    pub fn watch(self: &Arc<Self>, number: u64, watcher: Watcher) {
        self.wanted.fetch_max(number, Ordering::Relaxed);
        if !self.is_released(number) && self.batch_owner.load(Ordering::Acquire) != 0 {
            self.release_soon();
        }
        poller::stir(self.progress.watch(number, watcher).then(|| self.clone()));
    }

    /// The poller's step. Returns whether watchers remain.
    pub fn collect_due(&self, due: &mut Vec<Watcher>) -> bool {
        match self.poll() {
            Ok(()) => self.failed_polls.store(0, Ordering::Relaxed),
            Err(error) if self.failed_polls.fetch_add(1, Ordering::Relaxed) >= MAX_FAILED_POLLS => {
                self.tenant.fault.latch(error);
            }
            Err(_) => {}
        }
        self.progress.take_due(self.tenant.fault.check().is_err(), due)
    }

    /// Gives the native stream back once its work has ended. Nothing may be issued after this.
    pub fn retire(self: &Arc<Self>) {
        if life::forked() {
            return;
        }
        let queue = self.clone();
        if self.exposed.swap(false, Ordering::Relaxed) {
            // Covering foreign work takes a command, and that can block.
            return background::RELEASERS.spawn(move || {
                if let Some(_pass) = life::background_pass() {
                    let _ = queue.submit(Work::nothing(&[]));
                    queue.retire();
                }
            });
        }
        let last = self.last();
        last.poll();
        after([last].into_iter().collect(), move || queue.retire_now());
    }

    /// Gives back the native stream of a queue that is idle or has faulted.
    pub fn retire_now(&self) {
        let (raw, leftovers) = {
            let mut state = self.state.lock();
            (state.raw.take(), (std::mem::take(&mut state.batch), std::mem::take(&mut state.held), state.track.take()))
        };
        drop(leftovers);
        let second = self.raw.lock().take();
        // Through the second handle, since a recording gives up the first on its own.
        if let Some(raw) = &second {
            raw.last_number.store(self.released.load(Ordering::Acquire), Ordering::Relaxed);
        }
        drop((second, raw));
        self.tenant.remove_queue(self.id);
    }
}
