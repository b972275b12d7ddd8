//! What is known of file formats.

pub mod footer;
mod kind;
mod thrift;

pub use kind::Format;
