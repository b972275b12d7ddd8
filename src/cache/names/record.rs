//! A name's record on disk: a settled head for each set of terms that has read it, and the body of a small object.
//!
//! The object may have changed since its record was written. So a record is served only if this very process received
//! its confirmation, or once the store has named the same ETag, size and date again.
//!
//! Numbers are little-endian, and each text follows its length in four bytes. A record of format 2 is:
//!
//! | Part | Fields |
//! |---|---|
//! | The first view | format (1 byte), flags (1), process, principal, confirmed, allowed (8 each) |
//! | The object | size (8); the texts of the name, the ETag, the first view's header lines, and the body |
//! | The first view's terms | their digest (16) |
//! | The further views | their number (2); for each its flags, process, principal, confirmed, allowed, terms and lines |
//!
//! Format 1 ends after the object. Its only view is on the default terms.

use bytes::{Buf, BufMut};

use super::access::{Access, Terms};
use crate::cache::base::span::GRAIN;
use crate::cache::base::time::Moment;
use crate::s3::{Head, Name, Version};

/// An object up to this size is kept whole in its record. Larger ones are read in parts, which the log does better.
pub const SMALL: u64 = GRAIN;
/// The most views in one record. They take less than 7 KiB if they have the same head.
pub const MAX_VIEWS: usize = 128;
const FORMAT: u8 = 2;
const FORMAT_WITH_ONE_VIEW: u8 = 1;
const HAS_CHECKSUMS: u8 = 1;
const HAS_BODY: u8 = 2;
const ALLOWS_ONLY_HEAD: u8 = 4;
/// The view has no header lines of its own, but the head of the view in front of it.
const SHARES_HEAD: u8 = 8;

/// Who learned a head, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Provenance {
    /// [`Terms::digest`] of the requests that learned it.
    pub terms: u128,
    /// A random number for the process that wrote the view. Moments count from a process's start, so they hold only in
    /// that one.
    pub process: u64,
    /// A hash of the name of the proxy's own upstream credentials, or 0 if that was not known.
    pub principal: u64,
    pub confirmed: Moment,
    /// What the store last allowed, and when.
    pub access: Access,
    pub allowed: Moment,
}

pub struct Record<'a> {
    pub version: Version,
    /// Each head, and the views that have it. The store may show some headers to some identities only.
    pub heads: Vec<(Head, Vec<Provenance>)>,
    pub body: Option<&'a [u8]>,
}

/// The views are of one version. `None` if there is none.
pub fn encode(name: &Name, views: &[(&Head, Provenance)], body: Option<&[u8]>) -> Option<Vec<u8>> {
    let ((head, first), further) = views.split_first()?;
    let texts = [
        name.as_str().as_bytes(),
        head.version.etag.as_bytes(),
        head.lines(),
        body.unwrap_or_default(),
    ];
    let mut record = Vec::with_capacity(76 + 49 * further.len() + texts.iter().map(|text| text.len()).sum::<usize>());
    record.put_u8(FORMAT);
    put_view(&mut record, u8::from(body.is_some()) * HAS_BODY, head, first);
    record.put_u64_le(head.version.size);
    for text in texts {
        put_text(&mut record, text);
    }
    record.put_u128_le(first.terms);
    record.put_u16_le(further.len().try_into().ok()?);
    for ((previous, _), (head, provenance)) in views.iter().zip(further) {
        let shares_head = head.lines() == previous.lines() && head.has_checksums == previous.has_checksums;
        put_view(&mut record, u8::from(shares_head) * SHARES_HEAD, head, provenance);
        record.put_u128_le(provenance.terms);
        if !shares_head {
            put_text(&mut record, head.lines());
        }
    }
    Some(record)
}

/// The name that a record is of.
pub fn name_in(mut record: &[u8]) -> Option<Name> {
    Name::parse(str::from_utf8(take_start(&mut record)?.name).ok()?).ok()
}

/// A record's fields up to its name.
struct Start<'a> {
    format: u8,
    flags: u8,
    first: Provenance,
    size: u64,
    name: &'a [u8],
}

fn take_start<'a>(record: &mut &'a [u8]) -> Option<Start<'a>> {
    let format = record.try_get_u8().ok()?;
    if format != FORMAT && format != FORMAT_WITH_ONE_VIEW {
        return None;
    }
    let (flags, first) = take_view(record)?;
    let size = record.try_get_u64_le().ok()?;
    let name = take_text(record)?;
    Some(Start {
        format,
        flags,
        first,
        size,
        name,
    })
}

