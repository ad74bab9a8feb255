//! Copies from and to the caller's own memory.
//!
//! The device never sees that memory: it goes through staging slots in chunks, on several threads if it is large. So a
//! call can return at any moment, on a time-out or a fault too, and leave no work behind that points into it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Instant;

use super::staging::{LARGE_SLOT, SMALL_SLOT, Taken};
use crate::Stream;
use crate::background::COPIERS;
use crate::error::timed_out;
use crate::hal::{self, Command};
use crate::memory::{Mode, View};
use crate::native::Native;
use crate::queue::{Point, Work, in_callback};

/// Up to this size a copy uses small chunks, so that the host's and the device's shares of it overlap.
const SMALL_CHUNKS_UP_TO: usize = 4 << 20;
/// Each thread gets at least this much.
const BYTES_PER_THREAD: usize = 256 << 10;
/// Chunks that one thread has under way.
const DEPTH: usize = 2;

static MAX_THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from).min(12));

struct Transfer<'a> {
    stream: &'a Stream,
    native: Arc<Native>,
    buffer: View<'a>,
    mode: Mode,
    claimed: bool,
    deadline: Option<Instant>,
    chunk: usize,
    next_offset: AtomicUsize,
    /// Ends when everything that the copy waits for has. Queued only when slots run short.
    start: OnceLock<hal::Result<Point>>,
    caught_up: AtomicBool,
    failure: OnceLock<hal::Error>,
}

/// Queues a write of `data`, which has been read when this returns. The caller may have `claimed` the buffer.
pub fn upload(stream: &Stream, to: View<'_>, data: &[u8], claimed: bool) -> hal::Result<()> {
    if data.is_empty() {
        return Ok(());
    }
    if let Some(side) = stream.side_stream() {
        // Every replay writes what the data was now.
        let snapshot = side.allocate::<u8>(data.len())?;
        upload(side, snapshot.view(), data, false)?;
        return super::copy(stream, to, snapshot.view());
    }
    if data.len() <= stream.queue.tenant.capabilities.inline_write_limit {
        let (commands, uses) = ([Command::Write { to: to.place(), data }], [to.used(Mode::Write)]);
        return stream.queue.submit(Work { claimed, ..Work::new(&commands, &uses) }).map(drop);
    }
    Transfer::run(stream, to, Mode::Write, claimed, &|transfer| transfer.upload_chunks(data))
}

/// Waits for the buffer's bytes and initialises `data`, of the same size, with them.
pub fn download(stream: &Stream, from: View<'_>, data: &mut [MaybeUninit<u8>]) -> hal::Result<()> {
    assert_eq!(from.bytes, data.len());
    if data.is_empty() {
        return Ok(());
    }
    let destination = data.as_mut_ptr().expose_provenance();
    // SAFETY: `data` is borrowed, and as large as the buffer, until every thread of `run` has returned.
    Transfer::run(stream, from, Mode::Read, false, &|transfer| unsafe { transfer.download_chunks(destination) })
}

