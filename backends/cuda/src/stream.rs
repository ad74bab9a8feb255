//! A stream: its commands, its completion number and its capture.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ctxrt_hal::{Allocation, Error, ErrorKind, EventDriver, EventTimeline, Ownership, Result};
use parking_lot::{Mutex, RwLock};

use crate::binding::{Native, Relaxed};
use crate::copy::Pageable;
use crate::graph::Graph;
use crate::partition::Partition;
use crate::status::{Status, code, output};
use crate::sys::{self, Handle};
use crate::throttle::Throttle;

/// Aligned so that threads with a stream each share no cache line.
#[repr(align(128))]
pub struct Stream {
    native: Native,
    pub raw: Handle,
    pub timeline: EventTimeline,
    pub throttle: Throttle,
    pub partition: Option<Arc<Partition>>,
    /// Device memory through which copies between two host ranges go. Made at first need.
    pub relay: OnceLock<Allocation>,
    /// Where a write's data goes first. Made at first need.
    pub scratch: Mutex<Option<Box<MaybeUninit<Pageable>>>>,
    /// Whether a copy may have left it in a copy queue. See [`crate::timestamp::queue_start`].
    pub has_copied: AtomicBool,
    /// An event that is never recorded. Made at first need.
    idle_event: Mutex<Option<u64>>,
    ownership: Ownership,
    event_flags: u32,
    /// Querying a stream ruins its capture, so queries hold this lock.
    capturing: RwLock<bool>,
}

impl Stream {
    pub fn create(native: Native, priority: i32, partition: Option<Arc<Partition>>, event_flags: u32) -> Result<Self> {
        let _bound = native.bind()?;
        let raw = match &partition {
            Some(partition) => partition.create_stream(priority)?,
            // SAFETY: the call writes one handle.
            None => output(|raw| unsafe { sys::cuStreamCreateWithPriority(raw, sys::STREAM_NON_BLOCKING, priority) })?,
        };
        Ok(Self::new(native, raw, partition, Ownership::Owned, event_flags))
    }

    /// # Safety
    /// `raw` is a live stream, or names a default stream.
    pub unsafe fn adopt(native: Native, raw: Handle, ownership: Ownership, event_flags: u32) -> Result<Self> {
        if raw == sys::STREAM_PER_THREAD {
            let message = "the per-thread default stream is another stream on each thread, so it cannot be adopted";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let _bound = native.bind()?;
        // SAFETY: the stream is live, and the call writes one handle.
        if output(|context| unsafe { sys::cuStreamGetCtx(raw, context) })? != native.raw() {
            return Err(Error::new(ErrorKind::WrongContext, "the stream was made in another native context"));
        }
        let ownership = if raw <= sys::STREAM_LEGACY { Ownership::Borrowed } else { ownership };
        Ok(Self::new(native, raw, None, ownership, event_flags))
    }

    fn new(
        native: Native,
        raw: Handle,
        partition: Option<Arc<Partition>>,
        ownership: Ownership,
        event_flags: u32,
    ) -> Self {
        let event_flags = event_flags | sys::EVENT_DISABLE_TIMING;
        Self {
            native,
            raw,
            timeline: EventTimeline::default(),
            throttle: Throttle::default(),
            partition,
            relay: OnceLock::new(),
            scratch: Mutex::default(),
            has_copied: false.into(),
            idle_event: Mutex::default(),
            ownership,
            event_flags,
            capturing: false.into(),
        }
    }

    /// Makes a driver call on this stream.
    #[inline(always)]
    pub fn call(&self, call: impl Fn(Handle) -> Status) -> Result<Status> {
        // The handle of the legacy default stream names no context: it means the current one's.
        if self.raw <= sys::STREAM_LEGACY {
            return self.native.call_bound(&|| call(self.raw));
        }
        self.native.call(|| call(self.raw))
    }

    /// Makes a driver call that queues one command. All but success is out of line.
    #[inline(always)]
    pub fn enqueue(&self, call: impl Fn(Handle) -> Status) -> Result<()> {
        let first = (self.raw > sys::STREAM_LEGACY).then(|| call(self.raw));
        if first.is_some_and(|status| status.code == code::SUCCESS) { Ok(()) } else { self.enqueue_again(first, call) }
    }

    #[cold]
    #[inline(never)]
    fn enqueue_again(&self, first: Option<Status>, call: impl Fn(Handle) -> Status) -> Result<()> {
        match first {
            Some(status) if !status.wants_context() => status.check(),
            _ => self.native.call_bound(&|| call(self.raw))?.check(),
        }
    }

    /// Like `enqueue`. With no context current, the driver refuses a copy that spans mappings as an invalid value.
    #[inline(always)]
    pub fn enqueue_copy(&self, call: impl Fn(Handle) -> Status) -> Result<()> {
        self.has_copied.store(true, Ordering::Relaxed);
        let first = (self.raw > sys::STREAM_LEGACY).then(|| call(self.raw));
        match first {
            Some(status) if status.code == code::SUCCESS => Ok(()),
            _ => self.enqueue_again(first.filter(|status| status.code != code::INVALID_VALUE), call),
        }
    }

    pub fn wait_for(&self, other: &Self, number: u64) -> Result<()> {
        other.timeline.with_event(other, number, |event| {
            // SAFETY: the timeline keeps the event alive during this call.
            self.call(|stream| unsafe { sys::cuStreamWaitEvent(stream, event as Handle, 0) })?.check()
        })
    }

    pub fn is_capturing(&self) -> bool {
        *self.capturing.read_recursive()
    }

    pub fn begin_capture(&self) -> Result<()> {
        // Settles the number while the stream can still be asked.
        self.timeline.poll(self)?;
        let mut capturing = self.capturing.write();
        let _bound = self.native.bind()?;
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamBeginCapture(self.raw, sys::CAPTURE_MODE_RELAXED) }.check()?;
        *capturing = true;
        Ok(())
    }

