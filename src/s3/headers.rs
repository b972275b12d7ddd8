//! What the proxy does with each header of a request. One that could change what a store does is never dropped.

/// An S3 store gets all but the `Dropped` ones. The cache and the other stores cannot honour `StoreSpecific` ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderKind {
    /// Part of the S3 API: forwarded and signed.
    Standard,
    /// Forwarded outside the signature, since proxies on the way may rewrite it.
    Unsigned,
    /// One store's own condition or read option, which affects only the names in the request. Forwarded and signed.
    StoreSpecific,
    /// Any other extension. It might grant access, or write a name that no key's `paths` and no fence cover, so the
    /// request is refused with 501.
    Unsupported,
    /// Cannot change what a store does.
    Dropped,
}

/// What follows `x-amz-` in the client's own signature and framing, which are made anew. `te` asks for an optional
/// trailer on the answer.
const REPLACED: [&str; 8] = [
    "content-sha256",
    "date",
    "decoded-content-length",
    "region-set",
    "s3session-token",
    "security-token",
    "te",
    "trailer",
];

/// The starts of the names of store-specific headers.
const STORE_SPECIFIC: [&str; 14] = [
    "cf-copy-destination-if-",
    "consistency-control",
    "x-amz-copy-source-if-generation-",
    "x-amz-copy-source-if-metageneration-",
    "x-amz-if-generation-",
    "x-amz-if-metageneration-",
    "x-cos-forbid-overwrite",
    "x-goog-copy-source-if-",
    "x-goog-if-",
    "x-goog-user-project",
    "x-oss-forbid-overwrite",
    "x-tigris-cas",
    "x-tigris-consistent",
    "x-tigris-snapshot-version",
];

/// How the makers of stores start their own headers. Cloudflare's CDN adds other `cf-` headers to every request.
#[rustfmt::skip]
const VENDORS: [&str; 27] = [
    "cf-copy-", "cf-create-", "cf-r2-", "ibm-", "opc-", "rgwx-", "x-bce-", "x-bz-", "x-cos-", "x-emc-", "x-gmt-",
    "x-goog-", "x-hcp-", "x-ibm-", "x-kss-", "x-minio-", "x-ms-", "x-ntap-", "x-obs-", "x-oss-", "x-qiniu-", "x-rgw-",
    "x-scal-", "x-seaweedfs-", "x-tigris-", "x-tos-", "x-wasabi-",
];

/// Telemetry, and what the vendors' load balancers say about a caller.
const INFORMATIONAL: [&str; 7] = [
    "x-goog-api-client",
    "x-goog-authenticated-user-",
    "x-goog-iap-",
    "x-ms-client-",
    "x-ms-proxy",
    "x-ms-token-",
    "opc-request-id",
];

impl HeaderKind {
    /// `name` is in lower case.
    pub fn of(name: &str) -> Self {
        match name {
            "cache-control" | "expires" | "origin" | "range" => return Self::Standard,
            "access-control-request-headers" | "access-control-request-method" => return Self::Standard,
            "accept-encoding" | "pragma" | "referer" => return Self::Unsigned,
            "x-nearside-stripe" | "x-nearside-tls" => return Self::Unsigned,
            // These describe the client's connection, signature or software. `accept` selects nothing in S3's API.
            "accept" | "authorization" | "connection" | "content-length" | "host" | "user-agent" => {
                return Self::Dropped;
            }
            "amz-sdk-invocation-id" | "amz-sdk-request" => return Self::Dropped,
            _ => {}
        }
        let starts_with_any = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        if name.strip_prefix("x-amz-").is_some_and(|rest| REPLACED.contains(&rest)) {
            Self::Dropped
        } else if starts_with_any(&STORE_SPECIFIC) {
            Self::StoreSpecific
        } else if starts_with_any(&["content-", "if-", "x-amz-"]) {
            Self::Standard
        } else if starts_with_any(&VENDORS) && !starts_with_any(&INFORMATIONAL) || sounds_binding(name) {
            Self::Unsupported
        } else {
            // Cookies, tracing, `x-forwarded-*` and hop-by-hop headers.
            Self::Dropped
        }
    }
}

/// For stores that are not listed: the name reads as a condition, or as another method.
fn sounds_binding(name: &str) -> bool {
    ["-if-", "overwrite", "method-override"]
        .iter()
        .any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::HeaderKind::{self, *};

    #[test]
    fn a_header_that_could_change_what_a_store_does_is_not_dropped() {
        let cases = [
            (
                Standard,
                "content-md5 if-none-match range x-amz-meta-a x-amz-request-payer",
            ),
            (Standard, "x-amz-copy-source-if-match x-amz-meta-overwrite"),
            (Unsigned, "accept-encoding referer"),
            (
                StoreSpecific,
                "cf-copy-destination-if-none-match x-oss-forbid-overwrite",
            ),
            (StoreSpecific, "x-goog-if-generation-match x-amz-if-generation-match"),
            (StoreSpecific, "x-tigris-snapshot-version x-cos-forbid-overwrite"),
            (
                Unsupported,
                "x-goog-acl x-tigris-rename x-minio-force-delete x-oss-meta-a",
            ),
            (
                Unsupported,
                "cf-create-bucket-if-missing x-new-if-absent x-new-no-overwrite",
            ),
            (
                Dropped,
                "authorization cookie expect content-length x-amz-security-token",
            ),
            (
                Dropped,
                "cf-ray traceparent x-forwarded-for x-goog-api-client x-amzn-trace-id",
            ),
        ];
        for (kind, names) in cases {
            for name in names.split(' ') {
                assert_eq!(HeaderKind::of(name), kind, "{name}");
            }
        }
    }
}
