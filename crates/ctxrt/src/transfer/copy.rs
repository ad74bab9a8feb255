//! Copies between buffers, of any contexts and devices.

use std::mem::MaybeUninit;

use super::{download, upload};
use crate::error::invalid;
use crate::hal::{self, Command};
use crate::memory::{Mode, View};
use crate::queue::Work;
use crate::{MemoryKind, Stream};

/// The host memory that a copy between two address spaces goes through.
const BOUNCE_BYTES: usize = 32 << 20;
/// The device memory that a recorded copy between two host ranges goes through.
const RELAY_BYTES: usize = 2 << 20;

/// Copies between two views of one size.
pub fn copy(stream: &Stream, to: View<'_>, from: View<'_>) -> hal::Result<()> {
    let (context, bytes) = (stream.context(), to.bytes);
    if to.region.tenant_id == from.region.tenant_id && to.address().abs_diff(from.address()) < bytes as u64 {
        return invalid("the source and the destination overlap");
    }
    if to.region.serves(context) && from.region.serves(context) {
        return if bytes == 0 { Ok(()) } else { queue(stream, to, from) };
    }
    copy_with_strangers(stream, to, from)
}

fn queue(stream: &Stream, to: View<'_>, from: View<'_>) -> hal::Result<()> {
    if stream.side_stream().is_some() && [to, from].iter().all(|view| view.region.kind == MemoryKind::Pinned) {
        return record_relayed(stream, to, from);
    }
    let commands = [Command::Copy { to: to.place(), from: from.place(), bytes: to.bytes }];
    stream.queue.submit(stream.work(&commands, &[to.used(Mode::Write), from.used(Mode::Read)])).map(drop)
}

/// Copies where a view is of a context that does not serve the stream's.
#[inline(never)]
fn copy_with_strangers(stream: &Stream, to: View<'_>, from: View<'_>) -> hal::Result<()> {
    let (context, bytes) = (stream.context(), to.bytes);
    let strangers = [to, from].map(|view| (!view.region.serves(context)).then_some(view.region));
    if let Some(stranger) = strangers.iter().flatten().find(|_| stream.side_stream().is_some()) {
        // A replay could come after the buffer's context has closed.
        return stranger.wrong_context("buffer", context);
    }
    let pass = |index: usize| strangers[index].map(|region| region.context.pass()).transpose();
    let _passes = (pass(0)?, pass(1)?);
    if bytes == 0 {
        return Ok(());
    }
    let space = context.tenant().capabilities.address_space;
    if strangers
        .iter()
        .flatten()
        .any(|region| space.is_none() || region.context.tenant().capabilities.address_space != space)
    {
        return bounce(stream, to, from);
    }
    let queued = queue(stream, to, from);
    // Even a failure may have come after the copy was queued.
    strangers.iter().flatten().for_each(|region| region.context.note_visitor(stream.queue.last()));
    queued
}

/// Records a copy between two host ranges as copies to the device and back. A driver makes a direct one on the thread
/// that replays the graph, after waiting for the stream.
#[cold]
fn record_relayed(recorder: &Stream, to: View<'_>, from: View<'_>) -> hal::Result<()> {
    let relay = recorder.allocate::<u8>(to.bytes.min(RELAY_BYTES))?;
    (0..to.bytes).step_by(RELAY_BYTES).try_for_each(|offset| {
        let source = from.piece(offset, RELAY_BYTES);
        let relay = relay.view().piece(0, source.bytes);
        queue(recorder, relay, source)?;
        queue(recorder, to.piece(offset, RELAY_BYTES), relay)
    })
}

/// Copies through the host, each side on a stream that can reach it. Blocks until the source has been read.
fn bounce(stream: &Stream, to: View<'_>, from: View<'_>) -> hal::Result<()> {
    let stream_for = |view: View<'_>| match &view.region.context {
        _ if view.region.serves(stream.context()) => Ok(stream.clone()),
        owner => owner.new_stream(owner.priority()).map(|own| own.with_timeout_of(stream)),
    };
    let (writer, reader) = (stream_for(to)?, stream_for(from)?);
    let mut chunk = vec![MaybeUninit::uninit(); to.bytes.min(BOUNCE_BYTES)];
    for offset in (0..to.bytes).step_by(BOUNCE_BYTES) {
        let source = from.piece(offset, BOUNCE_BYTES);
        let chunk = &mut chunk[..source.bytes];
        download(&reader, source, chunk)?;
        // SAFETY: `download` has initialised every byte.
        let data = unsafe { std::slice::from_raw_parts(chunk.as_ptr().cast::<u8>(), chunk.len()) };
        upload(&writer, to.piece(offset, BOUNCE_BYTES), data, false)?;
    }
    stream.queue.submit(Work { after: Some(&writer.queue.last()), ..Work::nothing(&[]) }).map(drop)
}
