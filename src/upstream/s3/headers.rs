//! Which headers cross the proxy.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue};

const AGENT: HeaderValue = HeaderValue::from_static(concat!("nearside/", env!("CARGO_PKG_VERSION")));

/// The client's signature and framing, which are made anew, and its wish for a trailer on the answer.
#[rustfmt::skip]
const CLIENTS_OWN: &[&str] = &[
    "content-length", "x-amz-content-sha256", "x-amz-date", "x-amz-decoded-content-length", "x-amz-region-set",
    "x-amz-s3session-token", "x-amz-security-token", "x-amz-te", "x-amz-trailer",
];

#[rustfmt::skip]
const HOP_BY_HOP: &[&str] = &[
    "alt-svc", "connection", "keep-alive", "proxy-authenticate", "proxy-connection", "trailer", "transfer-encoding",
    "upgrade",
];

pub fn to_forward(incoming: &HeaderMap) -> HeaderMap {
    let mut outgoing = HeaderMap::with_capacity(16);
    for (name, value) in incoming.iter().filter(|(name, _)| is_forwarded(name.as_str())) {
        outgoing.append(name, value.clone());
    }
    outgoing.insert(USER_AGENT, AGENT);
    outgoing
}

fn is_forwarded(name: &str) -> bool {
    let is_allowed = matches!(name, "cache-control" | "expires" | "origin" | "range")
        || ["content-", "if-", "x-amz-"]
            .iter()
            .any(|family| name.starts_with(family));
    is_allowed && !CLIENTS_OWN.contains(&name)
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        // It was the chunks that counted.
        headers.remove(CONTENT_LENGTH);
    }
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> = listed
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in listed.iter().map(HeaderName::as_str).chain(HOP_BY_HOP.iter().copied()) {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &[(&'static str, &str)]) -> HeaderMap {
        lines
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()))
            .collect()
    }

    #[test]
    fn only_what_describes_the_request_is_forwarded() {
        let kept = [
            "content-md5",
            "if-match",
            "range",
            "x-amz-meta-a",
            "x-amz-request-payer",
        ];
        let dropped = [
            "authorization",
            "accept-encoding",
            "cookie",
            "expect",
            "x-amz-security-token",
            "x-minio-force",
        ];
        let forwarded = to_forward(&headers(
            &kept.iter().chain(&dropped).map(|name| (*name, "1")).collect::<Vec<_>>(),
        ));
        assert!(kept.iter().all(|name| forwarded.contains_key(*name)));
        assert!(!dropped.iter().any(|name| forwarded.contains_key(*name)));
    }

    #[test]
    fn an_answer_loses_what_its_connection_header_lists() {
        let mut reply = headers(&[
            ("connection", "close, X-Hop"),
            ("x-hop", "1"),
            ("keep-alive", "5"),
            ("etag", "a"),
        ]);
        strip_hop_by_hop(&mut reply);
        assert_eq!(reply, headers(&[("etag", "a")]));
    }
}
