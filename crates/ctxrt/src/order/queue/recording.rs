//! Work that a queue collects for a graph instead of running it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::temporaries::Temporaries;
use crate::hal::{self, Command, OwnedCommand};
use crate::native::{NativeGraph, RawStream};
use crate::order::{Recorded, Region, RegionUse, Tenant, Use, Work};

pub struct Recording {
    /// Empty where the back end captures.
    pub commands: Vec<OwnedCommand>,
    /// Every region used, by its address in memory, with its strongest use.
    pub uses: HashMap<usize, RegionUse>,
    pub fallible: Vec<Recorded>,
    pub(super) temporaries: Temporaries,
    /// Keeps the owners of frozen memory and of peers' buffers awake, by their ids. A driver looks at the memory of a
    /// captured copy, in a worker after the call's loan has ended, and no tracker knows of that.
    owners: HashMap<u64, Arc<()>>,
    /// The first command that the back end refused, which leaves a hole in the graph.
    failure: Option<hal::Error>,
}

impl Recording {
    /// # Safety
    /// The stream is idle. Until `end`, which this thread calls, only `add` queues on it, one call at a time.
    pub(super) unsafe fn begin(stream: &RawStream) -> hal::Result<Self> {
        if let Some(capture) = stream.native.hal.graph_capture() {
            // SAFETY: the caller's promise.
            unsafe { capture.begin_capture(stream.id) }?;
        }
        Ok(Self {
            commands: Vec::new(),
            uses: HashMap::new(),
            fallible: Vec::new(),
            temporaries: Temporaries::default(),
            owners: HashMap::new(),
            failure: None,
        })
    }

    pub(super) fn add(
        &mut self,
        tenant: &Tenant,
        stream: &RawStream,
        work: &Work<'_>,
        uses: &[Use<'_>],
    ) -> hal::Result<()> {
        // The driver reads a captured kernel's code now, so its module must not be unloaded meanwhile.
        let _loaded = work.code.map(|code| code.module.tenant().pass_as_owner()).transpose()?;
        for &Use { region, mode, .. } in uses {
            let key = Arc::as_ptr(region).addr();
            let known = self.uses.entry(key).or_insert_with(|| RegionUse { region: region.clone(), mode });
            known.mode = known.mode.max(mode);
            if region.is_frozen || region.needs_peer_loan(tenant) {
                self.owners.entry(region.tenant_id).or_insert_with(|| region.tenant().recordings.clone());
            }
        }
        let captures = stream.native.hal.graph_capture().is_some();
        for command in work.commands.iter().filter(|command| !matches!(command, Command::Nothing)) {
            if !captures {
                self.commands.push(command.into());
                continue;
            }
            // SAFETY: the stream is capturing, as `begin` was promised, and `self.uses` keeps the memory alive.
            unsafe { stream.native.hal.submit(stream.id, 0, command) }.inspect_err(|error| {
                self.failure.get_or_insert_with(|| error.clone());
            })?;
        }
        Ok(())
    }

    pub(super) fn reuse(&mut self, side_id: u64, bytes: usize) -> Option<Arc<Region>> {
        let is_recorded = |region: &Arc<Region>| self.uses.contains_key(&Arc::as_ptr(region).addr());
        self.temporaries.reuse(side_id, bytes, is_recorded)
    }

    /// Also returns the back end's graph, where it captures.
    pub(super) fn end(mut self, stream: &RawStream) -> hal::Result<(Self, Option<NativeGraph>)> {
        let graph = stream.native.hal.graph_capture().map(|capture| {
            // SAFETY: this thread began the capture, as `begin` was promised.
            unsafe { capture.end_capture(stream.id) }
                .inspect_err(|_| stream.spoiled.store(true, Ordering::Relaxed))
                .map(|id| NativeGraph { native: stream.native.clone(), id })
        });
        self.failure.take().map_or(Ok(()), Err)?;
        Ok((self, graph.transpose()?))
    }
}
