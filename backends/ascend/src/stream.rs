//! A stream: queuing commands, capturing them, and learning how far they have got.
//!
//! Waits poll instead of blocking in CANN. A blocked wait would miss a [fault](crate::faults) on another stream, and one
//! whose time-out expires makes CANN take a snapshot of the device.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use ctxrt_hal::{
    Command, Error, ErrorKind, EventDriver, EventTimeline, Launch, MemoryKind, Ownership, Place, Result, poll_until,
};
use parking_lot::{Mutex, RwLock};

use crate::abi::*;
use crate::arguments::{self, Block};
use crate::chip::Chip;
use crate::context::object;
use crate::memory;
use crate::module::Kernel;
use crate::native::Native;

/// The device memory through which pinned memory is copied and filled. CANN has no queued copy between host addresses,
/// and does not promise to queue a fill of them.
const BOUNCE_BYTES: usize = 1 << 20;
/// A stream that nobody polls checks its own progress each time it holds this many more argument blocks.
const PROGRESS_INTERVAL: usize = 4096;
/// For a wait on work that was just seen to end. CANN can miss that end if another thread queues on the stream during
/// the wait, so none goes without a time-out. A short one would expire while CANN's own thread waits for a processor.
const BRIEF_WAIT_MILLISECONDS: u16 = 1000;

/// What queued work points at.
#[derive(Default)]
struct KeepAlive {
    /// CANN is not known to have copied a block by the time its launch returns.
    arguments: VecDeque<LaunchArguments>,
    bounce: Option<Handle>,
}

struct LaunchArguments {
    /// The launch's number.
    number: u64,
    _block: Block,
}

impl KeepAlive {
    fn bounce(&mut self, api: &Api) -> Result<Handle> {
        match self.bounce {
            Some(bounce) => Ok(bounce),
            None => Ok(*self.bounce.insert(memory::allocate_device(api, BOUNCE_BYTES)?)),
        }
    }

    /// # Safety
    /// The work has ended, or will never run.
    unsafe fn release(self, api: &Api) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.bounce.map_or(Ok(()), |bounce| unsafe { api.aclrtFree(bounce) })
    }
}

pub struct Graph {
    model: Handle,
    keep_alive: KeepAlive,
}

impl Graph {
    /// # Safety
    /// No run of the graph is pending.
    pub unsafe fn destroy(self, api: &Api) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { api.aclmdlRIDestroy(self.model).and(self.keep_alive.release(api)) }
    }
}

#[derive(Default)]
struct Queue {
    running: KeepAlive,
    /// Goes to the graph, which can outlive the stream and run on others.
    captured: KeepAlive,
}

pub struct Stream {
    raw: Handle,
    ownership: Ownership,
    timeline: EventTimeline,
    submitted: AtomicU64,
    ended: AtomicU64,
    /// When it was first seen busy, since `ended` last rose.
    stalled_since: Mutex<Option<Instant>>,
    /// Held around every call that queues, since CANN does not say that two threads may queue at once.
    queue: Mutex<Queue>,
    /// Read-locked around queries, which would spoil a capture.
    capturing: RwLock<bool>,
}

impl Stream {
    pub fn new(raw: Handle, ownership: Ownership) -> Self {
        let (timeline, submitted, ended, stalled_since, queue, capturing) = Default::default();
        Self { raw, ownership, timeline, submitted, ended, stalled_since, queue, capturing }
    }

    pub fn raw(&self) -> Handle {
        self.raw
    }

    pub fn is_known_idle(&self) -> bool {
        self.ended.load(Ordering::Acquire) >= self.submitted.load(Ordering::Acquire)
    }

    /// Runs `calls` with the stream's context current.
    pub fn bound<T>(&self, native: &Native, calls: impl FnOnce(&Bound<'_>) -> Result<T>) -> Result<T> {
        native.bound(|api| calls(&Bound { api, native, stream: self }))
    }

    pub fn end_capture(&self, native: &Native) -> Result<Graph> {
        native.releasing(|api| Bound { api, native, stream: self }.end_capture())
    }

    /// Uses up a number, once its command has been queued or has failed.
    pub fn submitted(&self, number: u64) {
        if number != 0 {
            self.submitted.store(number, Ordering::Release);
            self.timeline.submitted(number);
        }
    }

    /// # Safety
    /// The stream's commands have ended, and `native` is its context.
    pub unsafe fn destroy(mut self, native: &Native) {
        let events = self.timeline.take_events();
        let keep_alive = mem::take(&mut self.queue.get_mut().running);
        // Nobody is left to hear of a failure, and each release is worth trying whatever became of the others.
        // SAFETY: all of these are ours and idle; CANN lets events go while waits on them are pending.
        let _ = native.releasing(|api| unsafe {
            for event in events {
                let _ = api.aclrtDestroyEvent(Handle::from_bits(event));
            }
            let _ = keep_alive.release(api);
            if self.ownership == Ownership::Owned { api.aclrtDestroyStream(self.raw) } else { Ok(()) }
        });
    }
}

/// A stream whose context is current.
pub struct Bound<'a> {
    api: &'a Api,
    native: &'a Native,
    stream: &'a Stream,
}

