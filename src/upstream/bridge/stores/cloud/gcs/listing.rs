//! Listings, which GCS gives in S3's order and form.

use http::Method;

use super::api::Gcs;
use crate::s3::xml::Element;
use crate::s3::{Error, decode_listed};
use crate::upstream::bridge::errors::Result;
use crate::upstream::bridge::object::Summary;
use crate::upstream::bridge::page::{Entry, MAX_ENTRIES, Page};
use crate::upstream::bridge::stores::cloud::client::{Call, unreadable};

pub async fn list(gcs: &Gcs, mut page: Page) -> Result<Page> {
    let floor = if page.after < page.prefix {
        String::new()
    } else {
        page.floor()
    };
    // The store may repeat the floor and show our own directory, and one more entry tells that more follow.
    let mut count = page.limit + 3;
    let mut position = ("start-after", floor);
    loop {
        let mut call = Call::new(Method::GET, "");
        call.query.set("list-type", "2");
        call.query.set("encoding-type", "url");
        call.query.set("max-keys", count.to_string());
        for (name, value) in [
            ("prefix", &page.prefix),
            ("delimiter", &page.delimiter),
            (position.0, &position.1),
        ] {
            if !value.is_empty() {
                call.query.set(name, value);
            }
        }
        let document = gcs.call(call).await?.document().await?;
        for (key, summary) in entries(&document).ok_or_else(unreadable)? {
            page.offer(&key, summary);
        }
        let Some(token) = document
            .text_of("NextContinuationToken")
            .filter(|token| !token.is_empty())
        else {
            return Ok(page);
        };
        page.is_truncated |= page.entries.len() >= page.limit;
        if page.is_truncated {
            return Ok(page);
        }
        if token == position.1 {
            return Err(Error::unavailable("The store's listing does not advance.").into());
        }
        count = MAX_ENTRIES;
        position = ("continuation-token", token.to_owned());
    }
}

/// Objects and common prefixes, in one order.
fn entries(document: &Element) -> Option<Vec<Entry>> {
    let decode = |text: &str| match document.text_of("EncodingType") {
        Some("url") => decode_listed(text),
        _ => text.to_owned(),
    };
    let mut entries = Vec::new();
    for object in document.all("Contents") {
        let modified = chrono::DateTime::parse_from_rfc3339(object.text_of("LastModified")?).ok()?;
        let etag = object.text_of("ETag")?.trim_matches('"').to_owned();
        let summary = Summary::new(etag, object.text_of("Size")?.parse().ok()?, modified.into());
        entries.push((decode(object.text_of("Key")?), Some(summary)));
    }
    for group in document.all("CommonPrefixes") {
        entries.push((decode(group.text_of("Prefix")?), None));
    }
    entries.sort_by(|(one, _), (other, _)| one.cmp(other));
    (document.name == "ListBucketResult").then_some(entries)
}
