//! Where bytes are kept, and who gets memory.

pub mod admission;
pub mod copy;
pub mod disk_tier;
pub mod hybrid;
pub mod memory;
mod spill;
pub mod staged;
