//! Living with foreign code: handing out native handles, and adopting theirs.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::buffer::byte_size;
use super::read_only::ReadOnly;
use crate::base::deadline::deadline_in;
use crate::base::error::{fail, invalid};
use crate::base::life;
use crate::base::threads::Blocking;
use crate::base::threads::{self, CALLBACKS};
use crate::native::{Native, RawStream};
use crate::order::{Begun, Fallible, Loans, Location, Mode, OwnedQueue, PeerLoans, Queue, Region, Use, Work, trace};
use crate::{Arguments, Buffer, Context, ErrorKind, MemoryKind, Ownership, Pod, Refused, Result, Stream, hal};

pub(crate) fn pointer(handle: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(handle as usize)
}

pub(crate) fn handle(pointer: *mut c_void) -> hal::Result<u64> {
    if pointer.is_null() { invalid("the handle to adopt is null") } else { Ok(pointer.expose_provenance() as u64) }
}

/// The paths to try, in order, for a library of the CUDA toolkit that is loaded at run time.
///
/// Each release is a file name and its folder in NVIDIA's Python wheels. The paths are the bare names, for the system's
/// loader, then those in toolkits and in Python environments, as for NVRTC.
///
/// ```
/// let releases = [("libcublas.so.13", "nvidia/cu13/lib"), ("libcublas.so.12", "nvidia/cublas/lib")];
/// let paths = ctxrt::toolkit_library_paths(&releases);
/// assert_eq!(paths[0].to_str(), Some("libcublas.so.13"));
/// ```
#[cfg(feature = "nvrtc")]
pub fn toolkit_library_paths(releases: &[(&str, &str)]) -> Vec<std::path::PathBuf> {
    ctxrt_nvrtc::library_paths(releases)
}

/// A value of the user's. Its destructor is user code, so it runs where callbacks do.
struct UserOwner<O: Send + 'static> {
    value: Option<O>,
    tenant_id: u64,
}

impl<O: Send + 'static> Drop for UserOwner<O> {
    fn drop(&mut self) {
        match self.value.take().filter(|_| std::mem::needs_drop::<O>()) {
            Some(owner) if life::exiting() => life::abandon(owner),
            Some(owner) => CALLBACKS.spawn(self.tenant_id, move || drop(owner)),
            None => {}
        }
    }
}

struct Registration {
    native: Arc<Native>,
    allocation: hal::Allocation,
    /// Goes once the driver has let go of the memory.
    in_driver: Arc<()>,
    owner: Option<Box<dyn Send>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (allocation, in_driver, owner) = (self.allocation, self.in_driver.clone(), self.owner.take());
        self.native.clean_up(Blocking::UntilIdle, move |hal| {
            // SAFETY: it is ours, and its region drops it after its last use.
            hal.host_registration().inspect(|host| unsafe { host.unregister_host(allocation) });
            drop((in_driver, owner));
        });
    }
}

/// Enters foreign work in its buffers' trackers, even if the closure that queued it panicked.
struct ForeignWork<'a> {
    queue: &'a Arc<Queue>,
    uses: &'a [Use<'a>],
    /// Its last number.
    outcome: &'a mut hal::Result<u64>,
}

impl Drop for ForeignWork<'_> {
    fn drop(&mut self) {
        *self.outcome = life::check().and_then(|()| {
            self.queue.submit(Work::nothing(self.uses)).inspect_err(|_| {
                // A host guard or a failure came in between. The memory must outlive the work all the same.
                let kept: Vec<_> = self.uses.iter().map(|used| Use::of(used.region, Mode::Unordered)).collect();
                let _ = self.queue.submit(Work::nothing(&kept));
            })
        });
    }
}

/// Keeps a driver's stream from being destroyed or given to another context. See [`Stream::keep_raw`].
pub struct KeepRaw(Option<Arc<RawStream>>);

impl Drop for KeepRaw {
    fn drop(&mut self) {
        if life::forked() {
            std::mem::forget(self.0.take());
        }
    }
}

impl std::fmt::Debug for KeepRaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeepRaw").finish_non_exhaustive()
    }
}

impl Context {
    /// The `CUcontext` or `aclrtContext` behind it, valid until it is closed or dropped.
    ///
    /// `Shared` and `Partition` contexts give the primary context. The CPU device has none, nor has a
    /// context in a worker, except inside a [function](crate::Functions).
    pub fn raw(&self) -> Result<*mut c_void> {
        self.call("getting a raw context", || self.native()?.hal.require_native_handles()?.raw_context().map(pointer))
    }

