//! Memory from the driver. A few spare segments are kept, so that a short-lived context needs no driver call.

use std::sync::{Arc, Weak};

use super::account::Account;
use super::imports::Importers;
use super::mapping::{Mapping, Origin};
use super::{Native, SavedBytes};
use crate::base::error::closed;
use crate::base::lock::{Mutex, rank};
use crate::base::threads::Blocking;
use crate::hal::{self, ErrorKind, MemoryKind};

/// From this size on, a buffer on pages has a segment to itself, which can be frozen where it is.
pub const LARGE_BLOCK: usize = 32 << 20;

const MAX_SPARE_BYTES: usize = 256 << 20;
/// Pages are quick to get, so fewer of them are worth keeping.
const MAX_SPARE_PAGE_BYTES: usize = 64 << 20;

/// The addresses of each range that is made ready for a growable buffer. A greater capacity gets a new range.
const READY_RANGE_BYTES: usize = 64 << 30;

/// One range of addresses. Drop it only when no queued work uses it, or after a fault.
pub struct Segment {
    pub native: Arc<Native>,
    pub allocation: hal::Allocation,
    /// Whether other processes can map it. It then has one extent.
    pub is_shareable: bool,
    /// `None` only while it is dropped.
    mapping: Mutex<Option<Mapping>, { rank::SEGMENT }>,
    /// What its context's sleep has copied out.
    pub saved: Mutex<Arc<[SavedBytes]>>,
    pub(super) importers: Mutex<Importers>,
    may_be_kept: bool,
    /// What counts it against its context's bounds.
    pub counted: Option<Box<dyn Send + Sync>>,
}

impl Native {
    /// A segment of at least `bytes`, and not much more, with memory behind all of it.
    pub fn segment(self: &Arc<Self>, account: &Arc<Account>, kind: MemoryKind, bytes: usize) -> hal::Result<Segment> {
        let is_paged = self.hal.pages().is_some() && (self.capabilities.suballocation || bytes >= LARGE_BLOCK);
        if kind == MemoryKind::Device && is_paged {
            match self.shareable_segment(account, bytes) {
                // For want of a descriptor. Such a back end's own blocks can sleep too, and freezing copies them.
                Err(error) if error.kind() == ErrorKind::LimitExceeded && !self.capabilities.suballocation => {}
                segment => return segment.and_then(|it| it.set_bounds(it.allocation.address, bytes).map(|()| it)),
            }
        }
        let fits = |spare: &Mapping| {
            let size = spare.allocation.bytes;
            matches!(spare.origin, Origin::Allocated)
                && spare.allocation.kind == kind
                && (bytes..=bytes + bytes / 16).contains(&size)
        };
        let mapping =
            self.take_spare(account, fits).map_or_else(|| Mapping::allocate(&**self.hal, account, kind, bytes), Ok)?;
        Ok(Segment::new(self, mapping, true))
    }

    /// One extent that other processes can map.
    pub fn shareable_segment(self: &Arc<Self>, account: &Arc<Account>, bytes: usize) -> hal::Result<Segment> {
        let pages = self.hal.require_pages()?;
        let segment = Segment::new(self, Mapping::reserve(pages, account, bytes, true)?, false);
        // SAFETY: the reservation is new, and has these pages.
        unsafe { segment.commit(segment.allocation.address, bytes.next_multiple_of(pages.page_size())) }?;
        Ok(segment)
    }

    /// Addresses with no pages behind them.
    pub fn empty_segment(self: &Arc<Self>, account: &Arc<Account>, bytes: usize) -> hal::Result<Segment> {
        Ok(Segment::new(self, Mapping::reserve(self.hal.require_pages()?, account, bytes, false)?, false))
    }

    /// Like `empty_segment`, but it may come from `prepare_growable`, with a page that counts as spare until `charge_to`.
    pub fn growable_segment(self: &Arc<Self>, account: &Arc<Account>, bytes: usize) -> hal::Result<Segment> {
        match self.take_spare(&self.spare_account, |spare| spare.is_for_growable && bytes <= spare.allocation.bytes) {
            Some(mapping) => Ok(Segment::new(self, mapping, false)),
            None => self.empty_segment(account, bytes),
        }
    }

