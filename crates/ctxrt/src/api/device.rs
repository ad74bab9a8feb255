//! Devices, and what their contexts share.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use crate::api::backend::{self, Backend, CpuOptions};
use crate::api::context;
use crate::api::worker::SpareWorker;
use crate::base::error::fail;
use crate::base::lock::{Mutex, rank};
use crate::base::protocol::FirstUse;
use crate::base::threads;
use crate::base::unique_id;
use crate::base::{environment, life};
use crate::memory::DeviceMemory;
use crate::native::Native;
use crate::order::{DeviceIdentity, Fairness};
use crate::transfer::{Staging, open_copier};
use crate::{Context, ContextBuilder, DeviceProperties, Error, ErrorKind, Result, hal};

const DEVICE_VARIABLE: &str = "CTXRT_DEVICE";
pub(super) const FAIRNESS_VARIABLE: &str = "CTXRT_FAIR_SCHEDULING";

/// A GPU, an NPU or the CPU device. Clones are the same device.
///
/// Finding a device and reading its properties creates no native context.
///
/// ```
/// # fn main() -> ctxrt::Result<()> {
/// for device in ctxrt::Device::all()? {
///     println!("{device}: {} units", device.properties().units);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    hal: Arc<dyn hal::Device>,
    properties: DeviceProperties,
    backend: Backend,
    index: usize,
    identity: DeviceIdentity,
    name_for_worker: String,
    spare_worker: SpareWorker,
    primary: FirstUse<Arc<Native>, hal::Error>,
    default: Mutex<Weak<context::Inner>, { rank::DEFAULT_CONTEXT }>,
    /// Keeps a listed device's default context. On a device that can be dropped, that would be a cycle.
    kept_default: Option<RwLock<Option<KeptDefault>>>,
    memory: Arc<DeviceMemory>,
    /// By their tenants' ids.
    contexts: Mutex<BTreeMap<u64, Weak<context::Inner>>>,
}

struct KeptDefault {
    context: Context,
    native: Arc<Native>,
}

fn opening<T>(result: hal::Result<T>) -> Result<T> {
    result.map_err(|cause| Error::new("opening a device", None, cause))
}

/// A back end's devices, where having no driver is no error.
fn installed(backend: Backend) -> hal::Result<Vec<Device>> {
    backend.listed().or_else(|error| if error.kind() == ErrorKind::NoDriver { Ok(Vec::new()) } else { Err(error) })
}

