//! Loads and stores by a whole warp at once.
//!
//! These serve accesses that all lie in one allocation and pass every check. Anything else goes thread by thread, which
//! also finds the thread to blame.

use bytemuck::Pod;

use super::memory::Request;
use super::regions::Span;
use super::{Core, Result, first_lane};
use crate::program::{Access, Op, Order};
use crate::registers::{LANES, Slot, blend, lanes};
use crate::types::{SHARED_START, Space};

/// Patterns are looked for in each half of a warp, since a row of a 16-wide block is one.
pub(super) const HALF: usize = LANES / 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pattern {
    Adjacent,
    Same,
    Scattered,
}

impl Pattern {
    #[inline(always)]
    pub fn of(offsets: &[u32; HALF], step: u32) -> Self {
        let (mut adjacent, mut same) = (true, true);
        for lane in 0..HALF {
            adjacent &= offsets[lane] == offsets[0].wrapping_add(lane as u32 * step);
            same &= offsets[lane] == offsets[0];
        }
        if adjacent {
            Self::Adjacent
        } else if same {
            Self::Same
        } else {
            Self::Scattered
        }
    }
}

/// An access's bytes are valid and aligned at `base` plus each offset. Inactive lanes repeat an active one's.
struct Located {
    base: *mut u8,
    offsets: [u32; LANES],
}

#[inline(always)]
pub(super) fn halves<T: Pod>(row: &[T; LANES]) -> &[[T; HALF]] {
    row.as_chunks().0
}

impl Located {
    /// `skip` plus the size of `T` must be within the access.
    #[inline(always)]
    unsafe fn gather<T: Pod>(&self, skip: usize) -> [T; LANES] {
        let mut values = [T::zeroed(); LANES];
        for (values, offsets) in values.as_chunks_mut::<HALF>().0.iter_mut().zip(halves(&self.offsets)) {
            // SAFETY: each lane's bytes are valid, and adjacent lanes' bytes are together those of the array.
            unsafe {
                let at = |lane: usize| self.base.add(offsets[lane] as usize + skip).cast::<T>();
                match Pattern::of(offsets, size_of::<T>() as u32) {
                    Pattern::Adjacent => *values = at(0).cast::<[T; HALF]>().read(),
                    Pattern::Same => *values = [at(0).read(); HALF],
                    Pattern::Scattered => (0..HALF).for_each(|lane| values[lane] = at(lane).read()),
                }
            }
        }
        values
    }

    /// As for `gather`, and the memory must be writable.
    #[inline(always)]
    unsafe fn scatter<T: Pod>(&self, skip: usize, values: &[T; LANES], mask: u32) {
        for half in 0..2 {
            let (values, offsets, mask) =
                (&halves(values)[half], &halves(&self.offsets)[half], mask >> (half * HALF) & 0xffff);
            // SAFETY: as in `gather`.
            unsafe {
                let at = |lane: usize| self.base.add(offsets[lane % HALF] as usize + skip).cast::<T>();
                if mask == 0xffff && Pattern::of(offsets, size_of::<T>() as u32) == Pattern::Adjacent {
                    at(0).cast::<[T; HALF]>().write(*values);
                } else {
                    lanes(mask).for_each(|lane| at(lane).write(values[lane % HALF]));
                }
            }
        }
    }
}

/// Converts each lane. Unlike `array::map`, this is always compiled for the caller's instruction set.
#[inline(always)]
fn convert<A: Copy, B: Pod>(row: &[A; LANES], change: impl Fn(A) -> B) -> [B; LANES] {
    let mut changed = [B::zeroed(); LANES];
    for lane in 0..LANES {
        changed[lane] = change(row[lane]);
    }
    changed
}

/// Whether `bytes` fit below `limit` at each offset, and are aligned.
#[inline(always)]
fn all_fit(offsets: &[u32; LANES], bytes: u32, limit: u32) -> bool {
    // The rotation moves any misaligned bits to the top.
    let (shift, mut fit) = (bytes.trailing_zeros(), true);
    for offset in offsets {
        fit &= offset.rotate_right(shift) < limit >> shift;
    }
    fit
}

