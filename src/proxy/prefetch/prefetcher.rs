//! Joins the parts: it shows each event to the planner, gives the plans to the executor, and shows their findings to
//! the planner again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::account::Target;
use super::execute::Executor;
use super::fetch::pinned;
use super::format::log::Named;
use super::known::listings::directory;
use super::plan::{Finding, Plan};
use super::planner::{Location, Planner};
use super::predictor::{Means, Read, What};
use super::tuning::DATASETS_OF_A_TABLE;
use crate::cache::{NameRef, NamedBy, dataset, span};
use crate::config;
use crate::proxy::event::{Answer, Asked, Event, Served};
use crate::proxy::outcome::Outcome;
use crate::s3::{ByteRange, Name, Query};

pub struct Prefetcher {
    planner: Planner,
    pub(super) executor: Arc<Executor>,
}

impl Prefetcher {
    pub fn new(cache: &config::Cache) -> Arc<Self> {
        let planner = Planner::new(cache);
        let executor = Arc::new(Executor::new(planner.patience()));
        Arc::new(Self { planner, executor })
    }

    /// A request is about to look its object up; `range` is `None` for a HEAD. Starts what should travel beside it,
    /// and returns the range for the lookup to bring.
    pub fn before_lookup(self: &Arc<Self>, reader: &NameRef, range: Option<ByteRange>) -> Option<ByteRange> {
        if reader.last_known().is_some() || reader.prefetch().may_be_archived() {
            return range;
        }
        let location = self.planner.locate(reader.name());
        let Some(mut range) = range else {
            self.plan_and_start(reader, &location, &What::HeadArrived);
            return None;
        };
        // If a plan expected this request, its predictor need not wait for the answer to go on.
        let request = Target::get(reader.name(), None);
        let accounts = &self.executor.accounts;
        accounts.with(location.dataset, |account| account.note_request(&request, 0));

        let mut plans = self.plan(reader, &location, &What::GetArrived(range));
        if let Some(position) = plans.iter().position(|(_, plan)| plan.name == *reader.name()) {
            let (_, own) = plans.remove(position);
            range = self.executor.widen(location.dataset, range, &own.fetch);
        }
        self.start(reader, &location, plans);
        Some(range)
    }

    /// The size that a recent listing gave for this object.
    pub fn listed_size(&self, name: &Name) -> Option<u64> {
        Some(self.planner.locate(name).place?.size)
    }

    /// A listing of this prefix is about to be answered. Starts what should travel beside it.
    pub fn before_listing(self: &Arc<Self>, prefix: &NameRef) {
        let location = Location::of_prefix(prefix.name(), dataset(prefix.name().as_str()));
        self.plan_and_start(prefix, &location, &What::ListingArrived);
    }

    /// A request has been answered. `is_replayed` says that a trace had asked for the same bytes already.
    pub fn observe(self: &Arc<Self>, reader: &NameRef, event: &Event, is_replayed: bool) {
        match (&event.asked, &event.answer) {
            (_, Answer::Object(served)) if served.is_in_archive_class => {}
            (Asked::Get(range), Answer::Object(served)) => {
                // Most hits end here, before any lock is taken.
                let is_news = event.outcome != Outcome::Hit || reader.prefetch().is_followed();
                if is_news && !served.is_open_ended(*range) {
                    self.read(reader, event, served, is_replayed);
                }
            }
            (Asked::Head, Answer::Object(_)) if event.outcome != Outcome::Hit => {
                self.plan_and_start(reader, &self.planner.locate(&event.name), &What::HeadAnswered);
            }
            (Asked::Head | Asked::Get(_), Answer::Missing) => {
                let is_head = event.asked == Asked::Head;
                let request = if is_head {
                    Target::head(&event.name)
                } else {
                    Target::get(&event.name, None)
                };
                let location = self.planner.locate(&event.name);
                self.executor.book(location.dataset, &request, 0, false);
                self.plan_and_start(reader, &location, &What::Missing { is_head });
            }
            (Asked::List(query), Answer::Listing { page, sent }) => {
                let directory = directory(&event.name, page);
                let is_first_page = is_first_page(query);
                self.planner.listings.add(&directory, page, is_first_page, *sent);
                if is_first_page {
                    let request = Target::list(&event.name, query);
                    let location = Location::of_prefix(&event.name, dataset(&directory));
                    self.executor.book(location.dataset, &request, 0, false);
                    self.plan_and_start(
                        reader,
                        &location,
                        &What::Listed {
                            query,
                            page,
                            sent: *sent,
                        },
                    );
                }
            }
            _ => {}
        }
    }

