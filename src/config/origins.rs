//! Where each key was set, so that a message can say so: a line of the file, a variable or a flag.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Error, anyhow};
use config::ConfigError;

/// By a table's dotted name, which is empty at the root, and then by key.
#[derive(Default)]
pub struct Origins(BTreeMap<String, BTreeMap<String, String>>);

impl Origins {
    pub fn note(&mut self, table: &str, key: &str, origin: String) {
        self.0.entry(table.into()).or_default().insert(key.into(), origin);
    }

    pub fn keys(&self, table: &str) -> impl Iterator<Item = &String> {
        self.0.get(table).into_iter().flat_map(BTreeMap::keys)
    }

    pub fn has(&self, table: &str, key: &str) -> bool {
        self.0.get(table).is_some_and(|keys| keys.contains_key(key))
    }

    pub fn error(&self, table: &str, key: &str, problem: impl Display) -> Error {
        let name = dotted(table, key);
        match self.0.get(table).and_then(|keys| keys.get(key)) {
            Some(origin) => anyhow!("{} ({origin}): {problem}", name.escape_debug()),
            None => anyhow!("{}: {problem}", name.escape_debug()),
        }
    }

    pub fn not_a_table(&self, table: &str, key: &str) -> Error {
        let name = dotted(table, key);
        let example = match (has_named_tables(table), has_named_tables(&name)) {
            (true, _) => format!("{table}.NAME"),
            (_, true) => format!("{name}.NAME"),
            _ => name,
        };
        self.error(table, key, format!("expected a table, as in [{example}]"))
    }

    /// Rewords serde's errors, which name no origin and may quote a secret. The `config` crate keeps only their text,
    /// so the kinds are told apart by that.
    pub fn explain(&self, error: ConfigError) -> Error {
        let (name, problem) = match error {
            ConfigError::At { key, error, .. } => (key.unwrap_or_default(), error.to_string()),
            other => (String::new(), other.to_string()),
        };
        let unknown = problem.strip_prefix("unknown field `");
        if let Some((key, known)) = unknown.and_then(|rest| rest.rsplit_once("`, expected ")) {
            let known = known.replace("one of ", "").replace('`', "");
            return match &*name {
                "" => self.error("", key, format!("no such setting; the sections are {known}")),
                _ => self.error(&name, key, format!("no such setting; [{name}] takes {known}")),
            };
        }
        // A table's own name may hold dots.
        let mut splits = name.rmatch_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
        let split = splits.find(|(table, _)| self.0.contains_key(*table));
        let (table, key) = split.unwrap_or(("", &name));
        // Every value has a reader of its own, so serde itself objects only to what should have been a table.
        if problem.starts_with("invalid type") {
            return self.not_a_table(table, key);
        }
        self.error(table, key, problem)
    }
}

pub fn has_named_tables(table: &str) -> bool {
    matches!(table, "rules" | "upstreams" | "auth.keys")
}

pub fn dotted(table: &str, key: &str) -> String {
    match table {
        "" => key.to_owned(),
        _ => format!("{table}.{key}"),
    }
}

/// Whether two tables' names are the same once spelled as a variable, which cannot tell `my-key` from `My_Key`.
pub fn is_same_name(one: &str, other: &str) -> bool {
    let fold = |name: &str| name.to_lowercase().replace(['-', '.'], "_");
    fold(one) == fold(other)
}
