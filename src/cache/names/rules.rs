//! How old a confirmation may be, name by name: the defaults, the table formats' write-once names, and the rules.

use std::time::Duration;

use regex_lite::Regex;

use super::commit_logs::{is_commit_log, is_in_reserved_directory, is_numbered_entry};
use crate::config::{Config, FOREVER, Freshness, Rule};
use crate::s3::Name;

const WRITE_ONCE_MAX_AGE: Duration = Duration::from_secs(3600);

/// The patterns of the names that table formats never write twice. `U` stands for a UUID. Numbered logs and pointers
/// are not among them, since those names are used again when a table is dropped and created anew.
const WRITE_ONCE: &[&str] = &[
    // Delta
    r"part-\d{5}-U[-.]c\d{3}(\.(snappy|zstd|gz|gzip|lz4|lz4raw|br|brotli))?\.parquet",
    // Iceberg
    r"\d{5}-\d+-U(-\d+){0,2}(-deletes)?\.parquet",
    r"\d{5}-U(\.gz)?\.metadata\.json",
    r"U-m\d+\.avro",
    r"snap-\d+-\d+-U\.avro",
    // Lance
    r"[01]{24}[0-9a-f]{26}\.lance",
    r"_indices/U/[^/]+",
    r"_transactions/\d+-U\.txn",
    r"_deletions/\d+-\d+-\d+\.(arrow|bin)",
];

/// The allowed ages of one name. The default allows none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// For a GET that opens the object.
    pub max_age: Duration,
    /// At least `max_age`.
    pub range_max_age: Duration,
    /// `max_age` without the hour that write-once names get. HEADs use this one, since a table's maintenance sends a
    /// HEAD to learn whether a file has been vacuumed.
    pub configured_max_age: Duration,
    /// How long ago the store may last have allowed a read.
    pub access_max_age: Duration,
    pub list_max_age: Duration,
    pub stale_if_error: Duration,
    /// `stale_if_error` for a listing or a 404. Like `list_max_age`, it is zero for commit logs and pointers.
    pub list_stale_if_error: Duration,
    pub cache: bool,
    pub ignore_no_store: bool,
    /// The name has the pattern of a table format's data or manifest file.
    pub is_write_once: bool,
    /// The name is that of a numbered entry of a commit log.
    pub is_log_entry: bool,
}

impl Limits {
    /// For a reader who compares the version with the store's by itself: any that is cached will do, but no cached 404.
    pub fn for_any_version(self) -> Self {
        Self {
            max_age: Duration::MAX,
            range_max_age: Duration::MAX,
            access_max_age: Duration::MAX,
            cache: true,
            ignore_no_store: self.ignore_no_store,
            ..Self::default()
        }
    }
}

/// Where the limits of a name come from.
pub struct Basis {
    pub rule: Option<Rule>,
    pub is_commit_log: bool,
    pub is_in_snapshot: bool,
}

/// How old a listing may be, and how much older while the upstream is down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ListingAges {
    pub max_age: Duration,
    pub stale_if_error: Duration,
}

impl ListingAges {
    /// What both allow.
    pub fn and(self, other: Self) -> Self {
        Self {
            max_age: self.max_age.min(other.max_age),
            stale_if_error: self.stale_if_error.min(other.stale_if_error),
        }
    }

    /// Whether a kept listing could ever be served.
    pub fn allow_keeping(self) -> bool {
        self != Self::default()
    }
}

/// What matching a name against the rules found, packed so that each entry can remember it in one atomic. The upper
/// half is the rules' generation. The lower half has four flags, and the number of the matching rule.
#[derive(Clone, Copy, Debug)]
pub struct Verdict(pub u64);

impl Verdict {
    const WRITE_ONCE: u64 = 1 << 31;
    const COMMIT_LOG: u64 = 1 << 30;
    const ALIASED: u64 = 1 << 29;
    const LOG_ENTRY: u64 = 1 << 28;
    const NO_RULE: u64 = Self::LOG_ENTRY - 1;

    fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

pub struct Rules {
    /// Tells verdicts of these rules from those of earlier ones. Never 0.
    generation: u32,
    defaults: Freshness,
    /// Longest pattern first.
    rules: Vec<Rule>,
    write_once: Regex,
}

impl Rules {
    pub fn new(config: &Config) -> Result<Self, regex_lite::Error> {
        let shapes = WRITE_ONCE
            .join("|")
            .replace('U', "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}");
        Ok(Self::of(config, 1, Regex::new(&format!("^({shapes})$"))?))
    }

    pub fn succeeded_by(&self, config: &Config) -> Self {
        Self::of(config, self.generation + 1, self.write_once.clone())
    }

    fn of(config: &Config, generation: u32, write_once: Regex) -> Self {
        let mut rules = config.rules.clone();
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.pattern.glob().glob().len()));
        Self {
            generation,
            defaults: config.freshness.clone(),
            rules,
            write_once,
        }
    }

    /// Whether both give every name the same limits.
    pub fn say_the_same_as(&self, other: &Self) -> bool {
        self.defaults == other.defaults && self.rules.iter().map(effect).eq(other.rules.iter().map(effect))
    }

    pub fn longest_first(&self) -> &[Rule] {
        &self.rules
    }

    /// Whether any name has a `max_age` above zero.
    pub fn allow_an_age(&self) -> bool {
        let mut ages = self
            .rules
            .iter()
            .filter_map(|rule| rule.max_age)
            .chain([self.defaults.max_age]);
        self.defaults.snapshot || ages.any(|age| !age.is_zero())
    }

    pub fn is_current(&self, verdict: Verdict) -> bool {
        verdict.0 >> 32 == u64::from(self.generation)
    }

    pub fn verdict(&self, name: &Name) -> Verdict {
        let key = name.key();
        let mut verdict = u64::from(self.generation) << 32;
        verdict |= self.rule_number(name).map_or(Verdict::NO_RULE, |number| number as u64);
        if self.defaults.table_formats && self.is_write_once(key) {
            verdict |= Verdict::WRITE_ONCE;
        }
        if is_commit_log(key) {
            verdict |= Verdict::COMMIT_LOG;
            if is_numbered_entry(key) {
                verdict |= Verdict::LOG_ENTRY;
            }
        }
        // MinIO takes the key `/a` for `a`. A write of `a` would not invalidate `/a`, so such a name is allowed no age.
        if key.starts_with('/') {
            verdict |= Verdict::ALIASED;
        }
        Verdict(verdict)
    }

    pub fn limits(&self, verdict: Verdict) -> Limits {
        let rule = self.rules.get((verdict.0 & Verdict::NO_RULE) as usize);
        let none = Limits {
            cache: rule.is_none_or(|rule| rule.cache),
            ignore_no_store: rule.is_some_and(|rule| rule.ignore_no_store),
            ..Limits::default()
        };
        if verdict.has(Verdict::ALIASED) || !none.cache {
            return none;
        }
        let age = |of_rule: fn(&Rule) -> Option<Duration>, default| rule.and_then(of_rule).unwrap_or(default);
        let unless_in_snapshot = |default| match self.defaults.snapshot {
            false => default,
            true if verdict.has(Verdict::COMMIT_LOG) => Duration::ZERO,
            true => FOREVER,
        };
        let configured_max_age = age(|rule| rule.max_age, unless_in_snapshot(self.defaults.max_age));
        let access_max_age = age(|rule| rule.range_max_age, self.defaults.range_max_age).max(configured_max_age);
        let sets_an_age = rule.is_some_and(|rule| rule.max_age.or(rule.range_max_age).is_some());
        let mut max_age = configured_max_age;
        if verdict.has(Verdict::WRITE_ONCE) && !sets_an_age {
            max_age = max_age.max(WRITE_ONCE_MAX_AGE);
        }
        let mut list_max_age = age(|rule| rule.list_max_age, unless_in_snapshot(self.defaults.list_max_age));
        let stale_if_error = age(|rule| rule.stale_if_error, self.defaults.stale_if_error);
        let mut list_stale_if_error = stale_if_error;
        if verdict.has(Verdict::COMMIT_LOG) {
            list_max_age = Duration::ZERO;
            list_stale_if_error = Duration::ZERO;
        }
        Limits {
            max_age,
            range_max_age: access_max_age.max(max_age),
            configured_max_age,
            access_max_age,
            list_max_age,
            is_write_once: verdict.has(Verdict::WRITE_ONCE),
            is_log_entry: verdict.has(Verdict::LOG_ENTRY),
            stale_if_error,
            list_stale_if_error,
            ..none
        }
    }

    /// How old a listing of this prefix, or one that names this object, may be.
    pub fn listing_ages(&self, name: &Name) -> ListingAges {
        if is_always_listed_anew(name) {
            return ListingAges::default();
        }
        let rule = self.rule_number(name).map_or(Verdict::NO_RULE, |number| number as u64);
        let limits = self.limits(Verdict(rule));
        ListingAges {
            max_age: limits.list_max_age,
            stale_if_error: limits.list_stale_if_error,
        }
    }

    /// The same for a page of a long listing that was fetched ahead of its client.
    pub fn age_of_pages_ahead(&self, name: &Name) -> Duration {
        let rule = self.rule_for(name);
        if is_always_listed_anew(name) || rule.is_some_and(|rule| !rule.cache) {
            return Duration::ZERO;
        }
        let of_rule = rule.and_then(|rule| rule.range_max_age);
        of_rule.unwrap_or(self.defaults.range_max_age)
    }

    pub fn basis(&self, name: &Name) -> Basis {
        let verdict = self.verdict(name);
        Basis {
            rule: self.rule_for(name).cloned(),
            is_commit_log: verdict.has(Verdict::COMMIT_LOG),
            is_in_snapshot: self.defaults.snapshot,
        }
    }

    fn rule_for(&self, name: &Name) -> Option<&Rule> {
        self.rules.get(self.rule_number(name)?)
    }

    fn rule_number(&self, name: &Name) -> Option<usize> {
        self.rules.iter().position(|rule| rule.pattern.is_match(name.as_str()))
    }

    /// Each pattern is tried on the key's last one, two and three segments.
    fn is_write_once(&self, key: &str) -> bool {
        let starts = key.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]);
        starts.take(3).any(|start| self.write_once.is_match(&key[start..])) && !is_in_reserved_directory(key)
    }
}

