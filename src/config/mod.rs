//! Nearside's settings, checked and typed.

mod settings;

pub use settings::*;
