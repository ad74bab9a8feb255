//! A test's handle on the loaded stand-in.

use std::ffi::OsStr;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::LazyLock;

use libloading::Library;

/// The shared library, for `CTXRT_CUDA_LIBRARY`. It lies near the running executable.
///
/// A process that is not a test can be steered through `CTXRT_STANDIN`, as in `hide cuGraphLaunch;memory 1048576`,
/// `init 34` or `fail cuMemHostAlloc 2`.
///
/// # Panics
/// If it was not built, which a dev-dependency on this crate does.
pub fn library_path() -> PathBuf {
    ctxrt_standin::library_path("ctxrt_cuda_standin")
}

/// Runs the calling `#[test]` again in a child whose CUDA driver is the stand-in, and there calls `test`.
///
/// # Panics
/// If the child fails, with its output.
pub fn in_child(test: impl FnOnce(&Control)) {
    let library = library_path();
    let environment = [("CTXRT_CUDA_LIBRARY", library.as_os_str()), ("CTXRT_DEVICE", OsStr::new("cuda:0"))];
    ctxrt_standin::in_child_with(&environment, || test(&Control::load()));
}

/// What `cuInit` finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// The toolkit's link-time stub.
    Stub = 34,
    /// A driver with no device.
    NoDevice = 100,
    /// A library that does not match its kernel module.
    Broken = 803,
}

/// How many objects exist. Compare two of these to find a leak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Live {
    /// Retains of each device's primary context.
    pub primary_retains: [u64; 2],
    /// Contexts from `cuCtxCreate`.
    pub contexts: u64,
    /// Green contexts.
    pub green_contexts: u64,
    /// Streams.
    pub streams: u64,
    /// Events.
    pub events: u64,
    /// Modules.
    pub modules: u64,
    /// Graphs, executable or not.
    pub graphs: u64,
    /// Memory pools.
    pub pools: u64,
    /// Allocations and registrations of every kind.
    pub allocations: u64,
    /// Bytes of device memory.
    pub device_bytes: u64,
    /// Bytes of pinned, registered and managed memory.
    pub host_bytes: u64,
}

/// Steers and inspects the stand-in of this process. Functions go by their names without `_v2`.
#[derive(Clone, Copy, Debug)]
pub struct Control(ctxrt_standin::Control);

impl Deref for Control {
    type Target = ctxrt_standin::Control;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Control {
    /// Loads the stand-in, if the runtime has not already. Does not start it.
    pub fn load() -> Self {
        // SAFETY: the library is this crate, and has no initialisers of its own.
        static LIBRARY: LazyLock<Library> =
            LazyLock::new(|| unsafe { Library::new(library_path()) }.expect("it loads"));
        // SAFETY: `driver::request` exports the entry point under this name.
        Self(unsafe { ctxrt_standin::Control::new(&LIBRARY, "ctxrt_cuda_standin_request") })
    }

    /// The objects that exist now. Destroying a context does not take its objects out of the count.
    pub fn live(&self) -> Live {
        let [
            retains_0,
            retains_1,
            contexts,
            green_contexts,
            streams,
            events,
            modules,
            graphs,
            pools,
            allocations,
            device_bytes,
            host_bytes,
        ] = self.ask_numbers("live");
        Live {
            primary_retains: [retains_0, retains_1],
            contexts,
            green_contexts,
            streams,
            events,
            modules,
            graphs,
            pools,
            allocations,
            device_bytes,
            host_bytes,
        }
    }

    /// How many calls so far would have stalled every launch until the running kernels had ended: loading a module or a
    /// kernel, the first launch that needs `printf`, `malloc` or `assert`, and making room for more streams and graphs. The
    /// stand-in only counts them.
    pub fn stalls(&self) -> u64 {
        let [stalls] = self.ask_numbers("stalls");
        stalls
    }

    /// Breaks every context for good, as a kernel's fault does. An illegal address is 700.
    pub fn fault(&self, code: i32) {
        self.ask(&format!("fault {code}"));
    }

    /// Keeps a function from `cuGetProcAddress`. Call it before the runtime's first use.
    pub fn hide(&self, function: &str) {
        self.ask(&format!("hide {function}"));
    }

    /// Acts as the driver of an older CUDA, such as 12020 for 12.2. Call it before the runtime's first use.
    pub fn set_version(&self, version: i32) {
        self.ask(&format!("version {version}"));
    }

    /// Makes `cuInit` fail. Call it before the runtime's first use.
    pub fn act_as(&self, behaviour: Behaviour) {
        self.ask(&format!("init {}", behaviour as i32));
    }

    /// Sets each device's memory, which is otherwise 8 GiB. The runtime reads the total at its first use.
    pub fn set_total_memory(&self, bytes: usize) {
        self.ask(&format!("memory {bytes}"));
    }

    /// Acts as under WSL2 or on Jetson. Call it before the runtime's first use.
    pub fn deny_concurrent_managed_access(&self) {
        self.ask("no-concurrent-managed");
    }

    /// Acts as two devices that cannot address each other's memory. Call it before the runtime's first use.
    pub fn deny_peer_access(&self) {
        self.ask("no-peer-access");
    }

    /// Acts as devices that refuse to make pages for network cards. Call it before the runtime's first use.
    pub fn deny_rdma_pages(&self) {
        self.ask("no-rdma-pages");
    }

    /// Acts as a driver that refuses work on a stream unless the stream's context is current.
    pub fn require_current_context(&self) {
        self.ask("require-context");
    }
}
