//! Launches collected inside `Stream::batch`, and the graphs kept for their shapes.
//!
//! A collected launch is checked, numbered and tracked like any other; only its release waits. Anything that could
//! observe the delay releases the batch first.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::dispatcher::Dispatcher;
use crate::base::rarely;
use crate::hal::{self, Command, OwnedLaunch};
use crate::native::NativeGraph;
use crate::order::sending::SendingGate;
use crate::order::{Code, Count, trace};

/// Even a graph of one kernel starts sooner than a plain launch, but a shape shorter than this gains so little that it
/// takes many runs to pay for building one.
const SHORT_SHAPE: usize = 3;
const PLAIN_RUNS_OF_A_SHORT_SHAPE: u32 = 16;
/// A batch is released in parts, so that the device works on one while the host patches the next. The first is short,
/// for the device to start early, and the later ones long, since each part costs a graph launch.
const PART_LENGTHS: [usize; 3] = [16, 32, 64];
/// In a trace each part also costs a timestamp, which outweighs an early start.
const TRACED_PART_LENGTH: usize = 256;
const MAX_SHAPES: usize = 128;

/// When a shape gets its graph.
#[derive(Clone, Copy, PartialEq)]
enum Building {
    OnceRepeated,
    AtOnce,
}

#[derive(Clone, Copy, PartialEq)]
struct Key {
    /// Of the module's instance: the back end may reuse ids.
    serial: u64,
    kernel: hal::KernelId,
}

#[derive(Default)]
pub struct Batch {
    shape: Vec<Key>,
    numbers: Vec<u64>,
    /// Of their kernels, for the trace.
    names: Vec<Option<Box<str>>>,
    /// Its first `shape.len()` entries count. The rest is storage to reuse.
    launches: Vec<OwnedLaunch>,
    /// Which of the `PART_LENGTHS` is being collected.
    parts: usize,
    /// Least recently used first.
    known: Vec<Known>,
}

struct Known {
    shape: Vec<Key>,
    has_repeated: bool,
    /// How many more times it runs without a graph. The first time always does: building costs more than that.
    plain_runs_left: u32,
    sequence: Option<Sequence>,
}

struct Sequence {
    graph: NativeGraph,
    /// What the graph now holds.
    launches: Vec<OwnedLaunch>,
}

/// The thread that has a batch open, or 0.
#[derive(Default)]
pub struct BatchOwner(AtomicUsize);

fn thread_token() -> usize {
    thread_local!(static TOKEN: u8 = const { 0 });
    TOKEN.with(|token| std::ptr::from_ref(token).addr())
}

impl BatchOwner {
    pub fn try_open(&self) -> bool {
        self.0.compare_exchange(0, thread_token(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    pub fn close(&self) {
        self.0.store(0, Ordering::Release);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Ordering::Acquire) != 0
    }

    #[inline(always)]
    pub fn is_this_thread(&self) -> bool {
        let owner = self.0.load(Ordering::Relaxed);
        owner != 0 && owner == thread_token()
    }
}

impl Batch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.is_empty()
    }

    /// Whether a graph can stand in for this launch.
    pub fn can_hold(dispatcher: &Dispatcher, launch: &hal::Launch<'_>) -> bool {
        dispatcher.stream().is_ok_and(|stream| stream.native.hal.sequences().is_some())
            && !trace::splits_batches()
            && !launch.geometry.cooperative
            && launch.geometry.cluster.is_none()
    }

    /// Makes the next batch begin with a short part again.
    pub fn restart(&mut self) {
        self.parts = 0;
    }

    pub fn push(&mut self, number: u64, serial: u64, name: Option<&str>, launch: &hal::Launch<'_>) {
        let Self { shape, numbers, names, launches, .. } = self;
        if launches.len() == shape.len() {
            launches.push(OwnedLaunch::default());
        }
        launches[shape.len()].assign(launch);
        shape.push(Key { serial, kernel: launch.kernel });
        numbers.push(number);
        names.push(name.filter(|_| trace::enabled()).map(Box::from));
    }

    /// Like `push`, and releases a part that is complete.
    pub fn collect(
        &mut self,
        dispatcher: &mut Dispatcher,
        number: u64,
        code: Code<'_>,
        launch: &hal::Launch<'_>,
    ) -> hal::Result<()> {
        self.push(number, code.serial, Some(code.name), launch);
        let part_length = if trace::enabled() { TRACED_PART_LENGTH } else { PART_LENGTHS[self.parts] };
        if self.shape.len() < part_length {
            return Ok(());
        }
        self.parts = (self.parts + 1).min(PART_LENGTHS.len() - 1);
        self.flush(dispatcher)
    }

