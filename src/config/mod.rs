//! Nearside's settings, checked and typed.
//!
//! `sources` lays the variables and flags over the `file`. serde reads the result into `sections`, each key through
//! its parser in `values`. What is left by hand are the checks across keys, which yield the types of `settings`.

mod auth;
mod cgroup;
mod field;
mod file;
mod origins;
mod sections;
mod settings;
mod shared_cache;
mod sources;
#[cfg(test)]
mod tests;
mod upstreams;
mod values;

pub use settings::*;
pub use sources::{Flag, Sources};
pub use values::{Access, FOREVER, LogFormat, OtherKeys, Store, Trace};
