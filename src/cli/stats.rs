//! `nearside stats`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use http::Method;
use indicatif::HumanCount;

use super::output::{counted, harmless, say, seconds};
use super::remote::Remote;
use crate::server::admin::{Saved, Stats};

pub async fn run(remote: &Remote, json: bool) -> Result<()> {
    let body = remote.call(Method::GET, "api/stats", None).await?.bytes().await?;
    let stats: Stats = serde_json::from_slice(&body).context("the answer is not this version's statistics")?;
    if json {
        say(serde_json::to_string_pretty(&stats)?);
    } else {
        rows(&stats)
            .iter()
            .for_each(|(name, value)| say(harmless(&format!("{name:<11}{value}"))));
    }
    Ok(())
}

fn rows(stats: &Stats) -> Vec<(&str, String)> {
    let size = |bytes: &u64| ByteSize(*bytes).to_string();
    let uptime = humantime::format_duration(Duration::from_secs(stats.uptime_seconds));
    let state = if stats.draining { ", draining" } else { "" };
    let mut rows = vec![
        (
            "nearside",
            format!("{} ({}), up {uptime}{state}", stats.version, stats.commit),
        ),
        (
            "requests",
            format!(
                "{}, with {} open",
                HumanCount(stats.requests),
                counted(stats.connections, "connection")
            ),
        ),
        ("endpoint", stats.endpoint.clone()),
        ("saved", saved(&stats.saved)),
        ("money", money(&stats.saved)),
        ("waited", seconds(stats.waited_seconds)),
        ("reads", breakdown(&stats.reads, |count| HumanCount(*count).to_string())),
        ("served", breakdown(&stats.served_bytes, size)),
        ("prefetch", breakdown(&stats.prefetch_bytes, size)),
    ];
    if let Some(reason) = &stats.saved.reason {
        rows.insert(4, ("", reason.clone()));
    }
    if let Some(last) = &stats.last_failure {
        let failed = counted(stats.failed_requests, "request");
        rows.push((
            "failed",
            format!("{failed}; {} s ago, {}", last.seconds_ago, last.cause),
        ));
    }
    if let Some(ratio) = &stats.hit_ratio {
        rows.push(("hit ratio", format!("{} of bytes", percent(ratio))));
        rows.push(("by size", breakdown(&stats.estimated_hit_ratio, percent)));
    }
    for tier in &stats.tiers {
        rows.push((
            &tier.name,
            format!("{} of {}", size(&tier.bytes), size(&tier.capacity_bytes)),
        ));
    }
    for each in stats.upstreams.iter().chain(&stats.shared_cache) {
        let requests = counted(each.requests, "request");
        let errors = counted(each.errors, "error");
        let mean = each
            .mean_seconds
            .map(|mean| format!(", {:.1} ms on average", 1000.0 * mean))
            .unwrap_or_default();
        let name = &each.name;
        let age = each.checked_seconds_ago.map(|age| format!(" as of {age} s ago"));
        let health = format!("{}{}", each.health, age.unwrap_or_default());
        let received = size(&each.bytes);
        rows.push((
            "upstream",
            format!("{name}: {health}, {requests}, {errors}, {received} received{mean}"),
        ));
        rows.push(("", each.store.clone()));
        if let Some(last) = &each.last_error {
            rows.push(("", format!("{} s ago: {}", last.seconds_ago, last.cause)));
        }
    }
    for (rank, each) in stats.busiest_prefixes.iter().enumerate() {
        rows.push((
            if rank == 0 { "busiest" } else { "" },
            format!("{:>10}  {}", size(&each.bytes), each.prefix),
        ));
    }
    rows
}

/// What clients got without the store's help, or what the cache has cost beyond that.
pub fn saved(saved: &Saved) -> String {
    let requests = |count: i64, kind| format!("{}{}", sign(count < 0), counted(count.unsigned_abs(), kind));
    format!(
        "{}{}, {} and {}",
        sign(saved.bytes < 0),
        ByteSize(saved.bytes.unsigned_abs()),
        requests(saved.gets, "GET"),
        requests(saved.lists, "LIST")
    )
}

pub fn money(Saved { money, .. }: &Saved) -> String {
    let [total, bytes, gets, lists] =
        [money.total, money.bytes, money.gets, money.lists].map(|value| amount(value, &money.currency));
    format!("{total} (bytes {bytes}, GETs {gets}, LISTs {lists})")
}

/// A request costs far less than a cent, so small amounts get two significant digits.
fn amount(value: f64, currency: &str) -> String {
    const MOST_DECIMALS: f64 = 8.0;
    let size = value.abs();
    if size < 0.1_f64.powf(MOST_DECIMALS) {
        return format!("{currency}0");
    }
    let decimals = (1.0 - size.log10().floor()).clamp(2.0, MOST_DECIMALS) as usize;
    format!("{}{currency}{size:.decimals$}", sign(value < 0.0))
}

fn sign(is_negative: bool) -> &'static str {
    if is_negative { "-" } else { "" }
}

fn breakdown<T>(parts: &BTreeMap<String, T>, spell: impl Fn(&T) -> String) -> String {
    let parts: Vec<_> = parts
        .iter()
        .map(|(name, value)| format!("{name} {}", spell(value)))
        .collect();
    if parts.is_empty() {
        "none".into()
    } else {
        parts.join(", ")
    }
}

fn percent(ratio: &f64) -> String {
    format!("{:.1}%", 100.0 * ratio)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_has_cents_or_two_digits() {
        let amounts = [1234.567, 0.5, -0.000_046_2, -0.0].map(|value| amount(value, "$"));
        assert_eq!(amounts, ["$1234.57", "$0.50", "-$0.000046", "$0"]);
    }
}
