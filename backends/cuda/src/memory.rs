//! Allocating and freeing.
//!
//! `cuMemFree` waits for every kernel of the context, so one tenant's long kernel would hold up another's clean-up.
//! Device memory is therefore mapped by itself if it is whole pages, and otherwise comes from a private pool, through a
//! private stream that carries no other work. The pool keeps nothing: the core has the cache.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ctxrt_hal::{Allocation, Error, EventDriver, MemoryInfo, MemoryKind, Place, Result};
use parking_lot::Mutex;

use crate::binding::Native;
use crate::device::Device;
use crate::mapping::Mapper;
use crate::pages::Pages;
use crate::peers::{self, Listing, Origin};
use crate::status::{code, output};
use crate::stream::Stream;
use crate::sys::{self, Handle, PoolProperties, Symbol};

/// Whether contexts have been opened on two devices. Until then no copy needs to ask where its memory lies.
static SEVERAL_DEVICES_USED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn several_devices_used() -> bool {
    SEVERAL_DEVICES_USED.load(Ordering::Relaxed)
}

/// One page, since the pool would take many for less.
const UNREAD_BYTES: usize = 2 << 20;

pub struct Memory {
    native: Native,
    device: &'static Device,
    pub pages: Option<Pages>,
    pool: Option<Handle>,
    stream: Stream,
    /// Made at first need.
    unread: Mutex<Option<Allocation>>,
    _listing: Listing,
}

impl Memory {
    pub fn new(device: &'static Device, native: Native) -> Result<Self> {
        static FIRST_DEVICE: OnceLock<i32> = OnceLock::new();
        if *FIRST_DEVICE.get_or_init(|| device.raw) != device.raw {
            SEVERAL_DEVICES_USED.store(true, Ordering::Relaxed);
        }
        let _bound = native.bind()?;
        let pages = Mapper::of(device)?.map(|mapper| Pages { device, native, mapper });
        let (stream, _listing) = (Stream::create(native, 0, None, 0)?, Listing::new(device, native));
        let mut memory = Self { native, device, pages, pool: None, stream, unread: Mutex::default(), _listing };
        let calls = [
            Symbol::cuMemPoolCreate,
            Symbol::cuMemPoolDestroy,
            Symbol::cuMemAllocFromPoolAsync,
            Symbol::cuMemFreeAsync,
        ];
        if device.has_pools && sys::has(&calls) {
            let mut pool = 0;
            // SAFETY: the call reads the properties and writes one handle.
            let status = unsafe { sys::cuMemPoolCreate(&mut pool, &PoolProperties::on(device.raw)) };
            if status.code != code::NOT_SUPPORTED {
                status.check()?;
                memory.pool = Some(pool);
            }
        }
        Ok(memory)
    }

    /// Asks the driver about an idle stream, which it answers with any fault that it knows of.
    pub fn probe(&self) -> Result<()> {
        self.stream.stream_idle().map(drop)
    }

    pub fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation> {
        // The driver does not check the size of managed memory at all.
        if kind == MemoryKind::Device || bytes > isize::MAX as usize / 2 {
            self.device.check_fits(bytes)?;
        }
        let _bound = self.native.bind()?;
        match kind {
            MemoryKind::Device => {
                Ok(Allocation { kind, address: self.allocate_device(bytes)?, host_address: 0, bytes })
            }
            MemoryKind::Managed => {
                // SAFETY: the call writes one address.
                let address = output(|out| unsafe { sys::cuMemAllocManaged(out, bytes, sys::MEM_ATTACH_GLOBAL) })?;
                Ok(Allocation { kind, address, host_address: address as usize, bytes })
            }
            // SAFETY: the first call writes one address, which nothing else has if the second frees it.
            MemoryKind::Pinned => unsafe {
                let host = output(|host| sys::cuMemHostAlloc(host, bytes, sys::HOST_PORTABLE_AND_MAPPED))?;
                mapped(host, bytes).inspect_err(|_| sys::cuMemFreeHost(host).ignore())
            },
            _ => Err(Error::unsupported("this kind of memory")),
        }
    }

    /// The address of a device word that any stream may write, unless the device is full.
    pub fn unread_word(&self) -> Option<u64> {
        let mut unread = self.unread.lock();
        *unread = unread.or_else(|| self.allocate(MemoryKind::Device, UNREAD_BYTES).ok());
        unread.map(|allocation| allocation.address)
    }

    fn pages_for(&self, bytes: usize) -> Option<Mapper> {
        self.pages.as_ref().map(|pages| pages.mapper).filter(|mapper| mapper.make_up(bytes))
    }

