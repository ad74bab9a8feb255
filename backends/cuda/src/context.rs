//! The back-end contract, on one driver context. Ids are the driver's handles, or pointers to this crate's objects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ctxrt_hal::{
    self as hal, Allocation, Binding, Capabilities, Command, ContextSource, Dim3, Error, ErrorKind, FaultLatch,
    GlobalInfo, Globals, GraphCapture, GraphId, Graphs, HostRegistration, KernelId, KernelInfo, Launch,
    LaunchPreparation, MemoryInfo, MemoryKind, ModuleId, ModuleInfo, ModuleOptions, NativeHandles, Occupancy,
    Ownership, PartitionId, Partitions, Priority, Result, Sequences, Settings, StreamId, ThreadBinding, TimerId,
    WaitPolicy,
};
use parking_lot::Mutex;

use crate::binding::{self, Native, Relaxed};
use crate::copy::INLINE_WRITE_LIMIT;
use crate::device::Device;
use crate::graph::Graph;
use crate::memory::Memory;
use crate::module::Demands;
use crate::partition::{Partition, Units};
use crate::services::Services;
use crate::stack::{self, Stack};
use crate::status::{code, output};
use crate::stream::{self, Stream};
use crate::sys::{self, Handle, Symbol};
use crate::{cluster, fault, graph_reserve, launch, module, timestamp};

/// Unified addressing gives every context of the process one address space. The value spells "cuda".
const ADDRESS_SPACE: u64 = 0x6375_6461;

/// How a driver context is given up.
enum Claim {
    Retained { device: i32 },
    Owned(Native),
    Borrowed,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _relaxed = Relaxed::enter();
        // SAFETY: this gives up exactly what opening took.
        unsafe {
            match *self {
                Self::Retained { device } => sys::cuDevicePrimaryCtxRelease(device).ignore(),
                Self::Owned(native) => sys::cuCtxDestroy(native.raw()).ignore(),
                Self::Borrowed => {}
            }
        }
    }
}

pub struct Context {
    device: &'static Device,
    native: Native,
    settings: Settings,
    /// The primary context keeps its handle through a reset, and gets another id.
    driver_id: u64,
    fault: Arc<FaultLatch>,
    high_priority: i32,
    event_flags: u32,
    can_capture: bool,
    can_build_sequences: bool,
    memory: Memory,
    units: Units,
    services: Services,
    stack: Stack,
    /// For each loaded module.
    demands: Mutex<HashMap<ModuleId, Demands>>,
    /// Last, so that it is dropped after everything made in the context.
    claim: Claim,
}

impl Context {
    /// # Safety
    /// A foreign handle is a live context that outlives the result.
    pub unsafe fn open(device: &'static Device, source: ContextSource) -> Result<Self> {
        let _relaxed = Relaxed::enter();
        // SAFETY: each call writes one handle, and each claim keeps its context alive.
        let (native, claim, settings) = unsafe {
            match source {
                ContextSource::Primary => {
                    let native = Native::new(output(|context| sys::cuDevicePrimaryCtxRetain(context, device.raw))?);
                    (native, Claim::Retained { device: device.raw }, Settings::default())
                }
                ContextSource::New(settings) => {
                    let flags = scheduling_flags(settings.wait_policy)?;
                    let native = Native::new(output(|context| sys::cuCtxCreate(context, flags, device.raw))?);
                    binding::pop();
                    (native, Claim::Owned(native), settings)
                }
                ContextSource::Foreign(0, _) => {
                    return Err(Error::new(ErrorKind::InvalidArgument, "the native context is null"));
                }
                ContextSource::Foreign(raw, _) => (Native::new(raw as Handle), Claim::Borrowed, Settings::default()),
            }
        };
        let high_priority = configure(device, native, settings)?;
        let event_flags = if settings.wait_policy == Some(WaitPolicy::Block) { sys::EVENT_BLOCKING_SYNC } else { 0 };
        use Symbol::*;
        let graphs = sys::has(&[cuGraphInstantiateWithFlags, cuGraphLaunch, cuGraphExecDestroy, cuGraphDestroy]);
        let mut context = Self {
            device,
            native,
            settings,
            // SAFETY: the context is live, and the call writes one integer.
            driver_id: output(|id| unsafe { sys::cuCtxGetId(native.raw(), id) })?,
            fault: fault::new_latch(),
            high_priority,
            event_flags,
            can_capture: graphs && sys::has(&[cuStreamBeginCapture, cuStreamEndCapture]),
            can_build_sequences: graphs
                && sys::has(&[cuGraphCreate, cuGraphAddKernelNode, cuGraphExecKernelNodeSetParams]),
            memory: Memory::new(device, native)?,
            units: Units::default(),
            services: Services::new(native),
            stack: Stack::default(),
            demands: Mutex::default(),
            claim,
        };
        // Taken over only now, so that a failure leaves it with its maker.
        if matches!(source, ContextSource::Foreign(_, Ownership::Owned)) {
            context.claim = Claim::Owned(native);
        }
        Ok(context)
    }

