//! Whatever talks to the upstream.

pub mod fill;
pub mod lookup;
pub mod name_ref;
pub mod origin;
pub mod probe;
pub mod reader;
