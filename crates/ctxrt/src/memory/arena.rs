//! A context's memory: allocating within its limits, freeing behind its work, and closing.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::DeviceMemory;
use super::device::{Need, Requester};
use super::frozen::FrozenStore;
use super::growable::Growable;
use super::heap::{Heap, Surplus, segment_size};
use super::limit::{ByLimit, Limits, PATIENCE, Pending, PendingFree, WakerSlot, asked_for, given_up};
use super::ranges::{Free, IDLE};
use super::sleep::Sleep;
use crate::base::deadline::{Deadline, at_most, wait_until};
use crate::base::error::{closed, fail, timed_out};
use crate::base::lock::{Mutex, SpinGuard, SpinLock, rank};
use crate::base::threads::Blocking;
use crate::hal::{self, ErrorKind, MemoryKind};
use crate::native::{Account, Block, Native, Segment};
use crate::order::{Holding, Point, Points, Queue, Tenant, after};

/// A heap counts its peak as at least this, since saving less is not worth a driver call.
const LEAST_DEVICE_PEAK: usize = 16 << 20;
/// The driver is slow to make pinned and managed memory, and waits for all kernels to free it.
const LEAST_HOST_PEAK: usize = 128 << 20;

/// Without suballocation each block is the host allocator's, which from this size on gives it a memory mapping.
const MAPPED_BLOCK_BYTES: usize = 128 << 10;
/// A quarter of the mappings that Linux gives a process by default.
const MAX_MAPPED_BLOCKS: usize = 16_384;

/// How long to wait for memory that is on its way back to the driver. A worker may be stopped.
const SETTLING_TIME: Duration = Duration::from_secs(1);

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed];

/// The figures of the public `MemoryUsage`.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub in_use: usize,
    pub peak: usize,
    pub pinned: usize,
    pub cached: usize,
}

/// Whoever allocates holds a pass of the tenant.
pub struct Arena {
    pub(super) tenant: Arc<Tenant>,
    pub(super) device: Arc<DeviceMemory>,
    pub limits: Limits,
    pub(super) account: Arc<Account>,
    /// The same, unless the context is in a worker: what that freezes lies in this process.
    pub(super) frozen_account: Arc<Account>,
    /// `None` once closed.
    /// A lock that can sleep would cost an allocation from the cache a tenth of its time.
    state: SpinLock<Option<State>, { rank::ARENA }>,
    /// It outlives `close`.
    pub(super) frozen: Mutex<FrozenStore, { rank::ARENA }>,
    pub(super) pending: Arc<Pending>,
    pub(super) sleep: Sleep,
    /// Each block that may be a memory mapping holds a clone.
    mapped_blocks: Arc<()>,
}

pub(super) struct State {
    /// Live buffers, at the sizes that were asked for.
    pub charged: ByLimit<usize>,
    /// What those and the pending frees may take: the limits, but for the part that another process has.
    pub allowance: ByLimit<usize>,
    /// The live buffers of that process, as it last told.
    pub elsewhere: hal::MemoryBytes,
    pub functions_asleep: Option<hal::Asleep>,
    peak: usize,
    native: Arc<Native>,
    pub device: Heap,
    pinned: Heap,
    managed: Heap,
    /// By address.
    pub growables: FxHashMap<u64, Arc<Growable>>,
    /// Theirs together, in bytes.
    pub growable_capacity: u64,
    /// The addresses of those that came with a page, and may not have used it.
    pub growables_with_ready_page: Vec<u64>,
    /// The ends of the ranges whose contents sleep need not keep, by their starts.
    pub scratch: BTreeMap<u64, u64>,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Awake,
    /// Its bytes are being copied out or in, so no page may go.
    Moving,
    Asleep,
}

impl State {
    #[inline]
    fn heap(&mut self, kind: MemoryKind) -> &mut Heap {
        match kind {
            MemoryKind::Pinned => &mut self.pinned,
            MemoryKind::Managed => &mut self.managed,
            _ => &mut self.device,
        }
    }

    #[inline]
    pub fn note_peak(&mut self) {
        self.peak = self.peak.max(self.charged.memory + self.elsewhere.memory);
    }

