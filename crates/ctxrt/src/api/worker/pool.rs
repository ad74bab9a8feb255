//! A pool of workers that are started before they are needed.

use std::collections::VecDeque;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{REFILL_DELAY, Recipe, Worker};
use crate::base::deadline::{deadline_in, wait_until};
use crate::base::life;
use crate::base::lock::Mutex;
use crate::base::protocol::Signal;
use crate::order::Loans;
use crate::{Args, Device, Error, ErrorKind, Frozen, Pod, Result, hal};

const OPERATION: &str = "starting a worker";
/// The pause after a failed start. It doubles with each one in a row.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// After this many failed starts in a row, only `take` tries again.
const MAX_UNASKED_FAILURES: u32 = 4;
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(120);
/// Drivers start mostly one after another, so more would only take memory.
const STARTED_TOGETHER: usize = 4;
/// A stream takes a thread and a round trip to make, so a spare has some ready.
const READY_STREAMS: usize = 8;
/// Likewise for growable buffers, such as the KV caches of its first tenants.
const READY_GROWABLES: usize = 8;
/// More than the first buffers and ready pages of the spares that start together take.
const FIRST_PAGES_BYTES: usize = STARTED_TOGETHER * ((8 << 20) + READY_GROWABLES * (2 << 20));

/// The settings of a pool of workers. [`Device::workers`] makes one.
#[derive(Clone)]
#[must_use = "call `build` to start the pool"]
pub struct WorkersBuilder {
    device: Device,
    spares: usize,
    program: Option<PathBuf>,
    warm_up: Option<String>,
    preloaded: Vec<Arc<dyn Preloaded>>,
}

/// A [`Frozen`] of any element type.
trait Preloaded: Send + Sync {
    fn push_onto<'a>(&'a self, args: &mut Args<'a>);

    fn is_asleep(&self) -> bool;
}

impl<T: Pod + Send + Sync> Preloaded for Frozen<T> {
    fn push_onto<'a>(&'a self, args: &mut Args<'a>) {
        args.push(self);
    }

    fn is_asleep(&self) -> bool {
        self.context().is_asleep()
    }
}

/// A source of [`Worker`]s, which keeps some ready. Clones are the same pool, and dropping the last ends its spares.
///
/// ```standalone_crate
/// # use ctxrt::{Device, ErrorKind};
/// fn main() -> ctxrt::Result<()> {
///     ctxrt::serve_if_worker();
/// #   if !cfg!(target_os = "linux") { return Ok(()); }
///     let workers = Device::best()?.workers().spares(2).build()?;
///     let (first, second) = (workers.take()?, workers.take()?);
///     let (lost, steady) = (first.context().build()?, second.context().build()?);
///     first.abort()?;
///     assert_eq!(lost.health().unwrap_err().kind(), ErrorKind::Aborted);
///     steady.health()
/// }
/// ```
#[derive(Clone)]
pub struct Workers(Arc<Pool>);

struct Pool {
    settings: WorkersBuilder,
    recipe: Recipe,
    state: Mutex<State>,
    /// Notified when the refilling thread has finished a start.
    started: Signal,
}

struct State {
    ready: VecDeque<Worker>,
    /// Whether a thread is bringing `ready` back to its size.
    is_refilling: bool,
    start: Start,
    /// No spare starts before this.
    refill_at: Instant,
    failure: Option<Failure>,
}

/// What the refilling thread is doing.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    None,
    Unclaimed,
    /// A `take` waits for it.
    Claimed,
}

struct Failure {
    cause: hal::Error,
    in_a_row: u32,
    retry_at: Instant,
}

impl Device {
    /// Starts to build a pool of worker processes, which contain faults. See [`crate::serve_if_worker`].
    pub fn workers(&self) -> WorkersBuilder {
        WorkersBuilder { device: self.clone(), spares: 1, program: None, warm_up: None, preloaded: Vec::new() }
    }
}

impl WorkersBuilder {
    /// How many workers to keep ready; 1 by default. Each holds a driver context, which is hundreds of MiB on a GPU.
    pub fn spares(mut self, count: usize) -> Self {
        self.spares = count;
        self
    }

    /// A [function](crate::Functions) that each worker runs before it is ready, for up to two minutes.
    ///
    /// Its arguments are the [preloaded](Self::preload) memory, in order. Its context is closed afterwards. The modules
    /// and libraries that it has loaded stay loaded.
    pub fn warm_up(mut self, function: impl Into<String>) -> Self {
        self.warm_up = Some(function.into());
        self
    }

