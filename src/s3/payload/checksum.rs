//! The hashes and checksums that a client declares for its data.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::Frame;
use http_body_util::StreamBody;
use sha2::Digest;

use super::CONTENT_SHA256;
use crate::s3::{Body, Error, Operation, Payload};

const CONTENT_MD5: &str = "content-md5";

/// Whether the proxy verifies this checksum by itself.
pub fn is_verified(name: &HeaderName) -> bool {
    Hasher::of_header(name).is_some()
}

pub enum Hasher {
    /// With its width in bytes.
    Crc(Box<crc_fast::Digest>, usize),
    Md5(md5::Md5),
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

impl Hasher {
    /// `None` if the header is no checksum, or one that only the store can verify.
    pub fn of_header(name: &HeaderName) -> Option<Self> {
        let crc = |algorithm, width| Self::Crc(Box::new(crc_fast::Digest::new(algorithm)), width);
        Some(match name.as_str() {
            "x-amz-checksum-crc32" => crc(CrcAlgorithm::Crc32IsoHdlc, 4),
            "x-amz-checksum-crc32c" => crc(CrcAlgorithm::Crc32Iscsi, 4),
            "x-amz-checksum-crc64nvme" => crc(CrcAlgorithm::Crc64Nvme, 8),
            "x-amz-checksum-sha1" => Self::Sha1(Digest::new()),
            "x-amz-checksum-sha256" => Self::Sha256(Digest::new()),
            "x-amz-checksum-md5" | CONTENT_MD5 => Self::Md5(Digest::new()),
            _ => return None,
        })
    }

    pub fn update(&mut self, data: &[u8]) {
        match self {
            Self::Crc(state, _) => state.update(data),
            Self::Md5(state) => state.update(data),
            Self::Sha1(state) => state.update(data),
            Self::Sha256(state) => state.update(data),
        }
    }

    pub fn digest(&self) -> Vec<u8> {
        match self {
            Self::Crc(state, width) => state.finalize().to_be_bytes().into_iter().skip(8 - width).collect(),
            Self::Md5(state) => state.clone().finalize().to_vec(),
            Self::Sha1(state) => state.clone().finalize().to_vec(),
            Self::Sha256(state) => state.clone().finalize().to_vec(),
        }
    }
}

impl Payload {
    /// Ends the body with a trailer that holds its checksum.
    pub fn with_checksum(self, algorithm: &str) -> Result<Self, Error> {
        let name = HeaderName::try_from(format!("x-amz-checksum-{algorithm}")).ok();
        let Some((hasher, name)) = name.as_ref().and_then(Hasher::of_header).zip(name) else {
            return Err(Error::not_implemented(
                "The proxy cannot compute this kind of checksum.",
            ));
        };
        let frames = stream::try_unfold(Some((self.body, hasher, name.clone())), async |state| {
            let Some((mut body, mut hasher, name)) = state else {
                return Ok(None);
            };
            if let Some(piece) = body.next_piece().await? {
                hasher.update(&piece);
                return Ok(Some((Frame::data(piece), Some((body, hasher, name)))));
            }
            let value = HeaderValue::try_from(BASE64_STANDARD.encode(hasher.digest())).ok();
            Ok(Some((
                Frame::trailers(HeaderMap::from_iter(value.map(|value| (name, value)))),
                None,
            )))
        });
        Ok(Self {
            body: Body::new(StreamBody::new(frames)),
            trailer: Some(name),
            ..self
        })
    }
}

struct Check {
    name: HeaderName,
    hasher: Hasher,
    /// `None` if the trailer brings it.
    expected: Option<Vec<u8>>,
}

impl Check {
    fn parse(&self, value: &HeaderValue) -> Result<Vec<u8>, Error> {
        let digest = BASE64_STANDARD
            .decode(value)
            .ok()
            .filter(|digest| digest.len() == self.hasher.digest().len());
        let code = if self.name == CONTENT_MD5 {
            "InvalidDigest"
        } else {
            "InvalidRequest"
        };
        digest.ok_or_else(|| Error::bad_request(code, format!("The value of {} is not valid.", self.name)))
    }
}

pub(super) struct Checks(Vec<Check>);

impl Checks {
    pub fn new(
        operation: Operation,
        headers: &HeaderMap,
        sha256: Option<&HeaderValue>,
        trailer: Option<&HeaderName>,
    ) -> Result<Self, Error> {
        let mut checks = Vec::new();
        if let Some(hash) = sha256 {
            let expected = Some(hex::decode(hash).unwrap_or_default());
            checks.push(Check {
                name: CONTENT_SHA256.clone(),
                hasher: Hasher::Sha256(Digest::new()),
                expected,
            });
        }
        for (name, value) in headers.iter().filter(|(name, _)| is_about_the_body(operation, name)) {
            let Some(hasher) = Hasher::of_header(name) else {
                continue;
            };
            if trailer == Some(name) || checks.iter().any(|check| check.name == name) {
                return Err(Error::bad_request("InvalidRequest", format!("{name} is given twice.")));
            }
            let check = Check {
                name: name.clone(),
                hasher,
                expected: None,
            };
            checks.push(Check {
                expected: Some(check.parse(value)?),
                ..check
            });
        }
        checks.extend(trailer.and_then(|name| {
            Some(Check {
                name: name.clone(),
                hasher: Hasher::of_header(name)?,
                expected: None,
            })
        }));
        Ok(Self(checks))
    }

    pub fn update(&mut self, data: &[u8]) {
        self.0.iter_mut().for_each(|check| check.hasher.update(data));
    }

    pub fn verify(&self, trailers: &HeaderMap) -> Result<(), Error> {
        for check in &self.0 {
            let trailing = trailers.get(&check.name).map(|value| check.parse(value)).transpose()?;
            if check.expected.as_ref().or(trailing.as_ref()) != Some(&check.hasher.digest()) {
                let code = if check.name == CONTENT_SHA256 {
                    "XAmzContentSHA256Mismatch"
                } else {
                    "BadDigest"
                };
                return Err(Error::bad_request(
                    code,
                    format!("The body does not match its {}.", check.name),
                ));
            }
        }
        Ok(())
    }
}

/// On copies and multipart uploads, a checksum header describes the object to come.
fn is_about_the_body(operation: Operation, name: &HeaderName) -> bool {
    match operation {
        Operation::CopyObject | Operation::UploadPartCopy | Operation::CreateMultipartUpload => false,
        Operation::CompleteMultipartUpload => name == CONTENT_MD5,
        _ => true,
    }
}
