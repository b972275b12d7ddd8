//! What the headers of a copy say.

use http::{HeaderMap, HeaderName};

use super::name::decode;
use super::{ByteRange, Error, Name, Query, encode_component, encode_path, header};

pub(super) const SOURCE: HeaderName = HeaderName::from_static("x-amz-copy-source");
/// S3's limit for one PUT, part or copy.
const MAX_SIZE: u64 = 5 << 30;
const MAX_NAME: usize = 1 + 255 + 1 + 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopySource {
    pub name: Name,
    pub version_id: Option<String>,
    /// Where the header had a `+` that was not encoded, in bytes from the name's end. AWS reads a space there and
    /// MinIO a plus sign, so it is passed on as it came.
    pub bare_pluses: Vec<usize>,
}

impl CopySource {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        if path.len() > 3 * MAX_NAME {
            return None;
        }
        let distance = |(at, _)| decode(&path[at..]).ok().map(|rest| rest.len());
        let bare_pluses = path.match_indices('+').map(distance).collect::<Option<_>>()?;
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
            bare_pluses,
        })
    }

    /// The object that AWS would copy.
    pub fn name_with_spaces(&self) -> Result<Name, Error> {
        Name::parse(&self.pieces().join(" "))
    }

    pub(super) fn to_header(&self) -> String {
        let pieces: Vec<_> = self
            .pieces()
            .into_iter()
            .map(|piece| encode_path(piece).to_string())
            .collect();
        let path = pieces.join("+");
        match &self.version_id {
            Some(version) => format!("/{path}?versionId={}", encode_component(version)),
            None => format!("/{path}"),
        }
    }

    /// The name, cut at its bare plus signs.
    fn pieces(&self) -> Vec<&str> {
        let name = self.name.as_str();
        let mut pieces = Vec::new();
        let mut start = 0;
        for (at, _) in name.match_indices('+') {
            if self.bare_pluses.contains(&(name.len() - at)) {
                pieces.push(&name[start..at]);
                start = at + 1;
            }
        }
        pieces.push(&name[start..]);
        pieces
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_plus_stays_bare_under_a_prefix() {
        let mut source = CopySource::parse("docs/%C3%A9+b%2Bc+").unwrap();
        assert_eq!(source.name.as_str(), "docs/é+b+c+");
        assert_eq!(source.name_with_spaces().unwrap().as_str(), "docs/é b+c ");
        source.name = Name::new("real", &format!("x+y/{}", source.name.key())).unwrap();
        assert_eq!(source.to_header(), "/real/x%2By/%C3%A9+b%2Bc+");
    }
}
