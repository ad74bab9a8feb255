//! Finding devices, and what they are.

use std::ffi::{CString, c_char};

use crate::handle::{Handle, Object};
use crate::pointer::{Growing, Out, Readable, Report, Text, c_string};
use crate::status::{Status, guarded, refuse};

pub(crate) struct Device {
    pub inner: ctxrt::Device,
    id: CString,
    name: CString,
}

/// A GPU, an NPU or the CPU device.
impl Object for Device {
    const NAME: &str = "ctxrt_device";
}

impl From<ctxrt::Device> for Handle<Device> {
    fn from(inner: ctxrt::Device) -> Self {
        Device { id: c_string(inner.id()), name: c_string(&inner.properties().name), inner }.into()
    }
}

/// A family of devices. Later releases may add values.
pub type Backend = u32;
pub const CTXRT_BACKEND_OTHER: Backend = 0;
pub const CTXRT_BACKEND_CUDA: Backend = 1;
pub const CTXRT_BACKEND_ASCEND: Backend = 2;
pub const CTXRT_BACKEND_CPU: Backend = 3;

/// What a device is. The strings are valid while its handle is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceInfo {
    pub size: usize,
    /// Its name for ctxrt_device_open and CTXRT_DEVICE, such as "cuda:0".
    pub id: Readable<c_char>,
    /// The product's name.
    pub name: Readable<c_char>,
    pub total_memory: usize,
    pub backend: Backend,
    /// Its ordinal in its driver, as for cudaSetDevice.
    pub index: u32,
    /// Its compute units, and the step in which partitions get them.
    pub units: u32,
    pub partition_granularity: u32,
    /// The compute capability, or zeros if it has none.
    pub compute_major: u32,
    pub compute_minor: u32,
    pub max_threads_per_block: u32,
    pub max_shared_memory: u32,
}

// SAFETY: words, then an even number of 32-bit integers.
unsafe impl Growing for DeviceInfo {}

/// The device that CTXRT_DEVICE names, else the first accelerator, else the CPU device.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_best(device: Out<Handle<Device>>) -> Status {
    guarded(|| device.set_to(|| Ok(ctxrt::Device::best()?)))
}

/// The device with this id, such as "cuda:1", "ascend:0" or "cpu", or with this UUID.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_open(id: Text, device: Out<Handle<Device>>) -> Status {
    guarded(|| device.set_to(|| Ok(ctxrt::Device::open(id.get("id")?)?)))
}

/// The number of devices of all installed drivers, the CPU device included.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_count(count: Out<usize>) -> Status {
    guarded(|| count.set_to(|| Ok(ctxrt::Device::all()?.len())))
}

/// One of those devices. The CPU device is the last.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_at(position: usize, device: Out<Handle<Device>>) -> Status {
    guarded(|| {
        device.set_to(|| {
            let all = ctxrt::Device::all()?;
            let missing = || refuse(ctxrt::ErrorKind::NoDevice, format!("{position} is past {} devices", all.len()));
            all.get(position).cloned().map_or_else(missing, Ok)
        })
    })
}

/// Describes a device. Set `info->size` first.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_describe(device: Handle<Device>, info: Report<DeviceInfo>) -> Status {
    guarded(|| {
        info.set_to("info", || {
            let Device { inner, id, name } = device.get()?;
            let properties = inner.properties();
            let (compute_major, compute_minor) = properties.compute_capability.unwrap_or_default();
            Ok(DeviceInfo {
                size: 0,
                id: Readable(id.as_ptr()),
                name: Readable(name.as_ptr()),
                total_memory: properties.total_memory,
                backend: match inner.backend() {
                    ctxrt::Backend::Cuda => CTXRT_BACKEND_CUDA,
                    ctxrt::Backend::Ascend => CTXRT_BACKEND_ASCEND,
                    ctxrt::Backend::Cpu => CTXRT_BACKEND_CPU,
                    _ => CTXRT_BACKEND_OTHER,
                },
                index: inner.index() as u32,
                units: properties.units,
                partition_granularity: properties.partition_granularity,
                compute_major,
                compute_minor,
                max_threads_per_block: properties.max_threads_per_block,
                max_shared_memory: properties.max_shared_memory,
            })
        })
    })
}

/// Whether the hardware lets it address the memory of `other`, which is a different device.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_can_access_peer(
    device: Handle<Device>,
    other: Handle<Device>,
    answer: Out<bool>,
) -> Status {
    guarded(|| answer.set_to(|| Ok(device.get()?.inner.can_access_peer(&other.get()?.inner)?)))
}

/// Caps the device memory of all contexts of this process and its workers. SIZE_MAX removes the cap.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_set_memory_budget(device: Handle<Device>, bytes: usize) -> Status {
    guarded(|| Ok(device.get()?.inner.set_memory_budget((bytes != usize::MAX).then_some(bytes))?))
}

/// Keeps busy streams from holding up all others, at the price of some work waiting on the host. It is off at first,
/// unless CTXRT_FAIR_SCHEDULING is 1. First turning it on waits for running kernels, as loading a module does.
#[unsafe(no_mangle)]
pub extern "C" fn ctxrt_device_set_fair_scheduling(device: Handle<Device>, is_on: bool) -> Status {
    guarded(|| device.get().map(|device| device.inner.set_fair_scheduling(is_on)))
}
