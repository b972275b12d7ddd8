//! What one proxy adds to a GET when it asks a shared cache, and the ways in which the cache may turn it down.

use http::{HeaderName, StatusCode};

use super::Error;

/// Names the object and the stripe that the GET's range lies in, for a load balancer to hash.
pub const STRIPE: HeaderName = HeaderName::from_static("x-nearside-stripe");
/// The request left its sender over TLS. A load balancer may hide that from the receiver.
pub const OVER_TLS: HeaderName = HeaderName::from_static("x-nearside-tls");

/// Between two runs, a GET of `/` with this parameter purges the prefix that is its value.
pub const PURGE: &str = "x-nearside-purge";

const OWN: &str = "OwnStripe";
const BAD_RANGE: &str = "InvalidStripe";

/// The request has come back to its sender, which therefore is the one to fetch this stripe from the store.
pub fn own() -> Error {
    Error::new(
        StatusCode::CONFLICT,
        OWN,
        "This stripe belongs to the proxy that asked.",
    )
}

pub fn is_own(error: &Error) -> bool {
    error.code == OWN
}

pub fn bad_range() -> Error {
    let rule = "With X-Nearside-Stripe, the Range must be bytes=FIRST-LAST, within one aligned 8 MiB.";
    Error::bad_request(BAD_RANGE, rule)
}

pub fn is_bad_range(error: &Error) -> bool {
    error.code == BAD_RANGE
}

/// The cache works, but does not supply this object.
pub fn declined(why: &str) -> Error {
    let message = format!("This cache does not supply the object: {why}.");
    Error::new(StatusCode::CONFLICT, "NotShared", message)
}