    /// Asks whether other code has reset the primary context since it was opened, and sets the latch if so.
    fn was_reset(&self) -> Result<bool> {
        if !matches!(self.claim, Claim::Retained { .. }) {
            return Ok(false);
        }
        let mut id = 0;
        // SAFETY: a primary context's handle outlasts a reset, and the call writes one integer.
        let status = unsafe { sys::cuCtxGetId(self.native.raw(), &mut id) };
        if !matches!(status.code, code::CONTEXT_IS_DESTROYED | code::INVALID_CONTEXT) {
            status.check()?;
            if id == self.driver_id {
                return Ok(false);
            }
        }
        let error =
            Error::new(ErrorKind::Driver, "other code has reset the primary context, which this context was in");
        self.fault.latch(error.with_remedy("make a new context, and close every context before a reset"));
        Ok(true)
    }

    #[inline(always)]
    unsafe fn queue(&self, stream: &Stream, command: &Command<'_>) -> Result<()> {
        // SAFETY: as in `queue_any`.
        unsafe {
            match *command {
                Command::Launch(ref launch) if launch::is_plain(launch) => launch::queue_plain(stream, launch),
                Command::Copy { to, from, bytes } => self.memory.copy(stream, to, from, bytes),
                _ => self.queue_any(stream, command),
            }
        }
    }

    #[inline(never)]
    unsafe fn queue_any(&self, stream: &Stream, command: &Command<'_>) -> Result<()> {
        // SAFETY: the core passes only live ids, ranges inside live allocations, and launches that it has checked.
        unsafe {
            match *command {
                Command::Nothing | Command::Protect { .. } => Ok(()),
                Command::Call(_) => Err(Error::unsupported("calls in another process")),
                Command::Launch(ref launch) => launch::described(launch, 0, |kernel| {
                    stream.enqueue(|raw| launch::queue(kernel, &launch.geometry, raw))
                }),
                Command::Copy { to, from, bytes } => self.memory.copy(stream, to, from, bytes),
                Command::Write { to, data } => self.memory.write(stream, to, data),
                Command::Fill { to, pattern, width, count } => stream.enqueue(|raw| match width {
                    1 => sys::cuMemsetD8Async(to.address, pattern as u8, count, raw),
                    2 => sys::cuMemsetD16Async(to.address, pattern as u16, count, raw),
                    _ => sys::cuMemsetD32Async(to.address, pattern, count, raw),
                }),
                Command::Timestamp(timer) => timestamp::queue(stream, timer),
                Command::StartTimestamp(timer) => timestamp::queue_start(&self.memory, stream, timer),
                Command::Graph(graph) => stream.enqueue(|raw| object::<Graph>(graph.0).launch(raw)),
            }
        }
    }
}

fn scheduling_flags(policy: Option<WaitPolicy>) -> Result<u32> {
    match policy {
        None => Ok(0),
        Some(WaitPolicy::Spin) => Ok(sys::CONTEXT_SPIN),
        Some(WaitPolicy::Yield) => Ok(sys::CONTEXT_YIELD),
        Some(WaitPolicy::Block) => Ok(sys::CONTEXT_BLOCKING_SYNC),
        Some(_) => Err(Error::unsupported("this wait policy")),
    }
}

