//! Streams and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ctxrt_hal::{Command, Priority, StreamId, TimerId};
use parking_lot::Mutex;

use super::calls::IN_HOST_FUNCTION;
use super::capture::{self, Capture};
use super::context::{self, Context};
use super::{Handle, Out, Outcome, code, cpu, misuse, state};

/// Null and the two handles after it name the current context's default stream.
const LAST_DEFAULT_STREAM: Handle = 2;
const EVENT_DISABLE_TIMING: u32 = 2;

/// A stream of the CPU device. Events keep it after its CUDA stream is destroyed.
pub struct Timeline {
    id: StreamId,
    submitting: Mutex<()>,
    last: AtomicU64,
}

impl Timeline {
    pub fn new(priority: i32) -> Outcome<Arc<Self>> {
        let priority = if priority < 0 { Priority::High } else { Priority::Normal };
        // SAFETY: no partition is named.
        let id = unsafe { cpu().create_stream(priority, None) }.map_err(code::of)?;
        Ok(Arc::new(Self { id, submitting: Mutex::new(()), last: 0.into() }))
    }

    /// Returns the command's number.
    ///
    /// # Safety
    /// The kernel or timer that it names is live. The CPU device checks memory itself.
    pub unsafe fn submit(&self, command: &Command<'_>) -> Outcome<u64> {
        let _submitting = self.submitting.lock();
        let number = self.last.load(Ordering::Relaxed) + 1;
        // SAFETY: the lock keeps other submissions out.
        let outcome = unsafe { cpu().submit(self.id, number, command) };
        self.last.store(number, Ordering::Release);
        outcome.map(|()| number).map_err(code::of)
    }

    pub fn finish(&self) -> Outcome {
        self.wait(self.last.load(Ordering::Acquire))
    }

    fn wait(&self, number: u64) -> Outcome {
        // SAFETY: the stream lives as long as `self`.
        unsafe { cpu().wait(self.id, number, None) }.map(drop).map_err(code::of)
    }

    fn query(&self, number: u64) -> Outcome {
        // SAFETY: the stream lives as long as `self`.
        let ended = unsafe { cpu().poll(self.id) }.map_err(code::of)?;
        if ended >= number { Ok(()) } else { Err(code::NOT_READY) }
    }

    fn wait_on(&self, other: &Self, number: u64) -> Outcome {
        // SAFETY: both streams live, the lock keeps other submissions out, and the command names nothing.
        unsafe {
            let submitting = self.submitting.lock();
            cpu().wait_on_device(self.id, other.id, number).map_err(code::of)?;
            drop(submitting);
            self.submit(&Command::Nothing).map(drop)
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: nothing else has the id. The CPU device finishes what is queued.
        unsafe { cpu().destroy_stream(self.id) };
    }
}

pub struct Stream {
    pub context: Arc<Context>,
    pub timeline: Arc<Timeline>,
    pub capture: Mutex<Option<Capture>>,
}

impl Stream {
    pub fn new(context: Arc<Context>, timeline: Arc<Timeline>) -> Self {
        Self { context, timeline, capture: Mutex::new(None) }
    }

    pub fn of(handle: Handle) -> Outcome<Arc<Self>> {
        if handle <= LAST_DEFAULT_STREAM {
            return context::current()?.default_stream().map(Arc::new);
        }
        let stream = state().streams.get(handle)?.clone();
        stream.context.admit().map(|()| stream)
    }

