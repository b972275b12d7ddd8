//! Which headers cross the proxy.

use http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::s3::{HeaderKind, Operation};

const AGENT: HeaderValue = HeaderValue::from_static(concat!("nearside/", env!("CARGO_PKG_VERSION")));

#[rustfmt::skip]
const HOP_BY_HOP: &[&str] = &[
    "alt-svc", "connection", "keep-alive", "proxy-authenticate", "proxy-connection", "trailer", "transfer-encoding",
    "upgrade",
];

/// Those that the signature covers.
pub fn signed(incoming: &HeaderMap) -> HeaderMap {
    let mut outgoing = HeaderMap::with_capacity(16);
    for (name, value) in incoming {
        if matches!(
            HeaderKind::of(name.as_str()),
            HeaderKind::Standard | HeaderKind::StoreSpecific
        ) {
            outgoing.append(name, value.clone());
        }
    }
    outgoing.insert(USER_AGENT, AGENT);
    outgoing
}

pub fn add_unsigned(operation: Operation, incoming: &HeaderMap, outgoing: &mut HeaderMap) {
    // The proxy reads the XML of other answers, so those must not come compressed.
    let reads_object = matches!(operation, Operation::GetObject | Operation::HeadObject);
    for (name, value) in incoming {
        if HeaderKind::of(name.as_str()) == HeaderKind::Unsigned && (reads_object || name != ACCEPT_ENCODING) {
            outgoing.append(name, value.clone());
        }
    }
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
    fn only_an_object_may_come_compressed() {
        let incoming = headers(&[("accept-encoding", "gzip"), ("cookie", "a")]);
        for (operation, count) in [(Operation::GetObject, 1), (Operation::ListObjectsV2, 0)] {
            let mut outgoing = HeaderMap::new();
            add_unsigned(operation, &incoming, &mut outgoing);
            assert_eq!(outgoing.len(), count);
        }
        assert!(!signed(&incoming).contains_key(ACCEPT_ENCODING));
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
