//! The cache.

mod policy;
