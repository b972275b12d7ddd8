//! Nearside's settings, checked and typed.
//!
//! `sources` merges the file, the variables and the flags into one `table` of texts; `read`, `upstreams` and `auth`
//! turn that into the types of `settings`.

mod auth;
mod cgroup;
mod read;
mod settings;
mod sources;
mod table;
#[cfg(test)]
mod tests;
mod upstreams;
mod values;

pub use settings::*;
pub use sources::{Flag, Sources};