impl Bound<'_> {
    /// # Safety
    /// The command's ids and addresses are live, and of this context.
    pub unsafe fn submit(&self, number: u64, command: &Command<'_>) -> Result<()> {
        let (api, raw) = (self.api, self.stream.raw);
        let mut queue = self.stream.queue.lock();
        let keep_alive = if number == 0 { &mut queue.captured } else { &mut queue.running };
        // SAFETY: passed on from the caller.
        unsafe {
            match *command {
                Command::Nothing | Command::Protect { .. } => Ok(()),
                Command::Call(_) => Err(ctxrt_hal::Error::unsupported("calls in another process")),
                Command::Launch(launch) => self.launch(keep_alive, number, &launch),
                Command::Copy { to, from, bytes } => self.copy(keep_alive, to, from, bytes),
                Command::Fill { to, pattern, width: 1, count } => self.fill(keep_alive, to, pattern as u8, count),
                Command::Fill { .. } => Err(Error::unsupported("fills wider than a byte")),
                Command::Write { .. } => Err(Error::unsupported("writes that carry their data")),
                Command::Timestamp(timer) | Command::StartTimestamp(timer) => {
                    api.aclrtRecordEvent(Handle::from_bits(timer.0), raw)
                }
                Command::Graph(graph) => api.aclmdlRIExecuteAsync(object::<Graph>(graph.0).model, raw),
            }?;
        }
        let held = queue.running.arguments.len();
        drop(queue);
        if matches!(command, Command::Launch(_)) && number != 0 && held.is_multiple_of(PROGRESS_INTERVAL) {
            // The launch is queued, so it must not be reported as failed. A fault is latched for the next call.
            let _ = self.mark().and_then(|()| self.poll());
        }
        Ok(())
    }

    unsafe fn launch(&self, keep_alive: &mut KeepAlive, number: u64, launch: &Launch<'_>) -> Result<()> {
        let ended = self.stream.ended.load(Ordering::Acquire);
        while number != 0 && keep_alive.arguments.front().is_some_and(|oldest| oldest.number <= ended) {
            keep_alive.arguments.pop_front();
        }
        // SAFETY: the id is live.
        let kernel = unsafe { object::<Kernel>(launch.kernel.0) };
        let mut block = arguments::block(&kernel.layout, launch)?;
        // SAFETY: the block has this size, and is kept until the launch has ended.
        unsafe {
            self.api.aclrtLaunchKernelWithHostArgs(
                kernel.function,
                launch.geometry.grid.x,
                self.stream.raw,
                ptr::null_mut(),
                block.as_mut_ptr().cast(),
                size_of_val(&*block),
                ptr::null_mut(),
                0,
            )
        }?;
        keep_alive.arguments.push_back(LaunchArguments { number, _block: block });
        Ok(())
    }

    unsafe fn copy(&self, keep_alive: &mut KeepAlive, to: Place, from: Place, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are live, and no piece is larger than the bounce buffer.
        unsafe {
            let kind = match (from.kind, to.kind) {
                (MemoryKind::Device, MemoryKind::Device) => ACL_MEMCPY_DEVICE_TO_DEVICE,
                (MemoryKind::Device, _) => ACL_MEMCPY_DEVICE_TO_HOST,
                (_, MemoryKind::Device) => ACL_MEMCPY_HOST_TO_DEVICE,
                _ => {
                    let bounce = keep_alive.bounce(self.api)?.bits();
                    return pieces(bytes).try_for_each(|(offset, bytes)| {
                        self.transfer(bounce, from.address + offset, bytes, ACL_MEMCPY_HOST_TO_DEVICE)?;
                        self.transfer(to.address + offset, bounce, bytes, ACL_MEMCPY_DEVICE_TO_HOST)
                    });
                }
            };
            self.transfer(to.address, from.address, bytes, kind)
        }
    }

    unsafe fn fill(&self, keep_alive: &mut KeepAlive, to: Place, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the range is live, and no piece is larger than the bounce buffer.
        unsafe {
            let set = |to, bytes| self.api.aclrtMemsetAsync(to, bytes, value.into(), bytes, self.stream.raw);
            if to.kind == MemoryKind::Device {
                return set(Handle::from_bits(to.address), bytes);
            }
            let bounce = keep_alive.bounce(self.api)?;
            set(bounce, bytes.min(BOUNCE_BYTES))?;
            pieces(bytes).try_for_each(|(offset, bytes)| {
                self.transfer(to.address + offset, bounce.bits(), bytes, ACL_MEMCPY_DEVICE_TO_HOST)
            })
        }
    }

    unsafe fn transfer(&self, to: u64, from: u64, bytes: usize, kind: aclrtMemcpyKind) -> Result<()> {
        let (to, from) = (Handle::from_bits(to), Handle::from_bits(from));
        // SAFETY: the caller passes live ranges.
        unsafe { self.api.aclrtMemcpyAsync(to, bytes, from.0, bytes, kind, self.stream.raw) }
    }

    pub fn mark(&self) -> Result<()> {
        self.stream.timeline.mark(self)
    }

    /// `other` is a stream of the same context.
    pub fn wait_on_device(&self, other: &Stream, number: u64) -> Result<()> {
        other.timeline.with_event(&Bound { stream: other, ..*self }, number, |event| {
            let _queue = self.stream.queue.lock();
            // SAFETY: the stream and the event are live.
            unsafe { self.api.aclrtStreamWaitEvent(self.stream.raw, Handle::from_bits(event)) }
        })
    }

    pub fn poll(&self) -> Result<u64> {
        self.native.device().fault.check()?;
        let ended = self.stream.timeline.poll(self)?;
        let has_advanced = self.stream.ended.fetch_max(ended, Ordering::AcqRel) < ended;
        self.note_progress(has_advanced || self.stream.is_known_idle());
        self.native.device().fault.check().map(|()| ended)
    }

    pub fn probe(&self) -> Result<()> {
        let is_idle = self.stream_idle()?;
        self.note_progress(is_idle);
        self.native.device().fault.check()
    }

    /// A stream that makes no progress may have halted at a failed task.
    fn note_progress(&self, is_progressing: bool) {
        let since = {
            let mut since = self.stream.stalled_since.lock();
            *since = (!is_progressing).then(|| since.unwrap_or_else(Instant::now));
            *since
        };
        if let Some(since) = since.filter(|_| self.native.chip.halts_at_a_fault()) {
            // Its failure says nothing of this stream, unless it is a fault.
            let _ = self.native.latching(self.native.nudge.step(self.api, since));
        }
    }

    pub fn wait(&self, number: u64, deadline: Option<Instant>) -> Result<u64> {
        let mut ended = self.poll()?;
        if ended < number && deadline.is_none_or(|deadline| deadline > Instant::now()) {
            // Without an event, work that other threads queue meanwhile could keep the stream busy for ever.
            self.stream.timeline.with_event(self, number, |_| Ok(()))?;
            poll_until(deadline, || {
                ended = self.poll()?;
                Ok(ended >= number)
            })?;
        }
        Ok(ended)
    }

    pub fn begin_capture(&self) -> Result<()> {
        // Lets the timeline see that the stream is idle, so that it records no event into the capture.
        self.poll()?;
        let mut capturing = self.stream.capturing.write();
        // SAFETY: the stream is live.
        unsafe { self.api.aclmdlRICaptureBegin(self.stream.raw, ACL_MODEL_RI_CAPTURE_MODE_RELAXED) }?;
        *capturing = true;
        Ok(())
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut model = Handle::NULL;
        // SAFETY: the stream is live, and the output is valid.
        let ended = unsafe { self.api.aclmdlRICaptureEnd(self.stream.raw, &mut model) };
        *self.stream.capturing.write() = false;
        let keep_alive = mem::take(&mut self.stream.queue.lock().captured);
        match ended {
            Ok(()) => Ok(Graph { model, keep_alive }),
            Err(failure) => {
                // SAFETY: the captured work will never run.
                let _ = unsafe { keep_alive.release(self.api) };
                Err(failure)
            }
        }
    }
}

