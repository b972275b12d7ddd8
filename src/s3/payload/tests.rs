use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use http_body_util::BodyExt;
use proptest::prelude::*;

use super::*;
use crate::s3::sigv4::signer::{Signer, head};
use crate::s3::sigv4::{Claim, Secret};

const DATA: &str = "123456789";
/// Of `DATA`, whose CRCs are each algorithm's published check value.
const CHECKSUMS: [(&str, &str); 6] = [
    ("x-amz-checksum-crc32", "y/Q5Jg=="),
    ("x-amz-checksum-crc32c", "4waSgw=="),
    ("x-amz-checksum-crc64nvme", "rosUhgp5mIg="),
    ("x-amz-checksum-sha1", "98O8HYCOBHMq32eZZczDTKeuNEE="),
    ("x-amz-checksum-sha256", "FeKw08M4keuw8e9gnsQZQgwg4yDOlMZfvIwzEkSOsiU="),
    ("content-md5", "JfnnlDI7RTiF9RgfG2JNCw=="),
];
const CHUNKED: &str = "PUT /b/k\nx-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER";

#[derive(Debug, Default)]
struct Received {
    headers: HeaderMap,
    data: Vec<u8>,
    trailers: HeaderMap,
    /// The error's code, if there was one.
    code: String,
}

/// Decodes `wire`, which arrives `step` bytes at a time.
fn receive_in_steps(mut head: Parts, wire: &str, step: usize) -> Received {
    head.headers
        .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    let claim = Claim::of(&head, None, SystemTime::now()).unwrap();
    let signatures = claim.and_then(|claim| Secret::new("secret".into()).verify(&head, &claim).unwrap());
    let mut request = Request::parse(head, None).unwrap();
    let pieces = Vec::from_iter(
        wire.as_bytes()
            .chunks(step)
            .map(|piece| Ok(Bytes::copy_from_slice(piece))),
    );
    let mut received = Received::default();
    let result = Payload::decode(
        &mut request,
        Body::from_stream(futures_util::stream::iter(pieces)),
        signatures,
    )
    .and_then(|mut payload| {
        while let Some(frame) = payload.body.frame().now_or_never().unwrap() {
            match frame?.into_data() {
                Ok(piece) => received.data.extend(piece),
                Err(frame) => received.trailers = frame.into_trailers().unwrap(),
            }
        }
        Ok(())
    });
    Received {
        headers: request.headers,
        code: result.err().map(|error| error.code.into()).unwrap_or_default(),
        ..received
    }
}

fn receive(text: &str, wire: &str) -> Received {
    receive_in_steps(head(text), wire, 4)
}

proptest! {
    #![proptest_config(crate::s3::seeded())]
    #[test]
    fn signed_chunks_decode_however_they_arrive(
        chunks in prop::collection::vec("[a0;\r\n]{1,40}", 0..5),
        step in 1..200usize,
    ) {
        let signer = Signer { payload: "STREAMING-AWS4-HMAC-SHA256-PAYLOAD", ..Signer::new("id") };
        let head = signer.sign(&format!("PUT /b/k\nx-amz-decoded-content-length: {}", chunks.concat().len()));
        let wire = signer.sign_chunks(&head, &Vec::from_iter(chunks.iter().map(String::as_str)), None);
        let received = receive_in_steps(head, &wire, step);
        prop_assert_eq!((received.code.as_str(), received.data), ("", chunks.concat().into_bytes()));
    }
}

#[test]
fn no_byte_of_a_signed_body_can_change_or_be_cut_off() {
    let signer = Signer {
        payload: "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER",
        ..Signer::new("id")
    };
    // An algorithm that we cannot verify, so that the signatures alone must notice.
    let head = signer.sign("PUT /b/k\nx-amz-decoded-content-length: 9\nx-amz-trailer: x-amz-checksum-new");
    let wire = signer.sign_chunks(&head, &["1234", "56789"], Some(("x-amz-checksum-new", "AAAA")));
    let whole = receive_in_steps(head.clone(), &wire, 1000);
    assert_eq!((whole.code.as_str(), whole.data.as_slice()), ("", DATA.as_bytes()));
    assert_eq!(whole.trailers["x-amz-checksum-new"], "AAAA");
    for at in 0..wire.trim_end().len() {
        for changed in [format!("{}!{}", &wire[..at], &wire[at + 1..]), wire[..at].to_owned()] {
            let received = receive_in_steps(head.clone(), &changed, 1000);
            assert!(
                !received.code.is_empty() && received.data.len() < DATA.len(),
                "{changed:?}"
            );
        }
    }
}

