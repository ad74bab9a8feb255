//! The driver that the shared library exports.
//!
//! One context of one CPU device does the work of every CUDA context, since they share an address space and a fault.
//! Who owns what is kept here, in tables under one lock that no wait holds.

mod calls;
mod capture;
mod code;
mod context;
mod device;
mod exports;
mod graph;
mod green;
mod memory;
mod module;
mod pages;
mod request;
mod seams;
mod stream;
mod transfer;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use ctxrt_hal::{self as hal, ContextSource};
use parking_lot::{Mutex, MutexGuard};

use calls::misuse;

/// Any of the driver's opaque handles.
type Handle = usize;
/// A value, or the driver's error code.
type Outcome<T = ()> = Result<T, i32>;

const DEVICES: usize = 2;
const UNITS: u32 = 64;

struct Machine {
    properties: hal::DeviceProperties,
    context: Box<dyn hal::Context>,
}

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let mut options = ctxrt_cpu::Options::default();
    options.units = Some(UNITS);
    options.total_memory = Some(isize::MAX as usize);
    let device = ctxrt_cpu::device(options);
    // SAFETY: the source is not a foreign handle.
    let context = unsafe { device.open(ContextSource::Primary) }.expect("a new CPU device opens");
    Machine { properties: device.properties().clone(), context }
});

fn cpu() -> &'static dyn hal::Context {
    &*MACHINE.context
}

#[derive(Default)]
struct State {
    primaries: [context::Primary; DEVICES],
    contexts: Table<Arc<context::Context>>,
    green_contexts: Table<Handle>,
    streams: Table<Arc<stream::Stream>>,
    events: Table<Arc<stream::Event>>,
    modules: Table<module::Module>,
    functions: Table<Arc<module::Function>>,
    graphs: Table<graph::Graph>,
    executables: Table<graph::Graph>,
    pools: Table<usize>,
    pages: pages::Pages,
    blocks: BTreeMap<u64, memory::Block>,
    device_bytes: [usize; DEVICES],
    /// How often the table of streams has grown.
    stream_table_growths: usize,
}

impl State {
    /// An H200 stalls at every 43rd graph. That fits a table that grows by 128 streams, and counts a graph as three.
    fn grow_stream_table(&mut self) {
        let entries = self.streams.by_handle.len() + 3 * self.executables.by_handle.len();
        if entries / 128 > self.stream_table_growths {
            self.stream_table_growths += 1;
            calls::stall();
        }
    }
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock()
}

/// A handle that no object of any kind has had, so that a stale one is always caught.
fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The live objects of one kind.
struct Table<T> {
    by_handle: HashMap<Handle, T>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { by_handle: HashMap::new() }
    }
}

impl<T> Table<T> {
    fn insert(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.by_handle.insert(handle, object);
        handle
    }

    fn get(&mut self, handle: Handle) -> Outcome<&mut T> {
        self.by_handle.get_mut(&handle).ok_or_else(|| Self::unknown(handle))
    }

    fn remove(&mut self, handle: Handle) -> Outcome<T> {
        self.by_handle.remove(&handle).ok_or_else(|| Self::unknown(handle))
    }

    fn unknown(handle: Handle) -> i32 {
        misuse(code::INVALID_HANDLE, format_args!("{handle:#x} is not a live handle of this kind"))
    }
}

/// Where a C caller wants a result. Only such a caller makes one, so it is null or writable.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(code::INVALID_VALUE);
        }
        // SAFETY: the caller of the driver passed room for one value.
        unsafe { self.0.write(value) };
        Ok(())
    }

    fn set_if_wanted(&self, value: T) {
        let _ = self.set(value);
    }

    /// For a caller that passed room for all the values.
    fn set_all(&self, values: impl IntoIterator<Item = T>) -> Outcome {
        values.into_iter().enumerate().try_for_each(|(index, value)| Self(self.0.wrapping_add(index)).set(value))
    }
}

/// What a C caller gives to be read. Only such a caller makes one, so it is null or readable.
#[repr(transparent)]
struct In<T>(*const T);

impl<T> In<T> {
    fn get(&self) -> Outcome<&T> {
        // SAFETY: the caller of the driver passed one value.
        unsafe { self.0.as_ref() }.ok_or(code::INVALID_VALUE)
    }

    /// For a caller that passed `count` values.
    fn slice(&self, count: usize) -> Outcome<&[T]> {
        match count {
            0 => Ok(&[]),
            // SAFETY: the caller of the driver passed this many, and `get` refuses null.
            _ => self.get().map(|_| unsafe { std::slice::from_raw_parts(self.0, count) }),
        }
    }
}

impl In<u8> {
    /// For a caller that passed a C string.
    fn text(&self) -> Outcome<&std::ffi::CStr> {
        // SAFETY: the caller of the driver passed a string that ends in NUL, and `get` refuses null.
        self.get().map(|_| unsafe { std::ffi::CStr::from_ptr(self.0.cast()) })
    }
}
