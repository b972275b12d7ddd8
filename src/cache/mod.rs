//! The cache.

mod address;
mod disk;
mod estimate;
mod policy;
