//! A stream's callbacks, which run one at a time and in order on the callback pool.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::held::Held;
use super::{Point, Queue, STRIDE};
use crate::background::{CALLBACKS, contain};
use crate::error::fail;
use crate::{Context, ErrorKind, Result, hal, life, trace};

/// The bounds of one context, so that it cannot take the whole pool or the host's memory.
const MAX_RUNNING: usize = 32;
const MAX_PENDING: usize = 65_536;

/// How long a callback's own thread watches for the work before it, until it leaves that to the poller.
const VIGIL: Duration = Duration::from_micros(30);

thread_local! {
    static RUNNING: RefCell<Option<Arc<Queue>>> = const { RefCell::new(None) };
}

type Run = Box<dyn FnOnce(Result<()>) + Send>;

struct Callback {
    context: Context,
    /// The work that it follows.
    after: u64,
    /// Its own number, if it is a host task.
    task: Option<u64>,
    run: Option<Run>,
}

#[derive(Default)]
pub struct Lane {
    /// The callbacks that are due (the first may be ahead of its work), and whether a thread has been asked to run them.
    due: Mutex<(VecDeque<Callback>, bool)>,
    /// Callbacks that have been added and have not begun to run.
    waiting: AtomicUsize,
    last_finished_task: AtomicU64,
    /// What the running callback waits for, each under the id of its wait.
    pub(super) waiting_for: Mutex<Vec<(u64, Point)>>,
    /// An error for the first wait that covers its number.
    unreported: Mutex<Option<(u64, hal::Error)>>,
    has_unreported: AtomicBool,
}

/// The lanes of one context.
#[derive(Default)]
pub struct Lanes {
    pending: AtomicUsize,
    /// How many threads serve them, and the lanes that wait for one.
    turns: Mutex<(usize, VecDeque<Arc<Queue>>)>,
}

/// The queue whose callback this thread is running.
pub(super) fn running() -> Option<Arc<Queue>> {
    RUNNING.try_with(|running| running.borrow().clone()).ok().flatten()
}

pub fn in_callback() -> bool {
    running().is_some()
}

/// The id of the context whose callback this thread is running.
pub fn callback_tenant() -> Option<u64> {
    running().map(|queue| queue.tenant.id)
}

impl Lanes {
    pub fn are_idle(&self) -> bool {
        self.pending.load(Ordering::Acquire) == 0
    }
}

impl Lane {
    pub(super) fn has_finished_task(&self, number: u64) -> bool {
        self.last_finished_task.load(Ordering::Acquire) >= number
    }

    pub(super) fn report_once(&self, number: u64, error: hal::Error) {
        let mut unreported = self.unreported.lock();
        unreported.get_or_insert((number, error));
        self.has_unreported.store(true, Ordering::Release);
    }

    #[inline]
    pub(super) fn take_report(&self, up_to: u64) -> hal::Result<()> {
        if self.has_unreported.load(Ordering::Acquire) { self.take_unreported(up_to) } else { Ok(()) }
    }

