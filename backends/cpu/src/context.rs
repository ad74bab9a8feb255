//! The back-end contract, on the CPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ctxrt_hal::{
    Allocation, Capabilities, Command, Context, Error, ErrorKind, FaultLatch, GlobalInfo, Globals, HostRegistration,
    KernelId, KernelInfo, MemoryInfo, MemoryKind, ModuleId, ModuleInfo, ModuleOptions, Occupancy, PartitionId,
    Partitions, Priority, Result, Settings, StreamId, TimerId,
};

use crate::device::Machine;
use crate::kernel::KernelRun;
use crate::memory::{ALIGNMENT, Origin};
use crate::module::{LoadedKernel, LoadedModule};
use crate::registry::Registry;
use crate::stream::{Step, Stream, Timer, Work};
use crate::tenant::Tenant;
use crate::transfer::{Source, Transfer};

const INLINE_WRITE_LIMIT: usize = 64 << 10;

pub(crate) struct CpuContext {
    tenant: Arc<Tenant>,
    streams: Registry<Stream>,
    timers: Registry<Timer>,
    modules: Registry<LoadedModule>,
    /// The units of each.
    partitions: Registry<u32>,
}

impl CpuContext {
    pub fn new(machine: Arc<Machine>, settings: Settings) -> Result<Self> {
        machine.latch.check()?;
        Ok(Self {
            tenant: Arc::new(Tenant::new(machine, settings)?),
            streams: Registry::new(),
            timers: Registry::new(),
            modules: Registry::new(),
            partitions: Registry::new(),
        })
    }

    fn machine(&self) -> &Machine {
        &self.tenant.machine
    }

    /// The work that `command` means, and what a report calls it.
    ///
    /// # Safety
    /// As for [`Context::submit`].
    unsafe fn prepare<'a>(&'a self, stream: &Stream, command: &Command<'_>) -> Result<(Work, Option<&'a str>)> {
        let (to, source, bytes) = match *command {
            Command::Nothing => return Ok((Work::Nothing, None)),
            Command::Call(_) => return Err(Error::unsupported("calls in another process")),
            Command::Protect { address, bytes } => {
                return Ok((Work::Protect(address..address.saturating_add(bytes as u64)), None));
            }
            Command::Graph(_) => return Err(Error::unsupported("native graphs")),
            Command::Timestamp(timer) | Command::StartTimestamp(timer) => {
                // SAFETY: the caller passes live ids.
                let timer = unsafe { self.timers.get(timer.0) };
                return Ok((Work::Timestamp(Arc::clone(&timer)), None));
            }
            // SAFETY: the caller passes live ids, and vouches for the kernel.
            Command::Launch(launch) => unsafe {
                let kernel = LoadedKernel::from_id(launch.kernel);
                return Ok((Work::Kernel(KernelRun::new(stream, kernel, &launch)?), Some(&kernel.signature().name)));
            },
            Command::Copy { to, from, bytes } => (to, Source::Memory(from.address), bytes),
            Command::Write { to, data } => (to, Source::Bytes(data.into()), data.len()),
            Command::Fill { to, pattern, width, count } => {
                let width = usize::from(width).clamp(1, 4);
                let pattern = std::array::from_fn(|index| pattern.to_le_bytes()[index % width]);
                (to, Source::Pattern(pattern), count.saturating_mul(width))
            }
        };
        Ok((Work::Transfer(Transfer::new(&self.machine().memory, to.address, source, bytes)?), None))
    }
}

