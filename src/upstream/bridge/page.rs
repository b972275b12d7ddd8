//! One page of a listing in the making: S3's rules for prefix, delimiter and marker, the same for every store.

use super::store::{Summary, is_own};

pub const MAX_ENTRIES: usize = 1000;

#[derive(Debug, Default)]
pub struct Page {
    pub prefix: String,
    pub delimiter: String,
    /// Only entries greater than this belong. It moves on as the page fills.
    pub after: String,
    pub limit: usize,
    /// The client is paging through a listing that it began earlier.
    pub is_continued: bool,
    /// Objects, and common prefixes, which have no summary.
    pub entries: Vec<(String, Option<Summary>)>,
    /// An entry was offered that found no room.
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
        let rest = key.strip_prefix(&self.prefix).filter(|_| !self.delimiter.is_empty())?;
        key.get(..self.prefix.len() + rest.find(&self.delimiter)? + self.delimiter.len())
    }

    pub fn wants(&self, key: &str) -> bool {
        key.starts_with(&self.prefix) && self.group_of(key).unwrap_or(key) > self.after.as_str() && !self.hides(key)
    }

    /// Whether it may want a key that starts with `folder`, which is the page's prefix or lies below it.
    pub fn wants_below(&self, folder: &str) -> bool {
        let is_ahead = match self.group_of(folder) {
            Some(group) => group > self.after.as_str(),
            None => folder > self.after.as_str() || self.after.starts_with(folder),
        };
        is_ahead && !self.is_truncated && !self.hides(folder)
    }

    /// No key that it still wants is less than this.
    pub fn floor(&self) -> String {
        match self.group_of(&self.after) {
            Some(group) => format!("{group}{}", char::MAX),
            None => self.after.as_str().max(&self.prefix).to_owned(),
        }
    }

    /// Takes the next key in order, if it wants it. A store that groups keys by itself offers groups with no summary.
    pub fn offer(&mut self, key: &str, summary: Option<Summary>) {
        if !self.wants(key) {
            return;
        }
        if self.entries.len() >= self.limit {
            self.is_truncated = true;
            return;
        }
        let (entry, summary) = self.group_of(key).map_or((key, summary), |group| (group, None));
        entry.clone_into(&mut self.after);
        self.entries.push((entry.to_owned(), summary));
    }

    /// The bridge's own objects show only to a listing inside their folder, which no client can ask for.
    fn hides(&self, key: &str) -> bool {
        is_own(key) && !self.is_inside_own_folder()
    }

    pub fn is_inside_own_folder(&self) -> bool {
        self.prefix.rsplit_once('/').is_some_and(|(folders, _)| is_own(folders))
    }
}
