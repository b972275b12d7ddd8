//! Google Cloud Storage's XML API.

mod api;
mod listing;
mod parts;
mod provider;
mod tokens;

pub use api::Gcs;
