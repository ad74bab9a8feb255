//! What the contexts of one device know of each other's memory, and how one gets some from the others.
//!
//! One caller at a time has the *turn* to trim caches and put contexts to sleep. While it has, its own context cannot be
//! evicted, so it gets what it has freed. Whoever waits for the turn is parked, and so can be evicted. That is why two
//! contexts that do not fit together take turns, and neither evict each other for ever nor wait for each other.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Arena;
use super::limit::{PATIENCE, given_up};
use super::sleep::{OpenCopier, PAUSE};
use super::worker::WorkerMemory;
use crate::base::deadline::{Deadline, at_most};
use crate::base::error::fail;
use crate::base::lock::{Mutex, rank};
use crate::base::protocol::Gate;
use crate::base::threads::{CLEANERS, await_clean_up_for, run_within};
use crate::hal::{self, ErrorKind};
use crate::native::{Ledger, Native};
use crate::order::Points;

/// How long a round waits for memory that is on its way back to the driver, before it evicts anybody.
const CLEAN_UP_TIME: Duration = Duration::from_millis(100);
/// After this long, a caller goes ahead without the turn.
const LONGEST_TURN: Duration = Duration::from_secs(2);
const BETWEEN_ROUNDS: Duration = Duration::from_millis(1);
/// A round reads the figures while other threads sleep, wake and free, so one that finds no hope may be wrong.
const HOPELESS_ROUNDS: u32 = 2;
/// An eviction that is slower than a second and this rate is left to itself: its worker may be stopped.
const SLOWEST_BYTES_A_SECOND: f64 = 256e6;

pub struct DeviceMemory {
    /// `usize::MAX` where the driver does not tell.
    total: usize,
    pub ledger: Arc<Ledger>,
    pub(super) open_copier: OpenCopier,
    /// By their tenants' ids.
    arenas: Mutex<HashMap<u64, Weak<Arena>>>,
    /// It keeps spare memory even while no context lives in it.
    primary: Mutex<Option<Arc<Native>>>,
    /// They keep spare memory too, and that of functions.
    workers: Mutex<Vec<Arc<WorkerMemory>>>,
    /// Cloned for memory that will come back, and that no open context tells of.
    returns: Arc<()>,
    turn: Mutex<(), { rank::RECLAIM }>,
}

/// A call that needs memory.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub arena: &'a Arc<Arena>,
    /// Where the call is counted. `None` for a function in a worker, which keeps its context from sleeping.
    pub gate: Option<&'a Gate>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Pinned or managed memory, for which nobody is evicted.
    Host,
    /// About so many bytes on the device, beside what waking the requester takes.
    Device(usize),
    /// What the driver needs for itself.
    Unknown,
}

