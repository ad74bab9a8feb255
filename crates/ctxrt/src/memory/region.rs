//! Anything that queued work uses and that must outlive it: a buffer's memory, a module, a graph or a timer.

use std::sync::Arc;

use parking_lot::Mutex;

use super::heap_ranges::Block;
use super::tracker::{Mode, Tracker};
use crate::error::fail;
use crate::native::Segment;
use crate::queue::{Points, Queue, after};
use crate::spin::SpinLock;
use crate::{Context, ErrorKind, MemoryKind, hal, life};

/// In this order, so that threads that share a buffer do not write the cache line of the fields that they all read.
#[repr(C)]
pub struct Region {
    pub tracker: SpinLock<Tracker>,
    backing: Backing,
    /// The context's id, where a launch can read it without following a pointer.
    pub tenant_id: u64,
    pub context: Context,
    pub kind: MemoryKind,
    pub address: u64,
    pub host_address: usize,
}

enum Backing {
    Nothing,
    /// Memory of the context's arena, with the bytes charged for it.
    Block(Block, usize),
    /// Part of a region that is not itself a part.
    Part(Arc<Region>),
    /// Dropped once all uses have ended.
    Resource(Mutex<Option<Box<dyn Send>>>),
}

/// Some bytes of a region.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub region: &'a Arc<Region>,
    pub offset: usize,
    pub bytes: usize,
}

/// One use of a region by some work.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub region: &'a Arc<Region>,
    pub mode: Mode,
    pub offset: usize,
    pub bytes: usize,
}

impl Region {
    #[inline]
    fn new(context: &Context, place: (MemoryKind, u64, usize), tracker: Tracker, backing: Backing) -> Arc<Self> {
        let (kind, address, host_address) = place;
        let (tenant_id, context) = (context.tenant().id, context.clone());
        Arc::new(Self { tracker: SpinLock::new(tracker), tenant_id, context, kind, address, host_address, backing })
    }

    /// Uninitialised memory that `queue` can use at once. Without a queue, no work uses it any more.
    #[inline]
    pub fn allocate(
        context: &Context,
        kind: MemoryKind,
        bytes: usize,
        queue: Option<&Queue>,
    ) -> hal::Result<Arc<Self>> {
        if bytes == 0 {
            return Ok(Self::new(context, (kind, 0, 0), Tracker::default(), Backing::Nothing));
        }
        let (block, last) = context.inner().arena.allocate(context, kind, bytes, queue)?;
        let place = (kind, block.address, block.host_address());
        Ok(Self::new(context, place, Tracker::after(last), Backing::Block(block, bytes)))
    }

    /// Stands for a native object, which `close` releases too. Call it with a pass.
    pub fn token(context: &Context, resource: impl Send + 'static) -> Arc<Self> {
        Self::foreign(context, (MemoryKind::Device, 0, 0), resource)
    }

    /// Memory that stays valid until `resource` is dropped. Call it with a pass.
    pub fn foreign(context: &Context, place: (MemoryKind, u64, usize), resource: impl Send + 'static) -> Arc<Self> {
        let backing = Backing::Resource(Mutex::new(Some(Box::new(resource))));
        let region = Self::new(context, place, Tracker::default(), backing);
        context.inner().resources.lock().insert(Arc::as_ptr(&region).addr(), Arc::downgrade(&region));
        region
    }

    /// Device memory that this token's object owns.
    pub fn owned_memory(self: &Arc<Self>, address: u64) -> Arc<Self> {
        Self::new(&self.context, (MemoryKind::Device, address, 0), Tracker::default(), Backing::Part(self.clone()))
    }

    /// The bytes from `offset` on, with the uses so far and none that come later.
    pub fn part(self: &Arc<Self>, offset: usize) -> Arc<Self> {
        let root = if let Backing::Part(root) = &self.backing { root } else { self };
        let host_address = if self.host_address == 0 { 0 } else { self.host_address + offset };
        let tracker = self.tracker.lock().clone();
        Self::new(
            &self.context,
            (self.kind, self.address + offset as u64, host_address),
            tracker,
            Backing::Part(root.clone()),
        )
    }

    /// What keeps its memory mapped after the context has closed. Call it with a pass.
    pub fn segment(&self) -> Option<Arc<Segment>> {
        match &self.backing {
            Backing::Block(block, _) => self.context.inner().arena.segment_of(block),
            Backing::Part(root) => root.segment(),
            Backing::Nothing | Backing::Resource(_) => None,
        }
    }

    /// Its unfinished uses, unless something else also holds it or its memory.
    pub fn uses_if_sole_owner(self: &Arc<Self>) -> Option<Points> {
        let mut uses = if let Backing::Part(root) = &self.backing { root.uses_if_sole_owner()? } else { Points::new() };
        let is_sole = Arc::strong_count(self) == 1;
        uses.extend(self.tracker.lock().clone().take_unfinished());
        is_sole.then_some(uses)
    }

    /// Whether work on a stream of `user` may use it.
    #[inline(always)]
    pub fn serves(&self, user: &Context) -> bool {
        self.tenant_id == user.tenant().id
            || (self.context.inner().is_default && self.context.tenant().native_id == user.tenant().native_id)
    }

    #[inline]
    pub fn check_user(&self, user: &Context) -> hal::Result<()> {
        if self.serves(user) { Ok(()) } else { self.wrong_context("buffer", user) }
    }

    #[cold]
    pub fn wrong_context<T>(&self, what: &str, user: &Context) -> hal::Result<T> {
        let describe = |context: &Context| format!("context {:?} on {}", context.name(), context.device().id());
        let message =
            format!("the {what} belongs to {}, and the stream to {}", describe(&self.context), describe(user));
        fail(ErrorKind::WrongContext, message)
    }

    /// Refuses later uses, and drops the resource once the earlier ones and `others` have ended.
    pub fn release_resource(&self, mut others: Points) {
        let Backing::Resource(resource) = &self.backing else { return };
        {
            let mut tracker = self.tracker.lock();
            tracker.closed = true;
            others.extend(tracker.take_unfinished());
        }
        let resource = resource.lock().take();
        after(others, || drop(resource));
    }
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        if life::forked() {
            return std::mem::forget(std::mem::replace(&mut self.backing, Backing::Nothing));
        }
        match &self.backing {
            Backing::Nothing => {}
            Backing::Block(block, charged) => {
                self.context.inner().arena.free(*block, *charged, self.tracker.get_mut().take_unfinished());
            }
            Backing::Part(root) => root.tracker.lock().keep_for(&self.tracker.get_mut().take_unfinished()),
            Backing::Resource(_) => {
                self.context.inner().resources.lock().remove(&std::ptr::from_ref(self).addr());
                self.release_resource(Points::new());
            }
        }
    }
}

impl<'a> View<'a> {
    #[inline]
    pub fn address(self) -> u64 {
        self.region.address + self.offset as u64
    }

    #[inline]
    pub fn place(self) -> hal::Place {
        hal::Place { kind: self.region.kind, address: self.address() }
    }

    /// At most `bytes`, from `offset` on.
    #[inline]
    pub fn piece(self, offset: usize, bytes: usize) -> Self {
        Self { region: self.region, offset: self.offset + offset, bytes: bytes.min(self.bytes - offset) }
    }

    #[inline]
    pub fn used(self, mode: Mode) -> Use<'a> {
        Use { region: self.region, mode, offset: self.offset, bytes: self.bytes }
    }
}

impl<'a> Use<'a> {
    /// A use whose extent does not matter.
    pub fn of(region: &'a Arc<Region>, mode: Mode) -> Self {
        Self { region, mode, offset: 0, bytes: 0 }
    }
}
