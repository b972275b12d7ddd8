//! What the proxy has saved: what clients received and asked for, less what went to the upstream.
//!
//! Errors count on neither side. A failed request was of no use to its client, and its retries say nothing of the cache.

use bytesize::ByteSize;
use prometheus::IntCounterVec;
use serde::{Deserialize, Serialize};

use super::counters::{Counts, count, label, ratio, series, sum_by};
use crate::config::Prices;
use crate::metrics::Metrics;
use crate::upstream::PROBE;

const BYTES_PER_GIB: f64 = (1 << 30) as f64;

/// Each figure may be negative.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub bytes: i64,
    /// `gets` and `lists` together.
    pub requests: i64,
    /// HEADs too. A write goes to the upstream once, so it adds nothing.
    pub gets: i64,
    pub lists: i64,
    pub money: Money,
    /// Why `bytes` or `requests` is negative, if one is.
    pub reason: Option<String>,
}

/// At the prices of the settings.
#[derive(Serialize, Deserialize)]
pub struct Money {
    pub currency: String,
    pub total: f64,
    pub gets: f64,
    pub lists: f64,
    pub bytes: f64,
}

/// The bodies of successful answers.
pub struct Traffic {
    pub to_clients: u64,
    pub from_upstreams: u64,
    /// What `warm` has loaded.
    pub warmed: u64,
}

impl Saved {
    pub fn of(traffic: &Traffic, metrics: &Metrics, prices: &Prices) -> Self {
        let bytes = traffic.to_clients.cast_signed() - traffic.from_upstreams.cast_signed();
        let (client_gets, client_lists) = gets_and_lists(&metrics.requests);
        let (upstream_gets, upstream_lists) = gets_and_lists(&metrics.upstream_requests);
        let (gets, lists) = (client_gets - upstream_gets, client_lists - upstream_lists);
        let mut money = Money {
            currency: prices.currency.clone(),
            total: 0.0,
            gets: gets as f64 / 1000.0 * prices.per_1000_gets,
            lists: lists as f64 / 1000.0 * prices.per_1000_lists,
            bytes: bytes as f64 / BYTES_PER_GIB * prices.per_gib,
        };
        money.total = money.gets + money.lists + money.bytes;
        let mut reasons = Vec::new();
        if bytes < 0 {
            reasons.push(why_more_bytes(bytes.unsigned_abs(), traffic, metrics));
        }
        if gets + lists < 0 && traffic.warmed > 0 {
            reasons.push("The requests of `nearside warm` count too.".into());
        } else if gets + lists < 0 {
            reasons.push("To be fast, the cache prefetches, and splits reads and listings into more requests.".into());
        }
        Self {
            bytes,
            requests: gets + lists,
            gets,
            lists,
            money,
            reason: (!reasons.is_empty()).then(|| reasons.join(" ")),
        }
    }
}

/// A request that was given up, such as the loser of a hedge, is paid for, so it counts.
fn gets_and_lists(requests: &IntCounterVec) -> (i64, i64) {
    let is_error = |status: &str| !status.starts_with('2') && !matches!(status, "304" | "cancelled");
    let answered = series(requests).filter(|each| !is_error(label(each, "status")));
    let (mut gets, mut lists) = (0, 0);
    for (operation, count) in sum_by("operation", answered) {
        if operation.starts_with("List") {
            lists += count.cast_signed();
        } else if operation != PROBE {
            gets += count.cast_signed();
        }
    }
    (gets, lists)
}

fn why_more_bytes(excess: u64, traffic: &Traffic, metrics: &Metrics) -> String {
    let prefetched = sum_by("outcome", series(&metrics.prefetch_bytes));
    let unused = count(&prefetched, "fetched").saturating_sub(count(&prefetched, "used"));
    if traffic.warmed >= excess / 2 && traffic.warmed > 0 {
        format!(
            "`nearside warm` has loaded {}, which pays once clients read it.",
            ByteSize(traffic.warmed)
        )
    } else if unused >= excess / 2 && unused > 0 {
        format!("{} were prefetched, and have not been read yet.", ByteSize(unused))
    } else {
        "The cache fetches a little more than clients ask for: it rounds ranges up, and lists prefixes.".into()
    }
}

/// The share of the served bytes that the cache had before a client asked. `served` is by source.
///
/// No counter tells that directly, so this takes the better of two figures that are each too low at times. What was
/// served less what was fetched is too low if fetched bytes were never read. What came from a tier less what was
/// prefetched is too low for clients that shared one fetch.
pub fn hit_ratio(served: &Counts, fetched: u64, prefetched_and_used: u64) -> Option<f64> {
    let total = served.values().sum();
    let from_tiers = count(served, "memory") + count(served, "disk");
    let hits = u64::saturating_sub(total, fetched).max(from_tiers.saturating_sub(prefetched_and_used));
    ratio(hits as f64, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_and_probes_count_on_neither_side_and_each_kind_has_its_price() {
        let metrics = Metrics::new().unwrap();
        for (operation, status, count) in [
            ("GetObject", "206", 3000),
            ("GetObject", "404", 7),
            ("PutObject", "200", 1),
        ] {
            metrics
                .requests
                .with_label_values(&[operation, status, "hit"])
                .inc_by(count);
        }
        for (operation, status, count) in [
            ("HeadObject", "200", 999),
            ("GetObject", "cancelled", 1),
            ("GetObject", "error", 80),
            ("ListObjectsV2", "200", 100),
            ("PutObject", "200", 1),
            (PROBE, "200", 5),
        ] {
            metrics
                .upstream_requests
                .with_label_values(&["store", operation, status])
                .inc_by(count);
        }
        let traffic = Traffic {
            to_clients: 1 << 30,
            from_upstreams: 3 << 30,
            warmed: 0,
        };
        let prices = Prices {
            per_1000_gets: 1.0,
            per_1000_lists: 10.0,
            per_gib: 4.0,
            ..Prices::default()
        };
        let Saved {
            gets,
            lists,
            money,
            reason,
            ..
        } = Saved::of(&traffic, &metrics, &prices);
        assert_eq!((gets, lists), (2000, -100));
        assert_eq!(
            [money.gets, money.lists, money.bytes, money.total],
            [2.0, -1.0, -8.0, -7.0]
        );
        assert!(reason.is_some());
    }
}