    fn allocate_device(&self, bytes: usize) -> Result<u64> {
        // SAFETY: the pool and the stream are live, and nothing else has the address if it is freed again.
        let address = unsafe {
            match (self.pages_for(bytes), self.pool) {
                (Some(mapper), _) => mapper.allocate(bytes)?,
                (None, Some(pool)) => {
                    let address = output(|out| sys::cuMemAllocFromPoolAsync(out, bytes, pool, self.stream.raw))?;
                    // Other streams may use the memory only once this one has reached the allocation.
                    self.stream.wait_stream().inspect_err(|_| self.free_pooled(address))?;
                    address
                }
                (None, None) => output(|address| sys::cuMemAlloc(address, bytes))?,
            }
        };
        let origin = if self.pages_for(bytes).is_some() { Origin::Mapped } else { Origin::Allocated };
        let allocation = Allocation { kind: MemoryKind::Device, address, host_address: 0, bytes };
        // SAFETY: nothing else has the address.
        let free = |_: &Error| unsafe { self.free(allocation) };
        peers::insert(self.device, self.native, address, bytes, origin).inspect_err(free).map(|()| address)
    }

    /// # Safety
    /// The allocation came from `allocate`, and nothing uses it any more.
    pub unsafe fn free(&self, Allocation { kind, address, host_address, bytes }: Allocation) {
        if kind == MemoryKind::Device {
            peers::remove(self.device, address);
        }
        // SAFETY: as the caller promises.
        unsafe {
            match kind {
                MemoryKind::Device if self.pages_for(bytes).is_some() => Mapper::free(self.native, address, bytes),
                MemoryKind::Device if self.pool.is_some() => self.free_pooled(address),
                MemoryKind::Pinned => self.native.release(|| sys::cuMemFreeHost(host_address)),
                _ => self.native.release(|| sys::cuMemFree(address)),
            }
        }
    }

    unsafe fn free_pooled(&self, address: u64) {
        // SAFETY: the caller gives up an address of the pool.
        self.native.release(|| unsafe { sys::cuMemFreeAsync(address, self.stream.raw) });
        // A pool gives its idle memory back at a synchronization.
        let _ = self.stream.wait_stream();
    }

    pub fn info(&self) -> Result<MemoryInfo> {
        let _bound = self.native.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two sizes.
        unsafe { sys::cuMemGetInfo(&mut free, &mut total) }.check().map(|()| MemoryInfo { free, total })
    }

    /// # Safety
    /// The range stays mapped until it is unregistered.
    pub unsafe fn register(&self, host: usize, bytes: usize, is_read_only: bool) -> Result<Allocation> {
        // Without the flag, pages that the host can write still serve.
        let access = if is_read_only && self.device.registers_read_only { sys::HOST_REGISTER_READ_ONLY } else { 0 };
        let _bound = self.native.bind()?;
        // SAFETY: as the caller promises.
        unsafe {
            sys::cuMemHostRegister(host, bytes, sys::HOST_PORTABLE_AND_MAPPED | access).check()?;
            mapped(host, bytes).inspect_err(|_| sys::cuMemHostUnregister(host).ignore())
        }
    }

    /// The contexts of a copy's two ends, if one is on another device and this one cannot be granted it. Only a peer
    /// copy reaches such memory, which the driver then takes through the host.
    pub fn contexts_if_out_of_reach(&self, to: Place, from: Place, bytes: usize) -> Result<Option<(Handle, Handle)>> {
        // A refused grant costs only speed, and the copy itself reports a fault.
        let is_granted = |end: Place| peers::reach(self.device, self.native, end.address, bytes).unwrap_or(false);
        let reaches = |end| Ok::<_, Error>(!self.is_remote(end)? || is_granted(end));
        if !several_devices_used() || (reaches(to)? && reaches(from)?) {
            return Ok(None);
        }
        let owner = |address| peers::context_of(address).unwrap_or(self.native.raw());
        Ok(Some((owner(to.address), owner(from.address))))
    }

    fn is_remote(&self, Place { kind, address }: Place) -> Result<bool> {
        if kind != MemoryKind::Device {
            return Ok(false);
        }
        let mut ordinal = self.device.raw;
        let out = (&raw mut ordinal).cast();
        // SAFETY: this attribute is one integer.
        let query = || unsafe { sys::cuPointerGetAttribute(out, sys::POINTER_DEVICE_ORDINAL, address) };
        self.native.call(query)?.check()?;
        Ok(ordinal != self.device.raw)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(unread) = self.unread.get_mut().take() {
            // SAFETY: this owns it, and the context's streams have gone.
            unsafe { self.free(unread) };
        }
        if let Some(pool) = self.pool {
            // SAFETY: this owns the pool. The driver keeps it until its last allocation is freed.
            self.native.release(|| unsafe { sys::cuMemPoolDestroy(pool) });
        }
    }
}

/// Describes pinned memory. Needs the context current.
fn mapped(host_address: usize, bytes: usize) -> Result<Allocation> {
    // SAFETY: the call only looks the address up, and writes another.
    let address = output(|address| unsafe { sys::cuMemHostGetDevicePointer(address, host_address, 0) })?;
    Ok(Allocation { kind: MemoryKind::Pinned, address, host_address, bytes })
}
