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
mod request_head;
mod s3;
mod via;

pub use backoff::backoff;
pub use connect::connect;
pub use health::{Health, HealthStatus};
pub use interface::{Failure, Upstream};
pub use layers::with_layers;
pub use s3::{configured_endpoint, is_same_endpoint, profiles_by_store, shed_endpoint_variable};
pub use via::is_own_request;
