//! The writing end of a stream.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ctxrt_hal::{CallId, Command, Dim3, Geometry, GraphId, KernelId, Launch, Result, UnfinishedWork, WaitPolicy};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::calls::UnsentCall;
use super::context::RemoteContext;
use super::history::{History, Step};
use super::link::Link;
use crate::linux::channel::{CAPACITY, Channel, Spinner};
use crate::linux::mailbox::Mailbox;
use crate::linux::protocol::{NO_ANSWER, Request, Ticket};
use crate::linux::record::{self, Record};

/// The worker can write to a doorbell, so no sleep relies on one for longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
const MOST_SHAPES: usize = 4096;

/// All that can make a driver refuse a launch that the core has checked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    kernel: KernelId,
    geometry: Geometry,
    argument_bytes: usize,
    is_in_graph: bool,
}

/// Whether a call waits to hear that the driver has taken its work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Awaited,
    Assumed,
}

impl Shape {
    fn of(launch: &Launch<'_>, is_in_graph: bool) -> Self {
        let mut geometry = launch.geometry;
        if !geometry.cooperative && geometry.cluster.is_none() {
            geometry.grid = Dim3::default();
        }
        Self { kernel: launch.kernel, geometry, argument_bytes: launch.arguments.len(), is_in_graph }
    }
}

#[derive(Default)]
struct Writer {
    position: u64,
    /// Bytes known to be free, so that a launch need not read the worker's cache line.
    room: usize,
    frame: Vec<u8>,
    /// Launches that the driver has accepted.
    accepted: HashSet<Shape>,
    history: History,
    /// The number of the last call of a function.
    last_call: u64,
}

pub(super) struct Stream {
    pub key: u64,
    channel: Channel,
    writer: Mutex<Writer>,
    submitted: AtomicU64,
    /// The highest number that the worker has reported.
    ended: AtomicU64,
    /// A mark matters only once something is queued behind it, so it travels with the next record. Asking for one then
    /// never waits for a blocked `submit`.
    mark_wanted: AtomicBool,
}

impl Stream {
    pub fn new(key: u64, channel: Channel) -> Self {
        Self { key, channel, writer: Mutex::default(), submitted: 0.into(), ended: 0.into(), mark_wanted: false.into() }
    }

    pub fn submit(&self, context: &RemoteContext, number: u64, command: &Command<'_>) -> Result<()> {
        let link = context.link();
        let writer = &mut *self.writer.lock();
        link.latch.check()?;
        self.send_wanted_mark(link, writer)?;
        // Before the record, or the worker could report a number that looks too high.
        self.submitted.fetch_max(number, Ordering::AcqRel);
        let record = match *command {
            Command::Nothing => Record::Nothing { number },
            Command::Launch(ref launch) => {
                writer.history.push(number, Step::Kernel(launch.kernel));
                let record = Record::Launch { number, launch: launch.into() };
                return self.send_launch(link, writer, Shape::of(launch, false), record);
            }
            Command::Copy { to, from, bytes } => Record::Copy { number, to, from, bytes },
            Command::Write { to, data } => Record::Write { number, to, data },
            Command::Fill { to, pattern, width, count } => Record::Fill { number, to, pattern, width, count },
            Command::Protect { address, bytes } => Record::Protect { number, address, bytes },
            Command::Timestamp(timer) => Record::Timestamp { number, timer },
            Command::StartTimestamp(timer) => Record::StartTimestamp { number, timer },
            Command::Graph(graph) => {
                let (verdict, step) = context.run_of(graph);
                writer.history.push(number, step);
                let record = Record::Graph { number, graph };
                if verdict == Verdict::Awaited {
                    return link
                        .ask(|ticket| self.send(link, writer, ticket, record))
                        .inspect_err(|_| context.doubt(graph));
                }
                record
            }
            Command::Call(CallId(ticket)) => {
                let unsent = link.calls.lock().get_mut(&ticket).and_then(|call| call.unsent.take());
                // Only a fault takes a call away.
                let Some(UnsentCall { function, request }) = unsent else { return link.latch.check() };
                writer.history.push(number, Step::Call(function));
                writer.last_call = number;
                return self.send(link, writer, ticket, Record::Call { number, request: &request });
            }
        };
        self.send(link, writer, NO_ANSWER, record)
    }

