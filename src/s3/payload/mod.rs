//! A request's body in each form that SDKs send, decoded and verified as it streams.

mod checksum;
mod chunked;
#[cfg(test)]
mod tests;
mod verified;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::Body as _;

use self::checksum::Checks;
pub use self::checksum::{Hasher, is_verified};
use self::chunked::Decoder;
use self::verified::Verified;
use super::sigv4::{CONTENT_SHA256, ChunkSignatures, UNSIGNED};
use super::{Body, Error, Payload, Request, header};

const DECODED_LENGTH: &str = "x-amz-decoded-content-length";
const FRAMING: &[u8] = b"aws-chunked";
const TRAILER: &str = "x-amz-trailer";

impl Payload {
    /// Takes the framing out of `request`'s headers and of `wire`, its body as sent. Reads nothing yet.
    /// Without `signatures`, those on the chunks are ignored.
    pub fn decode(request: &mut Request, wire: Body, signatures: Option<Box<ChunkSignatures>>) -> Result<Self, Error> {
        let headers = &mut request.headers;
        let (is_chunked, sha256) = form_of(headers)?;
        let trailer = take_trailer_name(headers, is_chunked)?;
        let decoded_length = headers.remove(DECODED_LENGTH);
        let is_framed = headers.contains_key(CONTENT_LENGTH) || headers.contains_key(TRANSFER_ENCODING);
        if request.operation.uploads_data() && !is_framed {
            let message = "An upload needs a Content-Length header.";
            return Err(Error::new(StatusCode::LENGTH_REQUIRED, "MissingContentLength", message));
        }
        let mut length = wire.size_hint().exact();
        if is_chunked {
            length = decoded_length.as_ref().map(parse_length).transpose()?;
            set_framing(headers, false);
            headers.remove(CONTENT_LENGTH);
            headers.extend(length.map(|length| (CONTENT_LENGTH, length.into())));
        }
        let checks = Checks::new(request.operation, headers, sha256.as_ref(), trailer.as_ref())?;
        let decoder = is_chunked.then(|| Decoder::new(trailer.clone(), signatures));
        Ok(Self {
            body: Body::new(Verified::new(wire, decoder, checks, length)),
            length,
            sha256,
            trailer,
        })
    }
}

/// Whether the body is aws-chunked, and the hash that it must have.
fn form_of(headers: &HeaderMap) -> Result<(bool, Option<HeaderValue>), Error> {
    match headers
        .get(&CONTENT_SHA256)
        .map_or(UNSIGNED, |value| value.to_str().unwrap_or_default())
    {
        // A client that does not sign has only these headers to announce its framing with.
        UNSIGNED => {
            let is_described = headers.contains_key(DECODED_LENGTH) || headers.contains_key(TRAILER);
            Ok((is_described && names_framing(headers), None))
        }
        "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
        | "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
        | "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"
        | "STREAMING-AWS4-ECDSA-P256-SHA256-PAYLOAD"
        | "STREAMING-AWS4-ECDSA-P256-SHA256-PAYLOAD-TRAILER" => Ok((true, None)),
        hash if hash.len() == 64 && hash.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
            Ok((false, hash.to_ascii_lowercase().try_into().ok()))
        }
        _ => Err(Error::invalid_argument(
            "x-amz-content-sha256 must be a hash, UNSIGNED-PAYLOAD or a STREAMING- form.",
        )),
    }
}

fn take_trailer_name(headers: &mut HeaderMap, is_chunked: bool) -> Result<Option<HeaderName>, Error> {
    let count = headers.get_all(TRAILER).iter().count();
    if count == 0 {
        return Ok(None);
    }
    let name = header(headers, TRAILER).and_then(|name| HeaderName::try_from(name).ok());
    headers.remove(TRAILER);
    name.filter(|name| is_chunked && count == 1 && name.as_str().starts_with("x-amz-checksum-"))
        .map(Some)
        .ok_or_else(|| {
            Error::bad_request(
                "InvalidRequest",
                "x-amz-trailer names one x-amz-checksum-* of an aws-chunked body.",
            )
        })
}

fn parse_length(value: &HeaderValue) -> Result<u64, Error> {
    let digits = value
        .to_str()
        .ok()
        .filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    let length = digits.and_then(|text| text.parse::<i64>().ok()).map(i64::unsigned_abs);
    length.ok_or_else(|| Error::invalid_argument("x-amz-decoded-content-length is not a length."))
}

fn encodings(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(CONTENT_ENCODING)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
}

fn is_aws_chunked(encoding: &[u8]) -> bool {
    encoding.trim_ascii().eq_ignore_ascii_case(FRAMING)
}

pub fn names_framing(headers: &HeaderMap) -> bool {
    encodings(headers).any(is_aws_chunked)
}

/// Puts `aws-chunked` into `Content-Encoding`, or takes it out. The other encodings are the object's own.
pub fn set_framing(headers: &mut HeaderMap, is_framed: bool) {
    let own = encodings(headers).filter(|encoding| !is_aws_chunked(encoding));
    let all = is_framed
        .then_some(FRAMING)
        .into_iter()
        .chain(own)
        .collect::<Vec<_>>()
        .join(&b',');
    match HeaderValue::from_bytes(all.trim_ascii()) {
        Ok(all) if !all.is_empty() => headers.insert(CONTENT_ENCODING, all),
        _ => headers.remove(CONTENT_ENCODING),
    };
}

fn incomplete(message: &'static str) -> Error {
    Error::bad_request("IncompleteBody", message)
}
