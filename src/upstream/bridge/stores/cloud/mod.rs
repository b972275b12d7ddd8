//! `gs://` and `az://`, over their HTTP APIs.
//!
//! object_store finds the credentials. The requests are made here, because its own cannot name a `folder/` marker,
//! stream a body, or put a condition on a delete or on a large upload.

mod azure;
mod client;
mod credentials;
mod gcs;
mod headers;
mod provider;
mod store;

pub use azure::Azure;
pub use gcs::Gcs;
pub use store::Cloud;
