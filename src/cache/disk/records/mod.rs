//! Records: values that are read whole, by the million. foyer stores them, in a ring of regions that it evicts oldest
//! first.
//!
//! foyer's own log of deletions overwrites itself after a restart, so a removal is stored as an empty value. In a ring,
//! that outlives every older value of its key.

mod admission;
mod pending;
mod regions;
mod ring;
mod share;

pub use admission::Admission;
pub use pending::{Change, Lookup, Records};
pub use regions::Regions;
pub use ring::{Ring, cost};
pub use share::{Share, Space};
