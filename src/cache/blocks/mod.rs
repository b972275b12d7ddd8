//! Bytes in memory, addressed by version.

pub mod block;
pub mod map;
pub mod pending;
