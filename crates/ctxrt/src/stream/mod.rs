//! Streams, and what can be queued on them.

mod callback;
mod event;
mod future;
mod graph;
mod memory;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use event::Event;
pub use future::{Completion, Download};
pub use graph::Graph;

use crate::error::fail;
use crate::hal::Command;
use crate::memory::Use;
use crate::queue::{Point, Queue, Work};
use crate::{Context, ErrorKind, Priority, Result, deadline_in, hal};

/// An ordered queue of work in one context.
///
/// Calls queue work and return; [`synchronize`](Self::synchronize), a download or a callback sees it end. Clones are
/// the same stream, and any thread can use one. Dropping the last does not wait, and the queued work still runs.
///
/// ```
/// # fn main() -> ctxrt::Result<()> {
/// let context = ctxrt::Device::best()?.context().build()?;
/// let stream = context.create_stream()?;
/// let source = stream.upload(&[1u32, 2])?;
/// let mut target = stream.zeros::<u32>(3)?;
/// stream.copy(target.slice_mut(1..)?, &source)?;
/// assert_eq!(stream.download(&target)?, [0, 1, 2]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
    /// `None` for a default stream, which its context retires.
    owner: Option<Arc<Owner>>,
    context: Context,
    priority: Priority,
    timeout: Option<Duration>,
}

struct Owner {
    queue: Arc<Queue>,
    /// For a stream that records a graph: where to do what has to happen now.
    side: Option<Stream>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.queue.retire();
    }
}

impl Stream {
    pub(crate) fn default_of(context: &Context, queue: &Arc<Queue>, priority: Priority) -> Self {
        Self { queue: queue.clone(), owner: None, context: context.clone(), priority, timeout: None }
    }

    pub(crate) fn owning(context: &Context, queue: Arc<Queue>, priority: Priority, side: Option<Self>) -> Self {
        Self {
            owner: Some(Arc::new(Owner { queue: queue.clone(), side })),
            ..Self::default_of(context, &queue, priority)
        }
    }

    /// The context that it belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Its priority.
    pub fn priority(&self) -> Priority {
        self.priority
    }

    /// A handle to the same stream, each of whose calls waits at most `timeout` and then gives `TimedOut`.
    ///
    /// That covers synchronizing, downloads, and work that waits for staging memory or for another thread's
    /// large copy of the same buffer. A copy that timed out
    /// may have written part of its destination, and never touches the caller's memory afterwards.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// Waits for the work queued so far, and for its `printf` output.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_until(self.deadline())
    }

    /// Like [`synchronize`](Self::synchronize), but gives `TimedOut` after `timeout`.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.synchronize_until(deadline_in(timeout))
    }

    /// Whether the work queued so far has ended. Does not wait.
    pub fn query(&self) -> Result<bool> {
        self.context.call("querying a stream", || self.tail()?.query())
    }

    fn synchronize_until(&self, deadline: Option<Instant>) -> Result<()> {
        let tail = self.context.call("synchronizing", || self.tail())?;
        self.context.label("synchronizing", tail.synchronize(deadline))
    }

    /// The end of the work queued so far, for something that waits for it.
    fn tail(&self) -> hal::Result<Point> {
        self.refuse_recording()?;
        self.queue.tail()
    }

    fn refuse_recording(&self) -> hal::Result<()> {
        match self.side_stream() {
            Some(_) => {
                fail(ErrorKind::Unsupported, "the stream records a graph, which holds only launches, copies and fills")
            }
            None => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn side_stream(&self) -> Option<&Self> {
        self.owner.as_ref()?.side.as_ref()
    }

    /// Work that waits for its buffers no longer than this handle allows.
    #[inline(always)]
    pub(crate) fn work<'a>(&self, commands: &'a [Command<'a>], uses: &'a [Use<'a>]) -> Work<'a> {
        Work { timeout: self.timeout, ..Work::new(commands, uses) }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timeout.and_then(deadline_in)
    }

    pub(crate) fn with_timeout_of(self, other: &Self) -> Self {
        Self { timeout: other.timeout, ..self }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.queue.id == other.queue.id
    }
}

impl Eq for Stream {}

impl std::hash::Hash for Stream {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.queue.id.hash(state);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.queue.id).field("context", &self.context.name()).finish()
    }
}