/// `None` if it is not a record of `name` in a known format.
pub fn decode<'a>(name: &Name, mut record: &'a [u8]) -> Option<Record<'a>> {
    let Start {
        format,
        flags,
        mut first,
        size,
        ..
    } = take_start(&mut record).filter(|start| start.name == name.as_str().as_bytes())?;
    let version = Version::new(str::from_utf8(take_text(&mut record)?).ok()?, size)?;
    let take_head = |record: &mut &[u8], flags: u8| {
        Head::from_lines(version.clone(), take_text(record)?, flags & HAS_CHECKSUMS != 0)
    };
    let head = take_head(&mut record, flags)?;
    let body = take_text(&mut record)?;
    let has_body = flags & HAS_BODY != 0 && body.len() as u64 == size && size <= SMALL;

    let mut further = 0;
    if format == FORMAT {
        first.terms = record.try_get_u128_le().ok()?;
        further = record.try_get_u16_le().ok()?;
    }
    let mut heads = vec![(head, vec![first])];
    for _ in 0..further {
        let (flags, mut provenance) = take_view(&mut record)?;
        provenance.terms = record.try_get_u128_le().ok()?;
        if flags & SHARES_HEAD == 0 {
            heads.push((take_head(&mut record, flags)?, Vec::new()));
        }
        heads.last_mut()?.1.push(provenance);
    }
    Some(Record {
        version,
        heads,
        body: has_body.then_some(body),
    })
}

/// Writes all of a view but its terms and its header lines.
fn put_view(record: &mut Vec<u8>, flags: u8, head: &Head, provenance: &Provenance) {
    let checksums = u8::from(head.has_checksums) * HAS_CHECKSUMS;
    let only_head = u8::from(provenance.access == Access::Head) * ALLOWS_ONLY_HEAD;
    record.put_u8(flags | checksums | only_head);
    record.put_u64_le(provenance.process);
    record.put_u64_le(provenance.principal);
    record.put_i64_le(provenance.confirmed.0);
    record.put_i64_le(provenance.allowed.0);
}

/// Gives the flags, and the provenance as if it were on the default terms.
fn take_view(record: &mut &[u8]) -> Option<(u8, Provenance)> {
    let flags = record.try_get_u8().ok()?;
    let provenance = Provenance {
        terms: Terms::default().digest(),
        process: record.try_get_u64_le().ok()?,
        principal: record.try_get_u64_le().ok()?,
        confirmed: Moment(record.try_get_i64_le().ok()?),
        access: match flags & ALLOWS_ONLY_HEAD {
            0 => Access::Bytes,
            _ => Access::Head,
        },
        allowed: Moment(record.try_get_i64_le().ok()?),
    };
    Some((flags, provenance))
}

fn put_text(record: &mut Vec<u8>, text: &[u8]) {
    record.put_u32_le(text.len() as u32);
    record.put_slice(text);
}

fn take_text<'a>(record: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = record.try_get_u32_le().ok()?;
    record.split_off(..length as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: Provenance = Provenance {
        terms: 0,
        process: 1,
        principal: 2,
        confirmed: Moment(3),
        access: Access::Bytes,
        allowed: Moment(4),
    };

    fn views_of<'a>(record: &'a Record<'_>) -> Vec<(&'a [u8], bool, Provenance)> {
        let views = |(head, views): &'a (Head, Vec<Provenance>)| {
            views.iter().map(|view| (head.lines(), head.has_checksums, *view))
        };
        record.heads.iter().flat_map(views).collect()
    }

    #[test]
    fn a_record_comes_back_whole_under_its_own_name_and_never_in_part() {
        let name = Name::parse("lake/a").unwrap();
        let version = Version::new("e", 4).unwrap();
        let plain = Head::from_lines(version.clone(), b"etag:\"e\"\n", true).unwrap();
        let tagged = Head::from_lines(version.clone(), b"etag:\"e\"\nx-amz-tagging-count:1\n", false).unwrap();
        let on = |terms, access| Provenance {
            terms,
            access,
            ..DEFAULT
        };
        let views = [
            (&plain, on(7, Access::Bytes)),
            (&plain, on(0, Access::Head)),
            (&tagged, on(u128::MAX, Access::Bytes)),
        ];
        let bytes = encode(&name, &views, Some(b"rows")).unwrap();
        let record = decode(&name, &bytes).unwrap();
        let expected = views.map(|(head, view)| (head.lines(), head.has_checksums, view));
        assert_eq!(views_of(&record), expected);
        assert_eq!(record.heads.len(), 2);
        assert_eq!((record.version, record.body), (version, Some(&b"rows"[..])));
        assert!(decode(&Name::parse("lake/b").unwrap(), &bytes).is_none());
        for length in 0..bytes.len() {
            assert!(decode(&name, &bytes[..length]).is_none(), "{length}");
        }
    }

    #[test]
    fn a_record_of_format_1_has_one_view_on_the_default_terms() {
        let numbers = [1u64, 2, 3, 4, 4].map(u64::to_le_bytes).concat();
        let texts = b"\x06\0\0\0lake/a\x01\0\0\0e\x09\0\0\0etag:\"e\"\n\x04\0\0\0rows";
        let bytes = [&[1, 3], &numbers[..], texts].concat();
        let record = decode(&Name::parse("lake/a").unwrap(), &bytes).unwrap();
        assert_eq!(views_of(&record), [(&b"etag:\"e\"\n"[..], true, DEFAULT)]);
        assert_eq!(record.body, Some(&b"rows"[..]));
    }
}
