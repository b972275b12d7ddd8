//! A name's record on disk: a settled head, and the body of a small object.
//!
//! A record says what the object was. It is served only once the store has named the same ETag, size and date again,
//! or under a confirmation that this very process received.

use bytes::{Buf, BufMut};

use crate::cache::base::span::GRAIN;
use crate::cache::base::time::Moment;
use crate::s3::{Head, Name, Version};

/// An object up to this size is kept whole in its record. Larger ones are read in parts, which the log does better.
pub const SMALL: u64 = GRAIN;
const FORMAT: u8 = 1;
const HAS_CHECKSUMS: u8 = 1;
const HAS_BODY: u8 = 2;

/// Who learned a head, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Provenance {
    /// Tells one process's moments from another's.
    pub run: u64,
    /// A hash of the upstream credentials' name, or 0 if that was not known.
    pub principal: u64,
    pub confirmed: Moment,
    pub allowed: Moment,
}

pub struct Record<'a> {
    pub head: Head,
    pub provenance: Provenance,
    pub body: Option<&'a [u8]>,
}

/// Numbers are little-endian, and each text follows its length in four bytes.
pub fn encode(name: &Name, head: &Head, provenance: Provenance, body: Option<&[u8]>) -> Vec<u8> {
    let texts = [
        name.as_str().as_bytes(),
        head.version.etag.as_bytes(),
        head.lines(),
        body.unwrap_or_default(),
    ];
    let mut record = Vec::with_capacity(58 + texts.iter().map(|text| text.len()).sum::<usize>());
    record.put_u8(FORMAT);
    record.put_u8(u8::from(head.has_checksums) * HAS_CHECKSUMS + u8::from(body.is_some()) * HAS_BODY);
    record.put_u64_le(provenance.run);
    record.put_u64_le(provenance.principal);
    record.put_i64_le(provenance.confirmed.0);
    record.put_i64_le(provenance.allowed.0);
    record.put_u64_le(head.version.size);
    for text in texts {
        record.put_u32_le(text.len() as u32);
        record.put_slice(text);
    }
    record
}

/// `None` if it is not a record of `name` in this format.
pub fn decode<'a>(name: &Name, mut record: &'a [u8]) -> Option<Record<'a>> {
    if record.try_get_u8().ok()? != FORMAT {
        return None;
    }
    let flags = record.try_get_u8().ok()?;
    let provenance = Provenance {
        run: record.try_get_u64_le().ok()?,
        principal: record.try_get_u64_le().ok()?,
        confirmed: Moment(record.try_get_i64_le().ok()?),
        allowed: Moment(record.try_get_i64_le().ok()?),
    };
    let size = record.try_get_u64_le().ok()?;
    let mut text = || {
        let length = record.try_get_u32_le().ok()?;
        record.split_off(..length as usize)
    };
    if text()? != name.as_str().as_bytes() {
        return None;
    }
    let version = Version::new(str::from_utf8(text()?).ok()?, size)?;
    let head = Head::from_lines(version, text()?, flags & HAS_CHECKSUMS != 0)?;
    let body = text().filter(|body| flags & HAS_BODY != 0 && body.len() as u64 == size && size <= SMALL);
    Some(Record { head, provenance, body })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_comes_back_whole_under_its_own_name_and_never_in_part() {
        let name = Name::parse("lake/a").unwrap();
        let head = Head::from_lines(Version::new("e", 4).unwrap(), b"etag:\"e\"\nx-amz-meta-a:1\n", true).unwrap();
        let provenance = Provenance {
            run: 1,
            principal: 2,
            confirmed: Moment(3),
            allowed: Moment::NEVER,
        };
        let bytes = encode(&name, &head, provenance, Some(b"rows"));
        let record = decode(&name, &bytes).unwrap();
        assert_eq!((record.head.lines(), record.provenance), (head.lines(), provenance));
        assert_eq!(
            (record.head.version, record.head.has_checksums, record.body),
            (head.version, true, Some(&b"rows"[..]))
        );
        assert!(decode(&Name::parse("lake/b").unwrap(), &bytes).is_none());
        for length in 0..bytes.len() {
            assert!(
                decode(&name, &bytes[..length]).is_none_or(|record| record.body.is_none()),
                "{length}"
            );
        }
    }
}