    /// A read that `observe` was told of could not get its bytes, mostly because the object has changed. It must not
    /// pay for later prefetches.
    pub fn read_failed(&self, event: &Event) {
        if let (Asked::Get(range), Answer::Object(served)) = (&event.asked, &event.answer)
            && !served.is_open_ended(*range)
        {
            let location = self.planner.locate(&event.name);
            self.executor.cancel(location.dataset, span::length(&served.span));
        }
    }

    fn read(self: &Arc<Self>, reader: &NameRef, event: &Event, served: &Served, is_replayed: bool) {
        let Some(object) = pinned(reader, served.version) else {
            return;
        };
        let length = span::length(&served.span);
        let was_cached = !matches!(event.outcome, Outcome::Miss | Outcome::Partial);
        // Looking at a whole object takes time, so an object that is being read in parts is not looked at again.
        let is_complete =
            length == served.size || was_cached && !self.planner.knows(served.version) && object.is_cached();
        if is_complete {
            reader.prefetch().unfollow();
        } else if !was_cached {
            reader.prefetch().follow();
        }
        let is_worth_predicting = !is_complete && !is_replayed;
        let read = Read {
            version: served.version,
            size: served.size,
            span: served.span.clone(),
            is_range: event.asked != Asked::Get(None),
            was_cached,
            allows_an_age: served.allows_an_age,
            is_worth_predicting,
            is_end_cached: is_worth_predicting && object.expects(&(served.size - 1..served.size)),
        };
        let request = Target::get(&event.name, Some(served.span.clone()));
        let location = self.planner.locate(&event.name);
        if let Some(listed_at) = location.first_read_since_listed() {
            // The cache may not have had the name at the time. An engine that samples a file's end and later reads the
            // file from its start would then wait for the store again.
            reader.name_to_client(NamedBy::Listing, listed_at);
        }
        self.executor
            .book(location.dataset, &request, length, length == served.size);
        self.plan_and_start(reader, &location, &What::Read(read));
    }

    fn found(self: &Arc<Self>, name: &NameRef, finding: &Finding) {
        self.plan_and_start(name, &self.planner.locate(name.name()), &What::Found(finding));
        if let Finding::Log(named) = finding {
            self.named(name, named);
        }
    }

    /// A log lies in another dataset than the files that it names. Their plans are charged where they will be read.
    fn named(self: &Arc<Self>, log: &NameRef, named: &[Named]) {
        let mut by_dataset = BTreeMap::<String, Vec<Named>>::new();
        for file in named {
            if let Ok(name) = Name::new(log.name().bucket(), &file.key) {
                let dataset = self.planner.locate(&name).dataset;
                by_dataset.entry(dataset.to_owned()).or_default().push(file.clone());
            }
        }
        // Some writers give each file a random directory. Each would have its own credit and its own state.
        if by_dataset.len() > DATASETS_OF_A_TABLE {
            return;
        }
        for (dataset, files) in &by_dataset {
            self.plan_and_start(log, &Location::of_prefix(log.name(), dataset), &What::Named(files));
        }
    }

    fn plan_and_start(self: &Arc<Self>, reader: &NameRef, location: &Location<'_>, what: &What<'_>) {
        self.start(reader, location, self.plan(reader, location, what));
    }

    fn plan(&self, reader: &NameRef, location: &Location<'_>, what: &What<'_>) -> Vec<(usize, Plan)> {
        let means = Means {
            credit: self.executor.accounts.credit(location.dataset),
            room: self.executor.room(),
        };
        self.planner.plan(location, what, reader.limits(), means)
    }

    fn start(self: &Arc<Self>, reader: &NameRef, location: &Location<'_>, plans: Vec<(usize, Plan)>) {
        let submitted = self.executor.submit(location.dataset, reader, plans);
        for job in submitted.due {
            let prefetcher = self.clone();
            self.executor
                .spawn(job, move |name, finding| prefetcher.found(name, &finding));
        }
        for (name, finding) in submitted.found {
            self.found(&name, &finding);
        }
    }
}

fn is_first_page(query: &Query) -> bool {
    ["continuation-token", "marker", "key-marker"]
        .iter()
        .all(|name| query.get(name).is_none_or(str::is_empty))
}
