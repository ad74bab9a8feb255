//! Arrays on the host: their types, their files and their summaries.

mod element;
mod header;
pub mod npy;
pub mod results;
pub mod summary;

pub use element::{Element, Number};

/// What an array holds, and its extent along each axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub element: Element,
    pub shape: Vec<usize>,
}

impl Layout {
    /// NumPy's limit.
    pub const MAX_AXES: usize = 64;

    /// `None` if no memory could hold it.
    pub fn bytes(&self) -> Option<usize> {
        // An empty axis does not excuse an absurd one, which NumPy could not read back.
        let mut extents = self.shape.iter().filter(|&&extent| extent > 0);
        let bytes = extents.try_fold(self.element.size(), |bytes, &extent| bytes.checked_mul(extent))?;
        (bytes <= isize::MAX as usize).then_some(if self.shape.contains(&0) { 0 } else { bytes })
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let extents: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        write!(f, "{}[{}]", self.element.name(), extents.join("x"))
    }
}
