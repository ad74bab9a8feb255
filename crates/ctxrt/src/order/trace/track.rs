//! One stream's row of device work in one trace.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::file::Quoted;
use super::row::Row;
use crate::hal::{self, Command, MemoryKind, Place};
use crate::order::Tenant;
use crate::order::timeline::Timeline;

pub struct Track(Row);

/// A command as the trace will show it, once its times are known.
pub struct Slice {
    row: Row,
    label: Option<Label>,
}

struct Label {
    category: &'static str,
    name: String,
    /// The inside of a JSON object.
    details: String,
}

impl Track {
    /// Makes `track` that of the trace which is being written now, if any. Returns whether it is a new one.
    pub fn follow_trace(track: &mut Option<Self>, tenant: &Tenant, stream: u64, timeline: &Arc<Timeline>) -> bool {
        if track.as_ref().is_some_and(|track| !track.0.file.is_closed()) {
            return false;
        }
        *track = super::current().map(|file| {
            let (context, name) = (tenant.id, Quoted(&tenant.name));
            file.add(format_args!(r#""ph":"M","pid":{context},"name":"process_name","args":{{"name":{name}}}"#));
            file.add_stream(timeline);
            let row = Row { file: file.clone(), process: context, thread: 2 * stream };
            row.name(format_args!("stream {stream}"));
            Row::first_of_host(file, context, stream).name(format_args!("stream {stream}, host"));
            Self(row)
        });
        track.is_some()
    }

    pub fn slice(&self, command: &Command<'_>, name: Option<&str>) -> Slice {
        Slice { row: self.0.clone(), label: label(command, name) }
    }
}

impl Slice {
    /// Shows what the stream did before the command.
    pub fn add_gap(&self, category: &str, name: &str, time: Range<Instant>) {
        self.row.slice(category, name, time, "");
    }

    pub fn add(self, time: Range<Instant>) {
        if let Some(Label { category, name, details }) = &self.label {
            self.row.slice(category, name, time, details);
        }
    }
}

fn label(command: &Command<'_>, name: Option<&str>) -> Option<Label> {
    let side = |place: &Place| if place.kind == MemoryKind::Pinned { "host" } else { "device" };
    let sized = |category, name, bytes: usize| Label { category, name, details: format!(r#""bytes":{bytes}"#) };
    let plain = |category| Label { category, name: name.unwrap_or(category).to_owned(), details: String::new() };
    Some(match command {
        Command::Nothing | Command::Protect { .. } | Command::Timestamp(_) | Command::StartTimestamp(_) => return None,
        Command::Launch(hal::Launch { geometry, .. }) => Label {
            category: "kernel",
            name: name.unwrap_or("kernel of a graph").to_owned(),
            details: format!(r#""grid":"{}","block":"{}""#, geometry.grid, geometry.block),
        },
        Command::Copy { to, from, bytes } => sized("copy", format!("copy {} to {}", side(from), side(to)), *bytes),
        Command::Write { to, data } => sized("copy", format!("copy host to {}", side(to)), data.len()),
        Command::Fill { width, count, .. } => sized("fill", "fill".to_owned(), usize::from(*width) * count),
        Command::Call(_) => plain("call"),
        Command::Graph(_) => plain("graph"),
    })
}