    pub fn end_capture(&self) -> Result<Graph> {
        let mut capturing = self.capturing.write();
        *capturing = false;
        // SAFETY: the stream is live, and the call writes one handle.
        let template = try_output(|graph| self.call(|stream| unsafe { sys::cuStreamEndCapture(stream, graph) }))?;
        drop(capturing);
        // SAFETY: the capture made the graph for this caller.
        unsafe { Graph::captured(self.native, self.partition.clone(), template) }
    }

    /// Asks about, or waits for, the stream's work. A stream that is being captured has none.
    #[inline]
    fn query(&self, call: unsafe fn(Handle) -> Status) -> Result<bool> {
        let capturing = self.capturing.read_recursive();
        if *capturing {
            return Ok(true);
        }
        let _relaxed = Relaxed::enter();
        // SAFETY: the stream is live.
        self.call(|stream| unsafe { call(stream) })?.ready()
    }

    fn query_event(&self, event: u64, call: unsafe fn(Handle) -> Status) -> Result<bool> {
        let _relaxed = Relaxed::enter();
        // SAFETY: the timeline passes only its own live events.
        self.native.call(|| unsafe { call(event as Handle) })?.ready()
    }
}

fn try_output(call: impl FnOnce(*mut Handle) -> Result<Status>) -> Result<Handle> {
    let mut handle = 0;
    call(&mut handle)?.check().map(|()| handle)
}

pub fn create_event(native: Native, flags: u32) -> Result<u64> {
    let _bound = native.bind()?;
    // SAFETY: the call writes one handle.
    output(|event| unsafe { sys::cuEventCreate(event, flags) }).map(|event| event as u64)
}

impl EventDriver for Stream {
    fn create_event(&self) -> Result<u64> {
        create_event(self.native, self.event_flags)
    }

    fn record_event(&self, event: u64) -> Result<()> {
        // SAFETY: the timeline passes only its own live events.
        self.call(|stream| unsafe { sys::cuEventRecord(event as Handle, stream) })?.check()
    }

    fn event_ended(&self, event: u64) -> Result<bool> {
        self.query_event(event, sys::cuEventQuery)
    }

    fn wait_event(&self, event: u64) -> Result<()> {
        self.query_event(event, sys::cuEventSynchronize).map(drop)
    }

    fn stream_idle(&self) -> Result<bool> {
        self.query(sys::cuStreamQuery)
    }

    fn wait_stream(&self) -> Result<()> {
        self.query(sys::cuStreamSynchronize).map(drop)
    }

    /// Any synchronization prints, even one that has nothing to wait for.
    fn flush_output(&self) -> Result<()> {
        let mut slot = self.idle_event.lock();
        let event = slot.map_or_else(|| self.create_event(), Ok)?;
        self.wait_event(*slot.insert(event))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let own = self.throttle.take_events().chain(self.idle_event.get_mut().take());
        for event in self.timeline.take_events().into_iter().chain(own) {
            // SAFETY: this stream owned the event. The driver keeps waits on it valid.
            self.native.release(|| unsafe { sys::cuEventDestroy(event as Handle) });
        }
        if self.ownership == Ownership::Owned {
            let _exclusive = self.partition.as_ref().map(|partition| partition.lock());
            // SAFETY: this stream owns the handle.
            self.native.release(|| unsafe { sys::cuStreamDestroy(self.raw) });
        }
    }
}
