//! Azure Blob Storage's REST API, with a flat or a hierarchical namespace.

mod api;
mod blocks;
mod listing;
mod provider;
mod shared_key;

pub use api::Azure;
