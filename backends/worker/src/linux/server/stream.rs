//! The reading end of a stream: a thread that feeds the ring to the driver and reports what has ended.
//!
//! It never waits for the device, since more records may arrive meanwhile. It polls instead, less and less often, and
//! leaves long work to the [`Watcher`](super::watcher::Watcher).

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ctxrt_hal::{Command, GraphId, OwnedLaunch, PartitionId, Priority, Result, StreamId};
use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use super::partitions::Partition;
use super::watcher::PERIOD;
use super::{Server, exit};
use crate::ServedStream;
use crate::linux::channel::{Channel, Spinner};
use crate::linux::mirror::SentCall;
use crate::linux::protocol::{SentReply, Ticket};
use crate::linux::record::{self, Record};
use crate::linux::wire::{self, FRAME_HEADER};

/// How long an idle stream spins, so that a loop of launches and waits needs no system call.
const IDLE_SPIN: Duration = Duration::from_micros(200);
/// Polling adds at most this part of the time that the work has taken.
const POLLS_PER_WAIT: u32 = 16;

pub(super) struct Stream {
    server: &'static Server,
    id: StreamId,
    priority: Priority,
    partition: Option<Arc<Partition>>,
    /// The launches of a sequence that is yet to be built.
    nodes: Mutex<Vec<OwnedLaunch>>,
    channel: Channel,
    reader: Mutex<Reader>,
    /// The last number that the driver has been given.
    submitted: AtomicU64,
    /// Wakes streams that wait for `submitted` to rise.
    submission: Condvar,
    submission_lock: Mutex<()>,
    /// Oldest first.
    waits: Mutex<VecDeque<Wait>>,
    closed: AtomicBool,
    /// Whether the watcher has it.
    pub watched: AtomicBool,
}

#[derive(Default)]
struct Reader {
    position: u64,
    /// What was taken out of the ring for the stream's thread. The parent's bound on queued work bounds it.
    drained: Vec<u8>,
}

/// Work of another stream that ends before every number of this one above `after`.
struct Wait {
    after: u64,
    stream: Weak<Stream>,
    number: u64,
}

impl Stream {
    pub fn start(
        server: &'static Server,
        key: u64,
        priority: Priority,
        partition: Option<PartitionId>,
        file: &OwnedFd,
    ) -> Result<()> {
        let channel = Channel::open(file)?;
        let partition = partition.and_then(|id| server.partitions.lock().get(&id).cloned());
        // SAFETY: the stream keeps its partition alive.
        let id = unsafe { server.context.create_stream(priority, partition.as_ref().map(|partition| partition.id)) }?;
        let stream = Arc::new(Self {
            server,
            id,
            priority,
            partition,
            nodes: Mutex::default(),
            channel,
            reader: Mutex::default(),
            submitted: AtomicU64::new(0),
            submission: Condvar::new(),
            submission_lock: Mutex::default(),
            waits: Mutex::default(),
            closed: AtomicBool::new(false),
            watched: AtomicBool::new(false),
        });
        let reader = stream.clone();
        server.spawn("ctxrt-stream", move || reader.run())?;
        server.streams.lock().insert(key, stream);
        Ok(())
    }

