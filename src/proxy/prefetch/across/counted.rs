//! Follows names that count up, such as `shard-0007.tar` or `date=2026-01-07/`, and fetches the next ones.
//!
//! A backfill does three things for each day: it asks whether `date=2026-01-07` is a file and gets a 404, it lists
//! that directory, and it reads the files there. So reads, 404s and listings each have series of their own, and the
//! first files of a predicted listing are opened too.

use super::series::{Counter, Numbered};
use crate::proxy::prefetch::known::listings::fetchable;
use crate::proxy::prefetch::known::profile::with_margin;
use crate::proxy::prefetch::plan::{Fetch, Finding, Plan};
use crate::proxy::prefetch::predictor::{Observation, Predictor, What};
use crate::proxy::prefetch::recent::{Recent, State};
use crate::proxy::prefetch::tuning::{BYTES_AHEAD, COUNTED_NAMES_AHEAD, FILES_OF_A_LISTING, STATE_BYTES};
use crate::s3::{ByteRange, Listing, Name, Query};

#[derive(Default)]
struct Objects {
    counter: Counter,
    /// About the size of the largest that was read lately. Nobody knows the next one's size, so no more than this is
    /// fetched of it. Its plan then has a price, however large the object turns out to be.
    size: u64,
}

impl State for Objects {
    fn heap_bytes(&self) -> usize {
        self.counter.heap_bytes()
    }
}

/// The state is kept by the text around the numbers.
pub struct Counted {
    objects: Recent<Objects>,
    others: Recent<Counter>,
}

impl Predictor for Counted {
    fn predict(&self, seen: &Observation<'_>, plans: &mut Vec<Plan>) {
        // A 404 or a listing that may not be cached would only be asked for again.
        let may_be_cached = !seen.limits.list_max_age.is_zero();
        match seen.what {
            // The next objects need not wait for the answer to this one.
            What::GetArrived(_) => plans.extend(self.next_objects(seen, None).unwrap_or_default()),
            What::Read(read) => plans.extend(self.next_objects(seen, Some(read.size)).unwrap_or_default()),
            What::Missing { is_head } if may_be_cached => {
                plans.extend(self.next_missing(seen, *is_head).unwrap_or_default());
            }
            What::Listed { query, .. } if may_be_cached => {
                plans.extend(self.next_listings(seen, query).unwrap_or_default())
            }
            What::Found(Finding::Listing(page)) => plans.extend(first_files(seen, page).unwrap_or_default()),
            What::Found(Finding::Missing) => self.note_end(seen.name),
            _ => {}
        }
    }
}

impl Counted {
    pub fn new() -> Self {
        Self {
            objects: Recent::new(STATE_BYTES),
            others: Recent::new(STATE_BYTES),
        }
    }

    /// `size` is that of the object, once it is known.
    fn next_objects(&self, seen: &Observation<'_>, size: Option<u64>) -> Option<Vec<Plan>> {
        // A listing of several files says which come next, with no guessing.
        if seen.place.is_some_and(|place| place.set.names.read().len() > 1) {
            return None;
        }
        let opening = seen.profile.opening?;
        let name = Numbered::of(seen.name.key())?;
        self.objects.with((seen.name.bucket(), name.template()), |objects| {
            match size {
                Some(size) => objects.size = with_margin(size).max(objects.size - objects.size / 16),
                None if objects.size == 0 => return None,
                None => {}
            }
            let most = BYTES_AHEAD / seen.profile.bytes(opening, size.unwrap_or(objects.size)).max(1);
            let due = objects.counter.read(&name, most.min(COUNTED_NAMES_AHEAD));
            let open = |next| seen.open(&name.with(next), objects.size, opening);
            due.into_iter().map(open).collect()
        })
    }

    fn note_end(&self, missing: &Name) {
        if let Some(name) = Numbered::of(missing.key()) {
            self.objects
                .with_existing((missing.bucket(), name.template()), |objects| {
                    objects.counter.missing(&name)
                });
        }
    }

    fn next_missing(&self, seen: &Observation<'_>, is_head: bool) -> Option<Vec<Plan>> {
        let name = Numbered::of(seen.name.key())?;
        let series = (is_head, seen.name.bucket(), name.template());
        let due = self
            .others
            .with(series, |counter| counter.read(&name, COUNTED_NAMES_AHEAD / 2));
        // Only a GET brings the body of the 404 that a client's GET must be given.
        let fetch = if is_head {
            Fetch::Head
        } else {
            Fetch::Open(ByteRange::Between(0, 0))
        };
        let plan = |next| {
            Some(Plan::new(
                Name::new(seen.name.bucket(), &name.with(next)).ok()?,
                fetch.clone(),
            ))
        };
        due.into_iter().map(plan).collect()
    }

    fn next_listings(&self, seen: &Observation<'_>, query: &Query) -> Option<Vec<Plan>> {
        let prefix = Numbered::of(seen.name.key())?;
        let parameters = Vec::from_iter(query.iter().filter(|(name, _)| *name != "prefix"));
        let series = (parameters, seen.name.bucket(), prefix.template());
        let due = self
            .others
            .with(series, |counter| counter.read(&prefix, COUNTED_NAMES_AHEAD / 2));
        let plan = |next| {
            let name = Name::new(seen.name.bucket(), &prefix.with(next)).ok()?;
            let mut query = query.clone();
            query.set("prefix", name.key());
            Some(Plan::new(name, Fetch::List(query)))
        };
        due.into_iter().map(plan).collect()
    }
}

fn first_files(seen: &Observation<'_>, page: &Listing) -> Option<Vec<Plan>> {
    let opening = seen.profile.opening?;
    let files = fetchable(page).take(FILES_OF_A_LISTING);
    files
        .map(|(name, size)| Some(seen.open(name.key(), size, opening)?.of_size(size)))
        .collect()
}