    #[inline]
    fn pending_in_heaps(&self, kind: MemoryKind) -> usize {
        if kind == MemoryKind::Pinned {
            self.pinned.pending_bytes()
        } else {
            self.device.pending_bytes() + self.managed.pending_bytes()
        }
    }

    #[inline]
    pub fn forget_scratch(&mut self, block: &Block) {
        while let Some((&start, _)) = self.scratch.range(block.address..block.end()).next() {
            self.scratch.remove(&start);
        }
    }
}

impl Arena {
    pub fn new(tenant: &Arc<Tenant>, native: &Arc<Native>, device: &Arc<DeviceMemory>, limits: Limits) -> Arc<Self> {
        let heap = |least_peak| Heap::new(least_peak, limits.cache);
        let state = State {
            charged: ByLimit::default(),
            allowance: ByLimit { memory: limits.memory, pinned: limits.pinned },
            elsewhere: hal::MemoryBytes::default(),
            functions_asleep: None,
            peak: 0,
            native: native.clone(),
            device: match native.hal.pages().filter(|_| native.capabilities.suballocation) {
                Some(pages) => heap(LEAST_DEVICE_PEAK).on_pages(pages.page_size()),
                None => heap(LEAST_DEVICE_PEAK),
            },
            pinned: heap(LEAST_HOST_PEAK),
            managed: heap(LEAST_HOST_PEAK),
            growables: FxHashMap::default(),
            growable_capacity: 0,
            growables_with_ready_page: Vec::new(),
            scratch: BTreeMap::new(),
            stage: Stage::Awake,
        };
        let account = device.ledger.open_account();
        native.worker_accounts.iter().for_each(|accounts| accounts.add(tenant.id, &account));
        let arena = Arc::new(Self {
            tenant: tenant.clone(),
            device: device.clone(),
            limits,
            frozen_account: if tenant.is_remote() { device.ledger.open_account() } else { account.clone() },
            account,
            state: SpinLock::new(Some(state)),
            frozen: Mutex::default(),
            pending: Pending::new(tenant.id),
            sleep: Sleep::default(),
            mapped_blocks: Arc::default(),
        });
        tenant.residency.set_waker(Arc::downgrade(&arena) as _);
        device.add(&arena);
        arena
    }

    pub fn native(&self) -> hal::Result<Arc<Native>> {
        self.with_state(|state| state.native.clone()).ok_or_else(closed)
    }

    pub fn usage(&self) -> Usage {
        let usage = |state: &mut State| Usage {
            in_use: state.charged.memory + state.elsewhere.memory,
            peak: state.peak,
            pinned: state.charged.pinned + state.elsewhere.pinned,
            cached: state.device.idle_bytes() + state.managed.idle_bytes(),
        };
        self.with_state(usage).unwrap_or_default()
    }

    pub fn resident_bytes(&self) -> usize {
        match self.tenant.is_remote() {
            true if self.tenant.fault.check().is_err() => self.frozen_account.resident(),
            true => self.frozen_account.resident() + self.account.resident(),
            false => self.account.resident(),
        }
    }

    /// Dropped device and managed memory that work still uses.
    pub fn pending_bytes(&self) -> usize {
        self.with_state(|state| self.sweep_pending(state, MemoryKind::Device)).unwrap_or(0)
    }

    /// A block for `bytes`, with the work on `queue` that still uses it.
    #[inline]
    pub fn allocate(
        self: &Arc<Self>,
        kind: MemoryKind,
        bytes: usize,
        queue: Option<&Queue>,
        deadline: Deadline,
    ) -> hal::Result<Free> {
        let (size, user) = (self.block_size(bytes), queue.map_or(IDLE, |queue| queue.id));
        {
            let mut state = self.state.lock();
            let state = state.as_mut().ok_or_else(closed)?;
            let counted = state.charged.of(kind) + state.pending_in_heaps(kind) + self.pending.bytes(kind);
            if counted.saturating_add(bytes) <= *state.allowance.of(kind)
                && let Some(free) = state.heap(kind).take(user, size)
            {
                *state.charged.of_mut(kind) += bytes;
                state.note_peak();
                return Ok(free);
            }
        }
        self.allocate_slowly(kind, bytes, user, deadline)
    }

