//! The free ranges of a heap: best fit, merged with their neighbours.
//!
//! A range that queued work still uses is tagged with that work's queue, and serves only that queue until the work has
//! ended. Reuse therefore never makes one stream wait for another.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::hal;
use crate::queue::Point;

/// The tag of a range that no work uses. No queue has this id.
pub const IDLE: u64 = 0;

/// A piece of one allocation.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: usize,
    pub segment: hal::Allocation,
}

/// A free block, with the end of its last use unless that is known to have passed.
pub type Free = (Block, Option<Point>);

#[derive(Default)]
pub struct Ranges {
    /// Each with the time of its insertion.
    by_address: BTreeMap<u64, (Free, u64)>,
    /// (tag, whether it is a whole segment, bytes, address).
    by_size: BTreeSet<(u64, bool, usize, u64)>,
    /// The addresses of the whole segments.
    whole_by_time: BTreeMap<u64, u64>,
    time: u64,
}

impl Block {
    pub fn whole(segment: hal::Allocation) -> Self {
        Self { address: segment.address, bytes: segment.bytes, segment }
    }

    pub fn is_whole(&self) -> bool {
        self.bytes == self.segment.bytes
    }

    #[inline]
    pub fn host_address(&self) -> usize {
        match self.segment.host_address {
            0 => 0,
            base => base + (self.address - self.segment.address) as usize,
        }
    }

    fn end(&self) -> u64 {
        self.address + self.bytes as u64
    }
}

#[inline]
pub fn tag(last: &Option<Point>) -> u64 {
    last.as_ref().map_or(IDLE, |point| point.queue.id)
}

impl Ranges {
    /// Adds a range, merged with the neighbours that have its tag.
    pub fn insert(&mut self, (block, last): Free) {
        let last = last.filter(|point| !point.has_ended());
        let own = tag(&last);
        self.insert_merging((block, last), |other| other == own);
    }

    /// Takes out the smallest range of these sizes that the queue `user` can have: a `whole` segment, or part of one.
    pub fn take(&mut self, user: u64, whole: bool, sizes: RangeInclusive<usize>) -> Option<Free> {
        let (least, most) = sizes.into_inner();
        let smallest = |tag| self.by_size.range((tag, whole, least, 0)..=(tag, whole, most, u64::MAX)).next();
        self.remove([user, IDLE].into_iter().filter_map(smallest).min_by_key(|key| key.2)?.3)
    }

    /// Returns the first `bytes` of a range and keeps the rest.
    pub fn cut(&mut self, (block, last): Free, bytes: usize) -> Free {
        if block.bytes > bytes {
            let rest = Block { address: block.address + bytes as u64, bytes: block.bytes - bytes, ..block };
            self.insert((rest, last.clone()));
        }
        (Block { bytes, ..block }, last)
    }

    /// Frees the ranges whose work has ended for all queues, and lets those of `user` take in their idle neighbours.
    pub fn sweep(&mut self, user: u64) {
        let tagged: Vec<_> =
            self.by_size.range((IDLE + 1, false, 0, 0)..).map(|&(tag, .., address)| (tag, address)).collect();
        let mut polled = IDLE;
        for &(tag, address) in &tagged {
            let Some((_, Some(last))) = self.at(address) else { continue };
            let ended = if std::mem::replace(&mut polled, tag) == tag { last.has_ended() } else { last.poll() };
            if ended && let Some(free) = self.remove(address) {
                self.insert(free);
            }
        }
        for &(_, address) in tagged.iter().filter(|(tag, _)| *tag == user) {
            if self.at(address).is_some_and(|(_, last)| tag(last) == user)
                && let Some(free) = self.remove(address)
            {
                self.insert_merging(free, |other| other == user || other == IDLE);
            }
        }
    }

    /// Takes out the segment that has been wholly free the longest.
    pub fn pop_whole(&mut self) -> Option<Free> {
        self.remove(*self.whole_by_time.first_key_value()?.1)
    }

    /// Whether some range waits for work to end.
    pub fn has_pending(&self) -> bool {
        self.by_size.last().is_some_and(|key| key.0 != IDLE)
    }

    fn at(&self, address: u64) -> Option<&Free> {
        self.by_address.get(&address).map(|(free, _)| free)
    }

    fn insert_merging(&mut self, (mut block, mut last): Free, merges: impl Fn(u64) -> bool) {
        while !block.is_whole() {
            let before = self.by_address.range(..block.address).next_back().map(|(_, (free, _))| free);
            let neighbours = before.filter(|free| free.0.end() == block.address).into_iter();
            let neighbour = neighbours
                .chain(self.at(block.end()))
                .find(|(other, last)| other.segment.address == block.segment.address && merges(tag(last)));
            let Some((other, other_last)) =
                neighbour.map(|free| free.0.address).and_then(|address| self.remove(address))
            else {
                break;
            };
            block = Block { address: block.address.min(other.address), bytes: block.bytes + other.bytes, ..block };
            last = last.into_iter().chain(other_last).max_by_key(|point| point.number);
        }
        self.time += 1;
        self.by_size.insert((tag(&last), block.is_whole(), block.bytes, block.address));
        if block.is_whole() {
            self.whole_by_time.insert(self.time, block.address);
        }
        self.by_address.insert(block.address, ((block, last), self.time));
    }

    fn remove(&mut self, address: u64) -> Option<Free> {
        let ((block, last), time) = self.by_address.remove(&address)?;
        self.by_size.remove(&(tag(&last), block.is_whole(), block.bytes, address));
        self.whole_by_time.remove(&time);
        Some((block, last))
    }
}