impl<'a> Transfer<'a> {
    fn run(
        stream: &'a Stream,
        buffer: View<'a>,
        mode: Mode,
        claimed: bool,
        copy_chunks: &(dyn Fn(&Transfer<'_>) -> hal::Result<()> + Sync),
    ) -> hal::Result<()> {
        let deadline = stream.deadline();
        let chunk = if buffer.bytes <= SMALL_CHUNKS_UP_TO { SMALL_SLOT } else { LARGE_SLOT };
        let claim = (buffer.bytes > chunk && !claimed).then(|| buffer.region.claim(mode, deadline)).transpose()?;
        let transfer = Transfer {
            stream,
            native: stream.queue.raw()?.native.clone(),
            buffer,
            mode,
            claimed: claimed || claim.is_some(),
            deadline,
            chunk,
            next_offset: 0.into(),
            start: OnceLock::new(),
            caught_up: false.into(),
            failure: OnceLock::new(),
        };
        // Only the callback's own thread can tell that a wait of the callback would never end.
        let threads = (buffer.bytes / BYTES_PER_THREAD).min(*MAX_THREADS);
        let helpers = if threads > 1 && !in_callback() { threads - 1 } else { 0 };
        COPIERS.share(helpers, &|| {
            if let Err(error) = copy_chunks(&transfer) {
                transfer.failure.get_or_init(|| error);
            }
        });
        transfer.failure.into_inner().map_or(Ok(()), Err)
    }

    fn upload_chunks(&self, data: &[u8]) -> hal::Result<()> {
        let mut under_way = VecDeque::new();
        while let Some((offset, bytes)) = self.next_chunk() {
            // A stream that is behind may queue as far as its share of the slots goes, without blocking the caller.
            if under_way.len() == DEPTH
                && let Some(oldest) = under_way.pop_front().filter(|_| self.caught_up.load(Ordering::Relaxed))
            {
                Point::await_end(&oldest, self.deadline)?;
            }
            let mut taken = self.take_slot()?;
            let source = &data[offset..offset + bytes];
            // SAFETY: the slot is at least a chunk long, and neither the device nor another thread uses it.
            unsafe { taken.host.copy_from_nonoverlapping(source.as_ptr(), bytes) };
            let point = self.queue_chunk(&mut taken, offset, bytes)?;
            if self.buffer.bytes > self.chunk {
                under_way.push_back(point);
            }
        }
        Ok(())
    }

    /// # Safety
    /// `destination` is the exposed address of writable memory of the buffer's size, which only this transfer uses.
    unsafe fn download_chunks(&self, destination: usize) -> hal::Result<()> {
        let mut under_way = smallvec::SmallVec::<[_; DEPTH]>::new();
        loop {
            while under_way.len() < DEPTH && self.next_offset.load(Ordering::Relaxed) < self.buffer.bytes {
                // Waiting for a slot while holding one could deadlock with other threads that do the same.
                let taken = if under_way.is_empty() { Some(self.take_slot()?) } else { self.try_slot()? };
                let Some(mut taken) = taken else { break };
                let Some((offset, bytes)) = self.next_chunk() else { break };
                let point = self.queue_chunk(&mut taken, offset, bytes)?;
                under_way.push((taken, point, offset, bytes));
            }
            if under_way.is_empty() {
                return Ok(());
            }
            let (taken, point, offset, bytes) = under_way.remove(0);
            point.wait(self.deadline)?;
            self.caught_up.store(true, Ordering::Relaxed);
            // SAFETY: the copy into the slot has ended, and each chunk of the destination is given to one thread.
            unsafe {
                std::ptr::with_exposed_provenance_mut::<u8>(destination + offset)
                    .copy_from_nonoverlapping(taken.host, bytes)
            };
        }
    }

    fn next_chunk(&self) -> Option<(usize, usize)> {
        let offset = self.next_offset.fetch_add(self.chunk, Ordering::Relaxed);
        (offset < self.buffer.bytes && self.failure.get().is_none())
            .then(|| (offset, self.chunk.min(self.buffer.bytes - offset)))
    }

    fn queue_chunk(&self, taken: &mut Taken<'_>, offset: usize, bytes: usize) -> hal::Result<Point> {
        let piece = self.buffer.piece(offset, bytes);
        let (to, from) =
            if self.mode == Mode::Write { (piece.place(), taken.place) } else { (taken.place, piece.place()) };
        let queued = self.submit(Command::Copy { to, from, bytes }, self.buffer.bytes > self.chunk);
        // A failure may have come after the copy was queued.
        taken.slot.last = Some(queued.clone().unwrap_or_else(|_| self.stream.queue.last()));
        queued
    }

    fn submit(&self, command: Command<'_>, mark: bool) -> hal::Result<Point> {
        let (commands, uses) = ([command], [self.buffer.used(self.mode)]);
        self.stream.queue.submit_point(Work { mark, claimed: self.claimed, ..Work::new(&commands, &uses) })
    }

    fn try_slot(&self) -> hal::Result<Option<Taken<'_>>> {
        self.native.try_stage(self.chunk, self.caught_up.load(Ordering::Relaxed))
    }

    fn take_slot(&self) -> hal::Result<Taken<'_>> {
        let mut taken = None;
        hal::poll_until(self.deadline, || {
            taken = self.try_slot()?;
            if taken.is_none() && !self.caught_up.load(Ordering::Relaxed) {
                let start =
                    self.start.get_or_init(|| self.submit(Command::Nothing, true)).as_ref().map_err(Clone::clone)?;
                start.refuse_deadlock()?;
                self.caught_up.fetch_or(start.poll(), Ordering::Relaxed);
            }
            self.native.fault.check().map(|()| taken.is_some())
        })?;
        taken.map_or_else(timed_out, Ok)
    }
}
