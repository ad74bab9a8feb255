//! The descriptor of a ranked memref: `{base, data, offset, sizes[rank], strides[rank]}`.

use std::ops::Range;

use super::Address;
use crate::boundary::{Result, array, checked};

const HEADER_WORDS: usize = 3;

pub struct Memref<'a> {
    data: Address,
    offset: i64,
    pub sizes: &'a [i64],
    pub strides: &'a [i64],
}

impl Memref<'_> {
    /// # Safety
    /// `descriptor` is null, or one of this rank is there for as long as the result.
    pub unsafe fn read(rank: i64, descriptor: *const i64) -> Result<Self> {
        let rank = usize::from(checked::<u16, _>("rank", rank)?);
        // SAFETY: the caller's promise.
        let words = unsafe { array("memref descriptor", descriptor, HEADER_WORDS + 2 * rank) }?;
        let (sizes, strides) = words[HEADER_WORDS..].split_at(rank);
        Ok(Self { data: words[1] as Address, offset: words[2], sizes, strides })
    }

    /// The address of the element whose indices are all zero.
    pub fn origin(&self, element_bytes: i64) -> Result<Address> {
        self.address_of(self.offset.into(), element_bytes)
    }

    /// The least range that holds every element. For a strided view, that includes the gaps.
    pub fn extent(&self, element_bytes: i64) -> Result<Range<Address>> {
        if element_bytes < 0 || self.sizes.iter().any(|&size| size < 0) {
            return Err(format!("the memref has sizes {:?} and elements of {element_bytes} bytes", self.sizes).into());
        }
        if self.sizes.contains(&0) {
            return Ok(0..0);
        }
        let (mut first, mut last) = (i128::from(self.offset), i128::from(self.offset));
        for (&size, &stride) in self.sizes.iter().zip(self.strides) {
            let end = if stride < 0 { &mut first } else { &mut last };
            *end = end.saturating_add(i128::from(size - 1) * i128::from(stride));
        }
        Ok(self.address_of(first, element_bytes)?..self.address_of(last.saturating_add(1), element_bytes)?)
    }

    fn address_of(&self, element: i128, element_bytes: i64) -> Result<Address> {
        checked(
            "address of a memref's element",
            element.saturating_mul(element_bytes.into()).saturating_add(self.data as i128),
        )
    }
}