impl Device {
    /// The device that `CTXRT_DEVICE` names, else the first accelerator, else the CPU device.
    ///
    /// It falls back only where no driver or device exists: a broken driver is an error.
    pub fn best() -> Result<Self> {
        if let Some(name) = std::env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty()) {
            let named = Self::named(&name.to_string_lossy());
            return named.map_err(|cause| Error::new("opening the device in CTXRT_DEVICE", None, cause));
        }
        let first =
            Backend::ALL.iter().find_map(|&backend| installed(backend).map(|list| list.into_iter().next()).transpose());
        opening(first.unwrap_or_else(|| {
            fail(ErrorKind::NoDevice, "there is no accelerator, and the CPU device was not compiled in")
        }))
    }

    /// Every device of every installed driver, the CPU device last.
    pub fn all() -> Result<Vec<Self>> {
        let lists: hal::Result<Vec<_>> = Backend::ALL.iter().map(|&backend| installed(backend)).collect();
        lists.map(|lists| lists.concat()).map_err(|cause| Error::new("listing devices", None, cause))
    }

    /// The device with this [id](Self::id), such as `cuda:1`, `ascend:0` or `cpu`.
    ///
    /// Or the one with this [UUID](DeviceProperties::uuid), as `nvidia-smi -L` or `ctxrt devices --json` prints it.
    pub fn open(id: &str) -> Result<Self> {
        opening(Self::named(id))
    }

    /// Makes a CPU device that shares no memory and no fault with any other, so that each test can have its own.
    pub fn new_cpu(options: CpuOptions) -> Result<Self> {
        opening(super::begin().and_then(|()| options.make(false)))
    }

    /// Its name for [`open`](Self::open) and `CTXRT_DEVICE`.
    pub fn id(&self) -> &str {
        &self.0.identity.name
    }

    /// Its family.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    /// Its ordinal in its driver.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// What it is and can do.
    #[inline]
    pub fn properties(&self) -> &DeviceProperties {
        &self.0.properties
    }

    /// Starts to build a context of one's own.
    pub fn context(&self) -> ContextBuilder {
        ContextBuilder::new(self)
    }

    /// The context that the whole process shares: the driver's primary one, retained at first use.
    ///
    /// Its buffers serve every `Shared` and `Partition` context of the device. It cannot be closed. If other code
    /// resets the primary context, this gives a new one.
    pub fn default_context(&self) -> Result<Context> {
        let failed = |cause| Error::new("opening the default context", None, cause);
        life::check().map_err(failed)?;
        if let Some(kept) = &self.0.kept_default
            && let Some(KeptDefault { context, native }) = &*kept.read()
            && !native.hal.is_destroyed()
        {
            return Ok(context.clone());
        }
        // Outside the lock, so that threads that come together share one attempt.
        let native = self.primary().map_err(failed)?;
        let mut default = self.0.default.lock();
        let earlier = default.upgrade();
        let context = match &earlier {
            Some(inner) if inner.tenant.native_id == native.id => Ok(Context::from_inner(inner)),
            _ => ContextBuilder::build_default(self),
        };
        let replaced = context.as_ref().ok().and_then(|context| {
            *default = Arc::downgrade(context.inner());
            self.0.kept_default.as_ref()?.write().replace(KeptDefault { context: context.clone(), native })
        });
        // A context from before a reset ends outside the lock.
        drop(default);
        drop((earlier, replaced));
        context
    }

    /// Caps the device memory that all contexts of this process and its workers hold, their caches included.
    ///
    /// To stay under it, caches are trimmed and idle [evictable](ContextBuilder::evictable) contexts are put to sleep.
    /// What still does not fit is `OutOfMemory`. So is a budget that the present use cannot be brought within, and the
    /// earlier one then stays. Modules, managed memory and the driver's own use do not count.
    pub fn set_memory_budget(&self, bytes: Option<usize>) -> Result<()> {
        let set = life::check().and_then(|()| self.0.memory.set_budget(bytes.unwrap_or(usize::MAX)));
        set.map_err(|cause| Error::new("setting the memory budget", None, cause))
    }

    /// Keeps busy streams from making all others wait. Off by default, unless `CTXRT_FAIR_SCHEDULING` is 1.
    ///
    /// A driver has only a few [work queues](DeviceProperties::work_queues), and each stream with a kernel that waits behind
    /// another blocks one. With this on, half stay free: further streams' work waits on the host, and goes as one
    /// graph when their earlier work has ended. Streams whose [raw handle](crate::Stream::raw) is out are exempt.
    ///
    /// The first time, the driver sets memory aside for those graphs. That waits for running kernels, as loading a module does.
    pub fn set_fair_scheduling(&self, is_on: bool) {
        self.0.identity.fairness.set(is_on);
        if is_on && !life::forked() {
            self.0.memory.primary().inspect(|native| native.reserve_graphs());
        }
    }

    /// Whether [fair scheduling](Self::set_fair_scheduling) is on.
    pub fn has_fair_scheduling(&self) -> bool {
        self.0.identity.fairness.is_on()
    }

    /// This process's contexts on it that are neither closed nor dropped, oldest first. Those in its workers are among them.
    pub fn contexts(&self) -> Vec<Context> {
        if life::forked() {
            return Vec::new();
        }
        let live: Vec<_> = self.0.contexts.lock().values().filter_map(Weak::upgrade).collect();
        live.iter().filter(|inner| !inner.tenant.is_closed()).map(Context::from_inner).collect()
    }

    /// Whether the hardware lets this device address the memory of `other`. Creates no native context.
    ///
    /// If so, copies go directly, and a context there can [allow](Context::allow_peer) this one's kernels its buffers.
    /// Only two distinct CUDA devices can be peers.
    pub fn can_access_peer(&self, other: &Self) -> Result<bool> {
        let are_siblings = self != other && self.backend() == other.backend();
        let answer = life::check().and_then(|()| Ok(are_siblings && self.0.hal.can_access_peer(other.index())?));
        answer.map_err(|cause| Error::new("asking about peer access", None, cause))
    }

    /// The address of a function that the device's driver library exports, for calls that ctxrt does not wrap.
    pub fn driver_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.0.hal.driver_symbol(name)
    }

    pub(crate) fn new(
        hal: Arc<dyn hal::Device>,
        backend: Backend,
        index: usize,
        name_for_worker: String,
        is_listed: bool,
    ) -> Self {
        let name = if backend == Backend::Cpu { backend.to_string() } else { format!("{backend}:{index}") };
        let fairness = Fairness::default();
        // A wrong value has been refused on the way in.
        fairness.set(environment::is_on(FAIRNESS_VARIABLE).unwrap_or_default());
        Self(Arc::new(Inner {
            memory: DeviceMemory::new(hal.properties().total_memory, open_copier),
            properties: hal.properties().clone(),
            hal,
            backend,
            index,
            identity: DeviceIdentity { id: unique_id(), name: name.into(), fairness: Arc::new(fairness) },
            contexts: Mutex::default(),
            name_for_worker,
            spare_worker: SpareWorker::default(),
            primary: FirstUse::default(),
            default: Mutex::default(),
            kept_default: is_listed.then(RwLock::default),
        }))
    }

    pub(crate) fn named(id: &str) -> hal::Result<Self> {
        if let Some((backends, uuid)) = backend::parse_uuid(id) {
            let mut listed = Vec::new();
            for &backend in backends {
                listed.extend(installed(backend)?);
            }
            let found = listed.into_iter().find(|device| device.properties().uuid == Some(uuid));
            return found.map_or_else(|| fail(ErrorKind::NoDevice, format!("no device has the UUID in {id:?}")), Ok);
        }
        let (backend, index) = backend::parse(id)?;
        backend::pick(backend, index, backend.listed()?)
    }

    /// The primary context, opened anew if other code has reset it.
    pub(crate) fn primary(&self) -> hal::Result<Arc<Native>> {
        let open = || {
            // SAFETY: no foreign handle is involved.
            unsafe { self.open_native(hal::ContextSource::Primary) }.inspect(|native| self.0.memory.set_primary(native))
        };
        let mut native = self.0.primary.get_or_make(open)?;
        if native.hal.is_destroyed() {
            self.0.primary.take_if(|kept| kept.id == native.id);
            native = self.0.primary.get_or_make(open)?;
        }
        if self.has_fair_scheduling() {
            native.reserve_graphs_once();
        }
        Ok(native)
    }

    /// # Safety
    /// As for [`hal::Device::open`].
    pub(crate) unsafe fn open_native(&self, source: hal::ContextSource) -> hal::Result<Arc<Native>> {
        // SAFETY: the caller's promise.
        let open = || Native::open(Staging::new()?, &self.0.memory.ledger, || unsafe { self.0.hal.open(source) });
        self.0.memory.with_room(|| self.taking_a_stream(open))
    }

    /// Runs `attempt` once more if the driver has no stream left, since the pools of any context may hold some.
    pub(crate) fn taking_a_stream<T>(&self, attempt: impl Fn() -> hal::Result<T>) -> hal::Result<T> {
        attempt().or_else(|error| if self.relieve_stream_shortage(&error) { attempt() } else { Err(error) })
    }

    /// Empties every pool of streams if `error` could be for want of one, and returns whether it did.
    pub(crate) fn relieve_stream_shortage(&self, error: &hal::Error) -> bool {
        if error.kind() != ErrorKind::LimitExceeded {
            return false;
        }
        threads::await_clean_up();
        self.0.memory.natives().iter().for_each(|native| native.destroy_idle_streams());
        true
    }

    /// A native context that `open` makes in a worker.
    pub(crate) fn open_with(&self, open: impl Fn() -> hal::Result<Box<dyn hal::Context>>) -> hal::Result<Arc<Native>> {
        let native = self.0.memory.with_room(|| Native::open(Staging::new()?, &self.0.memory.ledger, &open));
        native.inspect(|native| self.0.memory.add_worker(native))
    }

    #[cfg(feature = "process")]
    pub(crate) fn shares_faults(&self) -> bool {
        self.0.hal.shares_faults()
    }

    pub(crate) fn add_context(&self, inner: &Arc<context::Inner>) {
        self.0.contexts.lock().insert(inner.tenant.id, Arc::downgrade(inner));
    }

    pub(crate) fn remove_context(&self, tenant_id: u64) {
        self.0.contexts.lock().remove(&tenant_id);
    }

    pub(crate) fn identity(&self) -> &DeviceIdentity {
        &self.0.identity
    }

    pub(crate) fn memory(&self) -> &Arc<DeviceMemory> {
        &self.0.memory
    }

    pub(crate) fn spare_worker(&self) -> &SpareWorker {
        &self.0.spare_worker
    }

    pub(crate) fn name_for_worker(&self) -> &str {
        &self.0.name_for_worker
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl std::hash::Hash for Device {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// Its id and product name.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.properties().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
