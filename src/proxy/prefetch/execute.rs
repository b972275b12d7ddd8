//! The executor prices each plan, charges it to the dataset's waste account, and runs it when a connection is free.

use std::sync::Arc;

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::account::{Accounts, Entry, Target};
use super::fetch::{self, pinned};
use super::parse::Parser;
use super::plan::{Fetch, Finding, Plan};
use super::tuning::{CONNECTIONS, CONNECTIONS_FOR_LATER, FORGET_AFTER, LARGEST_OPENING, MAX_JOBS, PLAN_TTL};
use crate::cache::span::{self, GRAIN};
use crate::cache::{Moment, NameRef, NamedBy};
use crate::s3::ByteRange;

/// A plan, with the name in the cache that it is fetched through. That carries the rights of the client whose request
/// led to the plan.
pub struct Job {
    pub name: NameRef,
    pub fetch: Fetch,
    /// A client is reading this object already.
    is_urgent: bool,
    /// Is notified when a client has come to what the job fetches.
    reached: Arc<Notify>,
}

impl Job {
    pub fn new(name: NameRef, fetch: Fetch, is_urgent: bool) -> Self {
        Self {
            name,
            fetch,
            is_urgent,
            reached: Arc::default(),
        }
    }

    /// The most bytes that it can fetch in vain. A request for little or nothing counts as the smallest fetch.
    pub fn price(&self) -> u64 {
        match &self.fetch {
            Fetch::Bytes { version, span } | Fetch::Members { version, span } => {
                pinned(&self.name, *version).map_or(0, |object| object.lacking(span))
            }
            Fetch::Open(range) => self.lacking(*range).max(GRAIN),
            Fetch::Head | Fetch::List(_) => GRAIN,
            // A footer is fetched before a client has read enough to pay for anything, so only its predictor's patience
            // bounds it. The others bypass the account: a version is parsed once, after the bytes have been fetched
            // anyway, and the predictors that need names space their listings out by themselves.
            Fetch::Tail(_) | Fetch::Index { .. } | Fetch::Log { .. } | Fetch::Names => 0,
        }
    }

    /// How much of `range` is not cached. That is all of it while the object's size is unknown.
    fn lacking(&self, range: ByteRange) -> u64 {
        match self.name.last_known() {
            Some(object) => object.lacking(&range.resolve(object.size()).unwrap_or_default()),
            None => length(range),
        }
    }

    /// Whether all its bytes are cached or on their way.
    fn is_needless(&self) -> bool {
        let Some(object) = self.name.last_known() else {
            return false;
        };
        match &self.fetch {
            Fetch::Bytes { version, span } => object.id() != *version || object.expects(span),
            Fetch::Open(range) | Fetch::Tail(range) => {
                object.expects(&range.resolve(object.size()).unwrap_or_default())
            }
            _ => false,
        }
    }

    /// The request that would use it. `None` if it is for the predictors' own use.
    fn target(&self) -> Option<Target> {
        let name = self.name.name();
        Some(match &self.fetch {
            Fetch::Members { .. } if self.price() == 0 => return None,
            Fetch::Bytes { span, .. } | Fetch::Members { span, .. } => Target::get(name, Some(span.clone())),
            Fetch::Open(_) | Fetch::Tail(_) => Target::get(name, None),
            Fetch::Head => Target::head(name),
            Fetch::List(query) => Target::list(name, query),
            Fetch::Index { .. } | Fetch::Log { .. } | Fetch::Names => return None,
        })
    }
}

/// What the cache fetches for `range` if the object is large enough.
fn length(range: ByteRange) -> u64 {
    match range {
        ByteRange::Suffix(length) => length,
        _ => span::length(&span::widen(&range.resolve(u64::MAX).unwrap_or_default(), u64::MAX)),
    }
}

/// What the executor made of some plans.
#[derive(Default)]
pub struct Submitted {
    /// The jobs that may start now.
    pub due: Vec<Job>,
    /// What the plans found that needed no request.
    pub found: Vec<(NameRef, Finding)>,
}

pub struct Executor {
    pub accounts: Accounts<Job>,
    jobs: Arc<Semaphore>,
    connections: Semaphore,
    connections_for_later: Semaphore,
    parser: Parser,
}

impl Executor {
    /// `patience` is that of each predictor.
    pub fn new(patience: Vec<Option<u32>>) -> Self {
        Self {
            accounts: Accounts::new(patience),
            jobs: Arc::new(Semaphore::new(MAX_JOBS)),
            connections: Semaphore::new(CONNECTIONS),
            connections_for_later: Semaphore::new(CONNECTIONS_FOR_LATER),
            parser: Parser::new(),
        }
    }

    /// How many more plans for objects that no client has opened yet would start within a round trip or so.
    pub fn room(&self) -> usize {
        let jobs = MAX_JOBS - self.jobs.available_permits();
        (2 * CONNECTIONS_FOR_LATER).saturating_sub(jobs)
    }

    /// Books a client's request, which is being answered with `bytes`. `is_whole` says that the object has no others.
    pub fn book(&self, dataset: &str, request: &Target, bytes: u64, is_whole: bool) {
        self.accounts.with(dataset, |account| {
            // A plan may have paid for more than the object turned out to have. If all is read, none of that was waste.
            account.note_request(request, if is_whole { u64::MAX } else { bytes });
            // A client that asks for a whole large object may hang up at once.
            account.credit.earn(bytes.min(LARGEST_OPENING));
        });
    }

