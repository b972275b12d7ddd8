//! What every other part of the cache builds on.

pub mod address;
pub mod budget;
pub mod buffers;
pub mod span;
pub mod time;
