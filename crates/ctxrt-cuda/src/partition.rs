//! Partitions, as green contexts.
//!
//! Only the groups of one split are sure not to overlap, so a device is split once, into the smallest groups it
//! allows, and each partition takes some of those.

use std::ptr::null_mut;

use ctxrt_hal::{Error, ErrorKind, Result};
use parking_lot::{Mutex, MutexGuard};

use crate::binding::Native;
use crate::device::Device;
use crate::status::output;
use crate::sys::{self, Handle, Resource, Symbol};

/// The size of the smallest group on an architecture, by `cuda.h`; 0 if the driver has no green contexts.
pub fn granularity(compute_capability_major: u32) -> u32 {
    let supported = sys::has(&[
        Symbol::cuDeviceGetDevResource,
        Symbol::cuDevSmResourceSplitByCount,
        Symbol::cuDevResourceGenerateDesc,
        Symbol::cuGreenCtxCreate,
        Symbol::cuGreenCtxDestroy,
        Symbol::cuCtxFromGreenCtx,
        Symbol::cuGreenCtxStreamCreate,
    ]);
    match compute_capability_major {
        6 | 7 if supported => 2,
        8 if supported => 4,
        9.. if supported => 8,
        _ => 0,
    }
}

/// The groups of a device that no partition has; `None` until it is split.
#[derive(Default)]
pub struct Units(Mutex<Option<Vec<Resource>>>);

/// Groups taken from a device. Dropping gives them back.
struct Share {
    device: &'static Device,
    groups: Vec<Resource>,
}

impl Share {
    fn take(device: &'static Device, units: u32) -> Result<Self> {
        let mut free = device.units.0.lock();
        let free = match &mut *free {
            Some(free) => free,
            unsplit => unsplit.insert(split(device)?),
        };
        let mut total = 0;
        let Some(last) = free.iter().position(|group| {
            total += group.units;
            total >= units
        }) else {
            let all = device.properties.units;
            let message =
                format!("a partition of {units} units was asked for, and {total} of the device's {all} are free");
            return Err(Error::new(ErrorKind::LimitExceeded, message)
                .with_remedy("ask for fewer units, or close another partition"));
        };
        Ok(Self { device, groups: free.drain(..=last).collect() })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.device.units.0.lock().get_or_insert_default().append(&mut self.groups);
    }
}

fn split(device: &Device) -> Result<Vec<Resource>> {
    let size = device.properties.partition_granularity;
    // SAFETY: the call writes one resource.
    let whole = output(|whole| unsafe { sys::cuDeviceGetDevResource(device.raw, whole, sys::RESOURCE_TYPE_SM) })?;
    let mut count = whole.units / size;
    let mut groups = vec![Resource::default(); count as usize];
    // SAFETY: the call writes at most `count` groups.
    unsafe { sys::cuDevSmResourceSplitByCount(groups.as_mut_ptr(), &mut count, &whole, null_mut(), 0, size) }
        .check()?;
    groups.truncate(count as usize);
    Ok(groups)
}

pub struct Partition {
    primary: Native,
    green: Handle,
    /// The green context, in the form that can be made current.
    context: Handle,
    /// The driver does not synchronize calls on a green context, and lets it be current on one thread only.
    exclusive: Mutex<()>,
    share: Share,
}

impl Partition {
    pub fn create(device: &'static Device, primary: Native, units: u32) -> Result<Self> {
        if device.properties.partition_granularity == 0 {
            return Err(Error::unsupported("partitions").with_remedy("install a driver for CUDA 12.5 or later"));
        }
        let _bound = primary.bind()?;
        let mut share = Share::take(device, units)?;
        let (groups, count) = (share.groups.as_mut_ptr(), share.groups.len() as u32);
        // SAFETY: the groups come from one split of this device, and each call writes one handle.
        unsafe {
            let description = output(|description| sys::cuDevResourceGenerateDesc(description, groups, count))?;
            let green =
                output(|green| sys::cuGreenCtxCreate(green, description, device.raw, sys::GREEN_DEFAULT_STREAM))?;
            let mut partition = Self { primary, green, context: 0, exclusive: Mutex::new(()), share };
            partition.context = output(|context| sys::cuCtxFromGreenCtx(context, green))?;
            Ok(partition)
        }
    }

    pub fn units(&self) -> u32 {
        self.share.groups.iter().map(|group| group.units).sum()
    }

    pub fn create_stream(&self, priority: i32) -> Result<Handle> {
        let _exclusive = self.exclusive.lock();
        // SAFETY: the green context is live, and the call writes one handle.
        output(|stream| unsafe { sys::cuGreenCtxStreamCreate(stream, self.green, sys::STREAM_NON_BLOCKING, priority) })
    }

    /// The green context, for this thread alone while the guard lives.
    pub fn lock(&self) -> (MutexGuard<'_, ()>, Native) {
        // SAFETY: the guard borrows the partition, which keeps the context alive.
        (self.exclusive.lock(), unsafe { Native::new(self.context) })
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        // SAFETY: each stream holds its partition, so none is left.
        self.primary.release(|| unsafe { sys::cuGreenCtxDestroy(self.green) });
    }
}
