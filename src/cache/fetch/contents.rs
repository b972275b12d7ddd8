//! What a disk tier holds, by name, for `nearside cache`.
//!
//! The index knows an object only by a hash of its name. But the object's record lies under the same hash, and spells
//! the name out. So the names of all objects with blocks can be found, unless their records have been evicted. Small
//! objects have a record and no block, and foyer cannot list its records, so they are known only by their total size.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::cache::names::dataset::dataset;
use crate::cache::names::record;
use crate::cache::tiers::disk_tier::DiskTier;
use crate::s3::Name;

/// Each object costs a read of the disk, so only so many of the largest are looked up.
const MOST_OBJECTS: usize = 200_000;
const READS_AT_ONCE: usize = 8;
const MOST_PREFIXES: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    /// The largest first.
    pub prefixes: Vec<Holding>,
    /// What small objects and the headers of all objects take.
    pub small_object_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Holding {
    pub prefix: String,
    pub objects: u64,
    pub bytes: u64,
}

pub async fn contents(tier: &DiskTier) -> Contents {
    let mut by_prefix = BTreeMap::<String, Holding>::new();
    for_each_object(tier, |name, _, bytes| {
        let holding = by_prefix.entry(dataset(name.as_str()).to_owned()).or_default();
        holding.objects += 1;
        holding.bytes += bytes;
    })
    .await;
    let mut prefixes = Vec::from_iter(by_prefix.into_iter().map(|(prefix, rest)| Holding { prefix, ..rest }));
    prefixes.sort_by_key(|each| Reverse(each.bytes));
    prefixes.truncate(MOST_PREFIXES);
    Contents {
        prefixes,
        small_object_bytes: tier.disk.record_bytes(),
    }
}

/// Gives up every `BUCKET/KEY` that starts with `prefix`, and deletes the files that then hold nothing else.
pub async fn clear(tier: &DiskTier, prefix: &str) -> io::Result<()> {
    // This alone makes the objects unreachable, whether or not their names can be found.
    tier.purge(prefix).await?;
    if prefix.is_empty() {
        tier.disk.forget_all();
    }
    for_each_object(tier, |name, key, _| {
        if name.as_str().starts_with(prefix) {
            tier.disk.forget_name(key, None);
            tier.disk.remove_record(key);
        }
    })
    .await;
    tier.disk.free_space().await
}

/// Calls `visit` with the name, its hash and the bytes of each object that has blocks and a record.
async fn for_each_object(tier: &DiskTier, mut visit: impl FnMut(&Name, u64, u64)) {
    let mut objects = Vec::from_iter(tier.disk.bytes_by_name());
    objects.sort_by_key(|(_, bytes)| Reverse(*bytes));
    objects.truncate(MOST_OBJECTS);
    let read = |(key, bytes)| async move { Some((record::name_in(&tier.disk.record(key).await?)?, key, bytes)) };
    let mut named = stream::iter(objects).map(read).buffer_unordered(READS_AT_ONCE);
    while let Some(found) = named.next().await {
        if let Some((name, key, bytes)) = found {
            visit(&name, key, bytes);
        }
    }
}
