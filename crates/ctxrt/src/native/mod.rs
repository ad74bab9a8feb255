//! A native context and what is pooled in it.
//!
//! Whatever names a back-end object holds an `Arc<Native>`, so no call can reach a destroyed context. What `Native`
//! itself keeps are bare ids, which it destroys when the last holder goes.

mod account;
mod addresses;
mod block;
mod graphs;
mod image;
mod imports;
mod mapping;
mod modules;
mod saved;
mod segments;
mod streams;
mod worker_accounts;

use std::any::Any;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

pub use account::{Account, Charge, Ledger};
#[cfg(feature = "process")]
pub use addresses::CommonAddress;
pub use block::Block;
pub use graphs::NativeGraph;
pub use image::{Image, MAX_MODULE_BYTES};
pub use modules::Instance;
pub use saved::{Room, SavedBytes};
pub use segments::{LARGE_BLOCK, Segment};
pub use streams::{Partition, RawStream};
pub use worker_accounts::WorkerAccounts;

use crate::base::lock::{Mutex, rank};
use crate::base::threads::Blocking;
use crate::base::{life, threads, unique_id};
use crate::hal;

const MAX_SPARE_TIMERS: usize = 1024;

pub struct Native {
    pub id: u64,
    pub hal: ManuallyDrop<Box<dyn hal::Context>>,
    pub capabilities: hal::Capabilities,
    /// The driver whose context a thread binds, if any.
    pub binds: Option<&'static str>,
    pub fault: Arc<hal::FaultLatch>,
    /// What a higher layer keeps for each native context.
    attachment: Box<dyn Any + Send + Sync>,
    /// Lives until the last driver call in this context has returned, which may be after `self` has gone.
    pub alive: Arc<()>,
    idle_streams: Mutex<Vec<streams::Idle>>,
    spare_timers: Mutex<Vec<hal::TimerId>>,
    /// Lives while a worker has not answered a read of timers that its caller gave up on.
    pub overdue_timings: Mutex<Weak<()>>,
    spare_memory: Mutex<Vec<mapping::Mapping>>,
    spare_account: Arc<Account>,
    /// For a context in a worker.
    pub worker_accounts: Option<Arc<WorkerAccounts>>,
    imports: Mutex<imports::Imports, { rank::PAGES }>,
    /// Memory that is in use until the context goes.
    permanent_memory: Mutex<Vec<hal::Allocation>>,
    modules: Mutex<modules::Table>,
    graph_reserve: Mutex<graphs::Reserve, { rank::GRAPH_RESERVE }>,
    /// Bytes for each thread, by the id of each tenant that needs more than the stack has.
    pub local_memory_needs: Mutex<HashMap<u64, u32>>,
}

/// A pooled timer. Drop it only once its timestamp has ended.
pub struct Timer {
    pub native: Arc<Native>,
    pub id: hal::TimerId,
}

/// Keeps a native context bound to this thread.
pub struct Bound<'a> {
    binding: &'a dyn hal::ThreadBinding,
    displaced: hal::Binding,
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        // SAFETY: `make_current` returned it, on this thread.
        unsafe { self.binding.restore(self.displaced) };
    }
}

impl Native {
    pub fn open(
        attachment: impl Any + Send + Sync,
        ledger: &Arc<Ledger>,
        open: impl FnOnce() -> hal::Result<Box<dyn hal::Context>>,
    ) -> hal::Result<Arc<Self>> {
        // Nothing may fail after `open`: a foreign context stays with its maker if adopting it fails.
        let context = open()?;
        let binds = context.thread_binding().map(|binding| binding.driver());
        life::watch_for_exit_after(binds);
        let spare_account = ledger.open_account();
        Ok(Arc::new(Self {
            id: unique_id(),
            worker_accounts: context.calls().map(|_| WorkerAccounts::new(&spare_account)),
            attachment: Box::new(attachment),
            alive: Arc::default(),
            capabilities: context.capabilities(),
            binds,
            fault: context.fault_latch(),
            hal: ManuallyDrop::new(context),
            idle_streams: Mutex::default(),
            spare_timers: Mutex::default(),
            overdue_timings: Mutex::default(),
            spare_memory: Mutex::default(),
            spare_account,
            imports: Mutex::default(),
            permanent_memory: Mutex::default(),
            modules: Mutex::default(),
            graph_reserve: Mutex::default(),
            local_memory_needs: Mutex::default(),
        }))
    }

    /// What `open` was given, if that was a `T`.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.downcast_ref()
    }

    /// Whether native objects must be left alone: after a fault nothing can be proved idle.
    pub fn is_lost(&self) -> bool {
        life::forked() || self.fault.check().is_err()
    }

    /// Runs a destructor, later unless the caller may block, and keeps the context until then.
    pub fn clean_up(self: &Arc<Self>, blocking: Blocking, destroy: impl FnOnce(&dyn hal::Context) + Send + 'static) {
        if !self.is_lost() {
            let native = self.clone();
            threads::clean_up(self.id, blocking, move || {
                if !native.hal.is_destroyed() {
                    destroy(&**native.hal);
                }
            });
        }
    }

    /// Binds the context for a run of calls, where its driver has such a thing.
    pub fn bind(&self) -> hal::Result<Option<Bound<'_>>> {
        let Some(binding) = self.hal.thread_binding() else { return Ok(None) };
        Ok(Some(Bound { binding, displaced: binding.make_current()? }))
    }

    pub fn timer(self: &Arc<Self>) -> hal::Result<Timer> {
        let spare = self.spare_timers.lock().pop();
        Ok(Timer { id: spare.map_or_else(|| self.hal.create_timer(), Ok)?, native: self.clone() })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if self.native.is_lost() {
            return;
        }
        let (id, mut spare) = (self.id, self.native.spare_timers.lock());
        if spare.len() < MAX_SPARE_TIMERS {
            spare.push(id);
            return;
        }
        drop(spare);
        // SAFETY: the timer is ours and idle.
        self.native.clean_up(Blocking::Briefly, move |hal| unsafe { hal.destroy_timer(id) });
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        if let Some(accounts) = self.worker_accounts.as_ref().filter(|_| !life::forked()) {
            accounts.write_off();
        }
        let streams = std::mem::take(self.idle_streams.get_mut());
        let timers = std::mem::take(self.spare_timers.get_mut());
        let spare = std::mem::take(self.spare_memory.get_mut());
        let memory = std::mem::take(self.permanent_memory.get_mut());
        let modules = self.modules.get_mut().ids();
        let lost = self.is_lost();
        // SAFETY: the field is not used again.
        let (hal, alive) = (unsafe { ManuallyDrop::take(&mut self.hal) }, self.alive.clone());
        threads::clean_up(self.id, Blocking::UntilIdle, move || {
            // Declared in this order, so that the context is dropped first.
            let _alive = alive;
            let hal = hal;
            if hal.is_destroyed() {
                // Dropping it would destroy its own objects, whose handles may be other code's by now.
                return std::mem::forget(hal);
            }
            if lost {
                return;
            }
            // SAFETY: these ids are ours. Every stream has gone, and a stream goes only once it is idle.
            unsafe {
                streams.into_iter().for_each(|stream| hal.destroy_stream(stream.id));
                timers.into_iter().for_each(|timer| hal.destroy_timer(timer));
                modules.into_iter().for_each(|module| hal.unload_module(module));
                spare.into_iter().for_each(|mapping| mapping.destroy(&*hal));
                memory.into_iter().for_each(|allocation| hal.free(allocation));
            }
        });
    }
}
