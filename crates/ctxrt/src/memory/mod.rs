//! Buffers, the record of who uses them, and the cache that they come from.

mod arena;
mod buffer;
mod guard;
mod heap;
mod heap_ranges;
mod region;
mod slice;
mod tracker;

pub use arena::{Arena, Limits, MemoryUsage};
pub use buffer::Buffer;
pub(crate) use buffer::byte_size;
pub use guard::{ReadGuard, WriteGuard};
pub use region::{Region, Use, View};
pub use slice::{Slice, SliceMut, Unordered};
pub use tracker::{Admission, Claim, Mode};
