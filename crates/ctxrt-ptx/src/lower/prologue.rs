//! Moves the ops whose results are the same in every block to the front of a kernel.
//!
//! A warp keeps its registers from one block to the next, so it runs those ops only in its first.

use crate::program::{Action, Function, Op, Special};
use crate::registers::Slot;

pub(super) fn gather(function: &mut Function, registers: usize, labels: &[u32]) {
    if !function.is_kernel {
        return;
    }
    let mut writes = vec![0u8; registers];
    for slot in function.ops.iter().flat_map(|op| op.dst).filter(|slot| !slot.is_constant()) {
        writes[slot.index()] = writes[slot.index()].saturating_add(1);
    }
    let is_invariant = |op: &Op| {
        matches!(op.action, Action::Argument(..) | Action::Special(Special::Thread(_) | Special::BlockSize(_)))
            && op.guard == Slot::NONE
            && !op.dst[0].is_constant()
            && writes[op.dst[0].index()] == 1
    };
    // Only the ops before the first label can change places without moving one.
    let entry = labels.iter().min().map_or(function.ops.len(), |&label| label as usize);
    let mut ops: Vec<_> = function.ops.drain(..entry).zip(function.places.drain(..entry)).collect();
    ops.sort_by_key(|(op, _)| !is_invariant(op));
    function.prologue = ops.partition_point(|(op, _)| is_invariant(op)) as u32;
    function.places.splice(..0, ops.iter().map(|(_, place)| *place));
    function.ops.splice(..0, ops.into_iter().map(|(op, _)| op));
}
