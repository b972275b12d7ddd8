//! The S3 protocol, with no I/O: what a request means, and how answers are spelled.

mod body;
mod caller;
mod conditions;
pub mod copy;
mod error;
mod head;
mod headers;
mod listing;
pub mod minio;
mod name;
mod operation;
pub mod page;
pub mod payload;
mod query;
mod range;
mod request;
pub mod sigv4;
mod stall;
pub mod stripe;
pub mod xml;

pub use body::{Body, holding};
pub use caller::{Caller, Identity};
pub use conditions::{Conditions, Verdict};
pub use copy::CopySource;
pub use error::{Error, is_about_a_missing_bucket, is_outage};
pub use head::{CONTENT_HEADERS, Head, Version, is_in_archive_class, is_under_kms, may_store};
pub use headers::HeaderKind;
pub use listing::{Listed, Listing};
pub use name::{Name, climbs, decode_listed, encode_component, encode_path};
pub use operation::Operation;
pub use query::Query;
pub use range::{ByteRange, ContentRange};
pub use request::{Payload, Request};
pub use stall::StallTimer;

pub type Response = http::Response<Body>;

/// A header's value, if it is there and is visible ASCII.
pub fn header(headers: &http::HeaderMap, name: impl http::header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Property tests replay the same cases on every run.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
