//! Buffers that change their length where they are: a range of addresses, with pages behind its start.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Arena;
use super::limit::PendingFree;
use super::spans::{Span, span};
use crate::base::deadline::Deadline;
use crate::base::error::{closed, fail};
use crate::base::lock::{Mutex, rank};
use crate::base::threads::Blocking;
use crate::hal::{self, ErrorKind, MemoryKind};
use crate::native::{Block, Segment};
use crate::order::{Point, Points, after};

/// The bounds of one context, so that it cannot take the process's addresses or mappings.
const MAX_GROWABLES: usize = 4096;
const MAX_TOTAL_CAPACITY: u64 = 4 << 40;
/// Each may hold a page that its length does not count. Past this many, the limit must have room for those pages.
const UNCOUNTED_PAGES: usize = 128;

/// An extent is an eighth of what lies before it, within these sizes. So shrinking leaves little over.
const EXTENT_BYTES: Range<usize> = (2 << 20)..(64 << 20);

pub struct Growable {
    pub segment: Arc<Segment>,
    /// What counts against the limit.
    len: AtomicUsize,
    pages: Mutex<Pages, { rank::PAGES }>,
}

#[derive(Default)]
struct Pages {
    /// Where each extent ends.
    ends: Vec<usize>,
    /// The bytes that work may use: the length, or a greater one that earlier work had.
    reachable: usize,
    /// Bytes past the length that are zero, or that queued work makes so.
    zeroed: Range<usize>,
    /// Counts resizes, so that a trim can tell whether it is still wanted.
    generation: u64,
    /// What lies between the length and `reachable`.
    excess: Option<PendingFree>,
}

impl Pages {
    fn committed(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl Growable {
    fn address(&self, offset: usize) -> u64 {
        self.segment.allocation.address + offset as u64
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Acquire)
    }

    /// What must be initialised when it wakes, and what of that holds its elements.
    pub fn spans(&self) -> (Span, Span) {
        let pages = self.pages.lock();
        (span(self.address(0), pages.zeroed.end.max(self.len())), span(self.address(0), self.len()))
    }

    /// Maps pages up to `bytes`, and returns the end of the extent that holds the last byte.
    ///
    /// A failure leaves no new page, which would be counted twice when the device looks for room.
    fn commit_up_to(&self, bytes: usize) -> hal::Result<usize> {
        let page = self.segment.native.hal.require_pages()?.page_size();
        let mut pages = self.pages.lock();
        pages.generation += 1;
        let before = pages.committed();
        while pages.committed() < bytes {
            let start = pages.committed();
            let most = (start / 8).clamp(EXTENT_BYTES.start, EXTENT_BYTES.end);
            let size = (bytes - start).min(most).next_multiple_of(page);
            // SAFETY: the caller's pass keeps the context awake, and the pages follow the last extent.
            if let Err(error) = unsafe { self.segment.commit(self.address(start), size) } {
                // SAFETY: no work knows of the new pages.
                unsafe { self.decommit_from(&mut pages, before) };
                return Err(error);
            }
            pages.ends.push(start + size);
        }
        if bytes > pages.reachable {
            self.segment.set_bounds(self.address(0), bytes)?;
            pages.reachable = bytes;
        }
        Ok(pages.ends[pages.ends.partition_point(|&end| end < bytes)])
    }

    /// # Safety
    /// Nothing uses the extents that begin at `offset` or later.
    unsafe fn decommit_from(&self, pages: &mut Pages, offset: usize) {
        while let Some((_, earlier)) = pages.ends.split_last()
            && let start = earlier.last().copied().unwrap_or(0)
            && start >= offset
        {
            // SAFETY: the caller's promise.
            unsafe { self.segment.decommit(self.address(start)) };
            pages.ends.pop();
        }
    }

    /// Unmaps what lies past its length, unless it has been resized since `generation`.
    fn trim(&self, generation: u64) {
        let (mut pages, len) = (self.pages.lock(), self.len());
        if pages.generation != generation {
            return;
        }
        let _ = self.segment.set_bounds(self.address(0), len);
        // SAFETY: the work that had a greater length has ended.
        unsafe { self.decommit_from(&mut pages, len) };
        (pages.reachable, pages.excess) = (len, None);
        pages.zeroed.end = pages.zeroed.end.min(pages.committed());
    }
}

impl Arena {
    /// Addresses for a buffer of up to `capacity` bytes, which is empty.
    pub fn reserve_growable(&self, capacity: usize) -> hal::Result<Block> {
        let native = self.native()?;
        let page = native.hal.require_pages()?.page_size();
        let count = |state: &mut super::arena::State| (state.growables.len(), state.growable_capacity);
        let (count, total) = self.with_state(count).ok_or_else(closed)?;
        let most = (self.limits.memory / page).clamp(UNCOUNTED_PAGES, MAX_GROWABLES);
        if count >= most {
            return fail(ErrorKind::LimitExceeded, format!("the context already has {most} growable buffers"));
        }
        if total + capacity as u64 > MAX_TOTAL_CAPACITY {
            let message = format!(
                "a capacity of {capacity} bytes, with {total} in other growable buffers, is past the limit of {MAX_TOTAL_CAPACITY}"
            );
            return fail(ErrorKind::LimitExceeded, message);
        }
        let segment = Arc::new(native.growable_segment(&self.account, capacity.max(1))?);
        let block = Block { bytes: capacity, ..Block::whole(segment.allocation) };
        let ends: Vec<_> = segment.extents().into_iter().map(|(_, first_page)| first_page).collect();
        let has_page = !ends.is_empty();
        let growable =
            Arc::new(Growable { segment, len: 0.into(), pages: Mutex::new(Pages { ends, ..Pages::default() }) });
        let add = |state: &mut super::arena::State| {
            state.growable_capacity += capacity as u64;
            state.growables_with_ready_page.extend(has_page.then_some(block.address));
            state.growables.insert(block.address, growable)
        };
        self.with_state(add).ok_or_else(closed)?;
        Ok(block)
    }

