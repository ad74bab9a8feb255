//! Modules, instances and grids. No text parses yet, so none of them can be made.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::{Fault, Host, ParseError, SetupError, Unsupported};

/// Parsed and decoded PTX. Immutable, and cheap to clone.
#[derive(Clone, Debug)]
pub struct Module(Infallible);

impl Module {
    /// Parses PTX text. CRLF, a BOM, trailing NULs and comments that are not UTF-8 are accepted.
    pub fn parse(_text: &[u8]) -> Result<Self, ParseError> {
        Err(ParseError { line: 1, message: "the PTX parser is not implemented".into() })
    }

    /// The kernels, in the order of the text.
    pub fn kernels(&self) -> &[Kernel] {
        match self.0 {}
    }

    /// The position of a kernel in [`kernels`](Self::kernels).
    pub fn kernel_index(&self, _name: &str) -> Option<usize> {
        match self.0 {}
    }

    /// Whether a kernel or the host can change any variable. The compiler's string constants do not count.
    pub fn has_globals(&self) -> bool {
        match self.0 {}
    }
}

/// Where one parameter lies in a kernel's block of argument bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Bytes from the start of the block.
    pub offset: u32,
    /// Its size in bytes.
    pub size: u32,
}

/// A kernel's signature and needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name.
    pub name: String,
    /// Its parameters.
    pub parameters: Vec<Parameter>,
    /// The end of the last parameter.
    pub parameter_bytes: u32,
    /// The most threads in one of its blocks.
    pub max_threads: u32,
    /// The block shape that it demands.
    pub required_block: Option<[u32; 3]>,
    /// The cluster shape that it demands.
    pub required_cluster: Option<[u32; 3]>,
    /// Bytes of shared memory that it declares.
    pub shared_bytes: u32,
    /// Bytes of local memory that it declares for each thread.
    pub local_bytes: u32,
    /// Why it cannot run, if it cannot.
    pub unsupported: Option<Unsupported>,
}

/// A `.global` or `.const` variable of an [`Instance`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Global<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its address in this process, valid while a clone of the instance lives.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
}

/// One load of a module, with initialised variables of its own. Clones share them.
#[derive(Clone, Debug)]
pub struct Instance(Infallible);

impl Instance {
    /// Allocates and initialises the variables.
    pub fn new(module: &Module) -> Result<Self, SetupError> {
        match module.0 {}
    }

    /// The code.
    pub fn module(&self) -> &Module {
        match self.0 {}
    }

    /// Every variable.
    pub fn globals(&self) -> impl Iterator<Item = Global<'_>> {
        std::iter::from_fn(|| match self.0 {})
    }

    /// The variable of this name.
    pub fn global(&self, _name: &str) -> Option<Global<'_>> {
        match self.0 {}
    }
}

/// The shape and settings of a launch. The default is one thread.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Blocks.
    pub grid: [u32; 3],
    /// Threads in each block.
    pub block: [u32; 3],
    /// Blocks in each cluster; the kernel's own demand if `None`.
    pub cluster: Option<[u32; 3]>,
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// Whether all blocks must be resident at once. The caller limits the grid.
    pub cooperative: bool,
    /// The arguments, laid out as [`Kernel::parameters`] says.
    pub arguments: Vec<u8>,
    /// Whether to look for races in shared memory and for writes to `read_only`.
    pub check_races: bool,
    /// Addresses that the kernel was declared only to read.
    pub read_only: Vec<Range<u64>>,
    /// Bytes of stack for each thread's calls, beyond the kernel's own local memory.
    pub stack_bytes: u32,
    /// What `%nsmid` reads.
    pub multiprocessors: u32,
    /// How many blocks may be started and unfinished at once, unless the launch is cooperative. A block is started beside
    /// an unfinished one only for another thread or when that one waits, so memory does not grow with the grid.
    pub resident_blocks: u32,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            grid: [1; 3],
            block: [1; 3],
            cluster: None,
            shared_bytes: 0,
            cooperative: false,
            arguments: Vec::new(),
            check_races: false,
            read_only: Vec::new(),
            stack_bytes: 64 << 10,
            multiprocessors: 1,
            resident_blocks: 256,
        }
    }
}

/// How a [`Grid::run`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Every block has ended, and its writes are visible to this thread. Later calls say the same.
    Finished,
    /// The time slice is over. Call again.
    Yielded,
    /// Every block that this call could run sleeps or polls memory. Call again, after other work or a short sleep.
    Waiting,
    /// The remaining blocks are inside other threads' calls. Those report the rest, so this thread may leave the grid.
    Idle,
}

/// A launch in progress. Any number of threads may [`run`](Self::run) it at once. Dropping it cancels what is left.
#[derive(Debug)]
pub struct Grid(Infallible);

impl Grid {
    /// Checks a launch of the module's kernel number `kernel`. Nothing runs yet.
    ///
    /// # Safety
    /// The kernel may read and write every allocation that `host` finds. No Rust reference may conflict with that, and
    /// memory that two threads use at once, one of them writing, must be accessed with volatile or atomic instructions.
    pub unsafe fn new(
        instance: &Instance,
        _kernel: usize,
        _launch: Launch,
        _host: Arc<dyn Host>,
    ) -> Result<Self, SetupError> {
        match instance.0 {}
    }

    /// How many threads could usefully run the grid at once, at its start.
    pub fn parallelism(&self) -> u64 {
        match self.0 {}
    }

    /// Runs blocks on this thread for about `slice`. A block that is not done by then is kept for any later call.
    ///
    /// After a fault, calls on other threads return soon, and they and all later calls give that same fault.
    pub fn run(&self, _slice: Duration) -> Result<Progress, Fault> {
        match self.0 {}
    }
}