/// Whether a listing of this prefix, or one that names this object, may have no age at all.
fn is_always_listed_anew(name: &Name) -> bool {
    // Iceberg commits by adding a file to `metadata/`. A listing there must be fresh even if it shows no such file yet.
    let is_metadata = name.key().rsplit('/').take(2).any(|segment| segment == "metadata");
    is_metadata || is_commit_log(name.key()) || name.cleaned().is_some()
}

/// All of a rule but its name.
fn effect(rule: &Rule) -> impl PartialEq {
    let Rule {
        name: _,
        pattern,
        max_age,
        range_max_age,
        list_max_age,
        stale_if_error,
        cache,
        ignore_no_store,
    } = rule;
    let ages = [max_age, range_max_age, list_max_age, stale_if_error];
    (pattern.glob(), ages, cache, ignore_no_store)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn max_age(config: &Config, key: &str) -> u64 {
        let name = Name::new("lake", &key.replace('U', "0b5c2f0e-9d1a-4c57-8a3e-5f6d7c8b9a01")).unwrap();
        let rules = Rules::new(config).unwrap();
        rules.limits(rules.verdict(&name)).max_age.as_secs()
    }

    #[test]
    fn only_whole_write_once_shapes_are_trusted() {
        let config = Config::default();
        let lance = format!("{}{}.lance", "01".repeat(12), "a".repeat(26));
        for key in [
            "t/day=1/part-00000-U-c000.zstd.parquet",
            "t/data/00000-3-U.parquet",
            "t/metadata/00001-U.metadata.json",
            "t/metadata/U-m0.avro",
            "t/metadata/snap-47-0-U.avro",
            "t/_indices/U/index.idx",
            "t/_transactions/3-U.txn",
            "t/_deletions/0-8-123.arrow",
            &lance,
        ] {
            assert_eq!(max_age(&config, key), 3600, "{key}");
        }
        for key in [
            "users/U.parquet",
            "t/my-part-00000-U-c000.snappy.parquet",
            "t/part-00000-U-c000.snappy.parquet.tmp",
            "t/_delta_log/part-00000-U-c000.snappy.parquet",
            "t/metadata/v2.metadata.json",
            "t/_versions/1.manifest",
        ] {
            assert_eq!(max_age(&config, key), 0, "{key}");
        }
    }

    #[test]
    fn the_longest_rule_wins_even_over_table_formats() {
        let rule = |glob, seconds| Rule {
            max_age: Some(Duration::from_secs(seconds)),
            ..Rule::new(globset::Glob::new(glob).unwrap().compile_matcher())
        };
        let config = Config {
            rules: vec![rule("lake/**", 5), rule("lake/t/**", 7)],
            ..Config::default()
        };
        assert_eq!([max_age(&config, "a"), max_age(&config, "t/U-m0.avro")], [5, 7]);
    }

    #[test]
    fn a_snapshot_holds_for_all_but_commit_logs_pointers_and_the_users_rules() {
        let mut config = Config::default();
        config.freshness.snapshot = true;
        config.freshness.max_age = Duration::from_secs(60);
        config.rules.push(Rule {
            max_age: Some(Duration::ZERO),
            list_max_age: Some(Duration::ZERO),
            ..Rule::new(globset::Glob::new("lake/locks/**").unwrap().compile_matcher())
        });
        let rules = Rules::new(&config).unwrap();
        let ages = |key| {
            let name = Name::new("lake", key).unwrap();
            let limits = rules.limits(rules.verdict(&name));
            [limits.max_age, limits.list_max_age, rules.listing_ages(&name).max_age]
        };
        assert_eq!(ages("set/1.jpg"), [FOREVER; 3]);
        for key in [
            "t/_delta_log/_last_checkpoint",
            "t/_delta_log/00000000000000000007.json",
            "t/metadata/version-hint.text",
            "locks/1",
        ] {
            assert_eq!(ages(key), [Duration::ZERO; 3], "{key}");
        }
    }

    #[test]
    fn the_hour_of_write_once_names_is_not_for_heads_or_access() {
        let rules = Rules::new(&Config::default()).unwrap();
        let name = Name::parse("lake/0b5c2f0e-9d1a-4c57-8a3e-5f6d7c8b9a01-m0.avro").unwrap();
        let limits = rules.limits(rules.verdict(&name));
        let ages = [limits.max_age, limits.configured_max_age, limits.access_max_age];
        assert_eq!(ages.map(|age| age.as_secs()), [3600, 0, 10]);
    }

    #[test]
    fn commit_logs_and_pointers_are_always_listed_upstream() {
        let mut config = Config::default();
        config.freshness.list_max_age = Duration::from_secs(60);
        let rules = Rules::new(&config).unwrap();
        let age = |key| rules.listing_ages(&Name::new("lake", key).unwrap()).max_age.as_secs();
        for key in [
            "t/_delta_log",
            "t/_delta_log/1.json",
            "t/.hoodie/",
            "t/snapshot/",
            "t/_spark_metadata/",
            "t/metadata/",
            "t/v2.metadata.json",
        ] {
            assert_eq!(age(key), 0, "{key}");
        }
        assert_eq!(["", "t/data/", "metadata/t/a"].map(age), [60; 3]);
    }
}
