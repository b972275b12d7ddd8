//! What the headers of a copy say.

use http::{HeaderMap, HeaderName};

use super::name::decode;
use super::{ByteRange, Error, Name, Query, encode_component, header};

pub(super) const SOURCE: HeaderName = HeaderName::from_static("x-amz-copy-source");
/// S3's limit for one PUT, part or copy.
const MAX_SIZE: u64 = 5 << 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopySource {
    pub name: Name,
    pub version_id: Option<String>,
}

impl CopySource {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        let path = decode(path).ok()?;
        let name = Name::parse(path.strip_prefix('/').unwrap_or(&path))
            .ok()
            .filter(|name| !name.key().is_empty())?;
        let query = Query::parse(query)
            .ok()
            .filter(|query| query.iter().all(|(name, _)| name == "versionId"))?;
        Some(Self {
            name,
            version_id: query.get("versionId").map(str::to_owned),
        })
    }

    pub(super) fn to_header(&self) -> String {
        match &self.version_id {
            Some(version) => format!("{}?versionId={}", self.name.to_path(), encode_component(version)),
            None => self.name.to_path(),
        }
    }
}

/// Whether a directive says to take the request's values in place of the source's.
pub fn replaces(headers: &HeaderMap, directive: &str) -> Result<bool, Error> {
    match header(headers, directive) {
        None | Some("COPY") => Ok(false),
        Some("REPLACE") => Ok(true),
        Some(_) => Err(Error::invalid_argument(format!("{directive} is COPY or REPLACE."))),
    }
}

/// The bytes of the source that a part takes.
pub fn range(headers: &HeaderMap) -> Result<Option<ByteRange>, Error> {
    header(headers, "x-amz-copy-source-range")
        .map(|text| ByteRange::parse(text).ok_or_else(bad_range))
        .transpose()
}

pub fn bad_range() -> Error {
    Error::invalid_argument("x-amz-copy-source-range is bytes=FIRST-LAST, inside the source.")
}

pub fn check_size(size: u64) -> Result<u64, Error> {
    let too_large = || Error::bad_request("EntityTooLarge", "One upload or copy takes 5 GiB at most: use parts.");
    (size <= MAX_SIZE).then_some(size).ok_or_else(too_large)
}
