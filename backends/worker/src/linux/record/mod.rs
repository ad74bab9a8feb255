//! What a stream's ring carries: frames of a ticket and a [`Record`]. Only the worker reads them.

mod codec;

use std::borrow::Cow;

use ctxrt_hal::{DeclaredUse, Dim3, Geometry, GraphId, KernelId, Launch, MemoryKind, Parameter, Place, TimerId};

use super::protocol::Ticket;
use codec::{Codec, choices, messages, structures};

messages! {
    /// One step of a stream.
    enum Record<'a> {
        0 => Nothing { number: u64 },
        1 => Launch { number: u64, launch: SentLaunch<'a> },
        2 => Copy { number: u64, to: Place, from: Place, bytes: usize },
        3 => Write { number: u64, to: Place, data: &'a [u8] },
        4 => Fill { number: u64, to: Place, pattern: u32, width: u8, count: usize },
        5 => Timestamp { number: u64, timer: TimerId },
        6 => Graph { number: u64, graph: GraphId },
        7 => Mark,
        8 => WaitFor { key: u64, number: u64 },
        9 => BeginCapture,
        10 => EndCapture,
        11 => Protect { number: u64, address: u64, bytes: usize },
        /// Answers [`SentReply`](super::protocol::SentReply).
        12 => Call { number: u64, request: &'a [u8] },
        /// The next launch of the sequence that `BuildSequence` makes.
        13 => Node { launch: SentLaunch<'a> },
        14 => BuildSequence,
        15 => Patch { graph: GraphId, index: usize, launch: SentLaunch<'a> },
        16 => StartTimestamp { number: u64, timer: TimerId },
    }
}

/// A [`Launch`] that can be decoded.
pub(super) struct SentLaunch<'a> {
    kernel: KernelId,
    geometry: Geometry,
    arguments: &'a [u8],
    parameters: Cow<'a, [Parameter]>,
    uses: Cow<'a, [DeclaredUse]>,
}

impl<'a> From<&Launch<'a>> for SentLaunch<'a> {
    #[inline]
    fn from(&Launch { kernel, geometry, arguments, parameters, uses }: &Launch<'a>) -> Self {
        Self { kernel, geometry, arguments, parameters: parameters.into(), uses: uses.into() }
    }
}

impl SentLaunch<'_> {
    pub fn as_launch(&self) -> Launch<'_> {
        let Self { kernel, geometry, arguments, ref parameters, ref uses } = *self;
        Launch { kernel, geometry, arguments, parameters, uses }
    }
}

impl<'a> Codec<'a> for SentLaunch<'a> {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        self.kernel.put(out);
        self.geometry.put(out);
        self.arguments.put(out);
        self.parameters.put(out);
        self.uses.put(out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some(Self {
            kernel: Codec::take(input)?,
            geometry: Codec::take(input)?,
            arguments: Codec::take(input)?,
            parameters: Codec::take(input)?,
            uses: Codec::take(input)?,
        })
    }
}

structures! {
    DeclaredUse { address, bytes, writes }
    Dim3 { x, y, z }
    Geometry { grid, block, cluster, shared_memory, cooperative }
    GraphId { 0 }
    KernelId { 0 }
    Parameter { offset, size, alignment }
    Place { kind, address }
    TimerId { 0 }
}

choices! {
    // Managed memory is not listed: the worker has it as pinned memory.
    MemoryKind: [MemoryKind::Pinned, MemoryKind::Device];
}

/// Replaces `out` with a frame.
#[inline]
pub(super) fn frame(ticket: Ticket, record: Record<'_>, out: &mut Vec<u8>) {
    codec::frame(&(ticket, record), out);
}

/// Reads the body of a frame.
#[inline]
pub(super) fn decode(body: &[u8]) -> Option<(Ticket, Record<'_>)> {
    codec::decode(body)
}