    /// Wraps a stream that other code made, and may go on using. Waits for the stream cover that code's work too.
    ///
    /// Null is the driver context's default stream, on CUDA the legacy one. Borrow it.
    ///
    /// # Safety
    /// `raw` is null, or a live `CUstream` or `aclrtStream` of this context's driver context, which nobody captures. If it is
    /// borrowed, it stays alive until this context has been closed. If it is owned, nobody else destroys it.
    pub unsafe fn adopt_stream(&self, raw: *mut c_void, ownership: Ownership) -> Result<Stream> {
        self.call("adopting a stream", || {
            if let crate::Isolation::Partition { .. } = self.isolation() {
                return fail(ErrorKind::Unsupported, "a foreign stream would not be confined to the partition");
            }
            let raw = raw.expose_provenance() as u64;
            // SAFETY: the caller's promise.
            let queue = Queue::new(self.tenant(), unsafe { self.native()?.adopt_stream(raw, ownership) }?)?;
            queue.expose();
            Ok(Stream::owning(self, OwnedQueue(queue), self.priority(), None))
        })
    }

    /// Wraps device memory that other code allocated. It does not count towards the memory limit.
    ///
    /// `owner` is dropped once the buffer has been, or the context closed, and the last use has ended: pass the value
    /// that frees the memory. To borrow instead, pass `()` and end the loan with [`Buffer::free`].
    ///
    /// # Safety
    /// `address` holds `len` initialised values that this context can reach, until `owner` is dropped or `free` has
    /// succeeded. Foreign work on them has ended, or is ordered through [`Stream::with_raw`] or an adopted stream.
    pub unsafe fn adopt_memory<T: Pod>(
        &self,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        let mut owner = Some(owner);
        self.call("adopting memory", || {
            if self.tenant().is_remote() {
                return Err(hal::Error::unsupported("foreign memory"));
            }
            check_foreign::<T>(self, address, len)?;
            let owner = UserOwner { value: owner.take(), tenant_id: self.tenant().id };
            Ok(Buffer::new(Region::foreign(self.as_owner(), Location::on_device(address), owner, Weak::new()), len))
        })
    }

    /// Page-locks the caller's own memory and wraps it as a pinned buffer. End that with [`Buffer::free`].
    ///
    /// # Safety
    /// `data` holds `len` initialised values, and stays valid until `free` has succeeded. Until then the caller does not
    /// touch them while a guard or queued work uses them in a conflicting way.
    pub unsafe fn register_host<T: Pod>(&self, data: *mut T, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.adopt_host(data, len, ()) }
    }

    /// Like [`register_host`](Self::register_host), and drops `owner` once the driver has let go of the memory.
    ///
    /// # Safety
    /// As for `register_host`, until `owner` is dropped.
    pub unsafe fn adopt_host<T: Pod>(&self, data: *mut T, len: usize, owner: impl Send + 'static) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.register(data, len, Mode::Write, owner) }
    }

    /// Like [`register_host`](Self::register_host), for memory that is only read, such as a file of weights that is
    /// mapped without write access. End that with [`ReadOnly::free`].
    ///
    /// # Safety
    /// `data` holds `len` initialised values, and stays valid until `free` has succeeded. Until then nobody changes them
    /// while queued work reads them.
    pub unsafe fn register_host_read_only<T: Pod>(&self, data: *const T, len: usize) -> Result<ReadOnly<T>> {
        // SAFETY: the caller's promise, and `ReadOnly` offers no write.
        unsafe { self.register(data, len, Mode::Read, ()) }.map(ReadOnly)
    }

    /// # Safety
    /// As for `adopt_host`. With `Mode::Read`, the buffer is never written.
    unsafe fn register<T: Pod>(
        &self,
        data: *const T,
        len: usize,
        mode: Mode,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        let mut owner = Some(owner);
        self.call("registering host memory", || {
            let host_address = data.expose_provenance();
            let bytes = check_foreign::<T>(self, host_address as u64, len)?;
            if bytes == 0 {
                return Ok(Buffer::new(self.as_owner().allocate(MemoryKind::Pinned, 0, None, None)?, len));
            }
            let native = self.native()?;
            let host = native.hal.require_host_registration()?;
            // SAFETY: the caller's promise.
            let allocation = unsafe {
                match mode {
                    Mode::Read => host.register_host_read_only(host_address, bytes),
                    _ => host.register_host(host_address, bytes),
                }
            }?;
            let location = Location { kind: MemoryKind::Pinned, address: allocation.address, host_address };
            let owner = Box::new(UserOwner { value: owner.take(), tenant_id: self.tenant().id });
            let registration = Registration { native, allocation, in_driver: Arc::default(), owner: Some(owner) };
            let in_driver = Arc::downgrade(&registration.in_driver);
            Ok(Buffer::new(Region::foreign(self.as_owner(), location, registration, in_driver), len))
        })
    }
}

