//! One stream's part of the timeline.
//!
//! Each command runs between two timestamps. Devices tell only the time between two of them, in single precision, so
//! each start is measured from the end before it, and the first is set to the host's clock on the idle stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::FILE;
use super::file::{Quoted, TraceFile};
use crate::context::Tenant;
use crate::hal::{self, Command, MemoryKind, Place};
use crate::native::{RawStream, Timer};
use crate::queue::Queue;

static UNREPORTED: AtomicUsize = AtomicUsize::new(0);

pub struct Track {
    file: &'static TraceFile,
    /// The last end that was reported, with its time.
    last_end: Arc<Mutex<Option<(Timer, f64)>>>,
    /// Whether the stream was told to wait for another since its last command.
    pub waited: bool,
}

/// Time that the host spends on a stream: in a wait or a callback.
pub struct Span {
    file: &'static TraceFile,
    context: u64,
    stream: u64,
    name: &'static str,
    start: f64,
}

struct Timed {
    label: Option<Label>,
    waited: bool,
    submitted_at: f64,
    start: Timer,
    end: Timer,
}

struct Label {
    category: &'static str,
    name: String,
    /// The inside of a JSON object.
    details: String,
}

pub fn unreported() -> usize {
    UNREPORTED.load(Ordering::Acquire)
}

impl Track {
    pub fn new(tenant: &Tenant, stream: u64) -> Option<Self> {
        let (file, context) = (FILE.get()?, tenant.id);
        file.add(format_args!(
            r#""ph":"M","pid":{context},"name":"process_name","args":{{"name":{}}}"#,
            Quoted(&tenant.name)
        ));
        for (thread, suffix) in [(2 * stream, ""), (2 * stream + 1, ", host")] {
            file.add(format_args!(r#""ph":"M","pid":{context},"tid":{thread},"name":"thread_name","args":{{"name":"stream {stream}{suffix}"}}"#));
        }
        Some(Self { file, last_end: Arc::default(), waited: false })
    }

    /// Submits a command between two timestamps, which take the numbers `number - 2` and `number`.
    pub fn time(
        &mut self,
        queue: &Arc<Queue>,
        raw: &RawStream,
        number: u64,
        (command, kernel): (&Command<'_>, Option<&str>),
        submit: impl Fn(u64, &Command<'_>) -> hal::Result<()>,
    ) -> hal::Result<()> {
        // A trace that cannot time a command leaves it out, and changes no result.
        let (Ok(start), Ok(end)) = (raw.native.timer(), raw.native.timer()) else { return submit(number, command) };
        let submitted_at = self.file.now();
        let began = submit(number - 2, &Command::Timestamp(start.id));
        let outcome = submit(number - 1, command);
        let is_timed = submit(number, &Command::Timestamp(end.id)).and(began).is_ok() && outcome.is_ok();
        let timed =
            Timed { label: label(command, kernel), waited: std::mem::take(&mut self.waited), submitted_at, start, end };
        let (file, last_end, owner) = (self.file, self.last_end.clone(), queue.clone());
        UNREPORTED.fetch_add(1, Ordering::Relaxed);
        let report = move || {
            if is_timed && owner.has_ended(number) {
                timed.report(file, &owner, &mut last_end.lock());
            }
            UNREPORTED.fetch_sub(1, Ordering::Release);
        };
        queue.watch(number, Box::new(report));
        outcome
    }
}

impl Timed {
    fn report(self, file: &'static TraceFile, queue: &Queue, last_end: &mut Option<(Timer, f64)>) {
        let since = |from: &Timer, to: &Timer| {
            // SAFETY: both timers are alive, of this native context, and have ended.
            unsafe { to.native.hal.elapsed(from.id, to.id) }.map_or(0.0, |time| time.as_secs_f64() * 1e6)
        };
        let (free_at, gap) = last_end.as_ref().map_or((0.0, 0.0), |(timer, at)| (*at, since(timer, &self.start)));
        // Nothing starts before it was submitted, which also takes out the drift between the two clocks.
        let (start, duration) = ((free_at + gap).max(self.submitted_at), since(&self.start, &self.end));
        let (context, thread) = (queue.tenant.id, 2 * queue.id);
        if self.waited {
            let from = free_at.max(self.submitted_at);
            slice(file, (context, thread), "wait", "wait for another stream", from, start - from, "");
        }
        if let Some(Label { category, name, details }) = &self.label {
            slice(file, (context, thread), category, name, start, duration, details);
        }
        *last_end = Some((self.end, start + duration));
    }
}

impl Span {
    #[inline]
    pub fn start(queue: &Queue, name: &'static str) -> Option<Self> {
        FILE.get().map(|file| Self { file, context: queue.tenant.id, stream: queue.id, name, start: file.now() })
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let Self { file, context, stream, name, start } = *self;
        slice(file, (context, 2 * stream + 1), "host", name, start, file.now() - start, "");
    }
}

fn slice(
    file: &'static TraceFile,
    (context, thread): (u64, u64),
    category: &str,
    name: &str,
    start: f64,
    duration: f64,
    details: &str,
) {
    file.add(format_args!(
        r#""ph":"X","pid":{context},"tid":{thread},"cat":"{category}","name":{},"ts":{start:.3},"dur":{duration:.3},"args":{{{details}}}"#,
        Quoted(name)
    ));
}

fn label(command: &Command<'_>, kernel: Option<&str>) -> Option<Label> {
    let side = |place: &Place| if place.kind == MemoryKind::Pinned { "host" } else { "device" };
    let sized = |category, name, bytes: usize| Label { category, name, details: format!(r#""bytes":{bytes}"#) };
    Some(match command {
        Command::Nothing | Command::Timestamp(_) => return None,
        Command::Launch(hal::Launch { geometry, .. }) => Label {
            category: "kernel",
            name: kernel.unwrap_or("kernel of a graph").to_owned(),
            details: format!(r#""grid":"{}","block":"{}""#, geometry.grid, geometry.block),
        },
        Command::Copy { to, from, bytes } => sized("copy", format!("copy {} to {}", side(from), side(to)), *bytes),
        Command::Write { to, data } => sized("copy", format!("copy host to {}", side(to)), data.len()),
        Command::Fill { width, count, .. } => sized("fill", "fill".to_owned(), usize::from(*width) * count),
        Command::Graph(_) => Label { category: "graph", name: "graph".to_owned(), details: String::new() },
    })
}
