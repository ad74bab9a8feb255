//! A context's statistics.

use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::Context;
use crate::base::life;
use crate::order::Count;

/// What a context holds at one moment, and what it has done since it was made. Later releases add fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Its bytes on the device: buffers, what it has frozen, and its cache. 0 while it is asleep.
    pub resident_bytes: usize,
    /// The bytes that sleep has moved to the host. 0 while it is awake.
    pub asleep_bytes: usize,
    /// Dropped buffers that queued work still uses. They count against the memory limit.
    pub pending_bytes: usize,
    /// The local memory that the driver reserves for its most demanding kernel. Contexts of one driver context share it.
    pub local_memory_bytes: usize,
    /// Kernels that the device has been given. A replay of a driver's graph counts as one.
    pub launches: u64,
    /// Bytes of its uploads, downloads and copies that the device has been given.
    pub copied_bytes: u64,
    /// Operations on its streams that are not known to have ended, those that wait on the host included.
    pub queue_depth: u64,
    /// How long threads have been blocked on its work, added up.
    pub wait_time: Duration,
    /// How long its streams have run work while [that was measured](Context::measure_device_time), added up.
    pub device_time: Duration,
    /// Launches that went to the device in a graph, from a batch or by fair scheduling.
    pub batch_hits: u64,
    /// Launches of a batch that went one by one, mostly because their sequence was new.
    pub batch_misses: u64,
    /// How often a batch had to send its launches early.
    pub batch_cuts: BatchCuts,
}

/// Why batches sent their launches early. Each cut makes shorter graphs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchCuts {
    /// For a copy, a fill, a replay, another thread's work, or a launch that no graph can hold.
    pub other_work: u64,
    /// For [foreign code](crate::Stream::with_raw), such as a cuBLAS call.
    pub foreign_work: u64,
    /// For a wait, an event or a callback, or for an order between streams.
    pub waits: u64,
}

impl Context {
    /// Its statistics. Reading them does not wake it.
    pub fn stats(&self) -> Stats {
        if life::forked() {
            return Stats::default();
        }
        let queue_depth = self.tenant().queues().iter().map(|queue| queue.refresh()).sum();
        let (arena, counters) = (&self.inner().arena, self.tenant().counters());
        Stats {
            resident_bytes: arena.resident_bytes(),
            asleep_bytes: arena.asleep_bytes(),
            pending_bytes: arena.pending_bytes(),
            local_memory_bytes: self.inner().local_memory.reserved_bytes(),
            launches: counters.get(Count::Launches),
            copied_bytes: counters.get(Count::CopiedBytes),
            queue_depth,
            wait_time: Duration::from_nanos(counters.get(Count::WaitNanoseconds)),
            device_time: Duration::from_nanos(counters.get(Count::DeviceNanoseconds)),
            batch_hits: counters.get(Count::BatchHits),
            batch_misses: counters.get(Count::BatchMisses),
            batch_cuts: BatchCuts {
                other_work: counters.get(Count::CutsByOtherWork),
                foreign_work: counters.get(Count::CutsByForeignWork),
                waits: counters.get(Count::CutsByWaits),
            },
        }
    }

    /// Starts or stops adding to [`Stats::device_time`], which is off at first.
    ///
    /// Launches, copies and graphs then run between timestamps, so it costs least with graphs and batches. On CUDA, a
    /// loop that waits for each short burst of work is mostly timed by the host, while that agrees with them to a tenth.
    pub fn measure_device_time(&self, is_measured: bool) {
        self.tenant().measures_device_time.store(is_measured, Ordering::Relaxed);
        if !is_measured && !life::forked() {
            self.tenant().queues().iter().for_each(|queue| queue.stop_measuring());
        }
    }
}