fn check_foreign<T>(context: &Context, address: u64, len: usize) -> hal::Result<usize> {
    let bytes = byte_size::<T>(context, len)?;
    if (address == 0 && bytes > 0)
        || !address.is_multiple_of(align_of::<T>() as u64)
        || address.checked_add(bytes as u64).is_none()
    {
        return invalid(format!(
            "{address:#x} is not the address of {len} aligned values of {}",
            std::any::type_name::<T>()
        ));
    }
    Ok(bytes)
}

impl Stream {
    /// Lets foreign code queue work: calls `f` with the `CUstream` or `aclrtStream`, and this context current.
    ///
    /// `uses` lists the buffers that the work reads and writes, as for a launch. The work is ordered against their other
    /// uses, and keeps them alive. Take their [addresses](Buffer::address) beforehand. In a recording, the work becomes
    /// part of the graph. This first waits for host tasks that the work must follow.
    pub fn with_raw<'a, R>(&self, uses: impl Arguments<'a>, f: impl FnOnce(*mut c_void) -> R) -> Result<R> {
        self.call_foreign_code(None, uses, f)
    }

    pub(super) fn call_foreign_code<'a, R>(
        &self,
        fallible: Option<&Arc<Fallible>>,
        uses: impl Arguments<'a>,
        f: impl FnOnce(*mut c_void) -> R,
    ) -> Result<R> {
        const OPERATION: &str = "calling foreign code";
        let context = self.context();
        uses.with(|args| {
            let _open = context.label(OPERATION, context.pass_for_user_code())?;
            let _scope = context.enter()?;
            let prepare = || {
                let raw = self.raw_handle()?;
                args.uses.iter().try_for_each(|used| used.region.check_user_or_peer(context.tenant()))?;
                let peers = PeerLoans::take(&self.queue, &args.uses)?;
                // Closing an owner from inside `f` must fail, and not wait for `f`.
                let inside = peers.regions().map(|region| region.context().pass_for_user_code());
                let inside = inside.collect::<hal::Result<Vec<_>>>()?;
                let loans = (Loans::take(&self.queue, &args.uses)?, peers, inside);
                self.make_way(fallible.into_iter(), &args.uses).map(|begun| (raw, loans, begun))
            };
            let ((raw, _loans, mut begun), mut outcome) = (context.label(OPERATION, prepare())?, Ok(0));
            let work = ForeignWork { queue: &self.queue, uses: &args.uses, outcome: &mut outcome };
            let span = trace::Span::start(context.tenant().id, self.queue.id, "foreign code");
            let value = f(raw);
            drop(span);
            drop(work);
            begun.iter_mut().for_each(|begun| begun.end = outcome.as_ref().ok().copied());
            context.label(OPERATION, outcome).map(|_| value)
        })
    }

    /// Returns once the driver has all that foreign work with these `uses` must follow. It is an operation of each `fallible`.
    pub(super) fn make_way<'f>(
        &self,
        fallible: impl Iterator<Item = &'f Arc<Fallible>> + Clone,
        uses: &[Use<'_>],
    ) -> hal::Result<SmallVec<[Begun<'f>; 1]>> {
        let route = self.route();
        fallible.clone().try_for_each(|fallible| fallible.await_room(route.deadline))?;
        self.queue.expect_foreign_work(route.deadline)?;
        let begin = || {
            let start = self.queue.submit_point(route.work(&[hal::Command::Nothing], uses))?;
            start.await_exempt_release(route.deadline)?;
            if route.is_recording() {
                fallible.for_each(|fallible| self.queue.record_fallible(fallible));
                return Ok(SmallVec::new());
            }
            fallible.map(|fallible| fallible.begin(start.clone())).collect()
        };
        begin().inspect_err(|_| self.queue.forget_foreign_work())
    }

    /// Counts the work queued so far, foreign work too, as using `uses`, and orders later work as for a launch with them.
    ///
    /// So a buffer that foreign code has used on the [raw](Self::raw) stream can be dropped. It makes no driver call
    /// unless another stream's work conflicts.
    ///
    /// ```
    /// # fn main() -> ctxrt::Result<()> {
    /// let context = ctxrt::Device::best()?.context().build()?;
    /// let (first, second) = (context.create_stream()?, context.create_stream()?);
    /// let mut staged = context.pinned::<u8>(1)?;
    /// let (release, released) = std::sync::mpsc::channel::<()>();
    /// first.host_task(move |_| _ = released.recv())?;
    /// first.declare((&mut staged,))?;
    /// second.declare((&staged,))?;
    /// assert!(!second.query()?);
    /// drop(release);
    /// second.flush()?;
    /// second.synchronize()
    /// # }
    /// ```
    #[inline]
    pub fn declare<'a>(&self, uses: impl Arguments<'a>) -> Result<()> {
        uses.with(|args| {
            self.context().call("declaring a use", || {
                let (tenant, work) = (self.context().tenant(), self.route().work(&[hal::Command::Nothing], &args.uses));
                if args.uses.iter().all(|used| used.region.serves(tenant)) {
                    return self.queue.submit(work).map(drop);
                }
                args.uses.iter().try_for_each(|used| used.region.check_user_or_peer(tenant))?;
                self.queue.submit_as_peer(work).map(drop)
            })
        })
    }

    /// Waits until the driver has all the work queued so far, so that foreign work on the raw stream follows it.
    ///
    /// That ends an open batch's holding back, and waits for host tasks, but not for the device.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        self.context().call_without_waking("flushing", || self.queue.last().await_exempt_release(self.route().deadline))
    }

    /// The `CUstream` or `aclrtStream` behind it, valid until it is dropped or its context closed.
    ///
    /// From now on, waits for this stream cover what foreign code has queued on it. That work is not ordered against
    /// buffers, host tasks or an open batch: prefer [`with_raw`](Self::with_raw).
    pub fn raw(&self) -> Result<*mut c_void> {
        self.context().call("getting a raw stream", || {
            let raw = self.raw_handle()?;
            if !self.is_recording() {
                self.queue.expose();
            }
            Ok(raw)
        })
    }

    /// The handle that [`with_raw`](Self::with_raw) gives, and a guard that keeps it valid even after the context has
    /// been closed. It is for libraries whose objects hold on to a stream.
    ///
    /// The guard also keeps the driver's context and a partition's units. It cannot keep what ctxrt has only borrowed.
    pub fn keep_raw(&self) -> Result<(*mut c_void, KeepRaw)> {
        self.context().call("keeping a raw stream", || {
            let kept = KeepRaw(Some(self.queue.raw()?));
            Ok((self.raw_handle()?, kept))
        })
    }

    fn raw_handle(&self) -> hal::Result<*mut c_void> {
        let raw = self.queue.raw()?;
        if self.is_recording() && raw.native.hal.graph_capture().is_none() {
            // The work would run at once, and be missing from the graph.
            return Err(hal::Error::unsupported("foreign work in a recording"));
        }
        self.queue.meet_foreign_code();
        // SAFETY: `raw` keeps the stream alive.
        unsafe { raw.native.hal.require_native_handles()?.raw_stream(raw.id) }.map(pointer)
    }
}

