//! What is known of file formats. The fuzzer includes this folder by its path, so it imports nothing else from the crate.
//!
//! Footers and tables' logs are parsed to learn what to fetch next, and for nothing else. So a parser's mistake can
//! waste a fetch, but cannot change an answer. Anyone may have written the files, so each parser is bounded in time and
//! memory.

pub mod footer;
pub mod hdf5;
mod kind;
pub mod lance;
pub mod layout;
pub mod log;
pub mod parquet;
mod thrift;
pub mod tiff;

pub use kind::Format;
