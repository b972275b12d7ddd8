//! S3's checksums: of a body, and of an object from those of its parts.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use futures_util::stream;
use http::{HeaderMap, HeaderName};

use super::body;
use super::errors::unsupported;
use super::metadata::Checksum;
use super::object::PendingChecksum;
use crate::s3::payload::Hasher;
use crate::s3::{Body, Error};

pub const HEADER_PREFIX: &str = "x-amz-checksum-";

pub fn hasher(algorithm: &str) -> Result<Hasher, Error> {
    let name = HeaderName::try_from([HEADER_PREFIX, algorithm].concat()).ok();
    let hasher = name.and_then(|name| Hasher::of_header(&name));
    hasher.ok_or_else(|| unsupported("this checksum algorithm"))
}

/// `body` as [`body::exactly`] gives it. Its checksum is in `result` before its last byte comes out.
pub fn computing(algorithm: &str, size: u64, body: Body, result: PendingChecksum) -> Result<Body, Error> {
    let state = (body, hasher(algorithm)?, algorithm.to_owned(), result);
    let pieces = stream::try_unfold(state, |(mut body, mut hasher, algorithm, result)| async move {
        let Some(piece) = body.next_piece().await? else {
            result.get_or_init(|| Checksum::new(&algorithm, &hasher.digest()));
            return Ok(None);
        };
        hasher.update(&piece);
        Ok(Some((piece, (body, hasher, algorithm, result))))
    });
    Ok(body::exactly(size, Body::from_stream(pieces)))
}

impl Checksum {
    pub fn new(algorithm: &str, digest: &[u8]) -> Self {
        Self {
            algorithm: algorithm.to_owned(),
            value: BASE64_STANDARD.encode(digest),
        }
    }

    pub fn in_headers(headers: &HeaderMap) -> Option<Self> {
        headers.iter().find_map(|(name, value)| {
            let algorithm = name.as_str().strip_prefix(HEADER_PREFIX)?;
            Hasher::of_header(name)?;
            Some(Self {
                algorithm: algorithm.to_owned(),
                value: value.to_str().ok()?.to_owned(),
            })
        })
    }

    pub async fn of_body(algorithm: &str, mut body: Body) -> Result<Self, Error> {
        let mut hasher = hasher(algorithm)?;
        while let Some(piece) = body.next_piece().await? {
            hasher.update(&piece);
        }
        Ok(Self::new(algorithm, &hasher.digest()))
    }

    /// The checksum of the parts' checksums.
    pub fn composite(algorithm: &str, parts: &[(Self, u64)]) -> Option<Self> {
        let mut hasher = hasher(algorithm).ok()?;
        for (part, _) in parts {
            hasher.update(&BASE64_STANDARD.decode(&part.value).ok()?);
        }
        let mut checksum = Self::new(algorithm, &hasher.digest());
        checksum.value += &format!("-{}", parts.len());
        Some(checksum)
    }

    /// The checksum of all the bytes, from the parts' checksums and sizes. Only CRCs allow that.
    pub fn combined(algorithm: &str, parts: &[(Self, u64)]) -> Option<Self> {
        let (crc, width) = match algorithm {
            "crc32" => (CrcAlgorithm::Crc32IsoHdlc, 4),
            "crc32c" => (CrcAlgorithm::Crc32Iscsi, 4),
            "crc64nvme" => (CrcAlgorithm::Crc64Nvme, 8),
            _ => return None,
        };
        // Each of the three gives 0 for no bytes.
        let mut total = 0;
        for (part, size) in parts.iter().filter(|(_, size)| *size > 0) {
            let digest = BASE64_STANDARD.decode(&part.value).ok()?;
            let value = digest.iter().fold(0, |value, byte| value << 8 | u64::from(*byte));
            total = crc_fast::checksum_combine(crc, total, value, *size);
        }
        Some(Self::new(algorithm, total.to_be_bytes().get(8 - width..)?))
    }

    /// The value without a composite checksum's number of parts, which clients may leave out.
    pub fn digest(&self) -> &str {
        self.value.split_once('-').map_or(&self.value, |(digest, _)| digest)
    }

    pub fn is_composite(&self) -> bool {
        self.value.contains('-')
    }

    /// As `x-amz-checksum-type` spells it.
    pub fn kind(&self) -> &'static str {
        if self.is_composite() {
            "COMPOSITE"
        } else {
            "FULL_OBJECT"
        }
    }
}