/// Checks the context's device and applies the settings. Returns the highest stream priority.
fn configure(device: &Device, native: Native, settings: Settings) -> Result<i32> {
    let _bound = native.bind()?;
    // SAFETY: the calls act on the current context, and write only integers.
    unsafe {
        let owner = output(|owner| sys::cuCtxGetDevice(owner))?;
        if owner != device.raw {
            let message = format!("the native context is on CUDA device {owner}, not {}", device.raw);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        for (limit, value) in [
            (sys::LIMIT_STACK_SIZE, settings.stack_size),
            (sys::LIMIT_PRINTF_FIFO_SIZE, settings.printf_buffer),
            (sys::LIMIT_MALLOC_HEAP_SIZE, settings.heap_size),
        ] {
            value.map_or(Ok(()), |value| sys::cuCtxSetLimit(limit, value).check())?;
        }
        output(|greatest| sys::cuCtxGetStreamPriorityRange(&mut 0, greatest))
    }
}

fn into_id<T>(object: T) -> u64 {
    Box::into_raw(Box::new(object)).expose_provenance() as u64
}

/// # Safety
/// `id` came from `into_id::<T>`, and is not destroyed while the result is used.
#[inline]
unsafe fn object<'a, T>(id: u64) -> &'a T {
    // SAFETY: as the caller promises.
    unsafe { &*std::ptr::with_exposed_provenance(id as usize) }
}

/// # Safety
/// `id` came from `into_id::<T>`, and is not used again.
unsafe fn destroy<T>(id: u64) {
    // SAFETY: as the caller promises.
    drop(unsafe { Box::<T>::from_raw(std::ptr::with_exposed_provenance_mut(id as usize)) });
}

// SAFETY: numbers end only on the driver's word, through `EventTimeline`, and host memory is unmapped only by `free`.
unsafe impl hal::Context for Context {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            suballocation: true,
            alignment: 256,
            padding: 0,
            inline_write_limit: INLINE_WRITE_LIMIT,
            // A stream holds about 1,020 commands.
            queue_depth: 768,
            work_queues: self.device.properties.work_queues,
            stack_bytes: self.settings.stack_size.map_or(stack::DEFAULT_BYTES, |bytes| bytes as u32),
            resident_threads: self.device.resident_threads,
            has_wait_policy: self.settings.wait_policy.is_some(),
            max_fill_width: 4,
            checks_declared_uses: false,
            address_space: Some(ADDRESS_SPACE),
        }
    }

    fn fault_latch(&self) -> Arc<FaultLatch> {
        self.fault.clone()
    }

    fn probe(&self) -> Result<()> {
        self.was_reset()?;
        self.fault.check()?;
        self.memory.probe()
    }

    fn is_destroyed(&self) -> bool {
        self.was_reset().unwrap_or(false)
    }

    unsafe fn create_stream(&self, priority: Priority, partition: Option<PartitionId>) -> Result<StreamId> {
        // The driver's default level is its lowest, and `Normal` must not outrank other libraries' streams.
        let priority = if priority == Priority::High { self.high_priority } else { 0 };
        // SAFETY: the id is live.
        let partition = partition.map(|id| unsafe { object::<Arc<Partition>>(id.0) }.clone());
        Ok(StreamId(into_id(Stream::create(self.native, priority, partition, self.event_flags)?)))
    }

    unsafe fn destroy_stream(&self, stream: StreamId) {
        // SAFETY: the id is live, and the stream is idle.
        unsafe {
            let relay = object::<Stream>(stream.0).relay.get().copied();
            destroy::<Stream>(stream.0);
            relay.into_iter().for_each(|relay| self.memory.free(relay));
        }
    }

    unsafe fn submit(&self, stream: StreamId, number: u64, command: &Command<'_>) -> Result<()> {
        // SAFETY: the id is live, and so is everything that the command names.
        unsafe {
            let stream = object::<Stream>(stream.0);
            let outcome = self.queue(stream, command);
            if number != 0 {
                stream.timeline.submitted(number);
            }
            outcome
        }
    }

    unsafe fn mark(&self, stream: StreamId) -> Result<()> {
        // SAFETY: the id is live.
        let stream = unsafe { object::<Stream>(stream.0) };
        stream.timeline.mark(stream)
    }

    unsafe fn wait_on_device(&self, stream: StreamId, other: StreamId, number: u64) -> Result<()> {
        // SAFETY: the ids are live.
        unsafe { object::<Stream>(stream.0).wait_for(object(other.0), number) }
    }

    unsafe fn poll(&self, stream: StreamId) -> Result<u64> {
        // SAFETY: the id is live.
        let stream = unsafe { object::<Stream>(stream.0) };
        stream.timeline.poll(stream)
    }

    unsafe fn wait(&self, stream: StreamId, number: u64, deadline: Option<Instant>) -> Result<u64> {
        self.fault.check()?;
        // SAFETY: the id is live.
        let stream = unsafe { object::<Stream>(stream.0) };
        stream.timeline.wait(stream, number, deadline)
    }

    fn create_timer(&self) -> Result<TimerId> {
        stream::create_event(self.native, self.event_flags).map(TimerId)
    }

    unsafe fn destroy_timer(&self, timer: TimerId) {
        // SAFETY: the id is live.
        self.native.release(|| unsafe { sys::cuEventDestroy(timer.0 as Handle) });
    }

    unsafe fn elapsed(&self, start: TimerId, end: TimerId) -> Result<Duration> {
        let _bound = self.native.bind()?;
        // SAFETY: the ids are live, and the call writes one number.
        let milliseconds = output(|out| unsafe { sys::cuEventElapsedTime(out, start.0 as Handle, end.0 as Handle) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation> {
        self.memory.allocate(kind, bytes)
    }

    unsafe fn free(&self, allocation: Allocation) {
        // SAFETY: the allocation is live, and its work has ended.
        unsafe { self.memory.free(allocation) }
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.memory.info()
    }

    fn load_module(&self, image: &[u8], options: &ModuleOptions) -> Result<ModuleInfo> {
        let _bound = self.native.bind()?;
        let (info, demands) = module::load(&self.device.properties, &self.services, image, options.optimization)?;
        self.demands.lock().insert(info.id, demands);
        Ok(info)
    }

    unsafe fn unload_module(&self, module: ModuleId) {
        self.demands.lock().remove(&module);
        // SAFETY: the id is live, and its work has ended.
        self.native.release(|| unsafe { sys::cuModuleUnload(module.0 as Handle) });
    }

    unsafe fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelInfo> {
        let _bound = self.native.bind()?;
        // SAFETY: the id is live.
        let mut kernel = unsafe { module::kernel(&self.device.properties, module.0 as Handle, name) }?;
        if let Some(demands) = self.demands.lock().get(&module) {
            demands.add_to(name, &mut kernel.attributes);
        }
        Ok(kernel)
    }

    fn thread_binding(&self) -> Option<&dyn ThreadBinding> {
        Some(self)
    }

    fn native_handles(&self) -> Option<&dyn NativeHandles> {
        Some(self)
    }

    fn partitions(&self) -> Option<&dyn Partitions> {
        Some(self)
    }

    fn graph_capture(&self) -> Option<&dyn GraphCapture> {
        self.can_capture.then_some(self)
    }

    fn sequences(&self) -> Option<&dyn Sequences> {
        self.can_build_sequences.then_some(self)
    }

    fn host_registration(&self) -> Option<&dyn HostRegistration> {
        Some(self)
    }

    fn pages(&self) -> Option<&dyn hal::Pages> {
        Some(self.memory.pages.as_ref()?)
    }

    fn globals(&self) -> Option<&dyn Globals> {
        Some(self)
    }

    fn launch_preparation(&self) -> Option<&dyn LaunchPreparation> {
        Some(self)
    }

    fn occupancy(&self) -> Option<&dyn Occupancy> {
        Some(self)
    }
}

impl ThreadBinding for Context {
    fn driver(&self) -> &'static str {
        "cuda"
    }

    fn make_current(&self) -> Result<Binding> {
        self.native.make_current()
    }

    unsafe fn restore(&self, binding: Binding) {
        // SAFETY: the binding came from `make_current`.
        unsafe { binding::restore(binding) }
    }
}

impl NativeHandles for Context {
    fn raw_context(&self) -> Result<u64> {
        Ok(self.native.raw() as u64)
    }

    unsafe fn adopt_stream(&self, raw: u64, ownership: Ownership) -> Result<StreamId> {
        // SAFETY: the stream is live.
        Ok(StreamId(into_id(unsafe { Stream::adopt(self.native, raw as Handle, ownership, self.event_flags) }?)))
    }

    unsafe fn raw_stream(&self, stream: StreamId) -> Result<u64> {
        // SAFETY: the id is live.
        Ok(unsafe { object::<Stream>(stream.0) }.raw as u64)
    }

    unsafe fn raw_event(&self, timer: TimerId) -> Result<u64> {
        Ok(timer.0)
    }
}

impl Partitions for Context {
    fn create_partition(&self, units: u32) -> Result<(PartitionId, u32)> {
        if !matches!(self.claim, Claim::Retained { .. }) {
            return Err(Error::unsupported("partitions, which only the primary context has"));
        }
        let partition = Arc::new(Partition::create(self.device, self.native, &self.units, units)?);
        let units = partition.units();
        Ok((PartitionId(into_id(partition)), units))
    }

    unsafe fn destroy_partition(&self, partition: PartitionId) {
        // SAFETY: the id is live.
        unsafe { destroy::<Arc<Partition>>(partition.0) }
    }
}

impl Graphs for Context {
    unsafe fn destroy_graph(&self, graph: GraphId) {
        // SAFETY: the id is live.
        unsafe { destroy::<Graph>(graph.0) }
    }
}

impl GraphCapture for Context {
    unsafe fn begin_capture(&self, stream: StreamId) -> Result<()> {
        // SAFETY: the id is live.
        unsafe { object::<Stream>(stream.0) }.begin_capture()
    }

    unsafe fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        // SAFETY: the id is live.
        Ok(GraphId(into_id(unsafe { object::<Stream>(stream.0) }.end_capture()?)))
    }
}