    /// Ends the thread. The driver's stream is destroyed when the last user lets go of this one.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.channel.header().work.ring();
    }

    /// Makes room in the ring, so that a function that blocks does not block the parent's threads.
    pub fn drain(&self) {
        let Reader { position, drained } = &mut *self.reader.lock();
        while self.channel.read(position, drained) {}
    }

    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::SeqCst)
    }

    /// Whether the parent has yet to be told of the end of some work.
    pub fn is_busy(&self) -> bool {
        self.ended() < self.submitted() && !self.server.has_failed()
    }

    /// Tells the parent what has ended.
    pub fn refresh(&self) {
        let submitted = self.submitted();
        if !self.is_busy() {
            return;
        }
        // SAFETY: the id lives as long as `self`.
        match unsafe { self.server.context.poll(self.id) } {
            // A number counts only once its stream has dealt with the driver's verdict on it.
            Ok(ended) if ended > self.ended() => self.publish(ended.min(submitted)),
            Ok(_) => {}
            Err(error) => self.server.fail(error),
        }
    }

    /// Refreshes the streams that this one has waited for. Its own progress tells of those only once it is idle or marked.
    fn refresh_awaited(&self) {
        while let Some((stream, number)) = self.unpublished_wait(u64::MAX) {
            stream.refresh();
            if stream.ended() < number {
                break;
            }
        }
    }

    pub fn flush_output(&self) {
        let _ = self.flush_up_to(self.submitted());
    }

    /// Writes out what kernels have printed. The worker ends by a signal, which would lose what is still buffered.
    fn flush_up_to(&self, number: u64) -> Result<()> {
        // SAFETY: the id lives as long as `self`, and the number was submitted.
        let flushed = unsafe { self.server.context.wait(self.id, number, Some(Instant::now())) };
        // SAFETY: null stands for all of C's streams, through which a driver prints.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        flushed.map(drop)
    }

    fn ended(&self) -> u64 {
        self.channel.header().ended.0.load(Ordering::Acquire)
    }

    fn publish(&self, ended: u64) {
        // The parent's wait promises that `printf` output is flushed.
        if let Err(error) = self.flush_up_to(ended) {
            self.server.fail(error);
            return;
        }
        // A parent that sees this work ended expects to find the work that it waited for ended too.
        // Each step goes back in time, so streams that wait for each other in turn make no cycle.
        while let Some((stream, number)) = self.unpublished_wait(ended) {
            stream.publish(number);
            if self.server.has_failed() {
                return;
            }
        }
        self.channel.header().ended.0.fetch_max(ended, Ordering::AcqRel);
        self.channel.header().progress.ring();
    }

    /// The oldest work that `number` waited for and whose end the parent cannot see yet. Forgets the waits before it.
    fn unpublished_wait(&self, number: u64) -> Option<(Arc<Self>, u64)> {
        let mut waits = self.waits.lock();
        loop {
            let wait = waits.front()?;
            if let Some(stream) = wait.stream.upgrade().filter(|stream| stream.ended() < wait.number) {
                return (wait.after < number).then_some((stream, wait.number));
            }
            waits.pop_front();
        }
    }

    fn run(self: Arc<Self>) {
        let mut input = Vec::new();
        while !self.closed.load(Ordering::Acquire) && !self.server.has_failed() {
            let (has_read, position) = self.read(&mut input);
            if !has_read {
                self.idle(position);
                continue;
            }
            let (mut rest, mut marked) = (&input[..], false);
            while let Some((header, body)) = rest.split_first_chunk::<FRAME_HEADER>()
                && let Some((frame, next)) = body.split_at_checked(usize::from_ne_bytes(*header))
                && !self.server.has_failed()
            {
                let Some((ticket, record)) = record::decode(frame) else { exit(1) };
                marked |= matches!(record, Record::Mark);
                self.execute(ticket, &record);
                rest = next;
            }
            input.drain(..input.len() - rest.len());
            // A ring that never runs dry must not keep marks from being seen.
            if marked && self.channel.has_unread(position) {
                self.refresh();
            }
        }
    }

    /// Adds the next bytes to `input`. Returns whether there were any, and the position in the ring after them.
    fn read(&self, input: &mut Vec<u8>) -> (bool, u64) {
        let Reader { position, drained } = &mut *self.reader.lock();
        if drained.is_empty() {
            return (self.channel.read(position, input), *position);
        }
        input.extend(std::mem::take(drained));
        (true, *position)
    }

    /// Returns when there are bytes after `position`, or the stream is closed.
    fn idle(&self, position: u64) {
        let wanted = || self.channel.has_unread(position) || self.closed.load(Ordering::Acquire);
        let mut spinner = Spinner::start();
        while !wanted() {
            let was_busy = self.is_busy();
            self.refresh();
            if was_busy && !self.is_busy() {
                spinner = Spinner::start();
            }
            let (busy, quiet) = (self.is_busy(), spinner.elapsed());
            if quiet < Spinner::limit().min(if busy { Duration::MAX } else { IDLE_SPIN }) {
                spinner.pause();
            } else {
                let nap = Some(quiet / POLLS_PER_WAIT).filter(|nap| busy && *nap < PERIOD);
                self.channel.header().work.sleep(nap, wanted);
            }
        }
    }

    fn execute(self: &Arc<Self>, ticket: Ticket, record: &Record<'_>) {
        let (server, context) = (self.server, self.server.context);
        // SAFETY: each record stands for the same call of the parent's context, whose caller keeps the contract. Only
        // this thread queues work on the stream.
        unsafe {
            let submit = |number: u64, command: Command<'_>| self.submit(ticket, number, &command);
            match *record {
                Record::Nothing { number } => submit(number, Command::Nothing),
                Record::Launch { number, ref launch } => submit(number, Command::Launch(launch.as_launch())),
                Record::Copy { number, to, from, bytes } => submit(number, Command::Copy { to, from, bytes }),
                Record::Write { number, to, data } => submit(number, Command::Write { to, data }),
                Record::Fill { number, to, pattern, width, count } => {
                    submit(number, Command::Fill { to, pattern, width, count });
                }
                Record::Protect { number, address, bytes } => submit(number, Command::Protect { address, bytes }),
                Record::Timestamp { number, timer } => submit(number, Command::Timestamp(timer)),
                Record::StartTimestamp { number, timer } => submit(number, Command::StartTimestamp(timer)),
                Record::Graph { number, graph } => submit(number, Command::Graph(graph)),
                Record::Call { number, request } => self.call(ticket, number, request),
                Record::Node { ref launch } => {
                    let mut node = OwnedLaunch::default();
                    node.assign(&launch.as_launch());
                    self.nodes.lock().push(node);
                }
                Record::BuildSequence => server.answer(ticket, self.build_sequence()),
                Record::Patch { graph, index, ref launch } => {
                    let sequences = context.require_sequences();
                    server
                        .answer(ticket, sequences.and_then(|it| it.patch_sequence(graph, index, &launch.as_launch())));
                }
                Record::Mark => server.answer(ticket, context.mark(self.id)),
                Record::WaitFor { key, number } => server.answer(ticket, self.wait_for(key, number)),
                Record::BeginCapture => {
                    let begun = context.require_graph_capture().and_then(|capture| capture.begin_capture(self.id));
                    server.answer(ticket, begun);
                }
                Record::EndCapture => {
                    let graph = context.require_graph_capture().and_then(|capture| capture.end_capture(self.id));
                    server.answer(ticket, graph);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Context::submit`](ctxrt_hal::Context::submit).
    unsafe fn submit(self: &Arc<Self>, ticket: Ticket, number: u64, command: &Command<'_>) {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.server.context.submit(self.id, number, command) };
        self.conclude(ticket, number, outcome);
    }

    /// # Safety
    /// As for [`Host::call`](crate::Host::call).
    unsafe fn call(self: &Arc<Self>, ticket: Ticket, number: u64, request: &[u8]) {
        let Some(SentCall(request)) = wire::decode(request) else { exit(1) };
        // SAFETY: the caller's promise. An error's text is the program's own code too.
        let reply = self.server.in_host(|host| SentReply::from(unsafe { host.call(self.clone(), request) }));
        // Whoever gets the reply expects to find the work that the function has waited for ended.
        self.refresh();
        self.refresh_awaited();
        // SAFETY: only this thread queues work on the stream.
        let covered = unsafe { self.server.context.submit(self.id, number, &Command::Nothing) };
        // A fault that the function has met is reported as the worker's, before anybody can act on the reply.
        self.conclude(ticket, number, covered.and(self.server.latch.check()).map(|()| reply));
    }

    /// # Safety
    /// The nodes' kernels are alive.
    unsafe fn build_sequence(&self) -> Result<GraphId> {
        let nodes = std::mem::take(&mut *self.nodes.lock());
        let launches: Vec<_> = nodes.iter().map(OwnedLaunch::as_launch).collect();
        // SAFETY: the caller's promise, and the id lives as long as `self`.
        unsafe { self.server.context.require_sequences()?.build_sequence(self.id, &launches) }
    }

    /// Answers for a command that the driver has been given.
    fn conclude(self: &Arc<Self>, ticket: Ticket, number: u64, outcome: Result<impl Serialize>) {
        // First, because a refused command uses up its number, and the parent must not see that end without a fault.
        self.server.answer_through(Some(&self.channel.header().mailbox), ticket, outcome);
        self.submitted.fetch_max(number, Ordering::SeqCst);
        drop(self.submission_lock.lock());
        self.submission.notify_all();
        self.server.watcher.watch(self);
    }

    fn wait_for(&self, key: u64, number: u64) -> Result<()> {
        // A stream is destroyed only after its work has ended.
        let Some(other) = self.server.streams.lock().get(&key).cloned() else { return Ok(()) };
        other.submission.wait_while(&mut other.submission_lock.lock(), |()| other.submitted() < number);
        // Keeps the list short on a stream that is never idle, and so publishes nothing.
        self.unpublished_wait(0);
        self.waits.lock().push_back(Wait { after: self.submitted(), stream: Arc::downgrade(&other), number });
        // SAFETY: both ids live as long as their streams, and the number was submitted.
        unsafe { self.server.context.wait_on_device(self.id, other.id, number) }
    }
}

impl ServedStream for Stream {
    fn id(&self) -> StreamId {
        self.id
    }

    fn partition(&self) -> Option<PartitionId> {
        self.partition.as_ref().map(|partition| partition.id)
    }

    fn priority(&self) -> Priority {
        self.priority
    }

    fn unfinished(&self) -> Option<u64> {
        Some(self.submitted()).filter(|&submitted| self.ended() < submitted)
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the parent destroys only idle streams, and nothing else holds this one.
        unsafe { self.server.context.destroy_stream(self.id) };
    }
}
