//! Says when and where to list a table whose engine takes its files' names from a log or manifest.
//!
//! Such names cannot be guessed, but a listing finds them for every table format alike.

use std::time::Duration;

use tokio::time::Instant;

/// Fewer files are a lookup. Each further listing in a scan takes twice as many, so those that do not help stay rare.
const FILES_TO_LIST: usize = 3;
const MAX_KEYS: usize = 32;
/// After this long without a read, the next may belong to another scan.
pub const SCAN_TTL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Unlisted {
    /// The latest of the files that were opened since the last listing.
    keys: Vec<String>,
    opened: usize,
    listings: u32,
    last_opened: Option<Instant>,
}

impl Unlisted {
    /// Notes that a client opened a file that no listing named. Gives the prefix to list, if that is due.
    pub fn open(&mut self, key: &str, now: Instant) -> Option<String> {
        if self.last_opened.is_some_and(|last| now > last + SCAN_TTL) {
            *self = Self::default();
        }
        self.last_opened = Some(now);
        if self.keys.iter().any(|each| each == key) {
            return None;
        }
        if self.keys.len() == MAX_KEYS {
            self.keys.remove(0);
        }
        self.keys.push(key.to_owned());
        self.opened += 1;
        if self.opened < FILES_TO_LIST << self.listings {
            return None;
        }
        self.opened = 0;
        self.listings += 1;
        Some(self.common_prefix(key).to_owned())
    }

    /// The files that were opened before the listing came.
    pub fn take_keys(&mut self) -> Vec<String> {
        self.opened = 0;
        std::mem::take(&mut self.keys)
    }

    /// It covers no partition that the query left out. It ends at a separator, since random names may begin alike.
    fn common_prefix<'a>(&self, key: &'a str) -> &'a str {
        let mut prefixes = key.rmatch_indices(['/', '=', '-']).map(|(at, _)| &key[..=at]);
        let is_common = |prefix: &&str| self.keys.iter().all(|each| each.starts_with(prefix));
        prefixes.find(is_common).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listings(keys: &[&str]) -> Vec<String> {
        let (mut table, now) = (Unlisted::default(), Instant::now());
        keys.iter().filter_map(|key| table.open(key, now)).collect()
    }

    #[test]
    fn only_what_the_opened_files_have_in_common_is_listed() {
        assert_eq!(listings(&["t/part-0-ab", "t/part-0-ac", "t/part-0-ab"]), [""; 0]);
        assert_eq!(listings(&["t/part-0-ab", "t/part-0-ac", "t/part-0-ad"]), ["t/part-0-"]);
        assert_eq!(listings(&["t/d=5-11/a", "t/d=5-12/a", "t/d=5-12/b"]), ["t/d=5-"]);
    }

    #[test]
    fn listings_that_do_not_help_grow_rare_until_the_next_scan() {
        let (mut table, now) = (Unlisted::default(), Instant::now());
        let mut count = |files, now| {
            (0..files)
                .filter_map(|file| table.open(&format!("t/{file}"), now))
                .count()
        };
        assert_eq!(count(10_000, now), 11);
        assert_eq!(count(3, now + 2 * SCAN_TTL), 1);
    }
}
