//! The `X-Cache` header.

use http::{HeaderName, HeaderValue};

use crate::s3::Response;

const X_CACHE: HeaderName = HeaderName::from_static("x-cache");

/// How the cache took part in an object read: the value of `X-Cache`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Hit,
    Revalidated,
    Partial,
    Miss,
    Stale,
    Bypass,
}

impl Outcome {
    pub fn label(self, response: &mut Response) {
        let value = match self {
            Self::Hit => const { HeaderValue::from_static("HIT") },
            Self::Revalidated => const { HeaderValue::from_static("REVALIDATED") },
            Self::Partial => const { HeaderValue::from_static("PARTIAL") },
            Self::Miss => const { HeaderValue::from_static("MISS") },
            Self::Stale => const { HeaderValue::from_static("STALE") },
            Self::Bypass => const { HeaderValue::from_static("BYPASS") },
        };
        response.headers_mut().insert(X_CACHE, value);
    }
}