// SAFETY: a number ends only after its step has run. Host memory belongs to a block, which stays in the device's table
// until it is freed or this context is dropped.
unsafe impl Context for CpuContext {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            suballocation: false,
            alignment: ALIGNMENT,
            padding: 0,
            inline_write_limit: INLINE_WRITE_LIMIT,
            queue_depth: crate::stream::QUEUE_CAPACITY as u32 / 4 * 3,
            work_queues: 0,
            stack_bytes: u32::MAX,
            resident_threads: 0,
            has_wait_policy: self.tenant.wait_policy.is_some(),
            max_fill_width: 4,
            checks_declared_uses: self.machine().checks.races,
            address_space: Some(self.machine().id),
        }
    }

    fn fault_latch(&self) -> Arc<FaultLatch> {
        self.machine().latch.clone()
    }

    fn probe(&self) -> Result<()> {
        self.machine().latch.check()
    }

    unsafe fn create_stream(&self, priority: Priority, partition: Option<PartitionId>) -> Result<StreamId> {
        self.probe()?;
        // SAFETY: the caller passes live ids.
        let partition = partition.map(|id| (id.0, **unsafe { self.partitions.get(id.0) }));
        Ok(StreamId(self.streams.insert(Stream::new(self.tenant.clone(), priority, partition))))
    }

    unsafe fn destroy_stream(&self, stream: StreamId) {
        self.streams.remove(stream.0);
    }

    unsafe fn submit(&self, stream: StreamId, number: u64, command: &Command<'_>) -> Result<()> {
        // SAFETY: the caller passes live ids.
        let stream = unsafe { self.streams.get(stream.0) };
        // SAFETY: the caller's promise is the same.
        let ((work, kernel_name), outcome) = match unsafe { self.prepare(&stream, command) } {
            Ok(prepared) => (prepared, Ok(())),
            Err(error) => ((Work::Nothing, None), Err(error)),
        };
        let operation = stream.history.as_ref().map(|history| match &work {
            Work::Transfer(transfer) => history.add(number, transfer.name().into()),
            _ => history.add(number, kernel_name.map(|name| format!("kernel `{name}`")).unwrap_or_default()),
        });
        stream.submit(Step { number, work, operation }).and(outcome)
    }

    unsafe fn mark(&self, _stream: StreamId) -> Result<()> {
        // The end of every command is visible already.
        self.probe()
    }

    unsafe fn wait_on_device(&self, stream: StreamId, other: StreamId, number: u64) -> Result<()> {
        // SAFETY: the caller passes live ids.
        unsafe { self.streams.get(stream.0).wait_on(&self.streams.get(other.0), number) }
    }

    unsafe fn poll(&self, stream: StreamId) -> Result<u64> {
        // SAFETY: the caller passes live ids.
        unsafe { self.streams.get(stream.0) }.poll()
    }

    unsafe fn wait(&self, stream: StreamId, number: u64, deadline: Option<Instant>) -> Result<u64> {
        // SAFETY: the caller passes live ids.
        let stream = unsafe { self.streams.get(stream.0) };
        stream.wait(number, deadline);
        let ended = stream.poll();
        self.tenant.flush();
        ended
    }

    fn create_timer(&self) -> Result<TimerId> {
        self.probe()?;
        Ok(TimerId(self.timers.insert(Arc::default())))
    }

    unsafe fn destroy_timer(&self, timer: TimerId) {
        self.timers.remove(timer.0);
    }

    unsafe fn elapsed(&self, start: TimerId, end: TimerId) -> Result<Duration> {
        self.probe()?;
        // SAFETY: the caller passes live ids.
        match [start, end].map(|timer| *unsafe { self.timers.get(timer.0) }.lock()) {
            [Some(start), Some(end)] => Ok(end.saturating_duration_since(start)),
            _ => Err(Error::new(ErrorKind::InvalidArgument, "a timer has no timestamp yet")),
        }
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation> {
        self.probe()?;
        let address = self.machine().memory.allocate(self.tenant.id, Origin::Allocated(kind), bytes)?;
        let host_address = if kind == MemoryKind::Device { 0 } else { address as usize };
        Ok(Allocation { kind, address, host_address, bytes })
    }

    unsafe fn free(&self, allocation: Allocation) {
        self.machine().memory.free(allocation.address, Origin::Allocated(allocation.kind));
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.probe()?;
        Ok(self.machine().memory.info())
    }

    fn load_module(&self, image: &[u8], _options: &ModuleOptions) -> Result<ModuleInfo> {
        self.probe()?;
        let loaded = LoadedModule::new(image)?;
        self.machine().memory.add_globals(self.tenant.id, &loaded.instance);
        let module = loaded.instance.module();
        let kernel_names = Some(module.kernels().iter().map(|kernel| kernel.name.clone()).collect());
        Ok(ModuleInfo { has_globals: loaded.has_globals, kernel_names, id: ModuleId(self.modules.insert(loaded)) })
    }

    unsafe fn unload_module(&self, module: ModuleId) {
        if let Some(module) = self.modules.remove(module.0) {
            for global in module.instance.globals() {
                self.machine().memory.free(global.address, Origin::Global);
            }
        }
    }

    unsafe fn kernel(&self, module: ModuleId, name: &str) -> Result<KernelInfo> {
        // SAFETY: the caller passes live ids.
        unsafe { self.modules.get(module.0) }.kernel(name)
    }

    fn partitions(&self) -> Option<&dyn Partitions> {
        Some(self)
    }

    fn host_registration(&self) -> Option<&dyn HostRegistration> {
        Some(self)
    }

    #[cfg(unix)]
    fn pages(&self) -> Option<&dyn ctxrt_hal::Pages> {
        Some(self.machine())
    }

    fn globals(&self) -> Option<&dyn Globals> {
        Some(self)
    }

    fn occupancy(&self) -> Option<&dyn Occupancy> {
        Some(self)
    }
}

