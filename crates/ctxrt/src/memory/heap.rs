//! One context's cache of one kind of memory: which block to hand out, and which segments to keep.

use std::collections::HashMap;
use std::sync::Arc;

use super::heap_ranges::{Block, Free, IDLE, Ranges, tag};
use crate::native::Segment;
use crate::queue::Point;

/// Segments are multiples of this, the GPU's page size.
pub const SEGMENT_STEP: usize = 2 << 20;
const MAX_RECENT: usize = 8;

/// A segment to give back once its last use has ended.
pub type Surplus = (Arc<Segment>, Option<Point>);

#[derive(Default)]
pub struct Heap {
    segments: HashMap<u64, Arc<Segment>>,
    /// The last blocks freed, kept out of `ranges`: loops ask for the same sizes again.
    recent: Vec<Free>,
    ranges: Ranges,
    reserved: usize,
    handed_out: usize,
    peak: usize,
}

impl Heap {
    #[inline]
    pub fn idle_bytes(&self) -> usize {
        self.reserved - self.handed_out
    }

    /// A cached block of exactly `bytes` that the queue `user` can use at once.
    #[inline]
    pub fn take(&mut self, user: u64, bytes: usize) -> Option<Free> {
        let usable = |last: &Option<Point>| tag(last) == user || last.as_ref().is_none_or(Point::has_ended);
        let free = match self.recent.iter().rposition(|(block, last)| block.bytes == bytes && usable(last)) {
            Some(index) => self.recent.remove(index),
            None => self.take_from_ranges(user, bytes)?,
        };
        self.note_handed_out(bytes);
        Some(free)
    }

    /// Adds a new segment and hands out its first `bytes`.
    pub fn grow(&mut self, segment: Segment, bytes: usize) -> Block {
        let allocation = segment.allocation;
        self.segments.insert(allocation.address, Arc::new(segment));
        self.reserved += allocation.bytes;
        self.note_handed_out(bytes);
        self.ranges.cut((Block::whole(allocation), None), bytes).0
    }

    #[inline]
    pub fn give_back(&mut self, free: Free) {
        self.handed_out -= free.0.bytes;
        if self.recent.len() == MAX_RECENT {
            self.ranges.insert(self.recent.remove(0));
        }
        self.recent.push(free);
    }

    /// Takes a block that is a whole segment out of the heap, instead of caching it.
    pub fn detach(&mut self, block: &Block) -> Option<Arc<Segment>> {
        self.handed_out -= block.bytes;
        self.remove_segment(block)
    }

    /// The idle bytes that may stay when the heap grows for `bytes`, for it to hold at most 1.125 times its peak.
    /// The margin up to 1.25 is for segments that are partly in use.
    pub fn idle_allowance(&self, bytes: usize) -> usize {
        let wanted = self.handed_out.saturating_add(bytes);
        let peak = self.peak.max(wanted);
        (peak - wanted).saturating_add(peak / 8)
    }

    /// Takes out free segments until at most `idle_bytes` are idle, or none is left.
    pub fn shrink(&mut self, idle_bytes: usize) -> Vec<Surplus> {
        let mut surplus = Vec::new();
        self.flush_recent();
        while self.idle_bytes() > idle_bytes
            && let Some((block, last)) = self.ranges.pop_whole()
        {
            surplus.extend(self.remove_segment(&block).map(|segment| (segment, last)));
        }
        surplus
    }

    /// Looks for work that has ended, and returns whether some free range still waits.
    pub fn sweep(&mut self) -> bool {
        self.flush_recent();
        self.ranges.sweep(IDLE);
        self.ranges.has_pending()
    }

    pub fn segment_of(&self, block: &Block) -> Option<Arc<Segment>> {
        self.segments.get(&block.segment.address).cloned()
    }

    pub fn into_segments(self) -> impl Iterator<Item = Arc<Segment>> {
        self.segments.into_values()
    }

    fn take_from_ranges(&mut self, user: u64, bytes: usize) -> Option<Free> {
        // A small block would keep a large segment from ever going back to the driver.
        let suits = |block: &Block| !block.is_whole() || block.bytes <= SEGMENT_STEP.max(bytes.saturating_mul(4));
        self.flush_recent();
        self.ranges.take(user, bytes, suits).or_else(|| {
            self.ranges.sweep(user);
            self.ranges.take(user, bytes, suits)
        })
    }

    fn flush_recent(&mut self) {
        self.recent.drain(..).for_each(|free| self.ranges.insert(free));
    }

    fn remove_segment(&mut self, block: &Block) -> Option<Arc<Segment>> {
        self.reserved -= block.segment.bytes;
        self.segments.remove(&block.segment.address)
    }

    #[inline]
    fn note_handed_out(&mut self, bytes: usize) {
        self.handed_out += bytes;
        self.peak = self.peak.max(self.handed_out);
    }
}
