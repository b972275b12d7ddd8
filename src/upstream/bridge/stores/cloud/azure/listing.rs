//! Listings in S3's order.
//!
//! A hierarchical namespace sorts `/` before every other character, so `a/x` comes before `a-b`, where S3 has it after.
//! It also takes no other delimiter, and `startFrom` only in part. So there a page is read from one of Azure's own
//! markers, and on until nothing that belongs before its end can follow.

use std::collections::BTreeMap;

use http::Method;

use super::api::Azure;
use crate::s3::Error;
use crate::s3::xml::{self, Element};
use crate::upstream::bridge::errors::{Result, optional};
use crate::upstream::bridge::object::Summary;
use crate::upstream::bridge::page::{Entry, Page};
use crate::upstream::bridge::stores::cloud::client::{Call, unreadable};
use crate::upstream::bridge::stores::cloud::headers;
use crate::upstream::bridge::stores::cloud::provider::Provider;

/// Azure gives up to 5,000, but each blob takes up to 30 elements, and a document's are limited.
const LARGEST_BATCH: usize = xml::MAX_ELEMENTS / 40;

struct Batch {
    /// Files and common prefixes.
    entries: Vec<Entry>,
    /// The last name in a hierarchical namespace's order, directories included.
    position: String,
    next: Option<String>,
}

pub async fn list(azure: &Azure, mut page: Page) -> Result<Page> {
    let is_hierarchical = azure.is_hierarchical().await?;
    let is_flat = is_hierarchical == Some(false);
    let delimiter = if is_flat || page.delimiter == "/" {
        page.delimiter.clone()
    } else {
        String::new()
    };
    let place = |page: &Page| [page.prefix.clone(), page.delimiter.clone(), page.after.clone()];
    let mut from = match azure.markers.get(&place(&page)) {
        Some(marker) => ("marker", marker),
        // From the marker itself: the floor past a common prefix is no name that Azure takes.
        None if is_flat && page.after > page.prefix => ("startFrom", page.after.trim_end_matches(char::MAX).to_owned()),
        None => ("marker", String::new()),
    };
    // The smallest entries so far, each with the turn and the marker of the batch that it came in.
    let mut smallest = BTreeMap::new();
    // The store may repeat the floor and show our own directory, and one more entry tells that more follow.
    let mut count = page.limit + 3;
    let mut resume: Option<(usize, String)> = None;
    for turn in 0.. {
        let batch = ask(azure, &page.prefix, &delimiter, &from, count).await?;
        if turn == 0 && is_hierarchical == Some(true) && batch.position.is_empty() && batch.next.is_none() {
            return with_own_marker(azure, page).await;
        }
        for (key, summary) in batch.entries {
            if let Some((key, summary)) = page.entry_of(&key, summary) {
                smallest.entry(key).or_insert((summary, (turn, from.1.clone())));
            }
            if smallest.len() > page.limit + 1 {
                resume = resume
                    .into_iter()
                    .chain(smallest.pop_last().map(|(_, (_, origin))| origin))
                    .min();
            }
        }
        let Some(next) = batch.next else { break };
        if next == from.1 {
            return Err(Error::unavailable("The store's listing does not advance.").into());
        }
        if let Some((last, _)) = smallest.last_key_value().filter(|_| smallest.len() > page.limit)
            && (is_flat || page.limit == 0 || is_past(azure, &page.prefix, last, &batch.position).await?)
        {
            break;
        }
        from = ("marker", next);
        count = LARGEST_BATCH;
    }
    for (key, (summary, origin)) in smallest {
        page.offer(&key, summary);
        if page.is_truncated {
            resume = resume.into_iter().chain([origin]).min();
        }
    }
    if let Some((_, marker)) = resume.filter(|_| !is_flat && page.limit > 0) {
        azure.markers.insert(place(&page), marker);
    }
    Ok(page)
}

/// An empty directory is listed as its marker, which is how Hadoop tells it from none.
async fn with_own_marker(azure: &Azure, mut page: Page) -> Result<Page> {
    let marker = page.prefix.clone();
    if marker.ends_with('/') && page.limit > 0 && page.wants(&marker) && Azure::check_key(&marker).is_ok() {
        let reply = azure.call(Call::new(Method::HEAD, &marker)).await?;
        if let Some(directory) = optional(
            reply
                .accepted()
                .await
                .and_then(|reply| headers::object::<Azure>(&marker, &reply)),
        )? {
            page.offer(&marker, Some(directory.summary));
        }
    }
    Ok(page)
}

/// Whether no name that S3 sorts before `last` can follow `position`. Only a sibling of one of its directories could.
async fn is_past(azure: &Azure, prefix: &str, last: &str, position: &str) -> Result<bool> {
    let extends_low = |name: &str, directory: &str| {
        let rest = name.strip_prefix(directory).unwrap_or_default();
        rest.bytes().next().is_some_and(|byte| byte < b'/')
    };
    for (slash, _) in last.match_indices('/').filter(|(slash, _)| *slash >= prefix.len()) {
        let directory = &last[..slash];
        if extends_low(position, directory) {
            return Ok(false);
        }
        if position.starts_with(&last[..=slash]) {
            let siblings = ask(azure, directory, "/", &("marker", String::new()), 4).await?;
            let is_cut_short = siblings.next.is_some() && siblings.entries.len() < 2;
            if is_cut_short || siblings.entries.iter().any(|(name, _)| extends_low(name, directory)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

async fn ask(azure: &Azure, prefix: &str, delimiter: &str, from: &(&str, String), count: usize) -> Result<Batch> {
    let mut call = Call::new(Method::GET, "");
    call.query.set("restype", "container");
    call.query.set("comp", "list");
    call.query.set("maxresults", count.to_string());
    for (name, value) in [("prefix", prefix), ("delimiter", delimiter), (from.0, &from.1)] {
        if !value.is_empty() {
            call.query.set(name, value);
        }
    }
    let document = azure.call(call).await?.document().await?;
    Ok(batch(&document).ok_or_else(unreadable)?)
}

fn batch(document: &Element) -> Option<Batch> {
    let mut entries = Vec::new();
    let mut names = Vec::new();
    for entry in &document.all("Blobs").next()?.children {
        let name = entry.text_of("Name")?.to_owned();
        names.push(name.clone());
        if entry.name == "BlobPrefix" {
            entries.push((name, None));
            continue;
        }
        let properties = entry.all("Properties").next()?;
        if properties.text_of("ResourceType") != Some("directory") {
            let summary = Summary {
                etag: properties.text_of("Etag")?.trim_matches('"').to_owned(),
                size: properties.text_of("Content-Length")?.parse().ok()?,
                modified: httpdate::parse_http_date(properties.text_of("Last-Modified")?).ok()?,
                is_archived: properties.text_of("AccessTier") == Some("Archive"),
            };
            entries.push((name, Some(summary)));
        }
    }
    let next = document.text_of("NextMarker").filter(|marker| !marker.is_empty());
    Some(Batch {
        entries,
        position: names
            .into_iter()
            .max_by_key(|name| name.replace('/', "\0"))
            .unwrap_or_default(),
        next: next.map(str::to_owned),
    })
}
