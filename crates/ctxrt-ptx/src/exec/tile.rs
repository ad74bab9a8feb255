//! The inner step of a tiled kernel: each half of a whole warp reads one shared word, or sixteen in a row.
//!
//! An unrolled loop reads through one register at many offsets. Its lanes are examined once, and after that the first
//! address of each half decides the checks.

use super::Core;
use super::pattern::Pattern;
use crate::program::Op;
use crate::registers::Slot;
use crate::simd::{Half, halves};
use crate::types::SHARED_START;

/// What is known of an address register.
#[derive(Clone, Copy)]
struct Tile {
    register: Slot,
    /// The variable that it points into, as words of the cluster's shared memory.
    start: u32,
    words: u32,
    /// For each half, the first address less the variable's.
    firsts: [u32; 2],
    patterns: [Pattern; 2],
}

/// Valid while a path runs without a break.
#[derive(Default)]
pub(super) struct Tiles([Option<Tile>; 4]);

impl Tile {
    #[inline(always)]
    fn read<V: Half>(&self, variable: &[u32], half: usize, offset: u32) -> Option<V> {
        // The rotation puts a misaligned address out of bounds.
        let index = self.firsts[half].wrapping_add(offset).rotate_right(2) as usize;
        match self.patterns[half] {
            Pattern::Same => Some(V::splat(*variable.get(index)?)),
            Pattern::Adjacent => Some(V::load(variable.get(index..)?.first_chunk()?)),
            Pattern::Scattered => None,
        }
    }
}

impl Core<'_> {
    /// `None` if the load must take the general way.
    #[inline(always)]
    pub fn load_tile<V: Half>(&mut self, op: &Op, offset: u32, unchanged: bool, tiles: &mut Tiles) -> Option<()> {
        let known = &mut tiles.0[op.src[0].index() % 4];
        if !unchanged || known.as_ref().is_none_or(|tile| tile.register != op.src[0]) {
            *known = self.examine::<V>(op.src[0], offset);
        }
        let tile = known.as_ref()?;
        let variable =
            bytemuck::cast_slice(&self.common.shared).get(tile.start as usize..)?.get(..tile.words as usize)?;
        let words = [tile.read::<V>(variable, 0, offset)?, tile.read::<V>(variable, 1, offset)?];
        *self.registers.target::<u32>(op.dst[0])? = bytemuck::cast(words);
        Some(())
    }

    #[inline(always)]
    fn examine<V: Half>(&self, register: Slot, offset: u32) -> Option<Tile> {
        let [low, high] = if register.is_wide() {
            let addresses = halves(self.registers.read::<u64>(register));
            [V::split(&addresses[0], 0)[0], V::split(&addresses[1], 0)[0]]
        } else {
            self.registers.halves::<V>(register)
        };
        let (address, bytes) = self.job.shared_variable(low.lanes()[0].wrapping_add(offset))?;
        Some(Tile {
            register,
            start: (self.threads.rank * self.common.stride + address - SHARED_START) / 4,
            words: bytes / 4,
            firsts: [low.lanes()[0].wrapping_sub(address), high.lanes()[0].wrapping_sub(address)],
            patterns: [Pattern::of(low, 4), Pattern::of(high, 4)],
        })
    }
}
