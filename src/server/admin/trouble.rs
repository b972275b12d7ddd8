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
    let is_written = || under(directories, directory).any(|usage| usage.has_writes);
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
/// A snapshot also caches listings and 404s, so a job that waits for a name to appear would hang. This is therefore
/// stricter than [`trouble`]: any sign that the job looks out for other writers rules a snapshot out.
pub fn is_all_steady(directories: &Directories) -> bool {
    directories.iter().all(|(directory, usage)| {
        !usage.has_new_names
            && !usage.has_contested_writes
            && trouble(directories, directory, &|_| false).is_none()
            // The commit logs that the cache knows stay fresh in a snapshot, so they may be polled.
            && (usage.has_commit_log || !is_watched(directories, directory, usage))
    })
}

fn is_watched(directories: &Directories, directory: &str, usage: &Usage) -> bool {
    // A job that lists its inputs for each epoch reads them too. One that lists more often than it reads is waiting.
    let is_listed_for_news = usage.repeated_listings >= POLLING
        && usage.repeated_listings > under(directories, directory).map(|usage| usage.gets).sum();
    let may_hold_locks = usage.has_other_names && usage.has_writes;
    usage.polls >= POLLING || is_listed_for_news || may_hold_locks
}

pub fn has_data_under(directories: &Directories, directory: &str) -> bool {
    under(directories, directory).any(|usage| usage.data.has_objects() || usage.object_bytes > 0)
}

/// The usage of the directory, and of all below it.
fn under<'a>(directories: &'a Directories, directory: &'a str) -> impl Iterator<Item = &'a Usage> {
    directories
        .range::<str, _>((Bound::Included(directory), Bound::Unbounded))
        .take_while(move |(each, _)| each.starts_with(directory))
        .map(|(_, usage)| usage)
}
