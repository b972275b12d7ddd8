//! What clients have seen in a directory that makes any longer age unsafe there.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::s3::Name;
use crate::server::usage::Usage;

/// A client may open a name with a HEAD and a GET, and try it as a directory too. More repeats look like polling.
const POLLING: u64 = 3;

pub type Directories = BTreeMap<String, Usage>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Changed,
    Refused,
    Missing,
}

impl Trouble {
    /// The end of a sentence that starts with the directory.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Changed => "has changed while it was in use",
            Self::Refused => "has names that the store refused",
            Self::Missing => "lacks objects that clients looked for",
        }
    }
}

/// New names are no trouble where clients have written them through the proxy, nor in a table whose files are written
/// once: neither makes an object that was read out of date.
pub fn trouble(directories: &Directories, directory: &str, is_write_once: &dyn Fn(&Name) -> bool) -> Option<Trouble> {
    let usage = directories.get(directory)?;
    let is_written = || any_under(directories, directory, |usage| usage.has_writes);
    let has_foreign_names = || usage.has_new_names && !is_written() && !usage.data.sample().is_some_and(is_write_once);
    if usage.has_changed || has_foreign_names() {
        Some(Trouble::Changed)
    } else if usage.has_refusal {
        Some(Trouble::Refused)
    } else if usage.has_missing_data && !is_written() {
        Some(Trouble::Missing)
    } else {
        None
    }
}

/// Whether one age for every name, as `--snapshot` gives, would have hidden nothing that clients were watching for.
///
/// Beside the troubles above, that rules out names which are not data and which were polled or written, since those
/// may be locks. The commit logs that the cache knows stay fresh in a snapshot, so they may be polled.
pub fn is_all_steady(directories: &Directories) -> bool {
    directories.iter().all(|(directory, usage)| {
        let is_listed_for_news = || usage.repeats.requests >= POLLING && !has_data_under(directories, directory);
        let may_be_locks = usage.has_other_names
            && !usage.has_commit_log
            && (usage.has_writes || usage.repeats_of_other_names >= POLLING || is_listed_for_news());
        !may_be_locks && trouble(directories, directory, &|_| false).is_none()
    })
}

pub fn has_data_under(directories: &Directories, directory: &str) -> bool {
    any_under(directories, directory, |usage| {
        usage.data.has_objects() || usage.object_bytes > 0 && !usage.has_other_names
    })
}

fn any_under(directories: &Directories, directory: &str, holds: impl Fn(&Usage) -> bool) -> bool {
    directories
        .range::<str, _>((Bound::Included(directory), Bound::Unbounded))
        .take_while(|(each, _)| each.starts_with(directory))
        .any(|(_, usage)| holds(usage))
}
