//! Queuing timestamps.

use std::sync::atomic::Ordering;

use ctxrt_hal::{Result, TimerId};

use crate::memory::Memory;
use crate::stream::Stream;
use crate::sys::{self, Handle};

/// # Safety
/// The timer is live.
pub unsafe fn queue(stream: &Stream, timer: TimerId) -> Result<()> {
    // SAFETY: as the caller promises.
    stream.enqueue(|raw| unsafe { sys::cuEventRecord(timer.0 as Handle, raw) })
}

/// A timestamp on an idle stream after a copy holds up the work behind it, unless a fill comes first. The likely cause is
/// that it goes in the stream's last queue, one of a few copy queues, where another stream's copy now waits for its kernel.
///
/// # Safety
/// The timer is live.
pub unsafe fn queue_start(memory: &Memory, stream: &Stream, timer: TimerId) -> Result<()> {
    if stream.timeline.is_idle()
        && stream.has_copied.swap(false, Ordering::Relaxed)
        && let Some(word) = memory.unread_word()
    {
        // SAFETY: the word lives as long as the context, and nothing reads it.
        stream.enqueue(|raw| unsafe { sys::cuMemsetD32Async(word, 0, 1, raw) })?;
    }
    // SAFETY: as the caller promises.
    unsafe { queue(stream, timer) }
}