    /// Frozen memory that each worker maps before it is ready, instead of at first use. The pool keeps it alive.
    ///
    /// While it is asleep, only a warm-up function wakes it for that.
    pub fn preload<T: Pod + Send + Sync>(mut self, frozen: &Frozen<T>) -> Self {
        self.preloaded.push(Arc::new(frozen.clone()));
        self
    }

    /// The program that the workers run, which has the functions. By default it is this program.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.program = Some(path.into());
        self
    }

    /// Starts the spares, and returns once they are ready.
    pub fn build(self) -> Result<Workers> {
        let recipe = Recipe::new(&self.device, self.program.clone(), hal::Settings::default());
        let ready = life::check().and_then(|()| self.start_spares(&recipe));
        let ready = ready.map_err(|cause| Error::new(OPERATION, None, cause))?;
        let state = State { ready, is_refilling: false, start: Start::None, refill_at: Instant::now(), failure: None };
        Ok(Workers(Arc::new(Pool { settings: self, recipe, state: Mutex::new(state), started: Signal::default() })))
    }

    fn start_spares(&self, recipe: &Recipe) -> hal::Result<VecDeque<Worker>> {
        let mut ready = VecDeque::new();
        while ready.len() < self.spares {
            let others = (self.spares - ready.len()).min(STARTED_TOGETHER) - 1;
            std::thread::scope(|scope| {
                // One that gets no thread is started in the next round.
                let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, || self.start(recipe)).ok();
                let threads: Vec<_> = (0..others).filter_map(spawn).collect();
                let mut started = vec![self.start(recipe)];
                started.extend(threads.into_iter().filter_map(|thread| thread.join().ok()));
                started.into_iter().try_for_each(|worker| worker.map(|worker| ready.push_back(worker)))
            })?;
        }
        Ok(ready)
    }

    fn start(&self, recipe: &Recipe) -> hal::Result<Worker> {
        let worker = Worker::start(&self.device, recipe)?;
        self.prepare(&worker).map_err(Error::into_cause)?;
        Ok(worker)
    }

    /// Pays the costs of first use.
    fn prepare(&self, worker: &Worker) -> Result<()> {
        worker.set_deadline(deadline_in(WARM_UP_TIMEOUT))?;
        let context = worker.context().name("warm-up").build()?;
        let stream = context.default_stream();
        // A worker takes nothing of a budget, so a full one must neither fail it nor evict anybody for it.
        if self.device.memory().has_room_for(FIRST_PAGES_BYTES) {
            stream.download(&stream.upload(&[0u8])?)?;
            // Only a real driver is slow to map. One that has no pages, or none to spare, does without.
            if worker.native().capabilities.suballocation {
                let _ = (0..READY_GROWABLES).try_for_each(|_| worker.native().prepare_growable());
            }
        }
        let mut args = Args::new();
        // Mapping memory would wake its maker.
        let is_wanted = |frozen: &&Arc<dyn Preloaded>| self.warm_up.is_some() || !frozen.is_asleep();
        self.preloaded.iter().filter(is_wanted).for_each(|frozen| frozen.push_onto(&mut args));
        context.call(OPERATION, || {
            args.uses.iter().try_for_each(|used| used.region.check_user(context.tenant()))?;
            Loans::take(&stream.queue, &args.uses).map(drop)
        })?;
        if let Some(function) = &self.warm_up {
            stream
                .call(function, &args)
                .and_then(|_| context.synchronize())
                .map_err(|error| warm_up_failure(function, error, worker))?;
        }
        let streams = (0..READY_STREAMS).map(|_| context.create_stream()).collect::<Result<Vec<_>>>()?;
        context.close()?;
        drop(streams);
        worker.set_deadline(None)
    }
}

fn warm_up_failure(function: &str, error: Error, worker: &Worker) -> Error {
    let cause = error.into_cause();
    let message = match cause.kind() {
        // A function can return that kind too.
        ErrorKind::Aborted if worker.native().is_lost() => {
            format!("the warm-up function {function:?} did not end in {WARM_UP_TIMEOUT:?}")
        }
        _ => format!("the warm-up function {function:?} did not succeed: {}", cause.message()),
    };
    Error::new(OPERATION, None, cause.with_message(message).with_remedy("mend the warm-up function"))
}