    /// A read that was booked with `bytes` has failed before its first byte.
    pub fn cancel(&self, dataset: &str, bytes: u64) {
        self.accounts
            .with(dataset, |account| account.credit.take_back(bytes.min(LARGEST_OPENING)));
    }

    /// Pays for widening a client's own request from `asked` to what `fetch` names. Gives the range to ask the store for.
    pub fn widen(&self, dataset: &str, asked: ByteRange, fetch: &Fetch) -> ByteRange {
        let (wider, price) = match *fetch {
            Fetch::Tail(wider) => (wider, 0),
            Fetch::Open(wider) => (wider, length(wider).saturating_sub(length(asked))),
            _ => return asked,
        };
        let is_paid = self.accounts.with(dataset, |account| account.credit.try_pay(price));
        if is_paid { wider } else { asked }
    }

    /// Takes the plans that were made of a request by `reader`, each with the number of its predictor.
    pub fn submit(&self, dataset: &str, reader: &NameRef, plans: Vec<(usize, Plan)>) -> Submitted {
        let mut submitted = Submitted::default();
        let mut entries = Vec::new();
        for (predictor, plan) in plans {
            let Some(name) = name_for(reader, &plan) else {
                continue;
            };
            let is_urgent = plan.name == *reader.name();
            mark_expected(&name, &plan, is_urgent);
            for fetch in by_stripes(plan.fetch) {
                let job = Job::new(name.clone(), fetch, is_urgent);
                if job.is_needless() {
                    // The predictors still want to know the index of a file whose data is not all cached.
                    if let Some(object) = name.last_known()
                        && let Some(opened) = fetch::opened(&object, &job.fetch)
                        && !object.is_cached()
                    {
                        submitted.found.push((job.name, opened));
                    }
                } else if let Some(target) = job.target() {
                    let entry = Entry {
                        target,
                        price: job.price(),
                        may_borrow: plan.may_borrow,
                        reached: job.reached.clone(),
                        job,
                    };
                    entries.push((predictor, entry));
                } else {
                    submitted.due.push(job);
                }
            }
        }
        self.accounts.with(dataset, |account| {
            for (predictor, entry) in entries {
                // Only so many plans can wait, so each starts as soon as it may.
                account.add(predictor, entry);
                submitted.due.extend(account.take_due());
            }
            submitted.due.extend(account.take_due());
        });
        submitted
    }

    /// Runs a job that has been paid for in a task of its own, and then calls `then` with what it found. The job is
    /// dropped if too many are under way, if it waits too long, or if the store has said SlowDown.
    pub fn spawn(self: &Arc<Self>, job: Job, then: impl FnOnce(&NameRef, Finding) + Send + 'static) {
        // Half of the places are kept for the objects that clients are reading.
        if !job.is_urgent && self.jobs.available_permits() < MAX_JOBS / 2 {
            return;
        }
        let Ok(place) = self.jobs.clone().try_acquire_owned() else {
            return;
        };
        let executor = self.clone();
        tokio::spawn(async move {
            let finding = executor.run(&job).await;
            drop(place);
            if let Some(finding) = finding {
                then(&job.name, finding);
            }
        });
    }

    pub async fn run(&self, job: &Job) -> Option<Finding> {
        let expires = Instant::now() + PLAN_TTL;
        let mut _turn = None;
        if !job.is_urgent {
            _turn = Some(timeout_at(expires, self.connections_for_later.acquire()).await.ok()?);
        }
        let _connection = timeout_at(expires, self.connections.acquire()).await.ok()?;
        if job.name.prefetch().is_throttled() {
            return None;
        }
        // A job for bytes may have to wait for memory. Once the client has come to them, it fetches them by itself, and
        // they could be evicted before that wait ends. So the job gives up then. What it has requested still arrives.
        tokio::select! {
            biased;
            finding = fetch::fetch(&job.name, &job.fetch, &self.parser) => finding,
            () = job.reached.notified(), if matches!(job.fetch, Fetch::Bytes { .. }) => None,
        }
    }
}

/// The name in the cache that a plan is fetched through. `None` if the reader's access key may not reach it.
fn name_for(reader: &NameRef, plan: &Plan) -> Option<NameRef> {
    if plan.name == *reader.name() {
        return Some(reader.clone());
    }
    Some(reader.sibling(&plan.name)?.with_likely_size(plan.size))
}

/// Tells the cache that a client is expected at this name. That holds whether or not the plan ever starts.
fn mark_expected(name: &NameRef, plan: &Plan, is_urgent: bool) {
    if plan.listed_at != Moment::NEVER {
        name.name_to_client(NamedBy::Listing, plan.listed_at);
    }
    // The read that uses the plan will be a hit. The account must hear of it, and so must the predictors, to stay ahead.
    if is_urgent {
        name.prefetch().follow();
    } else {
        // A training job may take minutes to come to its next file.
        name.prefetch().follow_for(FORGET_AFTER);
    }
}

/// Each stripe of a long span gets a job of its own, so that they run side by side.
fn by_stripes(fetch: Fetch) -> Vec<Fetch> {
    match fetch {
        Fetch::Bytes { version, span } => span::stripes(span).map(|span| Fetch::Bytes { version, span }).collect(),
        other => vec![other],
    }
}
