//! Borrowed elements of a buffer, and how the borrower uses them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::{Buffer, View};
use crate::Result;
use crate::error::invalid;

/// Elements of a [`Buffer`] that work reads. `&Buffer` converts to it.
pub struct Slice<'a, T> {
    pub(crate) view: View<'a>,
    len: usize,
    _element: PhantomData<fn() -> T>,
}

/// Elements of a [`Buffer`] that work writes, and may read. `&mut Buffer` converts to it.
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>);

/// A kernel argument that takes no part in ordering. See [`Buffer::unordered`].
#[derive(Clone, Copy)]
pub struct Unordered<'a>(pub(crate) View<'a>);

impl<T> Slice<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of its first element. See [`Buffer::address`].
    pub fn address(&self) -> u64 {
        self.view.address()
    }

    /// Some of its elements.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough for an inclusive `usize::MAX`.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let cause = invalid(format!("the range {start}..{end} does not lie within {} elements", self.len));
            return self.view.region.context.label("slicing a buffer", cause);
        }
        let len = (end - start) as usize;
        Ok(Self { view: self.view.piece(start as usize * size_of::<T>(), len * size_of::<T>()), len, ..self })
    }
}

impl<T> SliceMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The address of its first element. See [`Buffer::address`].
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Some of its elements.
    pub fn slice_mut(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }
}

impl<T> Clone for Slice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slice<'_, T> {}

impl<'a, T> From<&'a Buffer<T>> for Slice<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self { view: buffer.view(), len: buffer.len(), _element: PhantomData }
    }
}

impl<'a, T> From<&'a Arc<Buffer<T>>> for Slice<'a, T> {
    #[inline]
    fn from(buffer: &'a Arc<Buffer<T>>) -> Self {
        Self::from(&**buffer)
    }
}

impl<'a, T> From<&'a SliceMut<'_, T>> for Slice<'a, T> {
    fn from(slice: &'a SliceMut<'_, T>) -> Self {
        slice.0
    }
}

impl<'a, T> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.as_write()
    }
}

impl<'a, T> From<&'a mut SliceMut<'_, T>> for SliceMut<'a, T> {
    fn from(slice: &'a mut SliceMut<'_, T>) -> Self {
        Self(slice.0)
    }
}

impl<T> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("address", &self.address()).field("len", &self.len).finish()
    }
}

impl<T> fmt::Debug for SliceMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SliceMut").field(&self.0).finish()
    }
}

impl fmt::Debug for Unordered<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unordered").field("address", &self.0.address()).finish()
    }
}