    #[inline]
    pub(super) fn block_size(&self, bytes: usize) -> usize {
        let hal::Capabilities { suballocation, alignment, padding, .. } = self.tenant.capabilities;
        // `bytes` is at most `isize::MAX`, so none of this overflows.
        if suballocation { (bytes + padding + alignment - 1) & !(alignment - 1) } else { bytes }
    }

    #[inline(never)]
    fn allocate_slowly(
        self: &Arc<Self>,
        kind: MemoryKind,
        bytes: usize,
        user: u64,
        deadline: Deadline,
    ) -> hal::Result<Free> {
        let size = self.block_size(bytes);
        // What the queue itself still uses is pending already, so reusing it takes no more of the limit.
        let reused = self.charge(kind, bytes, deadline, |state| state.heap(kind).take_pending(user, size))?;
        let taken = reused.map_or_else(|| self.obtain(kind, bytes, deadline, || self.grow(kind, size, user)), Ok);
        self.with_state(|state| if taken.is_ok() { state.note_peak() } else { *state.charged.of_mut(kind) -= bytes });
        taken
    }

    /// Counts `bytes` against the limit. If only pending frees are in the way and `reuse` gives nothing, waits for them.
    pub(super) fn charge<T>(
        self: &Arc<Self>,
        kind: MemoryKind,
        bytes: usize,
        deadline: Deadline,
        mut reuse: impl FnMut(&mut State) -> Option<T>,
    ) -> hal::Result<Option<T>> {
        let (limit, mut reused) = (self.limits.of(kind), None);
        let mut refusal = Ok(());
        let is_shared = Cell::new(false);
        let mut try_charge = || {
            let (mut guard, mut elsewhere) = (self.state.lock(), 0);
            let state = guard.as_mut().ok_or_else(closed)?;
            let counted = state.charged.of(kind) + state.pending_in_heaps(kind) + self.pending.bytes(kind);
            let allowance = *state.allowance.of(kind);
            if allowance < limit && counted.saturating_add(bytes) > allowance {
                is_shared.set(true);
                let wanted = counted.saturating_add(bytes) - allowance;
                let taken = SpinGuard::unlocked(&mut guard, || self.take_allowance(kind, wanted))?;
                let allowance = guard.as_mut().ok_or_else(closed)?.allowance.of_mut(kind);
                (*allowance, elsewhere) = (allowance.saturating_add(taken.bytes).min(limit), taken.in_use);
            }
            let state = guard.as_mut().ok_or_else(closed)?;
            let (own, in_use) = (*state.charged.of(kind), state.charged.of(kind) + elsewhere);
            if in_use.checked_add(bytes).is_none_or(|total| total > limit) {
                return self.limits.refuse(kind, bytes, in_use, 0);
            }
            let allowance = *state.allowance.of(kind);
            let fits_beside = |pending: usize| (own + bytes).saturating_add(pending) <= allowance;
            if !fits_beside(state.pending_in_heaps(kind) + self.pending.bytes(kind)) {
                reused = fits_beside(0).then(|| reuse(state)).flatten();
                let pending = if reused.is_some() { 0 } else { self.sweep_pending(state, kind) };
                if !fits_beside(pending) {
                    let pending_elsewhere = (limit - allowance).saturating_sub(elsewhere);
                    refusal = self.limits.refuse(kind, bytes, in_use, pending.saturating_add(pending_elsewhere));
                    let uses =
                        first_on_each_queue(KINDS.map(|kind| state.heap(kind).pending_uses().cloned().collect()));
                    drop(guard);
                    uses.into_iter().for_each(|point| self.pending.announce_end_of(point));
                    return self.tenant.health().map(|()| false);
                }
            }
            *state.charged.of_mut(kind) += bytes;
            Ok(true)
        };
        let charged = match try_charge() {
            // Nobody announces the end of the other process's pending frees.
            Ok(false) if is_shared.get() => hal::poll_until(at_most(PATIENCE, deadline), try_charge)
                .and_then(|is_charged| if is_charged { Ok(()) } else { timed_out() }),
            Ok(false) => wait_until(&self.pending.room, at_most(PATIENCE, deadline), try_charge),
            outcome => outcome.map(drop),
        };
        match charged {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                refusal.map_err(|shortage| given_up(shortage, deadline)).and(Err(error))
            }
            outcome => outcome.map(|()| reused),
        }
    }

    /// Runs `attempt`, which needs about `bytes` from the driver, with memory taken back from others if need be.
    pub(super) fn obtain<T>(
        self: &Arc<Self>,
        kind: MemoryKind,
        bytes: usize,
        deadline: Deadline,
        attempt: impl FnMut() -> hal::Result<T>,
    ) -> hal::Result<T> {
        let need = if kind == MemoryKind::Device { Need::Device(bytes) } else { Need::Host };
        let requester = Requester { arena: self, gate: Some(self.tenant.gate()) };
        self.device.reclaiming(Some(requester), need, deadline, attempt).map_err(|cause| {
            if cause.kind() != ErrorKind::OutOfMemory {
                return cause;
            }
            let device = self.native().and_then(|native| native.hal.memory_info());
            let device =
                device.map(|hal::MemoryInfo { free, total }| format!(", and the device has {free} of {total} free"));
            let message = format!("{}: {}{}", cause.message(), asked_for(kind, bytes), device.unwrap_or_default());
            let error = hal::Error::new(cause.kind(), message);
            cause.code().into_iter().fold(error, |error, (code, name)| error.with_code(code, name.to_owned()))
        })
    }

    /// Runs a driver call that needs memory of its own, such as loading a module, so that idle memory cannot fail it.
    pub fn with_room<T>(self: &Arc<Self>, attempt: impl FnMut() -> hal::Result<T>) -> hal::Result<T> {
        let requester = Requester { arena: self, gate: Some(self.tenant.gate()) };
        self.device.reclaiming(Some(requester), Need::Unknown, None, attempt)
    }

    /// Has the waker in `slot` woken whenever the context frees memory.
    pub fn wake_on_room(&self, slot: &Arc<WakerSlot>) {
        self.pending.add_future(slot);
    }

    /// A block of `size` bytes in new memory, unless some has come free meanwhile.
    fn grow(self: &Arc<Self>, kind: MemoryKind, size: usize, user: u64) -> hal::Result<Free> {
        let native = self.native()?;
        if self.with_state(|state| state.heap(kind).packs(size)) == Some(true) {
            return self.grow_packed(&native, size, user);
        }
        let new_bytes = if self.tenant.capabilities.suballocation { segment_size(size) } else { size };
        if let Some(free) = self.with_state(|state| state.heap(kind).take(user, size)).flatten() {
            return Ok(free);
        }
        self.make_room(kind, size, new_bytes);
        let counted = self.count_mapping(kind, size)?;
        let mut segment = native.segment(&self.account, kind, new_bytes)?;
        segment.counted = counted;
        self.with_state(|state| state.heap(kind).grow(segment, size)).ok_or_else(closed)
    }

    fn grow_packed(self: &Arc<Self>, native: &Arc<Native>, size: usize, user: u64) -> hal::Result<Free> {
        // Another thread may take what this one has added.
        loop {
            #[allow(clippy::result_large_err, reason = "the plan is no error, and is taken apart at once")]
            let plan =
                |state: &mut State| state.device.take(user, size).ok_or_else(|| state.device.plan_growth(user, size));
            let (growth, segment) = match self.with_state(plan).ok_or_else(closed)? {
                Ok(free) => return Ok(free),
                Err(Some(planned)) => planned,
                Err(None) => {
                    let bytes = self.with_state(|state| state.device.next_packed_segment_bytes()).ok_or_else(closed)?;
                    // Inherited pages are idle, and the first block would keep its whole extent of them.
                    let segment = native.reusable_segment(&self.account, bytes, self.limits.cache)?;
                    let extents = segment.extents();
                    self.with_state(|state| state.device.add_packed_segment(segment, &extents));
                    continue;
                }
            };
            self.make_room(MemoryKind::Device, size, growth.pages.bytes);
            // SAFETY: the caller's pass keeps the context awake, and the growth has these addresses to itself.
            let outcome = growth.extents().try_for_each(|it| unsafe { segment.commit(it.address, it.bytes) });
            if outcome.is_err() {
                // Pages that stayed would be counted twice when the device looks for room.
                // SAFETY: nothing knows of the new pages.
                growth.extents().for_each(|extent| unsafe { segment.decommit(extent.address) });
            }
            let _empty = self.with_state(|state| state.device.finish_growth(user, growth, outcome.is_ok()));
            outcome?;
        }
    }

    fn make_room(self: &Arc<Self>, kind: MemoryKind, size: usize, new_bytes: usize) {
        if self.limits.follows_peak {
            self.release(self.with_state(|state| state.heap(kind).make_room_for(size, new_bytes)).unwrap_or_default());
        }
    }

    /// Gives `bytes` of free device memory back to the driver, if the cache has that much.
    pub(super) fn shed_cache(self: &Arc<Self>, bytes: usize) {
        let shed = |state: &mut State| match state.device.idle_bytes().checked_sub(bytes) {
            Some(left) => state.device.shrink(left),
            None => Vec::new(),
        };
        if self.limits.follows_peak {
            self.release(self.with_state(shed).unwrap_or_default());
        }
    }

    pub(super) fn count_mapping(&self, kind: MemoryKind, size: usize) -> hal::Result<Option<Box<dyn Send + Sync>>> {
        if kind != MemoryKind::Device
            && let Some(permit) = self.tenant.count_shared_mapping()?
        {
            return Ok(Some(Box::new(permit)));
        }
        if self.tenant.capabilities.suballocation || size < MAPPED_BLOCK_BYTES {
            return Ok(None);
        }
        let counted = self.mapped_blocks.clone();
        if Arc::strong_count(&counted) - 1 > MAX_MAPPED_BLOCKS {
            let buffers = format!("{MAX_MAPPED_BLOCKS} buffers of {} KiB or more", MAPPED_BLOCK_BYTES >> 10);
            return fail(ErrorKind::LimitExceeded, format!("the context already has {buffers}, each a memory mapping"));
        }
        Ok(Some(Box::new(counted)))
    }

    /// Takes a block back. `uses` is the work that has not finished with it.
    #[inline]
    pub fn free(self: &Arc<Self>, block: Block, holding: Holding, uses: Points) {
        match holding {
            Holding::Cached { charged } => self.free_cached(block, charged, uses),
            Holding::Growable => self.free_growable(&block, uses),
            Holding::Frozen { charged } => self.free_frozen(block, charged, uses),
        }
        self.pending.wake_futures();
    }

    #[inline]
    fn free_cached(self: &Arc<Self>, block: Block, charged: usize, mut uses: Points) {
        let kind = block.segment.kind;
        let mut guard = self.state.lock();
        let Some(state) = guard.as_mut() else { return };
        *state.charged.of_mut(kind) -= charged;
        state.forget_scratch(&block);
        if !self.tenant.capabilities.suballocation {
            let (segment, pending) = (state.heap(kind).detach(&block), self.pending.add(kind, charged));
            drop(guard);
            self.when_idle(uses, pending, segment, drop);
        } else if uses.len() > 1 {
            let (later, pending) = (self.clone(), self.pending.add(kind, charged));
            drop(guard);
            self.when_idle(uses, pending, block, move |block| {
                let surplus = later.with_state(|state| later.cache(state, Free { block, last_use: None }));
                later.release(surplus.unwrap_or_default());
            });
        } else {
            let surplus = self.cache(state, Free { block, last_use: uses.pop() });
            drop(guard);
            self.release(surplus);
        }
    }

    pub fn segment_of(&self, block: &Block) -> Option<Arc<Segment>> {
        self.with_state(|state| state.heap(block.segment.kind).segment_of(block))?
    }

    /// Gives all free memory back to the driver, and returns whether more may follow when work ends.
    pub fn trim(self: &Arc<Self>) -> bool {
        let mut is_pending = false;
        KINDS.into_iter().for_each(|kind| is_pending |= self.trim_heap(kind));
        self.native().iter().for_each(Native::free_spare_memory);
        is_pending || !self.pending.is_empty()
    }

    pub(super) fn trim_heap(self: &Arc<Self>, kind: MemoryKind) -> bool {
        let trim = |state: &mut State| {
            let is_pending = state.heap(kind).sweep();
            (is_pending, if state.stage == Stage::Moving { Vec::new() } else { state.heap(kind).shrink(0) })
        };
        let (is_pending, surplus) = self.with_state(trim).unwrap_or_default();
        self.release(surplus);
        if kind == MemoryKind::Device {
            self.return_ready_pages();
        }
        is_pending
    }

    /// Waits a moment for device memory that is on its way back: also for pending frees, if their work `has_ended`.
    pub fn settle(&self, has_ended: bool, deadline: Deadline) {
        let is_returning = || self.account.is_returning() || self.frozen_account.is_returning();
        let is_settled = || Ok((!has_ended || self.pending.is_empty()) && !is_returning());
        let _ = hal::poll_until(at_most(SETTLING_TIME, deadline), is_settled);
    }

    /// Lets go of all memory but the frozen, live buffers' too, once `uses` has ended. No other work may be using any.
    pub fn close(self: &Arc<Self>, uses: Points) {
        let returning = self.device.begin_return();
        self.device.remove(self.tenant.id);
        let Some(State { device, pinned, managed, growables, .. }) = self.state.lock().take() else { return };
        let segments: Vec<_> = [device, pinned, managed].into_iter().flat_map(Heap::into_segments).collect();
        if !segments.is_empty() || !growables.is_empty() {
            self.when_idle(uses.clone(), self.pending.add(MemoryKind::Device, 0), (segments, growables), drop);
        }
        after(uses, move || drop(returning));
    }

    pub(super) fn with_state<T>(&self, f: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.lock().as_mut().map(f)
    }

    /// The bytes that are still pending against the limit of `kind`, after a look at their work.
    pub(super) fn sweep_pending(&self, state: &mut State, kind: MemoryKind) -> usize {
        KINDS.into_iter().for_each(|kind| _ = state.heap(kind).sweep());
        state.pending_in_heaps(kind) + self.pending.bytes(kind)
    }

    #[inline]
    fn cache(&self, state: &mut State, free: Free) -> Vec<Surplus> {
        let (block, stage) = (free.block, state.stage);
        let most = match stage {
            Stage::Moving => usize::MAX,
            // That also lets go of the host's copy.
            Stage::Asleep if block.segment.kind == MemoryKind::Device => 0,
            _ => self.limits.cache,
        };
        let heap = state.heap(block.segment.kind);
        heap.give_back(free);
        if heap.idle_bytes() > most { heap.shrink_after(&block, most) } else { Vec::new() }
    }

    #[inline]
    fn release(self: &Arc<Self>, surplus: Vec<Surplus>) {
        if !surplus.is_empty() {
            surplus.into_iter().for_each(|surplus| self.release_one(surplus));
        }
    }

    fn release_one(self: &Arc<Self>, Surplus { segment, extent, last_use }: Surplus) {
        let bytes = extent.map_or(segment.allocation.bytes, |extent| extent.bytes);
        let (uses, pending) = (last_use.into_iter().collect(), self.pending.add(segment.allocation.kind, bytes));
        let Some(extent) = extent else {
            self.when_idle(uses, pending, segment, Segment::return_to_driver);
            return;
        };
        let arena = self.clone();
        self.when_idle(uses, pending, segment, move |segment| {
            let returning = arena.account.begin_return();
            segment.native.clone().clean_up(Blocking::Briefly, move |_| {
                // SAFETY: the extent is out of the heap, and its last use has ended.
                unsafe { segment.decommit(extent.address) };
                let empty = arena.with_state(|state| state.device.add_gap(extent));
                drop((empty, segment, returning));
            });
        });
    }

    /// Hands `memory` to `then` once `uses` has ended. If another context's fault hides that, it is leaked.
    pub(super) fn when_idle<T: Send + 'static>(
        &self,
        mut uses: Points,
        pending: PendingFree,
        memory: T,
        then: impl FnOnce(T) + Send + 'static,
    ) {
        uses.retain(|point| !point.poll());
        let fault = self.tenant.fault.clone();
        after(uses.clone(), move || {
            // After our own fault nothing is allocated again, and segments leave the driver alone.
            if uses.iter().all(Point::has_ended) || fault.check().is_err() {
                then(memory);
            } else {
                std::mem::forget(memory);
            }
            drop(pending);
        });
    }
}

fn first_on_each_queue(uses: [Vec<Point>; 3]) -> Vec<Point> {
    let mut uses = uses.concat();
    uses.sort_unstable_by_key(|point| (point.queue.id, point.number));
    uses.dedup_by_key(|point| point.queue.id);
    uses
}
