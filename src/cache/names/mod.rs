//! Which version a name has: the only part of the cache that can go stale.

pub mod catalog;
pub mod rules;
pub mod state;
