//! The lock order. A thread that holds a lock may wait only for one of a higher rank.
//!
//! Debug builds check that at every `lock`. A `try_lock` cannot deadlock, so it may come in any order. Locks of one rank
//! are held together only where the rank says so. The locks inside `base` are not ranked: nothing runs under them.

/// A lock's place in the order.
pub type Rank = u8;

/// The starting or stopping of the trace.
pub const TRACE_SWITCH: Rank = 1;
/// A device's turn to take memory back from its contexts.
pub const RECLAIM: Rank = 2;
/// A context's going to sleep or waking.
pub const RESIDENCY: Rank = 3;
/// The copying of a context's bytes, for that.
pub const MOVING: Rank = 4;
/// A device's default context, while it is made.
pub const DEFAULT_CONTEXT: Rank = 5;
/// A staging slot, for as long as the host copies through it. Only ever tried.
pub const STAGING_SLOT: Rank = 6;
/// The record of which contexts are closing which.
pub const CLOSING: Rank = 7;
/// A module's tables of instances, kernels and globals.
pub const MODULE: Rank = 8;
/// A queue's state. Only a copy through the host takes several, and all but the first of those are its own.
pub const QUEUE: Rank = 9;
/// A context's aliases of its functions' arguments.
pub const ALIASES: Rank = 10;
/// A region's tracker. Several are taken in the order of their addresses.
pub const TRACKER: Rank = 11;
/// A native context's imports of other processes' memory, or a growable buffer's sizes.
pub const PAGES: Rank = 12;
/// A context's heaps, or its frozen memory.
pub const ARENA: Rank = 13;
/// What is mapped in a segment.
pub const SEGMENT: Rank = 14;
/// A thread group's lease of a context.
pub const LEASE: Rank = 15;
/// A tenant's lists of queues, resources and foreign uses, and its callbacks.
pub const TENANT: Rank = 16;
/// A stream's timed commands, or its host clock.
pub const TRACK: Rank = 17;
/// The trace's file, while it is written.
pub const TRACE_FILE: Rank = 18;
/// A native context's room for graphs, while the driver makes it.
pub const GRAPH_RESERVE: Rank = 19;
/// A value or a table that is only read or replaced under its lock.
pub const LEAF: Rank = 20;

#[cfg(debug_assertions)]
pub(super) mod held {
    use std::cell::Cell;

    use super::{LEAF, QUEUE, Rank, TRACKER};

    thread_local! {
        /// How many locks of each rank this thread holds.
        static HELD: [Cell<u32>; LEAF as usize + 1] = const { [const { Cell::new(0) }; LEAF as usize + 1] };
    }

    pub fn check(rank: Rank) {
        let first_forbidden = if rank == QUEUE || rank == TRACKER { rank + 1 } else { rank };
        let held = HELD.with(|held| (first_forbidden..=LEAF).find(|&other| held[usize::from(other)].get() > 0));
        assert_eq!(held, None, "a lock of rank {rank} is taken against the lock order");
    }

    pub fn add(rank: Rank, change: i32) {
        HELD.with(|held| held[usize::from(rank)].update(|count| count.wrapping_add_signed(change)));
    }
}

#[cfg(not(debug_assertions))]
pub(super) mod held {
    #[inline(always)]
    pub fn check(_: super::Rank) {}

    #[inline(always)]
    pub fn add(_: super::Rank, _: i32) {}
}