impl Sequences for Context {
    unsafe fn build_sequence(&self, stream: StreamId, launches: &[Launch<'_>]) -> Result<GraphId> {
        // SAFETY: the id is live, and the launches are checked.
        let graph = unsafe { Graph::sequence(self.native, object::<Stream>(stream.0).partition.clone(), launches) }?;
        Ok(GraphId(into_id(graph)))
    }

    unsafe fn patch_sequence(&self, graph: GraphId, index: usize, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the id is live, and the launch is checked.
        unsafe { object::<Graph>(graph.0).patch(index, launch) }
    }

    fn reserve_graphs(&self, count: usize, patience: Duration) -> Result<bool> {
        graph_reserve::reserve(self.native, count, patience)
    }
}

impl HostRegistration for Context {
    unsafe fn register_host(&self, host_address: usize, bytes: usize) -> Result<Allocation> {
        // SAFETY: the memory stays valid until it is unregistered.
        unsafe { self.memory.register(host_address, bytes, false) }
    }

    unsafe fn register_host_read_only(&self, host_address: usize, bytes: usize) -> Result<Allocation> {
        // SAFETY: the memory stays valid until it is unregistered.
        unsafe { self.memory.register(host_address, bytes, true) }
    }

    unsafe fn unregister_host(&self, allocation: Allocation) {
        // SAFETY: the range is registered, and its work has ended.
        self.native.release(|| unsafe { sys::cuMemHostUnregister(allocation.host_address) });
    }
}

impl Globals for Context {
    unsafe fn global(&self, module: ModuleId, name: &str) -> Result<GlobalInfo> {
        let _bound = self.native.bind()?;
        // SAFETY: the id is live.
        unsafe { module::global(module.0 as Handle, name) }
    }
}

impl LaunchPreparation for Context {
    unsafe fn prepare_launch(&self, kernel: KernelId) -> Result<()> {
        let _bound = self.native.bind()?;
        // SAFETY: the id is live.
        unsafe { self.stack.reserve_for(kernel.0 as Handle) }
    }

    fn shrink_local_memory(&self, bytes_per_thread: u32) {
        // If this fails the memory stays, which harms no launch.
        let _ = self.native.bind().and_then(|_bound| self.stack.shrink_to(bytes_per_thread as usize));
    }
}

impl Occupancy for Context {
    unsafe fn blocks_per_unit(&self, kernel: KernelId, threads: u32, shared_memory: u32) -> Result<u32> {
        let _bound = self.native.bind()?;
        let (function, threads, shared) = (kernel.0 as Handle, threads as i32, shared_memory as usize);
        // SAFETY: the id is live, and the call writes one integer.
        output(|blocks| unsafe { sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared) })
            .map(|blocks| blocks as u32)
    }

    unsafe fn largest_cluster(
        &self,
        kernel: KernelId,
        partition: Option<PartitionId>,
        block: Dim3,
        shared_memory: u32,
    ) -> Result<Option<u32>> {
        let _bound = self.native.bind()?;
        // SAFETY: the ids are live.
        unsafe {
            let partition = partition.map(|id| &**object::<Arc<Partition>>(id.0));
            cluster::largest(kernel.0 as Handle, partition, block, shared_memory).map(Some)
        }
    }
}
