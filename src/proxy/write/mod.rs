//! Writes. `steps.rs` has the life of one.

mod copy;
mod steps;
mod through;