    /// Unmaps the first pages that growable buffers came with, and have not grown into.
    pub(super) fn return_ready_pages(&self) {
        let take = |state: &mut super::arena::State| -> Vec<_> {
            state.growables_with_ready_page.drain(..).filter_map(|at| state.growables.get(&at).cloned()).collect()
        };
        for growable in self.with_state(take).unwrap_or_default() {
            let (native, returning) = (growable.segment.native.clone(), self.account.begin_return());
            native.clean_up(Blocking::Briefly, move |_| {
                let mut pages = growable.pages.lock();
                if pages.reachable == 0 {
                    // SAFETY: no work may use any of its bytes.
                    unsafe { growable.decommit_from(&mut pages, 0) };
                }
                drop(returning);
            });
        }
    }

    /// The present length of a growable block, in bytes.
    pub fn growable_len(&self, block: &Block) -> Option<usize> {
        self.with_state(|state| state.growables.get(&block.address).map(|growable| growable.len())).flatten()
    }

    /// Gives a growable block `bytes`. `write` queues a write of the buffer that zeroes a range, which may be empty.
    /// `uses` gives the unfinished work on it.
    pub fn resize(
        self: &Arc<Self>,
        block: &Block,
        bytes: usize,
        deadline: Deadline,
        write: impl FnOnce(Range<usize>) -> hal::Result<()>,
        uses: impl FnOnce() -> Points,
    ) -> hal::Result<()> {
        let growable =
            self.with_state(|state| state.growables.get(&block.address).cloned()).flatten().ok_or_else(closed)?;
        let old = growable.len();
        let outcome = if bytes > old {
            self.lengthen(&growable, old, bytes, deadline, write)
        } else {
            write(0..0).map(|()| {
                let mut pages = growable.pages.lock();
                pages.generation += 1;
                pages.zeroed = if bytes < old { 0..0 } else { pages.zeroed.clone() };
                growable.len.store(bytes, Ordering::Release);
                self.with_state(|state| state.charged.memory -= old - bytes);
            })
        };
        self.trim_later(growable, uses);
        outcome
    }

    fn lengthen(
        self: &Arc<Self>,
        growable: &Growable,
        old: usize,
        bytes: usize,
        deadline: Deadline,
        write: impl FnOnce(Range<usize>) -> hal::Result<()>,
    ) -> hal::Result<()> {
        // What an earlier shrink left is about to be used again, so it must not count twice.
        growable.pages.lock().excess = None;
        self.charge(MemoryKind::Device, bytes - old, deadline, |_| None::<()>)?;
        if old == 0 {
            growable.segment.charge_to(&self.account);
        }
        let missing = bytes.saturating_sub(growable.pages.lock().committed());
        let outcome = self.obtain(MemoryKind::Device, missing, deadline, || growable.commit_up_to(bytes)).and_then(
            |extent_end| {
                let zeroed = growable.pages.lock().zeroed.clone();
                let start = if zeroed.start <= old { zeroed.end.max(old) } else { old };
                // Zeroing the rest of the extent now spares the next small steps a command. A device that checks bounds forbids it.
                let end = if self.tenant.capabilities.suballocation { extent_end } else { bytes };
                write(if start >= bytes { 0..0 } else { start..end })?;
                growable.pages.lock().zeroed = bytes..if start >= bytes { start } else { end };
                growable.len.store(bytes, Ordering::Release);
                Ok(())
            },
        );
        self.with_state(|state| if outcome.is_ok() { state.note_peak() } else { state.charged.memory -= bytes - old });
        outcome
    }

    /// Has what lies past its length unmapped once `uses` has ended.
    fn trim_later(&self, growable: Arc<Growable>, uses: impl FnOnce() -> Points) {
        let (mut pages, len) = (growable.pages.lock(), growable.len());
        let needed = pages.ends.partition_point(|&end| end < len) + usize::from(len > 0);
        if pages.reachable <= len && pages.ends.len() <= needed {
            return;
        }
        pages.excess = Some(self.pending.add(MemoryKind::Device, pages.reachable.saturating_sub(len)));
        let generation = pages.generation;
        drop(pages);
        let uses = uses();
        after(uses.clone(), move || {
            let native = growable.segment.native.clone();
            if uses.iter().all(Point::has_ended) {
                native.clean_up(Blocking::Briefly, move |_| growable.trim(generation));
            }
        });
    }

    pub(super) fn free_growable(&self, block: &Block, uses: Points) {
        let freed = self.with_state(|state| {
            let growable = state.growables.remove(&block.address)?;
            state.charged.memory -= growable.len();
            state.growable_capacity -= block.bytes as u64;
            state.forget_scratch(block);
            Some((self.pending.add(MemoryKind::Device, growable.len()), growable))
        });
        if let Some((pending, growable)) = freed.flatten() {
            self.when_idle(uses, pending, growable, drop);
        }
    }
}
