//! What clients waited for, and which setting would end it.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::counters::count;
use super::groups::{Group, groups};
use super::proposals::{ENOUGH_REQUESTS, Proposal, Proposer, RunContext, placement};
use super::stats::Stats;
use super::trouble::{Directories, is_all_steady};
use crate::config::Config;
use crate::proxy::Proxy;
use crate::server::usage::{Cause, Usage};

const PREFIXES_SHOWN: usize = 10;
const RULES_PROPOSED: usize = 8;
/// A hop through the proxy takes time too, so caching a store that answers faster than this saves little.
const NEAR_SECONDS: f64 = 0.003;
/// A snapshot is proposed if it bears on at least this share of the waiting.
const SHARE_FOR_A_SNAPSHOT: f64 = 0.25;
const NOTABLE_GAIN: f64 = 0.1;
const NOTABLE_WASTE: u64 = 64 << 20;

/// What `GET /api/explain` answers. Times are by the clock: when several requests wait at once, that counts once.
#[derive(Serialize, Deserialize)]
pub struct Explanation {
    pub waited_seconds: f64,
    pub causes: Vec<CauseWait>,
    pub prefixes: Vec<PrefixWait>,
    /// Only under `nearside run`, where it does the work of all proposed ages at once.
    pub snapshot: Option<SnapshotAdvice>,
    /// The most useful first.
    pub proposals: Vec<Proposal>,
    /// What no setting would change.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SnapshotAdvice {
    pub reason: String,
    pub command: String,
    pub risk: String,
}