// CANN's queries report no failed task, so each "ended" is confirmed as `faults` describes.
impl EventDriver for Bound<'_> {
    fn create_event(&self) -> Result<u64> {
        let timing = if self.native.chip.halts_at_a_fault() { 0 } else { ACL_EVENT_TIME_LINE };
        create_event(self.api, ACL_EVENT_SYNC | timing)
    }

    fn record_event(&self, event: u64) -> Result<()> {
        let _queue = self.stream.queue.lock();
        // SAFETY: the stream and the event are live.
        unsafe { self.api.aclrtRecordEvent(Handle::from_bits(event), self.stream.raw) }
    }

    fn event_ended(&self, event: u64) -> Result<bool> {
        // SAFETY: the event is live.
        if !unsafe { has_settled(self.api, self.native.chip, Handle::from_bits(event)) }? {
            return Ok(false);
        }
        // Asks the stream too where that needs no waiting, for the few kinds of task that call no callback.
        self.stream_idle()?;
        self.native.device().fault.check().map(|()| true)
    }

    fn wait_event(&self, event: u64) -> Result<()> {
        poll_until(None, || self.event_ended(event)).map(drop)
    }

    fn stream_idle(&self) -> Result<bool> {
        let capturing = self.stream.capturing.read();
        if *capturing {
            return Ok(true);
        }
        // SAFETY: the stream is live.
        let query = || unsafe { is_idle(self.api, self.stream.raw) };
        if !query()? {
            return Ok(false);
        }
        // A wait would use up the report that a borrowed stream's maker expects.
        if self.stream.ownership == Ownership::Owned || !self.native.chip.halts_at_a_fault() {
            // Keeps the stream idle for the wait, and a second thread from asking before a fault is latched.
            let queue = self.stream.queue.try_lock_for(Duration::from_millis(BRIEF_WAIT_MILLISECONDS.into()));
            if queue.is_none() || !query()? {
                return Ok(false);
            }
            // SAFETY: the stream is live.
            let wait =
                unsafe { self.api.aclrtSynchronizeStreamWithTimeout(self.stream.raw, BRIEF_WAIT_MILLISECONDS.into()) };
            if !self.native.latching(in_time(wait))? {
                return Ok(false);
            }
        }
        self.native.device().fault.check().map(|()| true)
    }

    fn wait_stream(&self) -> Result<()> {
        poll_until(None, || self.stream_idle()).map(drop)
    }
}

