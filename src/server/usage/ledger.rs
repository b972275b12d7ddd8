//! Books each answered request, with its body, to its cause, its prefix and its key.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use parking_lot::Mutex;
use prometheus::{Counter, IntCounterVec};

use super::cause::Cause;
use super::clock::WaitClock;
use super::entry::{Content, Entry, Lesson};
use super::finding::Finding;
use super::latency::Latencies;
use super::prefixes::{Prefixes, Usage, Wait};
use super::versions::{Seen, Versions};
use crate::cache::is_commit_log;
use crate::metrics::Metrics;
use crate::s3::Error;

#[derive(Clone)]
pub struct Failures {
    pub count: u64,
    /// Of the latest one.
    pub cause: String,
    pub time: SystemTime,
}

pub struct Ledger {
    prefixes: Prefixes,
    pub(super) versions: Versions,
    wait_seconds: [Counter; Cause::ALL.len()],
    broken_responses: IntCounterVec,
    pub(super) clock: WaitClock,
    /// The times of object reads to their first byte.
    pub read_times: Latencies,
    failures: Mutex<Option<Failures>>,
}

impl Ledger {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            prefixes: Prefixes::default(),
            versions: Versions::default(),
            wait_seconds: Cause::ALL.map(|cause| metrics.wait_seconds.with_label_values(&[cause.as_str()])),
            broken_responses: metrics.broken_responses.clone(),
            clock: WaitClock::default(),
            read_times: Latencies::default(),
            failures: Mutex::default(),
        }
    }

    /// Each directory's usage since the start.
    pub fn by_directory(&self) -> BTreeMap<String, Usage> {
        self.prefixes.snapshot()
    }

    pub fn failures(&self) -> Option<Failures> {
        self.failures.lock().clone()
    }

    /// `cause` is shown to other users of the machine, so it names no object.
    pub(super) fn note_failure(&self, cause: String) {
        let time = SystemTime::now();
        let mut failures = self.failures.lock();
        let count = failures.as_ref().map_or(0, |earlier| earlier.count) + 1;
        *failures = Some(Failures { count, cause, time });
    }

    pub fn note_change(&self, path: &str) {
        self.prefixes.update(path, |usage| usage.has_changed = true);
    }

    pub(super) fn note_broken_body(&self, cache: &'static str, error: &Error) {
        self.broken_responses.with_label_values(&[cache]).inc();
        self.note_failure(format!("a body broke off ({})", error.code));
    }

    pub(super) fn book(&self, entry: &mut Entry) {
        let requests = std::mem::take(&mut entry.requests);
        let bytes = std::mem::take(&mut entry.bytes);
        let waited = std::mem::take(&mut entry.waited);
        let wait = Wait {
            requests,
            seconds: waited.own.as_secs_f64(),
            elapsed: waited.share.as_secs_f64(),
        };
        if let Some(key) = &entry.key {
            key.requests.inc_by(requests);
            key.sent_bytes.inc_by(bytes);
        }
        if let Some(cause) = entry.cause {
            self.wait_seconds[cause as usize].inc_by(wait.seconds);
            if let Some(key) = &entry.key {
                key.wait_seconds.inc_by(wait.seconds);
            }
        }
        let mut path = Cow::from(entry.name.as_str());
        if let Finding::Partition = entry.lesson.finding {
            // A 404 for `t/day=1` is booked to `t/day=1/`, whose row also shows whether any data was found there.
            path.to_mut().push('/');
        }
        self.prefixes.update(&path, |usage| {
            usage.requests += requests;
            match entry.content {
                Content::Object => {
                    usage.object_bytes += bytes;
                    usage.gets += requests;
                }
                Content::Document => usage.other_bytes += bytes,
                Content::Error => {}
            }
            if let Some(cause) = entry.cause {
                add_wait(usage, cause, wait, entry.lesson.seen);
                add_lesson(usage, &mut entry.lesson);
                usage.has_commit_log |= path.split_once('/').is_some_and(|(_, key)| is_commit_log(key));
            }
        });
    }
}

fn add_wait(usage: &mut Usage, cause: Cause, wait: Wait, seen: Seen) {
    usage.waits[cause as usize] += wait;
    if (seen, cause) == (Seen::Same, Cause::Listing) {
        usage.repeated_listings += wait.requests;
    }
    match (seen, cause) {
        (Seen::Same, Cause::Listing | Cause::NotFound) => usage.repeats += wait,
        (Seen::Same, Cause::Bypass) => usage.repeated_bypasses += wait,
        _ => {}
    }
}

fn add_lesson(usage: &mut Usage, lesson: &mut Lesson) {
    usage.has_changed |= lesson.has_changed;
    usage.has_new_names |= lesson.has_new_names;
    usage.has_writes |= lesson.is_write;
    usage.has_contested_writes |= lesson.is_contested_write;
    let may_be_polled = matches!(lesson.finding, Finding::OtherName | Finding::Missing);
    usage.polls += u64::from(may_be_polled && lesson.seen == Seen::Same);
    usage.has_no_store |= lesson.has_no_store;
    match std::mem::take(&mut lesson.finding) {
        Finding::Nothing => {}
        Finding::Data(shapes) if lesson.seen != Seen::Same => usage.data.add("", &shapes),
        Finding::Data(shapes) => usage.data.add("", &shapes.uncounted()),
        Finding::OtherName => usage.has_other_names = true,
        Finding::Missing => usage.has_missing_data = true,
        Finding::Refused => usage.has_refusal = true,
        Finding::Partition => usage.data.add_partition(),
    }
}