impl<T> Buffer<T> {
    /// Waits for all work on the buffer, then drops it. Borrowed or registered memory is the caller's again afterwards.
    ///
    /// A plain drop is enough for other buffers, and does not wait. A buffer that a graph, a module or another part
    /// also holds gives `Busy`.
    pub fn free(self) -> Result<(), Refused<Self>> {
        self.free_until(None)
    }

    /// Like [`free`](Self::free), but gives `TimedOut` after `timeout`.
    pub fn free_timeout(self, timeout: std::time::Duration) -> Result<(), Refused<Self>> {
        self.free_until(deadline_in(timeout))
    }

    fn free_until(self, deadline: Option<std::time::Instant>) -> Result<(), Refused<Self>> {
        let idle = life::check().and_then(|()| match self.region.uses_if_sole_owner() {
            Some(uses) => uses
                .iter()
                .try_for_each(|point| point.await_end(deadline))
                .and_then(|()| self.region.await_release(deadline)),
            None => fail(ErrorKind::Busy, "a graph, a module or another part also holds the memory"),
        });
        match self.context().label("freeing a buffer", idle) {
            Ok(()) => {
                threads::cleaning_inline(Blocking::UntilIdle, || drop(self));
                Ok(())
            }
            Err(error) => Err(Refused { error, value: self }),
        }
    }
}
