//! A body decodes the same however the network splits it, and one that fails never yields its declared length.
#![no_main]

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use nearside_fuzz::s3::{Body, Payload, Request};
use nearside_fuzz::{head, split};

/// The data, and the trailers if all verified.
fn decode(headers: &[u8], wire: &[u8], step: usize) -> Option<(Vec<u8>, Option<http::HeaderMap>)> {
    let head = head(&[b"PUT /b/k\ntransfer-encoding:chunked\n", headers].concat())?;
    let mut request = Request::parse(head, None).ok()?;
    let pieces: Vec<_> = wire
        .chunks(step)
        .map(|piece| Ok(Bytes::copy_from_slice(piece)))
        .collect();
    let mut payload = Payload::decode(
        &mut request,
        Body::from_stream(futures_util::stream::iter(pieces)),
        None,
    )
    .ok()?;
    let (mut data, mut trailers) = (Vec::new(), http::HeaderMap::new());
    while let Some(frame) = payload.body.frame().now_or_never().unwrap() {
        let Ok(frame) = frame else {
            assert!(data.is_empty() || payload.length.is_none_or(|length| (data.len() as u64) < length));
            return Some((Vec::new(), None));
        };
        match frame.into_data() {
            Ok(piece) => data.extend(piece),
            Err(frame) => trailers = frame.into_trailers().unwrap(),
        }
    }
    assert!(payload.length.is_none_or(|length| data.len() as u64 == length));
    assert_eq!(trailers.keys().next(), payload.trailer.as_ref());
    Some((data, Some(trailers)))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((headers, wire)) = split(input, b'|') else {
        return;
    };
    assert_eq!(
        decode(headers, wire, usize::MAX),
        decode(headers, wire, 1 + input.len() % 7)
    );
});