    /// A stream for a call that no capture can hold.
    pub fn uncaptured(handle: Handle) -> Outcome<Arc<Self>> {
        let stream = Self::of(handle)?;
        stream.refuse_if_capturing().map(|()| stream)
    }
}

pub fn create_in(context: Arc<Context>, stream: Out<Handle>, priority: i32) -> Outcome {
    let created = Arc::new(Stream::new(context, Timeline::new(priority)?));
    let mut state = state();
    let handle = state.streams.insert(created);
    state.grow_stream_table();
    stream.set(handle)
}

pub fn create_with_priority(stream: Out<Handle>, _flags: u32, priority: i32) -> Outcome {
    create_in(context::current()?, stream, priority)
}

pub fn create(stream: Out<Handle>, flags: u32) -> Outcome {
    create_with_priority(stream, flags, 0)
}

pub fn destroy(stream: Handle) -> Outcome {
    Stream::of(stream)?;
    let removed = state().streams.remove(stream)?;
    removed.take_capture().map_or(Ok(()), |_| Err(misuse(code::ILLEGAL_STATE, "the stream is being captured")))
}

pub fn get_context(stream: Handle, context: Out<Handle>) -> Outcome {
    match stream {
        ..=LAST_DEFAULT_STREAM => context.set(context::current()?.handle),
        _ => context.set(state().streams.get(stream)?.context.handle),
    }
}

pub fn query(stream: Handle) -> Outcome {
    let timeline = &Stream::uncaptured(stream)?.timeline;
    capture::check_restrictions()?;
    timeline.query(timeline.last.load(Ordering::Acquire))
}

pub fn synchronize(stream: Handle) -> Outcome {
    let timeline = &Stream::uncaptured(stream)?.timeline;
    capture::check_restrictions()?;
    timeline.finish()
}

pub type HostFunction = Option<unsafe extern "C" fn(*mut c_void)>;

/// Keeps the order by holding back its caller, which the driver does not.
pub fn launch_host_function(stream: Handle, function: HostFunction, data: *mut c_void) -> Outcome {
    let function = function.ok_or(code::INVALID_VALUE)?;
    Stream::uncaptured(stream)?.timeline.finish()?;
    IN_HOST_FUNCTION.set(true);
    // SAFETY: the caller of the driver gave this function for this data.
    unsafe { function(data) };
    IN_HOST_FUNCTION.set(false);
    Ok(())
}

pub struct Event {
    context: Arc<Context>,
    timer: Option<TimerId>,
    record: Mutex<Option<(Arc<Timeline>, u64)>>,
}

impl Event {
    fn of(handle: Handle) -> Outcome<Arc<Self>> {
        let event = state().events.get(handle)?.clone();
        event.context.admit().map(|()| event)
    }

    /// An event that was never recorded counts as reached.
    fn with_record(&self, call: impl FnOnce(&Timeline, u64) -> Outcome) -> Outcome {
        let record = self.record.lock().clone();
        record.map_or(Ok(()), |(timeline, number)| call(&timeline, number))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            // SAFETY: nothing else has the id. A queued timestamp holds its timer.
            unsafe { cpu().destroy_timer(timer) };
        }
    }
}

pub fn create_event(event: Out<Handle>, flags: u32) -> Outcome {
    let context = context::current()?;
    let timer = (flags & EVENT_DISABLE_TIMING == 0).then(|| cpu().create_timer()).transpose().map_err(code::of)?;
    event.set(state().events.insert(Arc::new(Event { context, timer, record: Mutex::new(None) })))
}

pub fn destroy_event(event: Handle) -> Outcome {
    Event::of(event)?;
    state().events.remove(event).map(drop)
}

pub fn record_event(event: Handle, stream: Handle) -> Outcome {
    let (event, stream) = (Event::of(event)?, Stream::uncaptured(stream)?);
    if !event.context.shares_with(&stream.context) {
        return Err(misuse(code::INVALID_HANDLE, "the event and the stream are of different contexts"));
    }
    // SAFETY: the event keeps its timer.
    let number = unsafe { stream.timeline.submit(&event.timer.map_or(Command::Nothing, Command::Timestamp)) }?;
    *event.record.lock() = Some((stream.timeline.clone(), number));
    Ok(())
}

pub fn wait_event(stream: Handle, event: Handle, _flags: u32) -> Outcome {
    let stream = Stream::uncaptured(stream)?;
    let event = state().events.get(event)?.clone();
    event.with_record(|timeline, number| stream.timeline.wait_on(timeline, number))
}

pub fn query_event(event: Handle) -> Outcome {
    capture::check_restrictions()?;
    Event::of(event)?.with_record(Timeline::query)
}

pub fn synchronize_event(event: Handle) -> Outcome {
    capture::check_restrictions()?;
    let event = Event::of(event)?;
    if event.record.lock().is_none() {
        // There is nothing to wait for, and kernels' output is printed all the same.
        return Timeline::new(0)?.finish();
    }
    event.with_record(Timeline::wait)
}

pub fn elapsed(milliseconds: Out<f32>, start: Handle, end: Handle) -> Outcome {
    let (start, end) = (Event::of(start)?, Event::of(end)?);
    let (first, second) = start.timer.zip(end.timer).ok_or(code::INVALID_HANDLE)?;
    start.with_record(Timeline::query).and(end.with_record(Timeline::query))?;
    // SAFETY: the events keep their timers.
    let between = |from, to| unsafe { cpu().elapsed(from, to) }.map_err(code::of);
    milliseconds.set((between(first, second)?.as_secs_f32() - between(second, first)?.as_secs_f32()) * 1e3)
}