impl Partitions for CpuContext {
    fn create_partition(&self, units: u32) -> Result<(PartitionId, u32)> {
        self.probe()?;
        let units = units.max(1);
        let mut free = self.machine().free_units.lock();
        *free = free.checked_sub(units).ok_or_else(|| {
            let total = self.machine().units;
            let message = format!("{units} units were asked for, and {free} of the device's {total} are free");
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
        Ok((PartitionId(self.partitions.insert(Arc::new(units))), units))
    }

    unsafe fn destroy_partition(&self, partition: PartitionId) {
        let units = self.partitions.remove(partition.0).map_or(0, |units| *units);
        *self.machine().free_units.lock() += units;
    }
}

impl HostRegistration for CpuContext {
    unsafe fn register_host(&self, host_address: usize, bytes: usize) -> Result<Allocation> {
        self.probe()?;
        // SAFETY: the caller keeps the memory valid until it is unregistered.
        unsafe { self.machine().memory.register(self.tenant.id, host_address, bytes) }?;
        Ok(Allocation { kind: MemoryKind::Pinned, address: host_address as u64, host_address, bytes })
    }

    unsafe fn unregister_host(&self, allocation: Allocation) {
        self.machine().memory.unregister(self.tenant.id, allocation.address, allocation.bytes as u64);
    }
}

impl Globals for CpuContext {
    unsafe fn global(&self, module: ModuleId, name: &str) -> Result<GlobalInfo> {
        // SAFETY: the caller passes live ids.
        unsafe { self.modules.get(module.0) }.global(name)
    }
}

impl Occupancy for CpuContext {
    unsafe fn blocks_per_unit(&self, kernel: KernelId, threads: u32, shared_memory: u32) -> Result<u32> {
        // SAFETY: the caller passes live ids.
        Ok(unsafe { LoadedKernel::from_id(kernel) }.occupancy(threads, shared_memory))
    }
}

impl Drop for CpuContext {
    fn drop(&mut self) {
        self.tenant.close();
        self.streams.drain().for_each(|stream| stream.halt());
        let units: u32 = self.partitions.drain().map(|units| *units).sum();
        *self.machine().free_units.lock() += units;
        self.tenant.check_for_leaks();
        self.machine().memory.release(self.tenant.id);
        self.tenant.flush();
    }
}
