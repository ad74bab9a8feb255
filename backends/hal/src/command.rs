//! The work that a stream can be given.

use std::fmt;

use crate::{CallId, GraphId, KernelId, MemoryKind, TimerId};

/// A size along three axes. Converts from `x`, `(x, y)` and `(x, y, z)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3 {
    /// The first, fastest axis.
    pub x: u32,
    /// The second axis.
    pub y: u32,
    /// The third axis.
    pub z: u32,
}

impl Dim3 {
    /// The size `x` by `y` by `z`.
    pub const fn new(x: u32, y: u32, z: u32) -> Self {
        Self { x, y, z }
    }

    /// The product of the axes, saturating.
    pub const fn count(self) -> u64 {
        (self.x as u64 * self.y as u64).saturating_mul(self.z as u64)
    }
}

impl Default for Dim3 {
    fn default() -> Self {
        Self::new(1, 1, 1)
    }
}

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self::new(x, 1, 1)
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self::new(x, y, 1)
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self::new(x, y, z)
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.x, self.y, self.z)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// Blocks, or clusters for a kernel whose grid counts those.
    pub grid: Dim3,
    /// Threads in each block.
    pub block: Dim3,
    /// Blocks in each cluster.
    pub cluster: Option<Dim3>,
    /// Bytes of dynamic shared memory.
    pub shared_memory: u32,
    /// Whether all blocks must run at once.
    pub cooperative: bool,
}

/// Where one value lies in a block of argument bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Parameter {
    /// Bytes from the start of the block.
    pub offset: u32,
    /// Its size in bytes.
    pub size: u32,
    /// The alignment of its type, a power of two. It need not have that alignment in the block.
    pub alignment: u32,
}

impl Parameter {
    /// A value that is aligned by its size, up to 8, as a scalar is.
    #[inline(always)]
    pub const fn new(offset: u32, size: u32) -> Self {
        Self { offset, size, alignment: 1 << (size | 8).trailing_zeros() }
    }
}

/// Memory that a launch says it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeclaredUse {
    /// The first byte.
    pub address: u64,
    /// How many.
    pub bytes: u64,
    /// Whether the kernel may write them.
    pub writes: bool,
}

/// A launch that the core has checked.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: KernelId,
    /// Its shape.
    pub geometry: Geometry,
    /// The argument values, with no promise of alignment.
    pub arguments: &'a [u8],
    /// Where each value lies in `arguments`, in order. These are not the kernel's own offsets: the back end lays the
    /// values out. Empty while `arguments` is not: the user packed the block, and it goes to the kernel as it is.
    pub parameters: &'a [Parameter],
    /// Filled only under [`Capabilities::checks_declared_uses`](crate::Capabilities::checks_declared_uses).
    pub uses: &'a [DeclaredUse],
}

/// A position in an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The allocation's kind, which gives a copy its direction.
    pub kind: MemoryKind,
    /// The allocation's [`address`](crate::Allocation::address) plus an offset.
    pub address: u64,
}

/// One step of a stream. Borrowed data has been read when `submit` returns.
#[derive(Clone, Copy, Debug)]
pub enum Command<'a> {
    /// Does nothing. Its number ends once all earlier work has: waits, and work that foreign code queued, included.
    Nothing,
    /// Runs a kernel.
    Launch(Launch<'a>),
    /// Copies between two ranges of any kinds, which do not overlap.
    Copy {
        /// The destination.
        to: Place,
        /// The source.
        from: Place,
        /// The length.
        bytes: usize,
    },
    /// Writes at most [`Capabilities::inline_write_limit`](crate::Capabilities::inline_write_limit) bytes to memory of
    /// any kind, without waiting for earlier work. `data` has been read when `submit` returns, wherever it lies.
    Write {
        /// The destination.
        to: Place,
        /// What to write.
        data: &'a [u8],
    },
    /// Repeats the low `width` bytes of `pattern` over memory of any kind.
    Fill {
        /// The destination, aligned to `width`.
        to: Place,
        /// The value.
        pattern: u32,
        /// 1, 2 or 4.
        width: u8,
        /// How many values.
        count: usize,
    },
    /// Freezes the buffers in a range: a later write to one is a fault, until it is
    /// [decommitted](crate::Pages::decommit). On a device that cannot check this, it is `Nothing`.
    Protect {
        /// The first byte.
        address: u64,
        /// How many.
        bytes: usize,
    },
    /// Notes the device's time.
    Timestamp(TimerId),
    /// Like `Timestamp`, for the start of the next command. The back end sees to it that this does not hold that up.
    StartTimestamp(TimerId),
    /// Runs a graph. Runs of one graph never overlap.
    Graph(GraphId),
    /// Runs a function that [`Calls`](crate::Calls) has prepared. Its number ends with the work that the function queued.
    Call(CallId),
}

/// A [`Launch`] that owns its data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnedLaunch {
    kernel: KernelId,
    geometry: Geometry,
    arguments: Vec<u8>,
    parameters: Vec<Parameter>,
    uses: Vec<DeclaredUse>,
}

impl OwnedLaunch {
    /// Becomes a copy of `launch`, reusing its own storage.
    pub fn assign(&mut self, launch: &Launch<'_>) {
        self.kernel = launch.kernel;
        self.geometry = launch.geometry;
        launch.arguments.clone_into(&mut self.arguments);
        launch.parameters.clone_into(&mut self.parameters);
        launch.uses.clone_into(&mut self.uses);
    }

    /// The borrowed form.
    pub fn as_launch(&self) -> Launch<'_> {
        Launch {
            kernel: self.kernel,
            geometry: self.geometry,
            arguments: &self.arguments,
            parameters: &self.parameters,
            uses: &self.uses,
        }
    }
}

/// A [`Command`] that owns its data, to be queued or replayed.
#[derive(Clone, Debug)]
pub struct OwnedCommand(Owned);

#[derive(Clone, Debug)]
enum Owned {
    Launch(OwnedLaunch),
    Write(Place, Box<[u8]>),
    Plain(Command<'static>),
}

impl OwnedCommand {
    /// The borrowed form.
    pub fn as_command(&self) -> Command<'_> {
        match &self.0 {
            Owned::Launch(launch) => Command::Launch(launch.as_launch()),
            Owned::Write(to, data) => Command::Write { to: *to, data },
            Owned::Plain(command) => *command,
        }
    }
}

impl From<&Command<'_>> for OwnedCommand {
    fn from(command: &Command<'_>) -> Self {
        Self(match *command {
            Command::Launch(launch) => {
                let mut owned = OwnedLaunch::default();
                owned.assign(&launch);
                Owned::Launch(owned)
            }
            Command::Write { to, data } => Owned::Write(to, data.into()),
            Command::Nothing => Owned::Plain(Command::Nothing),
            Command::Copy { to, from, bytes } => Owned::Plain(Command::Copy { to, from, bytes }),
            Command::Fill { to, pattern, width, count } => Owned::Plain(Command::Fill { to, pattern, width, count }),
            Command::Protect { address, bytes } => Owned::Plain(Command::Protect { address, bytes }),
            Command::Timestamp(timer) => Owned::Plain(Command::Timestamp(timer)),
            Command::StartTimestamp(timer) => Owned::Plain(Command::StartTimestamp(timer)),
            Command::Call(call) => Owned::Plain(Command::Call(call)),
            Command::Graph(graph) => Owned::Plain(Command::Graph(graph)),
        })
    }
}