/// Only the `Ex` kind of event can be recorded again while waits on its earlier record are pending.
pub fn create_event(api: &Api, flags: u32) -> Result<u64> {
    let mut event = Handle::NULL;
    // SAFETY: the output is valid.
    unsafe { api.aclrtCreateEventExWithFlag(&mut event, flags) }?;
    Ok(event.bits())
}

/// Whether the event has ended, and CANN has read the results of the tasks before it.
///
/// # Safety
/// The event is live.
pub unsafe fn has_settled(api: &Api, chip: Chip, event: Handle) -> Result<bool> {
    // SAFETY: passed on from the caller.
    unsafe { Ok(has_ended(api, event)? && (chip.halts_at_a_fault() || wait_briefly(api, event)?)) }
}

/// Waits for an event that has ended. Returns false on a time-out.
///
/// # Safety
/// The event is live.
pub unsafe fn wait_briefly(api: &Api, event: Handle) -> Result<bool> {
    // SAFETY: passed on from the caller.
    in_time(unsafe { api.aclrtSynchronizeEventWithTimeout(event, BRIEF_WAIT_MILLISECONDS.into()) })
}

fn in_time(wait: Result<()>) -> Result<bool> {
    match wait {
        Err(failure) if failure.kind() == ErrorKind::TimedOut => Ok(false),
        wait => wait.map(|()| true),
    }
}

/// # Safety
/// The event is live.
pub unsafe fn has_ended(api: &Api, event: Handle) -> Result<bool> {
    let mut status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    // SAFETY: passed on from the caller; the output is valid.
    unsafe { api.aclrtQueryEventStatus(event, &mut status) }.map(|()| status == ACL_EVENT_RECORDED_STATUS_COMPLETE)
}

/// # Safety
/// The stream is live, or null.
pub unsafe fn is_idle(api: &Api, stream: Handle) -> Result<bool> {
    let mut status = ACL_STREAM_STATUS_NOT_READY;
    // SAFETY: passed on from the caller; the output is valid.
    unsafe { api.aclrtStreamQuery(stream, &mut status) }.map(|()| status == ACL_STREAM_STATUS_COMPLETE)
}

/// The offset and length of each trip through the bounce buffer.
fn pieces(bytes: usize) -> impl Iterator<Item = (u64, usize)> {
    (0..bytes).step_by(BOUNCE_BYTES).map(move |offset| (offset as u64, BOUNCE_BYTES.min(bytes - offset)))
}
