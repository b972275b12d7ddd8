//! Where the objects live. Every store, and every layer in front of one, answers S3 requests through one trait.

mod backoff;
pub mod bridge;
#[cfg(test)]
pub mod conformance;
mod connect;
mod health;
mod http;
mod interface;
pub mod keepalive;
mod layers;
pub mod progress;
mod request_head;
mod s3;
mod via;

pub use connect::{connect, connect_shared_cache, connect_with};
pub use health::{Health, HealthStatus};
pub use interface::{Failure, Upstream};
pub use layers::{PROBE, with_layers};
pub use s3::shed_endpoint_variable;
pub use via::is_own_request;

/// AWS's variables, shared files and credential chain, for those who must know the keys that clients have.
pub mod aws {
    pub use super::s3::{
        Keys, Renewing, SharedFiles, credentials, find_keys, is_lack_of_credentials, load_files, variable,
    };
}
