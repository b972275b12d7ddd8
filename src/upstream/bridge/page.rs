//! One page of a listing in the making: S3's rules for prefix, delimiter and marker, the same for every store.

use super::object::{Summary, is_internal};

pub const MAX_ENTRIES: usize = 1000;

/// An object, or a common prefix, which has no summary.
pub type Entry = (String, Option<Summary>);

#[derive(Debug, Default)]
pub struct Page {
    pub prefix: String,
    pub delimiter: String,
    /// Only entries greater than this belong. It moves on as the page fills.
    pub after: String,
    pub limit: usize,
    /// The client is paging through a listing that it began earlier.
    pub is_continued: bool,
    pub entries: Vec<Entry>,
    /// An entry was offered that did not fit.
    pub is_truncated: bool,
}

impl Page {
    pub fn of(prefix: &str, after: &str) -> Self {
        Self {
            prefix: prefix.to_owned(),
            after: after.to_owned(),
            limit: MAX_ENTRIES,
            ..Self::default()
        }
    }

    /// The common prefix that stands for `key`.
    pub fn group_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        if self.delimiter.is_empty() {
            return None;
        }
        let rest = key.strip_prefix(&self.prefix)?;
        key.get(..self.prefix.len() + rest.find(&self.delimiter)? + self.delimiter.len())
    }

    pub fn wants(&self, key: &str) -> bool {
        key.starts_with(&self.prefix) && self.group_of(key).unwrap_or(key) > self.after.as_str() && !self.hides(key)
    }

    /// Whether it may want a key that starts with `directory`, which is the page's prefix or lies below it.
    pub fn wants_below(&self, directory: &str) -> bool {
        let is_ahead = match self.group_of(directory) {
            Some(group) => group > self.after.as_str(),
            None => directory > self.after.as_str() || self.after.starts_with(directory),
        };
        is_ahead && !self.is_truncated && !self.hides(directory)
    }

    /// No key that it still wants is less than this.
    pub fn floor(&self) -> String {
        match self.group_of(&self.after) {
            Some(group) => format!("{group}{}", char::MAX),
            None => self.after.as_str().max(&self.prefix).to_owned(),
        }
    }

    /// The entry that stands for `key`, if the page wants it.
    pub fn entry_of(&self, key: &str, summary: Option<Summary>) -> Option<Entry> {
        if !self.wants(key) {
            return None;
        }
        Some(match self.group_of(key) {
            Some(group) => (group.to_owned(), None),
            None => (key.to_owned(), summary),
        })
    }

    /// Takes the next key in order, if it wants it. A store that groups keys by itself offers groups with no summary.
    pub fn offer(&mut self, key: &str, summary: Option<Summary>) {
        let Some(entry) = self.entry_of(key, summary) else {
            return;
        };
        if self.entries.len() >= self.limit {
            self.is_truncated = true;
            return;
        }
        self.after.clone_from(&entry.0);
        self.entries.push(entry);
    }

    /// The bridge's own objects show only to a listing inside their directory, which no client can ask for.
    fn hides(&self, key: &str) -> bool {
        is_internal(key) && !self.is_internal()
    }

    pub fn is_internal(&self) -> bool {
        let directories = self.prefix.rsplit_once('/');
        directories.is_some_and(|(directories, _)| is_internal(directories))
    }
}
