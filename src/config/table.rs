//! Settings before they have types. Every value is text, so a secret that looks like a number stays as it was written.
//!
//! A message names the key and where it was set. It quotes a value only if that value's parser does.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};

#[derive(Default)]
pub struct Table {
    /// The dotted name, with its final dot; empty at the root.
    path: String,
    entries: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    /// A line of the file, a variable or a flag.
    pub origin: String,
    pub value: Value,
}

pub enum Value {
    Text(String),
    List(Vec<String>),
    Table(Table),
}

/// A variable's name cannot tell `my-key` from `My_Key`.
pub fn is_same_name(one: &str, other: &str) -> bool {
    let fold = |name: &str| name.to_lowercase().replace(['-', '.'], "_");
    fold(one) == fold(other)
}

impl Table {
    pub fn of(entries: Vec<Entry>) -> Self {
        Self {
            path: String::new(),
            entries,
        }
    }

    /// Overrides or adds the value at `path`.
    pub fn set(&mut self, path: &[&str], text: &str, origin: &str) -> Result<()> {
        let Some((name, rest)) = path.split_first() else {
            return Ok(());
        };
        let mut value = match rest {
            [] => Value::Text(text.to_owned()),
            _ => Value::Table(Self::default()),
        };
        let mut same = self.entries.iter_mut().filter(|entry| is_same_name(&entry.name, name));
        match (same.next(), same.next()) {
            (Some(one), Some(other)) => {
                return Err(anyhow!(
                    "{origin} could mean {:?} or {:?}: rename one of them",
                    one.name,
                    other.name
                ));
            }
            (Some(entry), None) => match (&mut entry.value, rest) {
                (Value::Table(table), [_, ..]) => table.set(rest, text, origin)?,
                (Value::Text(_) | Value::List(_), []) => (entry.value, entry.origin) = (value, origin.to_owned()),
                _ => {
                    return Err(anyhow!(
                        "{origin} and {} disagree on whether {name} is a table",
                        entry.origin
                    ));
                }
            },
            (None, _) => {
                if let Value::Table(table) = &mut value {
                    table.set(rest, text, origin)?;
                }
                self.entries.push(Entry {
                    name: name.to_lowercase(),
                    origin: origin.to_owned(),
                    value,
                });
            }
        }
        Ok(())
    }

    /// Refuses any key but `known`. This comes before all reading, so a typo is not reported as a missing key.
    pub fn only(self, known: &[&str]) -> Result<Self> {
        match self.entries.iter().find(|entry| !known.contains(&entry.name.as_str())) {
            None => Ok(self),
            Some(entry) => {
                let place = match self.name() {
                    "" => "the sections are".to_owned(),
                    name => format!("[{name}] takes"),
                };
                Err(self.error(&entry.name, format!("no such setting; {place} {}", known.join(", "))))
            }
        }
    }

    pub fn name(&self) -> &str {
        self.path.strip_suffix('.').unwrap_or_default()
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == key)
    }

    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        let origin = self
            .get(key)
            .map(|entry| format!(" ({})", entry.origin))
            .unwrap_or_default();
        anyhow!("{}{}{origin}: {problem}", self.path, key.escape_debug())
    }

    /// Takes out the table under `key`, which is empty if it was not given.
    pub fn table(&mut self, key: &str) -> Result<Table> {
        let path = format!("{}{key}.", self.path);
        match self
            .entries
            .iter_mut()
            .find(|entry| entry.name == key)
            .map(|entry| &mut entry.value)
        {
            None => Ok(Table {
                path,
                entries: Vec::new(),
            }),
            Some(Value::Table(table)) => Ok(Table {
                path,
                entries: std::mem::take(&mut table.entries),
            }),
            Some(_) => Err(self.error(key, format!("expected a table, as in [{}{key}]", self.path))),
        }
    }

    /// Takes out the tables `[key.NAME]`, by name.
    pub fn named_tables(&mut self, key: &str, known: &[&str]) -> Result<Vec<(String, Table)>> {
        let mut parent = self.table(key)?;
        if let Some(stray) = parent
            .entries
            .iter()
            .find(|entry| !matches!(entry.value, Value::Table(_)))
        {
            let problem = format!(
                "settings go in a table with a name of your choice, as in [{}NAME]",
                parent.path
            );
            return Err(parent.error(&stray.name, problem));
        }
        let names: Vec<String> = parent.keys().map(str::to_owned).collect();
        names
            .into_iter()
            .map(|name| Ok((name.clone(), parent.table(&name)?.only(known)?)))
            .collect()
    }

    pub fn value<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        match self.get(key).map(|entry| &entry.value) {
            None => Ok(None),
            Some(Value::Text(text)) => parse(text).map(Some).map_err(|problem| self.error(key, problem)),
            Some(_) => Err(self.error(key, "expected one value, not a list or a table")),
        }
    }

    /// A list may also be one text with commas, or with brackets and quotes, since a variable can hold nothing else.
    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<Vec<T>>> {
        let expected = || self.error(key, r#"expected a list, such as ["one", "two"] or one,two"#);
        let items = match self.get(key).map(|entry| &entry.value) {
            None => return Ok(None),
            Some(Value::List(items)) => items.clone(),
            Some(Value::Text(text)) if text.trim().starts_with('[') => {
                let list = toml::de::DeValue::parse(text.trim()).map_err(|_| expected())?;
                let items = list.get_ref().as_array().ok_or_else(expected)?.iter();
                items
                    .map(|item| Some(item.get_ref().as_str()?.to_owned()))
                    .collect::<Option<_>>()
                    .ok_or_else(expected)?
            }
            Some(Value::Text(text)) => text
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(str::to_owned)
                .collect(),
            Some(Value::Table(_)) => return Err(expected()),
        };
        items
            .iter()
            .map(|item| parse(item).map_err(|problem| self.error(key, problem)))
            .collect::<Result<_>>()
            .map(Some)
    }
}
