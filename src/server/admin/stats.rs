//! What `GET /api/stats` answers: totals since the start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counters::Counts;
use super::history::Point;
use super::savings::Saved;

#[derive(Serialize, Deserialize)]
pub struct Stats {
    pub version: String,
    pub commit: String,
    pub uptime_seconds: u64,
    pub draining: bool,
    /// Where clients connect.
    pub endpoint: String,
    /// A sentence that says which keys clients must use.
    pub client_keys: String,
    /// What else a visitor of the status page should know.
    pub note: Option<String>,
    pub connections: u64,
    pub requests: u64,
    /// Requests that got an error other than a missing key, 409, 412 and 416, or whose body broke off.
    pub failed_requests: u64,
    pub last_failure: Option<Incident>,
    /// Object reads that did not fail, by `X-Cache` in lower case.
    pub reads: Counts,
    pub served_bytes: Counts,
    pub saved: Saved,
    pub warmed: Warmed,
    /// By the clock: time in which several requests waited counts once.
    pub waited_seconds: f64,
    /// The share of the bytes served that the cache had already. The first read of prefetched bytes is no hit.
    pub hit_ratio: Option<f64>,
    pub estimated_hit_ratio: BTreeMap<String, f64>,
    pub coalesced_blocks: u64,
    pub prefetch_bytes: Counts,
    pub tiers: Vec<Tier>,
    pub upstreams: Vec<UpstreamStats>,
    /// The configured shared cache, or the other run whose disk tier this one uses. It is `failing` while it is left alone.
    pub shared_cache: Option<UpstreamStats>,
    /// Empty for a caller who may not see names.
    pub busiest_prefixes: Vec<Prefix>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Point>,
}

/// What `nearside warm` has loaded, or found loaded.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Warmed {
    pub objects: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Incident {
    pub cause: String,
    pub seconds_ago: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Tier {
    pub name: String,
    pub bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct UpstreamStats {
    pub name: String,
    pub store: String,
    /// `idle` until an answer shows that it works, then `healthy`, or `failing`. It is `degraded` if it works and had
    /// an error within the last minute.
    pub health: String,
    /// The age of the answer or failure that `health` goes by.
    pub checked_seconds_ago: Option<u64>,
    pub last_error: Option<Incident>,
    pub requests: u64,
    pub errors: u64,
    pub bytes: u64,
    pub mean_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Prefix {
    pub prefix: String,
    pub bytes: u64,
}