    pub fn build_sequence(&self, link: &Link, launches: &[Launch<'_>]) -> Result<GraphId> {
        let writer = &mut *self.writer.lock();
        for launch in launches {
            self.send(link, writer, NO_ANSWER, Record::Node { launch: launch.into() })?;
        }
        link.ask(|ticket| self.send(link, writer, ticket, Record::BuildSequence))
    }

    pub fn patch(&self, link: &Link, graph: GraphId, index: usize, launch: &Launch<'_>) -> Result<()> {
        let record = Record::Patch { graph, index, launch: launch.into() };
        self.send_launch(link, &mut self.writer.lock(), Shape::of(launch, true), record)
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.channel.header().mailbox
    }

    pub fn begin_history(&self, history: History) {
        self.writer.lock().history = history;
    }

    /// For a link that has failed, where nobody holds the writer for long.
    pub fn unfinished_work(&self, name_of: impl Fn(&KernelId) -> String) -> Option<UnfinishedWork> {
        let history = &self.writer.lock().history;
        let ended = self.channel.header().ended.0.load(Ordering::Acquire);
        (ended < self.submitted.load(Ordering::Acquire)).then(|| UnfinishedWork {
            context_id: history.context_id,
            context_name: history.context_name.clone(),
            names: history.names_after(ended, name_of),
        })
    }

    pub fn mark(&self) {
        self.mark_wanted.store(true, Ordering::Release);
    }

    pub fn wait_for(&self, link: &Link, other: &Self, number: u64) -> Result<()> {
        // The worker may reach this record late, and must not then wait for what `other` was given after this call.
        other.mark();
        let writer = &mut *self.writer.lock();
        self.send_wanted_mark(link, writer)?;
        self.send(link, writer, NO_ANSWER, Record::WaitFor { key: other.key, number })
    }

    /// Sends a record, and blocks for its answer.
    pub fn ask<T: DeserializeOwned>(&self, link: &Link, record: Record<'_>) -> Result<T> {
        link.ask(|ticket| self.send(link, &mut self.writer.lock(), ticket, record))
    }

    pub fn poll(&self, link: &Link) -> Result<u64> {
        let claimed = self.channel.header().ended.0.load(Ordering::Acquire);
        if claimed > self.submitted.load(Ordering::Acquire) {
            return Err(link.violation("the end of work that it was never given"));
        }
        link.latch.check()?;
        Ok(self.ended.fetch_max(claimed, Ordering::AcqRel).max(claimed))
    }

    pub fn wait(&self, link: &Link, number: u64, deadline: Option<Instant>, policy: Option<WaitPolicy>) -> Result<u64> {
        let spinner = Spinner::start();
        let mut marked = false;
        loop {
            let ended = self.poll(link)?;
            let left = deadline.map_or(LONGEST_SLEEP, |deadline| deadline.saturating_duration_since(Instant::now()));
            if ended >= number || left.is_zero() {
                return Ok(ended);
            }
            if !std::mem::replace(&mut marked, true) {
                self.mark();
            }
            match policy {
                Some(WaitPolicy::Spin) => std::hint::spin_loop(),
                Some(WaitPolicy::Yield) => std::thread::yield_now(),
                None if spinner.elapsed() < Spinner::limit() => spinner.pause(),
                _ => {
                    let over = || !self.poll(link).is_ok_and(|ended| ended < number);
                    self.channel.header().progress.sleep(Some(left.min(LONGEST_SLEEP)), over);
                }
            }
        }
    }

    /// Makes sleeping threads look at the fault latch.
    pub fn wake(&self) {
        self.channel.header().progress.ring();
        self.channel.header().room.ring();
    }

    /// Waits for the driver's verdict only on the first record of a shape.
    #[inline]
    fn send_launch(&self, link: &Link, writer: &mut Writer, shape: Shape, record: Record<'_>) -> Result<()> {
        if writer.accepted.contains(&shape) {
            return self.send(link, writer, NO_ANSWER, record);
        }
        link.ask::<()>(|ticket| self.send(link, writer, ticket, record))?;
        if writer.accepted.len() == MOST_SHAPES {
            writer.accepted.clear();
        }
        writer.accepted.insert(shape);
        Ok(())
    }

    fn send_wanted_mark(&self, link: &Link, writer: &mut Writer) -> Result<()> {
        let wanted = self.mark_wanted.load(Ordering::Relaxed) && self.mark_wanted.swap(false, Ordering::AcqRel);
        if wanted && self.poll(link)? < self.submitted.load(Ordering::Acquire) {
            self.send(link, writer, NO_ANSWER, Record::Mark)?;
        }
        Ok(())
    }

    fn send(&self, link: &Link, writer: &mut Writer, ticket: Ticket, record: Record<'_>) -> Result<()> {
        link.latch.check()?;
        let Writer { position, room, frame, last_call, .. } = writer;
        record::frame(ticket, record, frame);
        for part in frame.chunks(CAPACITY / 2) {
            while *room < part.len() {
                *room = self.channel.room(*position).ok_or_else(|| link.violation("an impossible ring position"))?;
                if *room < part.len() {
                    if self.poll(link)? < *last_call {
                        link.post(Request::Drain { key: self.key });
                    }
                    let roomy = || self.channel.room(*position).is_none_or(|room| room >= CAPACITY / 2);
                    self.channel.header().room.sleep(Some(LONGEST_SLEEP), || roomy() || link.latch.check().is_err());
                    link.latch.check()?;
                }
            }
            self.channel.write(position, part);
            *room -= part.len();
        }
        Ok(())
    }
}