    /// Keeps a spare range with its first page, which can take the driver milliseconds to map.
    pub fn prepare_growable(self: &Arc<Self>) -> hal::Result<()> {
        let pages = self.hal.require_pages()?;
        let mut mapping = Mapping::reserve(pages, &self.spare_account, READY_RANGE_BYTES, false)?;
        mapping.is_for_growable = true;
        let segment = Segment::new(self, mapping, true);
        // SAFETY: the reservation is new, and has this page.
        unsafe { segment.commit(segment.allocation.address, pages.page_size()) }
    }

    /// Like `empty_segment`, but it may come with up to `most_mapped` bytes of a closed context's pages, and may pass them
    /// on in turn.
    pub fn reusable_segment(
        self: &Arc<Self>,
        account: &Arc<Account>,
        bytes: usize,
        most_mapped: usize,
    ) -> hal::Result<Segment> {
        let fits = |spare: &Mapping| {
            matches!(spare.origin, Origin::Reserved { .. })
                && !spare.is_for_growable
                && spare.allocation.bytes == bytes
                && spare.committed() <= most_mapped
        };
        let reserve = || Mapping::reserve(self.hal.require_pages()?, account, bytes, false);
        Ok(Segment::new(self, self.take_spare(account, fits).map_or_else(reserve, Ok)?, true))
    }

    /// Maps an unrelated process's pages, read-only.
    pub fn imported_segment(self: &Arc<Self>, descriptor: hal::Descriptor, bytes: usize) -> hal::Result<Segment> {
        Ok(Segment::new(
            self,
            Mapping::import(self.hal.require_pages()?, &self.spare_account, descriptor, bytes)?,
            false,
        ))
    }

    /// Memory that is freed with the context, and not before.
    pub fn allocate_permanently(&self, kind: MemoryKind, bytes: usize) -> hal::Result<hal::Allocation> {
        self.hal.allocate(kind, bytes).inspect(|&allocation| self.permanent_memory.lock().push(allocation))
    }

    pub fn free_spare_memory(self: &Arc<Self>) {
        let spare = std::mem::take(&mut *self.spare_memory.lock());
        spare.into_iter().for_each(|mapping| self.free(mapping));
    }

    fn take_spare(&self, account: &Arc<Account>, fits: impl Fn(&Mapping) -> bool) -> Option<Mapping> {
        let mut spare = self.spare_memory.lock();
        let index = spare.iter().rposition(fits)?;
        let mut mapping = spare.remove(index);
        mapping.charge.move_to(account);
        Some(mapping)
    }

    fn keep_spare(self: &Arc<Self>, mut mapping: Mapping) {
        let is_paged = |mapping: &Mapping| matches!(mapping.origin, Origin::Reserved { .. });
        let most = if is_paged(&mapping) { MAX_SPARE_PAGE_BYTES } else { MAX_SPARE_BYTES };
        if !mapping.is_resident() || !(1..=most).contains(&mapping.committed()) {
            self.free(mapping);
            return;
        }
        mapping.charge.move_to(&self.spare_account);
        let (paged, mut spare) = (is_paged(&mapping), self.spare_memory.lock());
        spare.push(mapping);
        let mut total: usize = spare.iter().filter(|spare| is_paged(spare) == paged).map(Mapping::committed).sum();
        let is_surplus = |spare: &mut Mapping| {
            let is_surplus = total > most && is_paged(spare) == paged;
            total -= if is_surplus { spare.committed() } else { 0 };
            is_surplus
        };
        let oldest: Vec<_> = spare.extract_if(.., is_surplus).collect();
        drop(spare);
        oldest.into_iter().for_each(|mapping| self.free(mapping));
    }

    fn free(self: &Arc<Self>, mapping: Mapping) {
        let is_on_device = mapping.allocation.kind == MemoryKind::Device;
        let returning = is_on_device.then(|| mapping.charge.account().begin_return());
        self.clean_up(if is_on_device { Blocking::Briefly } else { Blocking::UntilIdle }, move |hal| {
            // SAFETY: callers pass memory of this context that nothing uses.
            unsafe { mapping.destroy(hal) };
            drop(returning);
        });
    }
}