#[derive(Serialize, Deserialize)]
pub struct CauseWait {
    pub cause: String,
    pub requests: u64,
    pub seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct PrefixWait {
    pub prefix: String,
    pub seconds: f64,
    pub causes: Vec<CauseWait>,
}

impl Explanation {
    /// Whether so many requests have waited that advice is worth a person's time.
    pub fn has_many_waits(&self) -> bool {
        self.causes.iter().map(|each| each.requests).sum::<u64>() >= ENOUGH_REQUESTS
    }
}

pub fn explain(
    stats: &Stats,
    directories: &Directories,
    config: &Config,
    proxy: &Proxy,
    run: Option<&RunContext>,
) -> Explanation {
    let total = Usage::sum(directories.values());
    let groups = groups(directories, &|name| proxy.limits(name).is_write_once);
    let mut explanation = Explanation {
        waited_seconds: total.total_wait().elapsed,
        causes: causes(&total),
        prefixes: prefixes(&groups),
        snapshot: None,
        proposals: Vec::new(),
        notes: Vec::new(),
    };
    if let Some(note) = store_is_near(stats) {
        explanation.notes.push(note);
    }
    let mut proposer = Proposer::new(proxy, run);
    for group in &groups {
        let is_notable = group.usage.total_wait().elapsed >= explanation.waited_seconds / 100.0;
        if is_notable && explanation.proposals.len() < RULES_PROPOSED {
            match proposer.rule_for(group) {
                Ok(proposal) => explanation.proposals.push(proposal),
                Err(why_not) => explanation.notes.extend(why_not),
            }
        }
    }
    explanation.notes.truncate(PREFIXES_SHOWN);
    if proposer.seconds_without_an_age > SHARE_FOR_A_SNAPSHOT * explanation.waited_seconds {
        explanation.snapshot = run.and_then(snapshot).filter(|_| is_all_steady(directories));
    }
    let proposals = &mut explanation.proposals;
    proposals.extend(larger_cache(stats, &total, run));
    proposals.extend(less_prefetching(stats, run).or_else(|| trace(config, stats, &total, run)));
    proposals.sort_by(|one, other| other.saves_seconds.total_cmp(&one.saves_seconds));
    explanation
}

fn snapshot(run: &RunContext) -> Option<SnapshotAdvice> {
    Some(SnapshotAdvice {
        reason: "If the job's inputs do not change while it runs, a snapshot asks the store less often:".into(),
        command: run.snapshot_command.clone()?,
        risk: "The job may miss what others write after it has started.".into(),
    })
}

fn causes(usage: &Usage) -> Vec<CauseWait> {
    let mut causes = Vec::new();
    for cause in Cause::ALL {
        let wait = usage.wait(cause);
        if wait.is_any() {
            causes.push(CauseWait {
                cause: cause.as_str().into(),
                requests: wait.requests,
                seconds: wait.elapsed,
            });
        }
    }
    causes.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
    causes
}

fn prefixes(groups: &[Group]) -> Vec<PrefixWait> {
    let describe = |group: &Group| PrefixWait {
        prefix: group.root.clone(),
        seconds: group.usage.total_wait().elapsed,
        causes: causes(&group.usage),
    };
    groups.iter().take(PREFIXES_SHOWN).map(describe).collect()
}

fn store_is_near(stats: &Stats) -> Option<String> {
    let used = || {
        stats
            .upstreams
            .iter()
            .filter(|each| each.requests >= ENOUGH_REQUESTS && each.health != "failing")
    };
    let slowest = used().filter_map(|each| each.mean_seconds).max_by(f64::total_cmp)?;
    if slowest >= NEAR_SECONDS {
        return None;
    }
    Some(format!(
        "The store answers in {:.1} ms: it is so near that a cache saves requests and bytes, but little time.",
        1000.0 * slowest
    ))
}

fn larger_cache(stats: &Stats, total: &Usage, run: Option<&RunContext>) -> Option<Proposal> {
    let ratio = |size: &str| stats.estimated_hit_ratio.get(size).copied();
    let now = ratio("1x")?;
    let twice = ratio("2x")?;
    let fourfold = ratio("4x")?;
    let (factor, then) = if fourfold - twice < NOTABLE_GAIN {
        (2, twice)
    } else {
        (4, fourfold)
    };
    if then - now < NOTABLE_GAIN {
        return None;
    }
    let tier = stats.tiers.iter().max_by_key(|tier| tier.capacity_bytes)?;
    Some(Proposal {
        placement: placement(run, false),
        reason: format!(
            "The cache is too small: at {factor} times its size, {:.0}% of bytes would be hits instead of {:.0}%.",
            100.0 * then,
            100.0 * now
        ),
        settings: format!(
            "[cache]\n{} = \"{}MiB\"",
            tier.name,
            (factor * tier.capacity_bytes) >> 20
        ),
        risk: format!("It takes that much {}.", tier.name),
        saves_seconds: total.wait(Cause::Miss).elapsed * (then - now) / (1.0 - now),
    })
}

fn less_prefetching(stats: &Stats, run: Option<&RunContext>) -> Option<Proposal> {
    let used = count(&stats.prefetch_bytes, "used");
    let unused = count(&stats.prefetch_bytes, "fetched").saturating_sub(used);
    if unused < NOTABLE_WASTE || unused <= 2 * used {
        return None;
    }
    Some(Proposal {
        placement: placement(run, false),
        reason: format!(
            "Prefetching is mostly wasted: {} were used, and {} were not.",
            ByteSize(used),
            ByteSize(unused)
        ),
        settings: "[prefetch]\nenabled = false".into(),
        risk: "Cold reads get slower, and uploads are no longer kept.".into(),
        saves_seconds: 0.0,
    })
}

fn trace(config: &Config, stats: &Stats, total: &Usage, run: Option<&RunContext>) -> Option<Proposal> {
    let misses = total.wait(Cause::Miss);
    // Reads that failed have waited too, but no trace would bring them.
    let cold_reads = misses
        .requests
        .min(count(&stats.reads, "miss") + count(&stats.reads, "partial"));
    let is_mostly_cold = cold_reads >= ENOUGH_REQUESTS && misses.elapsed > total.total_wait().elapsed / 2.0;
    if !is_mostly_cold || !config.prefetch.enabled || config.prefetch.trace.is_some() {
        return None;
    }
    Some(Proposal {
        placement: placement(run, false),
        reason: "Most of the wait was for first reads. With a trace, the next start fetches them ahead.".into(),
        settings: "[prefetch]\ntrace = \"nearside.trace\"".into(),
        risk: "The trace holds the names of what was read.".into(),
        saves_seconds: 0.0,
    })
}