#[test]
fn each_checksum_is_verified_before_the_last_bytes_pass() {
    for (name, value) in CHECKSUMS {
        let in_header = |data| receive(&format!("PUT /b/k\n{name}: {value}"), data);
        assert_eq!(in_header(DATA).data, DATA.as_bytes(), "{name}");
        let wrong = in_header("123456780");
        assert_eq!(
            (wrong.code.as_str(), wrong.data.as_slice()),
            ("BadDigest", &b"12345678"[..])
        );
    }
    for (name, value) in &CHECKSUMS[..5] {
        let text = format!("{CHUNKED}\nx-amz-decoded-content-length: 9\nx-amz-trailer: {name}");
        let in_trailer = |data| receive(&text, &format!("9\r\n{data}\r\n0\r\n{name}:{value}\r\n\r\n"));
        assert_eq!(in_trailer(DATA).trailers[*name], value);
        let wrong = in_trailer("123456780");
        assert!(wrong.code == "BadDigest" && wrong.data.len() < DATA.len(), "{name}");
    }
    let hashed = "PUT /b/k\nx-amz-content-sha256: 15E2B0D3C33891EBB0F1EF609EC419420C20E320CE94C65FBC8C3312448EB225";
    assert_eq!(
        [receive(hashed, DATA).code, receive(hashed, "").code],
        ["", "XAmzContentSHA256Mismatch"]
    );
}

#[test]
fn a_checksum_of_the_object_is_not_held_against_the_body() {
    for line in [
        "POST /b/k?uploadId=1",
        "POST /b/k?uploads",
        "PUT /b/k\nx-amz-copy-source: b/a",
    ] {
        assert_eq!(
            receive(&format!("{line}\nx-amz-checksum-crc32: AAAAAA==-2"), DATA).code,
            ""
        );
    }
    assert_eq!(
        receive("POST /b?delete\nx-amz-checksum-crc32: AAAAAA==", DATA).code,
        "BadDigest"
    );
}

#[test]
fn the_framing_leaves_the_headers() {
    let text = "PUT /b/k\ncontent-encoding: aws-chunked, gzip\ncontent-length: 99\nx-amz-decoded-content-length: 9\n\
                x-amz-trailer: x-amz-checksum-crc32";
    // With the line ends that minio-go sends.
    let trailer = "x-amz-checksum-crc32:y/Q5Jg==\n\r\nx-amz-trailer-signature:0\r\n\r\n";
    let received = receive(
        text,
        &format!("9;chunk-signature=0\r\n{DATA}\r\n0;chunk-signature=0\r\n{trailer}"),
    );
    assert_eq!(
        (received.code.as_str(), received.data.as_slice()),
        ("", DATA.as_bytes())
    );
    let expected = head("PUT /\ncontent-encoding: gzip\ncontent-length: 9\ntransfer-encoding: chunked");
    assert_eq!(received.headers, expected.headers);
}

#[test]
fn bad_bodies_get_s3s_codes() {
    let crc = "x-amz-trailer: x-amz-checksum-crc32";
    for (header, wire, code) in [
        (
            "x-amz-decoded-content-length: 2",
            "1\r\na\r\n0\r\n\r\n",
            "IncompleteBody",
        ),
        (
            "x-amz-decoded-content-length: 1",
            "1\r\na\r\n1\r\nb\r\n0\r\n\r\n",
            "IncompleteBody",
        ),
        ("x-amz-decoded-content-length: -1", "", "InvalidArgument"),
        ("", "1\r\na\r\n", "IncompleteBody"),
        ("", "1\r\nab\r\n0\r\n\r\n", "InvalidRequest"),
        ("", "ffffffffffffffffff\r\n", "InvalidRequest"),
        ("", &format!("1;{}", "x".repeat(4100)), "InvalidRequest"),
        ("", "0\r\nx-amz-acl:public-read\r\n\r\n", "MalformedTrailerError"),
        ("", &format!("0{}", "\r\n".repeat(20)), "MalformedTrailerError"),
        (crc, "0\r\n\r\n", "MalformedTrailerError"),
        (crc, "0\r\nx-amz-checksum-crc32:AA\r\n\r\n", "InvalidRequest"),
        ("x-amz-trailer: x-amz-acl", "", "InvalidRequest"),
        ("content-md5: AAAA", "", "InvalidDigest"),
    ] {
        assert_eq!(
            receive(&format!("{CHUNKED}\n{header}"), wire).code,
            code,
            "{header} {wire:.40?}"
        );
    }
    assert_eq!(
        receive("PUT /b/k\nx-amz-content-sha256: other", "").code,
        "InvalidArgument"
    );
    let mut unframed = Request::parse(head("PUT /b/k"), None).unwrap();
    assert_eq!(
        Payload::decode(&mut unframed, Body::Empty, None).unwrap_err().status,
        411
    );
}
