//! What clients waited for, and which setting would end it.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::counters::count;
use super::proposals::{Directories, Group, groups};
use super::stats::Stats;
use crate::config::Config;
use crate::proxy::Proxy;
use crate::s3::Name;
use crate::server::usage::{Cause, Usage};

const PREFIXES_SHOWN: usize = 10;
const RULES_PROPOSED: usize = 8;
/// Objects in use are revalidated in the background, so a longer age would gain little.
const PROPOSED_AGE: &str = "5m";
/// A store that answers faster than this is no slower than the proxy's own hop.
const NEAR_SECONDS: f64 = 0.003;
const ENOUGH_REQUESTS: u64 = 20;
const NOTABLE_GAIN: f64 = 0.1;
const NOTABLE_WASTE: u64 = 64 << 20;

/// What `GET /api/explain` answers. Times are by the clock: when several requests wait at once, that counts once.
#[derive(Serialize, Deserialize)]
pub struct Explanation {
    pub waited_seconds: f64,
    pub causes: Vec<CauseWait>,
    pub prefixes: Vec<PrefixWait>,
    /// The most useful first.
    pub proposals: Vec<Proposal>,
    /// What no setting would change.
    pub notes: Vec<String>,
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

#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub reason: String,
    /// TOML for the settings file.
    pub settings: String,
    pub risk: String,
    /// Of the time waited so far, as far as that can be told.
    pub saves_seconds: f64,
}

pub fn explain(stats: &Stats, directories: &Directories, config: &Config, proxy: &Proxy) -> Explanation {
    let total = Usage::sum(directories.values());
    let groups = groups(directories);
    let mut explanation = Explanation {
        waited_seconds: total.total_wait().elapsed,
        causes: causes(&total),
        prefixes: prefixes(&groups),
        proposals: Vec::new(),
        notes: Vec::new(),
    };
    if let Some(note) = store_is_near(stats) {
        explanation.notes.push(note);
    }
    let mut names = BTreeMap::new();
    for group in &groups {
        let is_notable = group.usage.total_wait().elapsed >= explanation.waited_seconds / 100.0;
        if is_notable && explanation.proposals.len() < RULES_PROPOSED {
            explanation.proposals.extend(rule_for(group, proxy, &mut names));
            explanation.notes.extend(why_no_rule(group));
        }
    }
    explanation.notes.truncate(PREFIXES_SHOWN);
    let proposals = &mut explanation.proposals;
    proposals.extend(larger_cache(stats, &total));
    proposals.extend(less_prefetching(stats));
    proposals.extend(trace(config, &total));
    proposals.sort_by(|one, other| other.saves_seconds.total_cmp(&one.saves_seconds));
    explanation
}

fn causes(usage: &Usage) -> Vec<CauseWait> {
    let mut causes = Vec::new();
    for cause in Cause::ALL {
        let wait = usage.wait(cause);
        if wait.requests > 0 {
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

/// `names` counts the rules' names, which must differ.
fn rule_for(group: &Group, proxy: &Proxy, names: &mut BTreeMap<String, u32>) -> Option<Proposal> {
    let Group { root, usage, .. } = group;
    let pattern = group.pattern.as_ref()?;
    let limits = proxy.limits(&Name::parse(&group.sample).ok()?);
    let looks_up = usage.wait(Cause::Listing).requests + usage.wait(Cause::NotFound).requests > 0;
    let reads = usage.wait(Cause::Miss).requests + usage.wait(Cause::Revalidation).requests > 0;
    let lacks_age = reads && limits.configured_max_age.is_zero() || looks_up && limits.list_max_age.is_zero();
    if !limits.cache || !lacks_age && !usage.has_no_store {
        return None;
    }

    let mut name: String = root
        .trim_end_matches('/')
        .replace(|each: char| !each.is_ascii_alphanumeric(), "_");
    let uses = names
        .entry(name.to_lowercase())
        .and_modify(|uses| *uses += 1)
        .or_insert(1);
    if *uses > 1 {
        name = format!("{name}_{uses}");
    }
    let age = |current: std::time::Duration| match current.is_zero() {
        true => PROPOSED_AGE.to_owned(),
        false => format!("{}ms", current.as_millis().min(u64::MAX.into())),
    };
    let mut lines = vec![
        format!("[rules.{name}]"),
        format!("match = {}", serde_json::to_string(pattern).ok()?),
        format!("max_age = \"{}\"", age(limits.configured_max_age)),
    ];
    let mut risk = format!("An overwrite or delete that goes around the proxy shows up to {PROPOSED_AGE} late");
    if looks_up {
        lines.push(format!("list_max_age = \"{}\"", age(limits.list_max_age)));
        risk.push_str(", and so does a new object");
    }
    let mut saves_seconds = usage.wait(Cause::Revalidation).elapsed + usage.repeats.elapsed;
    let mut reason = format!("Each opening under {root} asks the store, and nothing there was seen to change.");
    if usage.has_no_store {
        lines.push("ignore_no_store = true".into());
        risk.push_str(". Objects that their owner marked no-store are kept");
        reason = format!("The store marks objects under {root} no-store, so none is cached.");
        saves_seconds += usage.repeated_bypasses.elapsed;
    } else if usage.wait(Cause::Miss).requests >= ENOUGH_REQUESTS {
        reason.push_str(" With an allowed age, first reads can be prefetched too.");
    }
    Some(Proposal {
        reason,
        settings: lines.join("\n"),
        risk: risk + ".",
        saves_seconds,
    })
}

fn why_no_rule(group: &Group) -> Option<String> {
    let root = &group.root;
    if group.usage.has_commit_log {
        Some(format!(
            "{root} holds a table's commit log, which must be asked for each time."
        ))
    } else if group.usage.has_changed {
        Some(format!(
            "{root} has changed while it was in use, so no longer age is proposed for it."
        ))
    } else {
        None
    }
}

fn store_is_near(stats: &Stats) -> Option<String> {
    let used = || stats.upstreams.iter().filter(|each| each.requests >= ENOUGH_REQUESTS);
    let slowest = used().filter_map(|each| each.mean_seconds).max_by(f64::total_cmp)?;
    (slowest < NEAR_SECONDS).then(|| {
        format!(
            "The store answers in {:.1} ms: it is so near that a cache saves requests and bytes, but little time.",
            1000.0 * slowest
        )
    })
}

fn larger_cache(stats: &Stats, total: &Usage) -> Option<Proposal> {
    let ratio = |size: &str| stats.estimated_hit_ratio.get(size).copied();
    let (now, twice, fourfold) = (ratio("1x")?, ratio("2x")?, ratio("4x")?);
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

fn less_prefetching(stats: &Stats) -> Option<Proposal> {
    let used = count(&stats.prefetch_bytes, "used");
    let unused = count(&stats.prefetch_bytes, "fetched").saturating_sub(used);
    (unused >= NOTABLE_WASTE && unused > 2 * used).then(|| Proposal {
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

fn trace(config: &Config, total: &Usage) -> Option<Proposal> {
    let misses = total.wait(Cause::Miss);
    let is_mostly_cold = misses.requests >= ENOUGH_REQUESTS && misses.elapsed > total.total_wait().elapsed / 2.0;
    (is_mostly_cold && config.prefetch.enabled && config.prefetch.trace.is_none()).then(|| Proposal {
        reason: "Most of the wait was for first reads. With a trace, the next start fetches them ahead.".into(),
        settings: "[prefetch]\ntrace = \"nearside.trace\"".into(),
        risk: "The trace holds the names of what was read.".into(),
        saves_seconds: 0.0,
    })
}