fn is_full<T>(outcome: &hal::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

impl DeviceMemory {
    /// `total` is 0 where the driver does not tell.
    pub fn new(total: usize, open_copier: OpenCopier) -> Arc<Self> {
        let (total, (arenas, primary, workers, returns, turn)) =
            (if total == 0 { usize::MAX } else { total }, Default::default());
        Arc::new(Self { total, ledger: Ledger::new(), open_copier, arenas, primary, workers, returns, turn })
    }

    pub fn set_primary(&self, native: &Arc<Native>) {
        // Dropped outside the lock.
        let _earlier = self.primary.lock().replace(native.clone());
    }

    /// The primary context, unless other code has reset it.
    pub fn primary(&self) -> Option<Arc<Native>> {
        let primary = self.primary.lock().clone();
        primary.filter(|primary| !primary.hal.is_destroyed())
    }

    /// Has the memory in a worker's native context counted from now on.
    pub fn add_worker(self: &Arc<Self>, native: &Arc<Native>) {
        let (new, mut workers) = (WorkerMemory::serve(self, native), self.workers.lock());
        let ended: Vec<_> = workers.extract_if(.., |worker| worker.native.strong_count() == 0).collect();
        workers.extend(new);
        drop(workers);
        drop(ended);
    }

    pub(super) fn add(&self, arena: &Arc<Arena>) {
        self.arenas.lock().insert(arena.tenant.id, Arc::downgrade(arena));
    }

    pub(super) fn remove(&self, tenant_id: u64) {
        self.arenas.lock().remove(&tenant_id);
    }

    pub(super) fn arena(&self, tenant_id: u64) -> Option<Arc<Arena>> {
        self.arenas.lock().get(&tenant_id)?.upgrade()
    }

    fn arenas(&self) -> Vec<Arc<Arena>> {
        self.arenas.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// The last work so far of each stream in this native context.
    pub fn work_in(&self, native_id: u64) -> Points {
        let arenas = self.arenas().into_iter().filter(|arena| arena.tenant.native_id == native_id);
        arenas.flat_map(|arena| arena.tenant.queues()).map(|queue| queue.last()).collect()
    }

    /// The native context of each open context, with repeats, and the primary one.
    pub fn natives(&self) -> Vec<Arc<Native>> {
        self.arenas().iter().filter_map(|arena| arena.native().ok()).chain(self.primary()).collect()
    }

    /// The most that the contexts can ever hold together.
    pub fn capacity(&self) -> usize {
        self.total.min(self.ledger.budget())
    }

    /// While the result lives, whoever finds the device full waits for what a closed or dropped context still holds.
    pub fn begin_return(&self) -> Arc<()> {
        self.returns.clone()
    }

    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.ledger.used().saturating_add(bytes) <= self.capacity()
    }

    /// Sets the budget, unless what is held cannot be brought within it.
    pub fn set_budget(&self, bytes: usize) -> hal::Result<()> {
        let before = self.ledger.replace_budget(bytes);
        let check = || match self.ledger.used() {
            used if used > bytes => fail(
                ErrorKind::OutOfMemory,
                format!(
                    "contexts that cannot be evicted keep the device's use at {used} bytes, past the budget of {bytes}"
                ),
            ),
            _ => Ok(()),
        };
        self.reclaiming(None, Need::Device(0), None, check).inspect_err(|_| _ = self.ledger.replace_budget(before))
    }

    /// Runs a driver call that needs memory of its own, for no context yet, so that idle memory cannot fail it.
    pub fn with_room<T>(&self, attempt: impl FnMut() -> hal::Result<T>) -> hal::Result<T> {
        self.reclaiming(None, Need::Unknown, None, attempt)
    }

    /// Runs `attempt`, and again with more and more memory taken back from the contexts while it is `OutOfMemory`.
    #[inline]
    pub(super) fn reclaiming<T>(
        &self,
        requester: Option<Requester<'_>>,
        need: Need,
        deadline: Deadline,
        mut attempt: impl FnMut() -> hal::Result<T>,
    ) -> hal::Result<T> {
        self.reclaim_after(attempt(), requester, need, deadline, attempt)
    }

    /// Like `reclaiming`, given the first outcome. If this fails, the requester may be asleep.
    pub(super) fn reclaim_after<T>(
        &self,
        mut outcome: hal::Result<T>,
        requester: Option<Requester<'_>>,
        need: Need,
        deadline: Deadline,
        mut attempt: impl FnMut() -> hal::Result<T>,
    ) -> hal::Result<T> {
        let capacity = self.capacity();
        if !is_full(&outcome) || matches!(need, Need::Device(bytes) if bytes > capacity) {
            return outcome;
        }
        let (mut give_up_at, mut pause) = (at_most(PATIENCE, deadline), Duration::ZERO);
        let (mut parked, mut hopeless_rounds) = (None, 0);
        loop {
            if need != Need::Host && parked.is_none() {
                parked = requester.and_then(|requester| requester.gate).map(Gate::park);
            }
            std::thread::sleep(std::mem::replace(&mut pause, BETWEEN_ROUNDS));
            // Its holder may be stuck in a stopped worker, or behind a hung kernel.
            let turn = at_most(LONGEST_TURN, deadline).and_then(|time| self.turn.try_lock_until(time));
            let mut retry =
                || requester.map_or(Ok(()), |requester| requester.arena.try_wake(&mut parked)).and_then(|()| attempt());

            let mut may_come = self.trim(!matches!(need, Need::Device(_)));
            outcome = retry();
            // Also if the cleaners are idle: they may have finished just after that attempt.
            if is_full(&outcome) {
                await_clean_up_for(CLEAN_UP_TIME);
                may_come |= !CLEANERS.is_idle();
                may_come |= self.workers.lock().iter().filter(|worker| worker.may_free_more()).count() > 0;
                outcome = retry();
            }
            let victims = if is_full(&outcome) { self.victims(requester, need, capacity) } else { Vec::new() };
            // First those that are idle now. Only then is it worth making a busy one's calls wait.
            let tries = victims
                .iter()
                .map(|victim| (victim, Duration::ZERO))
                .chain(victims.first().map(|victim| (victim, PAUSE)));
            let round = Arc::new(());
            for (victim, patience) in tries.filter(|(victim, _)| !victim.is_asleep()) {
                *victim.sleep.evicting_round.lock() = Arc::downgrade(&round);
                match evict(victim, patience) {
                    Ok(true) => {
                        give_up_at = at_most(PATIENCE, deadline);
                        outcome = retry();
                    }
                    Ok(false) => may_come = true,
                    Err(_) => {}
                }
                if !is_full(&outcome) {
                    break;
                }
            }
            if let Some(parent) = self.ledger.parent.get().filter(|_| is_full(&outcome) && need != Need::Host) {
                // The parent's turn takes the place of this process's, and its rounds trim this process too.
                drop((round, turn));
                let caller = requester.map_or(0, |requester| requester.arena.account.caller_id());
                let waking = requester.map_or(0, |requester| requester.arena.bytes_to_wake());
                let bytes = if let Need::Device(bytes) = need { Some(bytes.saturating_add(waking)) } else { None };
                let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
                let was_in_time = parent.make_room(caller, bytes, timeout, &mut || {
                    outcome = retry();
                    !is_full(&outcome)
                });
                return outcome.map_err(|shortage| if was_in_time { shortage } else { given_up(shortage, deadline) });
            }
            hopeless_rounds = if may_come { 0 } else { hopeless_rounds + 1 };
            if !is_full(&outcome) || hopeless_rounds == HOPELESS_ROUNDS {
                return outcome;
            }
            if may_come && give_up_at.is_some_and(|time| time <= Instant::now()) {
                return outcome.map_err(|shortage| given_up(shortage, deadline));
            }
        }
    }

    /// Gives every context's idle memory back to the driver, and returns whether more may follow when work ends.
    pub fn trim(&self, includes_host_memory: bool) -> bool {
        // First, since what comes back may become spare memory.
        let is_returning = Arc::strong_count(&self.returns) > 1;
        self.primary().iter().for_each(Native::free_spare_memory);
        let workers = self.workers.lock().clone();
        workers.iter().for_each(WorkerMemory::trim);
        let mut arenas = self.arenas();
        // There may be thousands of sleepers, and they cache no device memory.
        arenas.retain(|arena| includes_host_memory || !arena.is_asleep());
        // After a fault no work ends.
        arenas.iter().filter(|arena| arena.trim() && arena.tenant.fault.check().is_ok()).count() > 0 || is_returning
    }

    /// The contexts to evict, least recently used first. None if evicting all of them would not be enough.
    fn victims(&self, requester: Option<Requester<'_>>, need: Need, capacity: usize) -> Vec<Arc<Arena>> {
        let mut victims = self.arenas();
        victims.retain(|arena| {
            let is_requester = requester.is_some_and(|requester| Arc::ptr_eq(requester.arena, arena));
            // One that is lost or closing does not go to sleep.
            let can_sleep = arena.tenant.residency.is_evictable && arena.tenant.check().is_ok();
            can_sleep && !is_requester
        });
        let staying = self.ledger.used().saturating_sub(victims.iter().map(|victim| victim.resident_bytes()).sum());
        let waking = requester.map_or(0, |requester| requester.arena.bytes_to_wake());
        match need {
            Need::Host => return Vec::new(),
            Need::Device(bytes) if (staying + waking).saturating_add(bytes) > capacity => return Vec::new(),
            _ => {}
        }
        victims.retain(|victim| victim.resident_bytes() > 0);
        victims.sort_by_cached_key(|victim| (victim.is_entered(), victim.tenant.residency.last_use()));
        victims
    }
}

/// Returns whether the victim is asleep. It runs on the victim's share of a pool, so that the caller can give up on it.
fn evict(victim: &Arc<Arena>, patience: Duration) -> hal::Result<bool> {
    if victim.is_entered() || (patience.is_zero() && victim.tenant.has_active_calls()) {
        return Ok(false);
    }
    let longest = Duration::from_secs_f64(1.0 + victim.resident_bytes() as f64 / SLOWEST_BYTES_A_SECOND);
    let own = victim.clone();
    run_within(victim.tenant.id, longest, move || own.try_sleep(patience)).unwrap_or(Ok(false))
}