    #[cold]
    fn take_unreported(&self, up_to: u64) -> hal::Result<()> {
        let mut unreported = self.unreported.lock();
        let report = unreported.take_if(|(number, _)| *number <= up_to);
        self.has_unreported.store(unreported.is_some(), Ordering::Release);
        report.map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl Queue {
    /// Queues a callback, which is taken only on success. One that `holds` is a host task: later work waits for it to return.
    pub fn add_callback(self: &Arc<Self>, context: &Context, holds: bool, run: &mut Option<Run>) -> hal::Result<()> {
        let mut state = self.state.lock();
        self.check_room(&state, 2)?;
        self.mark_tail(&mut state)?;
        if self.tenant.lanes.pending.fetch_add(1, Ordering::Relaxed) >= MAX_PENDING {
            self.tenant.lanes.pending.fetch_sub(1, Ordering::Relaxed);
            return fail(ErrorKind::LimitExceeded, format!("the context already has {MAX_PENDING} callbacks pending"));
        }
        let after = self.issued.load(Ordering::Relaxed);
        let task = holds.then_some(after + STRIDE);
        if let Some(number) = task {
            state.held.push_back(Held::Task(number));
            self.issued.store(number, Ordering::Release);
        }
        let (queue, callback) = (self.clone(), Callback { context: context.clone(), after, task, run: run.take() });
        // Handing over from the poller takes a good part of a short kernel's time, so the first in line goes ahead.
        if self.lane.waiting.fetch_add(1, Ordering::AcqRel) == 0 && self.is_released(after) {
            queue.make_due(callback);
        } else {
            self.watch(after, Box::new(move || queue.make_due(callback)));
        }
        Ok(())
    }

    fn make_due(self: Arc<Self>, callback: Callback) {
        {
            let mut due = self.lane.due.lock();
            due.0.push_back(callback);
            if std::mem::replace(&mut due.1, true) {
                return;
            }
        }
        self.ask_for_turn();
    }

    fn ask_for_turn(self: Arc<Self>) {
        let tenant = self.tenant.clone();
        let mut turns = tenant.lanes.turns.lock();
        if turns.0 == MAX_RUNNING {
            return turns.1.push_back(self);
        }
        turns.0 += 1;
        drop(turns);
        CALLBACKS.spawn(move || self.serve_lanes());
    }

    /// Runs callbacks of this context, a lane at a time in turn, until none is due.
    fn serve_lanes(self: Arc<Self>) {
        let (tenant, mut queue) = (self.tenant.clone(), self);
        while !life::exiting() {
            let more = queue.take_turn();
            let mut turns = tenant.lanes.turns.lock();
            turns.1.extend(more.then_some(queue));
            let Some(next) = turns.1.pop_front() else { return turns.0 -= 1 };
            queue = next;
        }
    }

    /// Runs the first callback, and returns whether the lane needs another turn now.
    fn take_turn(self: &Arc<Self>) -> bool {
        let callback = self.lane.due.lock().0.pop_front();
        if let Some(callback) = callback {
            if !self.ends_soon(callback.after) {
                // The lane stays taken, so later callbacks line up behind this one.
                let (queue, after) = (self.clone(), callback.after);
                self.lane.due.lock().0.push_front(callback);
                self.watch(after, Box::new(|| queue.ask_for_turn()));
                return false;
            }
            self.lane.waiting.fetch_sub(1, Ordering::AcqRel);
            self.run_callback(callback);
        }
        let mut due = self.lane.due.lock();
        due.1 = !due.0.is_empty();
        due.1
    }

    /// Whether the work up to `number` ends, or the context faults, within the vigil.
    fn ends_soon(&self, number: u64) -> bool {
        let is_over = || self.has_ended(number) || self.tenant.fault.check().is_err();
        if !is_over()
            && let Some(_pass) = life::background_pass()
        {
            let end = Instant::now() + VIGIL;
            while self.poll().is_ok() && !is_over() && Instant::now() < end {}
        }
        is_over()
    }

    fn run_callback(self: &Arc<Self>, Callback { context, after, task, run }: Callback) {
        let name = if task.is_some() { "host task" } else { "callback" };
        let outcome = self.outcome(after).map_err(|cause| context.error("the work before a callback", cause));
        RUNNING.set(Some(self.clone()));
        let returned = {
            let _span = trace::Span::start(self, name);
            let _scope = context.enter_regardless();
            run.is_none_or(|run| contain(|| run(outcome)))
        };
        RUNNING.set(None);
        self.lane.waiting_for.lock().clear();
        if let Some(number) = task {
            if !returned {
                self.lane.report_once(number, hal::Error::new(ErrorKind::Panicked, "a host task panicked"));
            }
            self.lane.last_finished_task.store(number, Ordering::Release);
            if let Some(_pass) = life::background_pass() {
                self.release_ready();
            }
        }
        self.tenant.lanes.pending.fetch_sub(1, Ordering::Release);
    }
}