    /// Releases the collected launches before their part is complete, and counts why.
    #[inline]
    pub fn cut(&mut self, dispatcher: &mut Dispatcher, cause: Count) -> hal::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        rarely();
        dispatcher.timeline.counters.add(cause, 1);
        self.flush(dispatcher)
    }

    /// Releases the collected launches. A failure is kept in the context too: those calls have already returned `Ok`.
    pub fn flush(&mut self, dispatcher: &mut Dispatcher) -> hal::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let graph = self.graph(dispatcher, Building::OnceRepeated);
        // A full device can refuse a graph, and still run its launches one by one.
        let outcome = if self.release_graph(dispatcher, graph) { Ok(()) } else { self.release_one_by_one(dispatcher) };
        self.clear();
        outcome
    }

    /// Like `flush`, for launches that fair scheduling has held. Those need a graph even if their shape is new, so if the
    /// driver refuses one, this releases nothing and returns false.
    pub fn flush_held(&mut self, dispatcher: &mut Dispatcher, gate: &SendingGate) -> bool {
        let graph = self.graph(dispatcher, Building::AtOnce);
        // Irregular work would otherwise fill the driver's room with graphs that never run again.
        let earlier = self.known.iter_mut().rev().skip(1);
        earlier.filter(|known| !known.has_repeated).for_each(|known| discard(dispatcher, known.sequence.take()));
        let _pass = gate.enter();
        let is_released = self.release_graph(dispatcher, graph);
        self.clear();
        is_released
    }

    /// Returns whether the launches went as `graph`, and counts them as hits or misses.
    fn release_graph(&self, dispatcher: &mut Dispatcher, graph: Option<hal::GraphId>) -> bool {
        let is_hit = graph.is_some_and(|graph| dispatcher.release_as_graph(&self.numbers, graph).is_ok());
        let count = if is_hit { Count::BatchHits } else { Count::BatchMisses };
        dispatcher.timeline.counters.add(count, self.numbers.len() as u64);
        is_hit
    }

    fn clear(&mut self) {
        self.shape.clear();
        self.numbers.clear();
        self.names.clear();
    }

    fn release_one_by_one(&self, dispatcher: &mut Dispatcher) -> hal::Result<()> {
        let mut outcome = Ok(());
        for ((launch, &number), name) in self.launches.iter().zip(&self.numbers).zip(&self.names) {
            outcome =
                outcome.and(dispatcher.release_late(number, &Command::Launch(launch.as_launch()), name.as_deref()));
        }
        outcome
    }

    /// A graph that holds exactly the collected launches, or `None` to make them one by one.
    fn graph(&mut self, dispatcher: &Dispatcher, building: Building) -> Option<hal::GraphId> {
        match self.known.iter().rposition(|known| known.shape == self.shape) {
            Some(index) => {
                self.known[index].has_repeated = true;
                self.known[index..].rotate_left(1);
            }
            None => {
                if self.known.len() == MAX_SHAPES {
                    discard(dispatcher, self.known.remove(0).sequence);
                }
                let plain_runs_left = if self.shape.len() < SHORT_SHAPE { PLAIN_RUNS_OF_A_SHORT_SHAPE } else { 1 };
                self.known.push(Known {
                    shape: self.shape.clone(),
                    has_repeated: false,
                    plain_runs_left,
                    sequence: None,
                });
            }
        }
        let Known { plain_runs_left, sequence: slot, .. } = self.known.last_mut()?;
        if *plain_runs_left > 0 && slot.is_none() && building == Building::OnceRepeated {
            *plain_runs_left -= 1;
            return None;
        }
        let launches = &self.launches[..self.shape.len()];
        match slot {
            Some(sequence) => {
                if sequence.patch(launches).is_err() {
                    discard(dispatcher, slot.take());
                }
            }
            None => *slot = Sequence::build(dispatcher, launches).ok(),
        }
        slot.as_ref().map(|sequence| sequence.graph.id)
    }
}

/// Drops a sequence once its last run has ended.
fn discard(dispatcher: &Dispatcher, sequence: Option<Sequence>) {
    if sequence.is_some() {
        dispatcher.timeline.watch(dispatcher.timeline.released(), Box::new(|| drop(sequence)));
    }
}

impl Sequence {
    fn build(dispatcher: &Dispatcher, launches: &[OwnedLaunch]) -> hal::Result<Self> {
        let stream = dispatcher.stream()?;
        let borrowed: Vec<_> = launches.iter().map(OwnedLaunch::as_launch).collect();
        // SAFETY: the stream is alive, and so are the kernels of launches that have not ended.
        let id = unsafe { stream.native.hal.require_sequences()?.build_sequence(stream.id, &borrowed) }?;
        Ok(Self { graph: NativeGraph { native: stream.native.clone(), id }, launches: launches.to_vec() })
    }

    fn patch(&mut self, launches: &[OwnedLaunch]) -> hal::Result<()> {
        if self.launches == launches {
            return Ok(());
        }
        let sequences = self.graph.native.hal.require_sequences()?;
        // Bound once here, or the back end would bind it for each launch.
        let _bound = self.graph.native.bind()?;
        for (index, (held, wanted)) in self.launches.iter_mut().zip(launches).enumerate() {
            if held != wanted {
                // SAFETY: the graph is ours, and equal shapes have the same kernel at each index.
                unsafe { sequences.patch_sequence(self.graph.id, index, &wanted.as_launch()) }?;
                held.assign(&wanted.as_launch());
            }
        }
        Ok(())
    }
}