impl Workers {
    /// Gives a spare, and has another started in the background. With none ready, it waits for a worker to start.
    ///
    /// After a start has failed, this gives that error for a while instead of trying again: 100 ms at first, and twice as
    /// long after each further failure, up to 10 s.
    pub fn take(&self) -> Result<Worker> {
        let taken = life::check().and_then(|()| self.0.take());
        self.0.refill_soon();
        taken.map_err(|cause| Error::new(OPERATION, None, cause))
    }

    /// How many spares are ready now.
    pub fn ready(&self) -> usize {
        if life::forked() {
            0
        } else {
            self.0.state.lock().ready.iter().filter(|spare| !spare.native().is_lost()).count()
        }
    }
}

impl Pool {
    fn take(&self) -> hal::Result<Worker> {
        loop {
            let mut state = self.state.lock();
            if let Some(spare) = state.ready.pop_front() {
                drop(state);
                if spare.native().is_lost() {
                    continue;
                }
                return Ok(spare);
            }
            if state.start != Start::Unclaimed {
                state.admit_start()?;
                drop(state);
                let started = self.settings.start(&self.recipe);
                self.state.lock().note(&started);
                return started;
            }
            state.start = Start::Claimed;
            drop(state);
            wait_until(&self.started, None, || Ok(self.state.lock().start != Start::Claimed))?;
        }
    }

    fn refill_soon(self: &Arc<Self>) {
        if life::forked() {
            return;
        }
        let mut state = self.state.lock();
        if !state.is_refilling && self.lacks_spares(&state) {
            state.refill_at = Instant::now() + REFILL_DELAY;
            let pool = Arc::downgrade(self);
            state.is_refilling =
                std::thread::Builder::new().name("ctxrt-spare".into()).spawn(move || refill(&pool)).is_ok();
        }
    }

    fn lacks_spares(&self, state: &State) -> bool {
        state.ready.len() < self.settings.spares
            && state.failure.as_ref().is_none_or(|failure| failure.in_a_row < MAX_UNASKED_FAILURES)
    }

    /// Starts a spare if one is due. Returns how long to pause before the next step, if there is to be one.
    fn refill_step(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        state.is_refilling = self.lacks_spares(&state) && !life::exiting();
        if !state.is_refilling {
            return None;
        }
        let due = state.failure.as_ref().map_or(state.refill_at, |failure| failure.retry_at);
        if let Some(pause) = due.checked_duration_since(Instant::now()) {
            return Some(pause);
        }
        state.start = Start::Unclaimed;
        drop(state);
        let started = self.settings.start(&self.recipe);
        let mut state = self.state.lock();
        state.note(&started);
        state.ready.extend(started);
        if std::mem::replace(&mut state.start, Start::None) == Start::Claimed {
            state.refill_at = Instant::now() + REFILL_DELAY;
        }
        drop(state);
        self.started.notify();
        Some(Duration::ZERO)
    }
}

/// Holds the pool only while it works, so that dropping the pool ends the spares.
fn refill(pool: &Weak<Pool>) {
    while let Some(pause) = pool.upgrade().and_then(|pool| pool.refill_step()) {
        std::thread::sleep(pause);
    }
}

impl State {
    /// Fails while the pool backs off. Then it admits one start, and goes on backing off until that has succeeded.
    fn admit_start(&mut self) -> hal::Result<()> {
        let Some(failure) = &mut self.failure else { return Ok(()) };
        let Some(left) = failure.retry_at.checked_duration_since(Instant::now()) else {
            failure.retry_at = Instant::now() + backoff(failure.in_a_row);
            return Ok(());
        };
        let (message, count) = (failure.cause.message(), failure.in_a_row);
        let message =
            format!("{message} (failed starts in a row: {count}; the next try is in {} ms)", left.as_millis());
        Err(failure.cause.clone().with_message(message))
    }

    fn note(&mut self, started: &hal::Result<Worker>) {
        let in_a_row = self.failure.as_ref().map_or(0, |failure| failure.in_a_row).saturating_add(1);
        let retry_at = Instant::now() + backoff(in_a_row);
        self.failure = started.as_ref().err().map(|cause| Failure { cause: cause.clone(), in_a_row, retry_at });
    }
}

fn backoff(failures: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures - 1)).min(LONGEST_BACKOFF)
}

impl fmt::Debug for WorkersBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkersBuilder")
            .field("device", &self.device)
            .field("spares", &self.spares)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").field("device", &self.0.settings.device).field("ready", &self.ready()).finish()
    }
}
