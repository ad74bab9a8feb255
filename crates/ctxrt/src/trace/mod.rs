//! The timeline: Chrome trace JSON with a process for each context, and two threads for each stream.
//!
//! A stream decides when it is made whether it is traced, so an untraced command pays one branch.

mod file;
mod track;

use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use file::TraceFile;
pub(crate) use track::{Span, Track};

use crate::error::invalid;
use crate::protocol::FirstUse;
use crate::{Error, Result, hal, life};

const VARIABLE: &str = "CTXRT_TRACE";

/// How long a flush waits for the next time of queued work. That work may never end.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static FILE: OnceLock<TraceFile> = OnceLock::new();

/// Starts to write a timeline that Perfetto opens, as `CTXRT_TRACE=path` does. A process has at most one.
///
/// It covers the streams made from now on, so call it before the first context. The file is completed at exit, and by
/// [`flush_trace`].
pub fn start_trace(path: impl AsRef<Path>) -> Result<()> {
    let started = life::check().and_then(|()| start(path.as_ref())).and_then(|()| life::begin());
    started.map_err(|cause| Error::new("starting the trace", None, cause))
}

/// Writes out the timeline so far, and reports a failure to write it. Waits for queued work, until a
/// second passes in which its backlog does not shrink.
pub fn flush_trace() -> Result<()> {
    life::check().and_then(|()| flush()).map_err(|cause| Error::new("writing the trace", None, cause))
}

#[inline]
pub(crate) fn enabled() -> bool {
    FILE.get().is_some()
}

pub(crate) fn start_from_environment() -> hal::Result<()> {
    static STARTED: OnceLock<FirstUse<(), hal::Error>> = OnceLock::new();
    STARTED.get_or_init(FirstUse::default).get_or_make(|| match std::env::var_os(VARIABLE) {
        Some(path) if !path.is_empty() && !enabled() => start(path.as_ref()),
        _ => Ok(()),
    })
}

pub(crate) fn flush() -> hal::Result<()> {
    let Some(file) = FILE.get() else { return Ok(()) };
    // Work that has ended may still have a long line of reports. The backlog must shrink, so this ends.
    let mut least = track::unreported();
    while least > 0 && hal::poll_until(Some(Instant::now() + FLUSH_PATIENCE), || Ok(track::unreported() < least))? {
        least = track::unreported().min(least - 1);
    }
    file.flush()
}

fn start(path: &Path) -> hal::Result<()> {
    // The first look spares the file of a running trace from being emptied.
    if enabled() || FILE.set(TraceFile::create(path)?).is_err() {
        return invalid("a trace is already being written");
    }
    life::watch_for_exit_after(None);
    Ok(())
}
