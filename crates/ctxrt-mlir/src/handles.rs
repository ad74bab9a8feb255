//! The numbers that stand for the runtime's objects.
//!
//! The low bits of a handle give its kind, and are odd, so no driver's handle or address passes for one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use crate::boundary::Result;

/// Passed in C as a pointer.
pub type Handle = usize;

const KIND_BITS: u32 = 4;

#[derive(Clone, Copy)]
pub enum Kind {
    Stream = 1,
    Event = 3,
    Module = 5,
    Function = 7,
    Sparse = 9,
    Structured = 11,
}

pub struct Table<T> {
    kind: Kind,
    issued: AtomicUsize,
    live: RwLock<BTreeMap<Handle, T>>,
}

impl<T: Clone> Table<T> {
    pub const fn new(kind: Kind) -> Self {
        Self { kind, issued: AtomicUsize::new(0), live: RwLock::new(BTreeMap::new()) }
    }

    pub fn insert(&self, value: T) -> Handle {
        let handle = (self.issued.fetch_add(1, Ordering::Relaxed) + 1) << KIND_BITS | self.kind as usize;
        self.live.write().insert(handle, value);
        handle
    }

    /// Whether this table gave out `handle`, which may have been removed since.
    pub fn has_issued(&self, handle: Handle) -> bool {
        handle % (1 << KIND_BITS) == self.kind as usize
            && (1..=self.issued.load(Ordering::Relaxed)).contains(&(handle >> KIND_BITS))
    }

    #[inline]
    pub fn find(&self, handle: Handle) -> Option<T> {
        self.live.read().get(&handle).cloned()
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Result<T> {
        self.find(handle).map_or_else(|| self.refuse(handle), Ok)
    }

    /// `None` if it was removed before.
    pub fn remove(&self, handle: Handle) -> Result<Option<T>> {
        if self.has_issued(handle) { Ok(self.forget(handle)) } else { self.refuse(handle) }
    }

    /// Like `remove`, for a handle that is known to be good.
    pub fn forget(&self, handle: Handle) -> Option<T> {
        self.live.write().remove(&handle)
    }

    /// Like `remove`, and enters the value in `other`. A thread that looks here and then there cannot miss it.
    pub fn move_to(&self, other: &Self, handle: Handle) -> Result<Option<T>> {
        let mut destination = other.live.write();
        Ok(self.remove(handle)?.inspect(|value| _ = destination.insert(handle, value.clone())))
    }

    pub fn all(&self) -> Vec<T> {
        self.live.read().values().cloned().collect()
    }

    #[cold]
    pub fn refuse<R>(&self, handle: Handle) -> Result<R> {
        let what = match self.kind {
            Kind::Stream => "stream",
            Kind::Event => "event",
            Kind::Module => "module",
            Kind::Function => "function",
            Kind::Sparse | Kind::Structured => "descriptor",
        };
        Err(match handle {
            0 => format!("the {what} is null"),
            _ if self.has_issued(handle) => format!("the {what} {handle:#x} has been destroyed"),
            _ => format!("{handle:#x} is no {what} that this library made"),
        }
        .into())
    }
}