impl Core<'_> {
    /// The space that all the threads address, if it is the same for all; else any.
    #[inline(always)]
    fn space(&self, op: &Op, access: &Access, mask: u32) -> Space {
        match access.space {
            Space::Generic => Space::of(self.registers.get(op.src[0], first_lane(mask)).wrapping_add(access.offset)),
            space => space,
        }
    }

    /// Each address less `start`; `None` if one is 4 GiB or more above it.
    #[inline(always)]
    fn offsets(&self, op: &Op, access: &Access, mask: u32, start: u64) -> Option<[u32; LANES]> {
        let shift = access.offset.wrapping_sub(start);
        let flat = matches!(access.space, Space::Generic | Space::Global);
        let mut offsets = if op.src[0].is_wide() {
            let wide = convert(self.registers.read::<u64>(op.src[0]), |address| address.wrapping_add(shift));
            let mut far = false;
            for lane in 0..LANES {
                far |= (wide[lane] >> 32 != 0) & (mask & 1 << lane != 0);
            }
            if far && flat {
                return None;
            }
            convert(&wide, |offset| offset as u32)
        } else if flat {
            return None;
        } else {
            convert(self.registers.read::<u32>(op.src[0]), |address| address.wrapping_add(shift as u32))
        };
        if mask != u32::MAX {
            let active = [offsets[first_lane(mask)]; LANES];
            blend(&mut offsets, &active, !mask);
        }
        Some(offsets)
    }

    #[inline(always)]
    fn locate_all(&mut self, op: &Op, access: &Access, space: Space, mask: u32, writes: bool) -> Option<Located> {
        let (bytes, window) = (access.bytes() as u32, if access.space == Space::Generic { space.window() } else { 0 });
        let (start, limit, span) = match space {
            Space::Shared => (window + u64::from(SHARED_START), self.job.shared_bytes, None),
            Space::Global => {
                let first = self.registers.get(op.src[0], first_lane(mask)).wrapping_add(access.offset);
                let span = self.regions.find(first, self.job).filter(|span| span.writable || !writes)?;
                // Offsets have 32 bits, so a larger allocation is seen through a window around the first address.
                let start =
                    (span.start.max(first.saturating_sub(1 << 30)) + u64::from(bytes) - 1) & !(u64::from(bytes) - 1);
                (start, (span.start + span.bytes).saturating_sub(start).min(1 << 31) as u32, Some(span))
            }
            _ => return None,
        };
        let offsets = self.offsets(op, access, mask, start)?;
        if !all_fit(&offsets, bytes, limit) {
            return None;
        }
        let block = self.threads.rank * self.common.stride;
        if self.job.launch.check_races {
            let quiet = match (span, &mut self.common.shadow) {
                (Some(span), _) => self.watch_runs(span, start, &{ offsets }, bytes, mask, writes),
                (None, Some(shadow)) => shadow.touch_all(block, &{ offsets }, bytes, mask, self.threads.number, writes),
                (None, None) => true,
            };
            if !quiet {
                return None;
            }
        }
        let base = match span {
            Some(_) => std::ptr::with_exposed_provenance_mut(start as usize),
            None => self.common.shared.as_mut_ptr().cast::<u8>().wrapping_add(block as usize),
        };
        Some(Located { base, offsets })
    }

    /// Whether each run of adjacent global bytes passes the race checks.
    #[inline(never)]
    fn watch_runs(&self, span: Span, start: u64, offsets: &[u32; LANES], bytes: u32, mask: u32, writes: bool) -> bool {
        let watch = |from: u32, to: u32| {
            let request = Request {
                lane: 0,
                space: Space::Global,
                address: start + u64::from(from),
                bytes: (to - from).into(),
                writes,
                order: Order::Plain,
            };
            self.watch_global(request, span).is_ok()
        };
        let (mut from, mut to) = (offsets[first_lane(mask)], offsets[first_lane(mask)]);
        for offset in lanes(mask).map(|lane| offsets[lane]) {
            if !(from..=to).contains(&offset) {
                if !watch(from, to) {
                    return false;
                }
                (from, to) = (offset, offset);
            }
            to = to.max(offset + bytes);
        }
        watch(from, to)
    }

    /// The row of local memory that all the threads address, if they use whole words at the same address.
    #[inline(always)]
    fn local_row(&self, op: &Op, access: &Access, mask: u32) -> Option<usize> {
        let start = match access.space {
            Space::Frame => u64::from(self.frame).wrapping_neg(),
            Space::Generic => Space::Local.window(),
            _ => 0,
        };
        let (offsets, bytes) = (self.offsets(op, access, mask, start)?, access.bytes() as u32);
        let (address, end) = (offsets[0], offsets[0].checked_add(bytes)?);
        let mut fit = access.size >= 4 && address & (bytes - 1) == 0;
        for lane in 0..LANES {
            fit &= (offsets[lane] == address) & ((end <= self.threads.local.tops[lane]) | (mask & 1 << lane == 0));
        }
        fit.then_some(address as usize / 4)
    }

    #[inline(always)]
    pub fn load(&mut self, op: &Op, access: &Access, mask: u32, pc: u32) -> Result {
        let space = self.space(op, access, mask);
        if access.order != Order::Plain {
            return self.load_each(op, access, mask, pc);
        } else if let Some(located) = self.locate_all(op, access, space, mask, false) {
            for (index, &dst) in op.dst.iter().enumerate().take(access.count.into()) {
                let skip = index * usize::from(access.size);
                // SAFETY: the access has `count` values of `size` bytes.
                let values = unsafe {
                    match (access.size, access.signed) {
                        (4, _) => located.gather::<u32>(skip),
                        (2, false) => convert(&located.gather::<u16>(skip), u32::from),
                        (2, true) => convert(&located.gather::<u16>(skip), |value| value as i16 as u32),
                        (1, false) => convert(&located.gather::<u8>(skip), u32::from),
                        (1, true) => convert(&located.gather::<u8>(skip), |value| value as i8 as u32),
                        _ => {
                            self.registers.write(dst, &located.gather::<u64>(skip), mask);
                            continue;
                        }
                    }
                };
                self.write_extended(dst, &values, access.signed, mask);
            }
        } else if let (Space::Local | Space::Frame, Some(row)) = (space, self.local_row(op, access, mask)) {
            for (index, &dst) in op.dst.iter().enumerate().take(access.count.into()) {
                let words = &self.threads.local.words[row + index * usize::from(access.size / 4)..];
                if access.size == 4 {
                    self.write_extended(dst, &{ words[0].0 }, access.signed, mask);
                    continue;
                }
                let mut values = convert(&words[0].0, u64::from);
                (0..LANES).for_each(|lane| values[lane] |= u64::from(words[1].0[lane]) << 32);
                self.registers.write(dst, &values, mask);
            }
        } else {
            return self.load_each(op, access, mask, pc);
        }
        Ok(())
    }

    #[inline(always)]
    fn write_extended(&mut self, dst: Slot, values: &[u32; LANES], signed: bool, mask: u32) {
        match (dst.is_wide(), signed) {
            (false, _) => self.registers.write(dst, values, mask),
            (true, false) => self.registers.write(dst, &convert(values, u64::from), mask),
            (true, true) => self.registers.write(dst, &convert(values, |value| value as i32 as u64), mask),
        }
    }

    #[inline(always)]
    fn low_words(&self, slot: Slot) -> [u32; LANES] {
        if slot.is_wide() {
            convert(self.registers.read::<u64>(slot), |value| value as u32)
        } else {
            *self.registers.read(slot)
        }
    }

    #[inline(always)]
    pub fn store(&mut self, op: &Op, access: &Access, mask: u32) -> Result {
        let space = self.space(op, access, mask);
        let sources = op.src[1..].iter().enumerate().take(access.count.into());
        self.activity.stored = true;
        if access.order != Order::Plain {
            return self.store_each(op, access, mask);
        } else if let Some(located) = self.locate_all(op, access, space, mask, true) {
            for (index, &src) in sources {
                let skip = index * usize::from(access.size);
                // SAFETY: the access has `count` values of `size` bytes, and was located for writing.
                unsafe {
                    match access.size {
                        4 => located.scatter(skip, &self.low_words(src), mask),
                        2 => located.scatter(skip, &convert(&self.low_words(src), |value| value as u16), mask),
                        1 => located.scatter(skip, &convert(&self.low_words(src), |value| value as u8), mask),
                        _ => located.scatter(skip, &self.registers.widened(src), mask),
                    }
                }
            }
        } else if let (Space::Local | Space::Frame, Some(row)) = (space, self.local_row(op, access, mask)) {
            for (index, &src) in sources {
                let values = self.registers.widened(src);
                let words = &mut self.threads.local.words[row + index * usize::from(access.size / 4)..];
                blend(&mut words[0].0, &convert(&values, |value| value as u32), mask);
                if access.size == 8 {
                    blend(&mut words[1].0, &convert(&values, |value| (value >> 32) as u32), mask);
                }
            }
        } else {
            return self.store_each(op, access, mask);
        }
        Ok(())
    }
}
