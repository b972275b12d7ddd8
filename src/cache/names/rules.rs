//! How old a confirmation may be, name by name: the defaults, the table formats' write-once names, and the rules.

use std::time::Duration;

use regex_lite::Regex;

use crate::config::{Config, Freshness, Rule};
use crate::s3::Name;

const WRITE_ONCE_MAX_AGE: Duration = Duration::from_secs(3600);

/// The whole shape that each format gives a file that it never writes twice. `U` stands for a UUID. Numbered logs
/// and pointers are absent, since their names come back when a table is re-created.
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
const COMMIT_LOGS: [&str; 4] = ["_delta_log", "_versions", "_refs", ".hoodie"];

/// Whether a key or prefix is, or lies in, a table format's commit log or pointer: a name whose absence means something.
pub fn is_commit_log(key: &str) -> bool {
    key.split('/').any(|segment| COMMIT_LOGS.contains(&segment))
        || key.ends_with(".metadata.json")
        || key.ends_with(".metadata.json.gz")
        || key.ends_with("version-hint.text")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_age: Duration,
    /// At least `max_age`.
    pub range_max_age: Duration,
    pub stale_if_error: Duration,
    pub cache: bool,
}

pub struct Rules {
    /// Tells verdicts of these rules from those of earlier ones.
    pub generation: u64,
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
        Ok(Self::of(config, 0, Regex::new(&format!("^({shapes})$"))?))
    }

    pub fn succeeded_by(&self, config: &Config) -> Self {
        Self::of(config, self.generation + 1, self.write_once.clone())
    }

    fn of(config: &Config, generation: u64, write_once: Regex) -> Self {
        let mut rules = config.rules.clone();
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.pattern.glob().glob().len()));
        Self {
            generation,
            defaults: config.freshness.clone(),
            rules,
            write_once,
        }
    }

    pub fn limits(&self, name: &Name) -> Limits {
        let defaults = &self.defaults;
        let rule = self.rules.iter().find(|rule| rule.pattern.is_match(name.as_str()));
        let cache = rule.is_none_or(|rule| rule.cache);
        // MinIO takes such a key for another, whose writes do not fence this one.
        if name.key().starts_with('/') {
            let none = Duration::ZERO;
            return Limits {
                max_age: none,
                range_max_age: none,
                stale_if_error: none,
                cache,
            };
        }
        let sets_an_age = rule.is_some_and(|rule| rule.max_age.or(rule.range_max_age).is_some());
        let is_trusted = defaults.table_formats && !sets_an_age && self.is_write_once(name.key());
        let usual = if is_trusted {
            defaults.max_age.max(WRITE_ONCE_MAX_AGE)
        } else {
            defaults.max_age
        };
        let max_age = rule.and_then(|rule| rule.max_age).unwrap_or(usual);
        Limits {
            max_age,
            range_max_age: rule
                .and_then(|rule| rule.range_max_age)
                .unwrap_or(defaults.range_max_age)
                .max(max_age),
            stale_if_error: rule
                .and_then(|rule| rule.stale_if_error)
                .unwrap_or(defaults.stale_if_error),
            cache,
        }
    }

    /// A shape spans the key's last one, two or three segments.
    fn is_write_once(&self, key: &str) -> bool {
        let starts = key.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]);
        starts.take(3).any(|start| self.write_once.is_match(&key[start..]))
            && !key.split('/').any(|segment| COMMIT_LOGS.contains(&segment))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn max_age(config: &Config, key: &str) -> u64 {
        let name = Name::new("lake", &key.replace('U', "0b5c2f0e-9d1a-4c57-8a3e-5f6d7c8b9a01")).unwrap();
        Rules::new(config).unwrap().limits(&name).max_age.as_secs()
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
}