impl Segment {
    fn new(native: &Arc<Native>, mapping: Mapping, may_be_kept: bool) -> Self {
        Self {
            native: native.clone(),
            allocation: mapping.allocation,
            is_shareable: mapping.common_address().is_some(),
            mapping: Mutex::new(Some(mapping)),
            saved: Mutex::default(),
            importers: Mutex::default(),
            may_be_kept,
            counted: None,
        }
    }

    /// Drops it without keeping it as a spare, for a cache that has too much already.
    pub fn return_to_driver(self: Arc<Self>) {
        if let Some(mut segment) = Arc::into_inner(self) {
            segment.may_be_kept = false;
        }
    }

    pub(super) fn with_pages<T>(
        &self,
        f: impl FnOnce(&mut Mapping, &dyn hal::Pages) -> hal::Result<T>,
    ) -> hal::Result<T> {
        self.native.fault.check()?;
        f(self.mapping.lock().as_mut().ok_or_else(closed)?, self.native.hal.require_pages()?)
    }

    /// Counts its pages, and later ones, against `account`.
    pub fn charge_to(&self, account: &Arc<Account>) {
        self.mapping.lock().iter_mut().for_each(|mapping| mapping.charge.move_to(account));
    }

    /// The address and size of each run of pages.
    pub fn extents(&self) -> Vec<(u64, usize)> {
        self.mapping.lock().iter().flat_map(Mapping::extents).map(|(&address, &bytes)| (address, bytes)).collect()
    }

    /// # Safety
    /// Its context is awake, and the range is whole pages of it that have no memory.
    pub unsafe fn commit(&self, address: u64, bytes: usize) -> hal::Result<()> {
        // SAFETY: the caller's promise.
        self.with_pages(|mapping, pages| unsafe { mapping.commit(pages, address, bytes) })
    }

    /// # Safety
    /// Nothing uses the extent at `address`.
    pub unsafe fn decommit(&self, address: u64) {
        // After a fault nothing is given back.
        let _ = self.with_pages(|mapping, pages| {
            // SAFETY: the caller's promise.
            unsafe { mapping.decommit(pages, address) };
            Ok(())
        });
    }

    /// Gives up its pages, and has its importers do so.
    ///
    /// # Safety
    /// It is device memory of our own, which nothing uses until `restore` has succeeded.
    pub unsafe fn evict(&self) {
        let _ = self.with_pages(|mapping, pages| {
            // SAFETY: the caller's promise.
            unsafe { mapping.evict(pages) };
            Ok(())
        });
        self.dismiss_importers();
    }

    /// Gets new pages where `evict` gave them up. They hold anything.
    pub fn restore(&self) -> hal::Result<()> {
        self.with_pages(|mapping, pages| mapping.restore(pages))
    }

    /// Tells a device that checks bounds where a buffer lies in it; with 0 bytes, that it has gone.
    pub fn set_bounds(&self, address: u64, bytes: usize) -> hal::Result<()> {
        if self.native.capabilities.suballocation {
            return Ok(());
        }
        assert!(
            address >= self.allocation.address
                && address + bytes as u64 <= self.allocation.address + self.allocation.bytes as u64
        );
        // SAFETY: the range lies in this segment.
        unsafe { self.native.hal.require_pages()?.set_bounds(address, bytes) }
    }

    fn dismiss_importers(&self) {
        let importers = std::mem::take(&mut *self.importers.lock());
        if !importers.natives.is_empty() {
            // The address must not be given out again while a worker has it mapped.
            let keep = |mapping: &Mapping| (mapping.common_address().cloned(), mapping.charge.account().begin_return());
            let kept = self.mapping.lock().as_ref().map(keep);
            let natives: Vec<_> = importers.natives.iter().filter_map(Weak::upgrade).collect();
            drop(importers);
            natives.iter().for_each(|native| native.release_import_soon(self.allocation.address, kept.clone()));
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if crate::base::life::forked() {
            return;
        }
        self.dismiss_importers();
        let Some(mapping) = self.mapping.get_mut().take().filter(|_| !self.native.is_lost()) else { return };
        if !self.native.capabilities.suballocation && matches!(mapping.origin, Origin::Allocated) {
            // SAFETY: nothing uses it. Such a back end frees without blocking, and then reports a use after free.
            unsafe { mapping.destroy(&**self.native.hal) };
        } else if self.may_be_kept {
            self.native.keep_spare(mapping);
        } else {
            self.native.free(mapping);
        }
    }
}
