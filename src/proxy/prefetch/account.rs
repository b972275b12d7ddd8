//! The waste account: what may still be prefetched for one dataset, and by which predictor. It has three rules.
//!
//! - *Credit* bounds the bytes. Each byte that a client reads earns three, up to 32 MiB of one request. A plan costs
//!   what it can fetch, and that price comes back as its bytes are read. Hits that the prefetcher does not hear of
//!   earn nothing. Indexes and logs, which are needed before anything can be read, may borrow up to 4 MiB.
//! - *Patience* bounds the plans. Each plan that starts counts against its predictor, and each that a client uses takes
//!   three off that count. At its patience, mostly 64, the predictor is stopped in this dataset.
//! - The *trial* bounds first attempts. In all the datasets where none of its plans has been used yet, a predictor
//!   may start 16 plans in all, or a quarter of its patience if that is more. The first use in any such dataset renews
//!   the trial.
//!
//! A plan that a rule holds up waits here, and has claimed nothing in the cache meanwhile. A stopped predictor goes on
//! making plans, and a request for what one of those named counts as a use. So the predictor starts again, three plans
//! for each right one, and finding out that it is right again has cost no request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::recent::{Recent, State, hash};
use super::tuning::{
    ACCOUNT_BYTES, MAX_EXPECTED, MAX_WAITING, MOST_BORROWED, PLAN_TTL, REWARD, STATE_BYTES, TRIAL, WASTE,
};
use crate::cache::span::{self, GRAIN, Span};
use crate::s3::{Name, Query};

/// The bytes that may still be fetched in vain.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credit {
    balance: u64,
    /// What plans have borrowed, and no read has made good.
    borrowed: u64,
}

impl State for Credit {}

impl Credit {
    pub fn of(balance: u64) -> Self {
        Self { balance, borrowed: 0 }
    }

    /// A client has read `bytes`. A small read, a listing or a 404 counts as the smallest fetch.
    pub fn earn(&mut self, bytes: u64) {
        self.balance = self.balance.saturating_add(bytes.max(GRAIN).saturating_mul(WASTE));
    }

    /// A read that earned for `bytes` has failed, so nobody has read them.
    pub fn take_back(&mut self, bytes: u64) {
        self.balance = self.balance.saturating_sub(bytes.saturating_mul(WASTE));
    }

    /// Bytes that were paid for have been read, so they were no waste.
    pub fn refund(&mut self, bytes: u64) {
        let repaid = bytes.min(self.borrowed);
        self.borrowed -= repaid;
        self.balance = self.balance.saturating_add(bytes - repaid);
    }

    pub fn try_pay(&mut self, price: u64) -> bool {
        let is_covered = price <= self.balance;
        if is_covered {
            self.balance -= price;
        }
        is_covered
    }

    fn try_borrow(&mut self, price: u64) -> bool {
        let is_covered = self.borrowed + price <= MOST_BORROWED;
        if is_covered {
            self.borrowed += price;
        }
        is_covered
    }
}

/// What a request asks for, or what a plan expects a request to ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    subject: u64,
    /// `None` stands for any part of the object.
    span: Option<Span>,
}

impl Target {
    pub fn get(name: &Name, span: Option<Span>) -> Self {
        let subject = hash(("GET", name.as_str()));
        Self { subject, span }
    }

    pub fn head(name: &Name) -> Self {
        let subject = hash(("HEAD", name.as_str()));
        Self { subject, span: None }
    }

    pub fn list(prefix: &Name, query: &Query) -> Self {
        let subject = hash(("LIST", prefix.bucket(), query.to_string()));
        Self { subject, span: None }
    }

    fn is_used_by(&self, request: &Self) -> bool {
        self.subject == request.subject
            && match (&self.span, &request.span) {
                (Some(planned), Some(read)) => !span::overlap(planned, read).is_empty(),
                _ => true,
            }
    }

    /// Takes off what `request` reads at either end of this. False if that leaves nothing to fetch ahead.
    fn trim(&mut self, request: &Self) -> bool {
        if !self.is_used_by(request) {
            return true;
        }
        let (Some(rest), Some(read)) = (&mut self.span, &request.span) else {
            return self.span.is_some();
        };
        if read.start <= rest.start {
            rest.start = read.end;
        } else if read.end >= rest.end {
            rest.end = read.start;
        }
        !rest.is_empty()
    }
}

/// What holds for one predictor in all datasets.
struct Standing {
    patience: Option<u32>,
    /// The plans that it may still start in datasets where none of its plans has been used. Without this limit, a
    /// sync would try its patience anew in each of a thousand directories.
    trial: AtomicU32,
}

impl Standing {
    fn new(patience: Option<u32>) -> Self {
        Self {
            patience,
            trial: trial_for(patience).into(),
        }
    }
}

fn trial_for(patience: Option<u32>) -> u32 {
    TRIAL.max(patience.unwrap_or(0) / 4)
}

/// A plan that has been priced. `job` is handed back when the plan may start.
pub struct Entry<J> {
    pub target: Target,
    pub price: u64,
    pub may_borrow: bool,
    /// Is notified when a client first asks for some of the target.
    pub reached: Arc<Notify>,
    pub job: J,
}

/// A plan that no client has used up yet, whether it has started or not.
struct Expected {
    target: Target,
    planned: Instant,
    price: u64,
    /// What was paid for it and has not come back.
    paid: u64,
    /// `None` once a client has used the plan.
    reached: Option<Arc<Notify>>,
}

/// A plan that a rule holds up.
struct Waiting<J> {
    entry: Entry<J>,
    planned: Instant,
    /// What no client has read of its target meanwhile.
    rest: Target,
}

/// One predictor's part of an account.
struct Lane<J> {
    /// The plans that it has started, less three for each that was used. Plans under way count too.
    unrewarded: u32,
    /// When a client last used one of its plans.
    last_used: Option<Instant>,
    expected: VecDeque<Expected>,
    waiting: VecDeque<Waiting<J>>,
}

impl<J> Default for Lane<J> {
    fn default() -> Self {
        Self {
            unrewarded: 0,
            last_used: None,
            expected: VecDeque::new(),
            waiting: VecDeque::new(),
        }
    }
}

impl<J> Lane<J> {
    fn is_stopped(&self, standing: &Standing) -> bool {
        let Some(patience) = standing.patience else {
            return false;
        };
        self.unrewarded >= patience || self.last_used.is_none() && standing.trial.load(Relaxed) == 0
    }

    /// Notes a client's request, and returns what this predictor had paid for it, up to `bytes`.
    fn note_request(&mut self, standing: &Standing, request: &Target, bytes: u64) -> u64 {
        let was_stopped = self.is_stopped(standing);
        let mut refund = 0;
        let mut used = 0;
        self.expected.retain_mut(|plan| {
            if !plan.target.is_used_by(request) {
                return true;
            }
            if let Some(reached) = plan.reached.take() {
                reached.notify_one();
                used += 1;
            }
            let read = plan.paid.min(bytes - refund);
            plan.paid -= read;
            refund += read;
            plan.paid > 0
        });
        if used > 0 {
            self.unrewarded = self.unrewarded.saturating_sub(used * REWARD);
            if self.last_used.replace(Instant::now()).is_none() {
                standing.trial.store(trial_for(standing.patience), Relaxed);
            }
        }
        if was_stopped && let Some(right) = self.waiting.iter().position(|plan| plan.rest.is_used_by(request)) {
            // The plans before the first right one are the wrong guesses that it went on making while stopped.
            self.waiting.drain(..right);
        }
        self.waiting.retain_mut(|plan| plan.rest.trim(request));
        refund
    }

    fn add(&mut self, standing: &Standing, entry: Entry<J>, now: Instant) {
        let mut recent = self
            .expected
            .iter()
            .rev()
            .take_while(|plan| now < plan.planned + PLAN_TTL);
        // Two plans that open the same object differ if the second asks for more of it.
        if recent.any(|plan| plan.target == entry.target && plan.price >= entry.price) {
            return;
        }
        if self.expected.len() == MAX_EXPECTED {
            self.expected.pop_front();
        }
        self.expected.push_back(Expected {
            target: entry.target.clone(),
            planned: now,
            price: entry.price,
            paid: 0,
            reached: Some(entry.reached.clone()),
        });
        // The oldest plan is needed first, unless the predictor is stopped. Then its newest guess is the best.
        if self.waiting.len() == MAX_WAITING && self.is_stopped(standing) {
            self.waiting.pop_front();
        }
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back(Waiting {
                rest: entry.target.clone(),
                planned: now,
                entry,
            });
        }
    }

    /// While a client keeps using this predictor's plans, it is still on its way to the waiting ones, however slowly.
    fn drop_expired(&mut self, now: Instant) {
        if self.last_used.is_some_and(|used| now <= used + PLAN_TTL) {
            return;
        }
        let expired = self.waiting.partition_point(|plan| now > plan.planned + PLAN_TTL);
        self.waiting.drain(..expired);
    }

    /// Pays for the next plan, if the rules let it start.
    fn start_next(&mut self, standing: &Standing, credit: &mut Credit) -> Option<J> {
        let next = &self.waiting.front()?.entry;
        if self.is_stopped(standing) {
            return None;
        }
        let is_paid = next.may_borrow && credit.try_borrow(next.price) || credit.try_pay(next.price);
        if !is_paid {
            return None;
        }
        let entry = self.waiting.pop_front()?.entry;
        self.unrewarded = self.unrewarded.saturating_add(1);
        if self.last_used.is_none() {
            let _ = standing
                .trial
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        }
        if let Some(plan) = self.expected.iter_mut().rfind(|plan| plan.target == entry.target) {
            plan.paid = entry.price;
        }
        Some(entry.job)
    }
}

/// One lane for each predictor.
struct Lanes<J>(Vec<Lane<J>>);

impl<J> Default for Lanes<J> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<J: Send + 'static> State for Lanes<J> {
    fn heap_bytes(&self) -> usize {
        /// A waiting plan holds two copies of a name, and a place in the cache's catalog.
        const HELD: usize = 512;
        let bytes = |lane: &Lane<J>| {
            size_of::<Lane<J>>()
                + lane.expected.capacity() * (size_of::<Expected>() + size_of::<Notify>())
                + lane.waiting.capacity() * size_of::<Waiting<J>>()
                + lane.waiting.len() * HELD
        };
        self.0.iter().map(bytes).sum()
    }
}

/// The account of one dataset, while it is locked.
pub struct Account<'a, J> {
    pub credit: &'a mut Credit,
    lanes: &'a mut [Lane<J>],
    standings: &'a [Standing],
}

impl<J> Account<'_, J> {
    /// A client asks for `bytes` of `request`, so the plans that expected this were right.
    pub fn note_request(&mut self, request: &Target, bytes: u64) {
        for (lane, standing) in self.lanes.iter_mut().zip(self.standings) {
            self.credit.refund(lane.note_request(standing, request, bytes));
        }
    }

    /// Takes a plan of the predictor with this number, unless that predictor has just made the same plan.
    pub fn add(&mut self, predictor: usize, entry: Entry<J>) {
        self.lanes[predictor].add(&self.standings[predictor], entry, Instant::now());
    }

    /// The plans that may start now. They have been paid for.
    pub fn take_due(&mut self) -> Vec<J> {
        let mut due = Vec::new();
        for (lane, standing) in self.lanes.iter_mut().zip(self.standings) {
            if lane.waiting.is_empty() {
                continue;
            }
            lane.drop_expired(Instant::now());
            while let Some(job) = lane.start_next(standing, self.credit) {
                due.push(job);
            }
        }
        due
    }
}

/// The accounts of all datasets. `J` is what is handed back when a plan may start.
pub struct Accounts<J> {
    credits: Recent<Credit>,
    lanes: Recent<Lanes<J>>,
    standings: Vec<Standing>,
}

impl<J: Send + 'static> Accounts<J> {
    /// `patience` is that of each predictor, in the order of their numbers.
    pub fn new(patience: Vec<Option<u32>>) -> Self {
        Self {
            credits: Recent::new(STATE_BYTES),
            lanes: Recent::new(ACCOUNT_BYTES),
            standings: patience.into_iter().map(Standing::new).collect(),
        }
    }

    pub fn credit(&self, dataset: &str) -> u64 {
        self.credits
            .with_existing(dataset, |credit| credit.balance)
            .unwrap_or(0)
    }

    /// Each dataset has its own credit. But a guessed name may lie in another dataset than the name that was read, as
    /// `shard-8/data/x` does beside `shard-7/data/x`, and its read must find the plan that expected it. So datasets
    /// whose names differ only in their numbers share their lanes.
    pub fn with<R>(&self, dataset: &str, change: impl FnOnce(&mut Account<'_, J>) -> R) -> R {
        let (bucket, directory) = dataset.split_once('/').unwrap_or((dataset, ""));
        let texts = directory.split(|each: char| each.is_ascii_digit());
        let family = texts
            .filter(|text| !text.is_empty())
            .fold(hash(bucket), |all, text| hash((all, text)));
        self.lanes.with(family, |lanes| {
            lanes.0.resize_with(self.standings.len(), Lane::default);
            self.credits.with(dataset, |credit| {
                change(&mut Account {
                    credit,
                    lanes: &mut lanes.0,
                    standings: &self.standings,
                })
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::proxy::prefetch::tuning::PATIENCE;

    fn target(number: u32) -> Target {
        Target::get(&Name::parse(&format!("lake/{number}")).unwrap(), None)
    }

    /// Plans these objects at this price each, and gives those that start.
    fn plan(account: &mut Account<'_, u32>, numbers: Range<u32>, price: u64) -> Vec<u32> {
        for job in numbers {
            let target = target(job);
            account.add(
                0,
                Entry {
                    target,
                    price,
                    may_borrow: false,
                    reached: Arc::default(),
                    job,
                },
            );
        }
        account.take_due()
    }

    #[tokio::test(start_paused = true)]
    async fn a_plan_waits_for_credit_and_its_price_comes_back_when_it_is_read() {
        let accounts = Accounts::new(vec![None]);
        accounts.with("lake/", |account| {
            account.credit.earn(GRAIN);
            assert_eq!(plan(account, 0..9, GRAIN), [0, 1, 2]);
            account.note_request(&target(0), GRAIN);
            assert_eq!(account.take_due(), [3]);
            // The client has come to this one by itself, so it is not fetched any more.
            account.note_request(&target(4), GRAIN);
            account.credit.refund(GRAIN);
            assert_eq!(account.take_due(), [5]);
        });
        tokio::time::advance(2 * PLAN_TTL).await;
        accounts.with("lake/", |account| {
            account.credit.earn(GRAIN);
            assert_eq!(account.take_due(), [0; 0]);
        });
    }

    #[test]
    fn a_waiting_plan_is_dropped_only_once_all_of_it_has_been_read() {
        let name = Name::parse("lake/a").unwrap();
        let part = |span| Target::get(&name, Some(span));
        let mut rest = part(100..200);
        assert!(rest.trim(&part(180..300)) && rest.trim(&part(0..120)) && rest.trim(&part(150..160)));
        assert_eq!(rest, part(120..180));
        assert!(!rest.trim(&part(120..180)));
    }

    #[test]
    fn one_trial_serves_all_datasets_until_a_plan_is_used() {
        let accounts = Accounts::new(vec![Some(PATIENCE)]);
        let started = accounts.with("lake/first/", |account| plan(account, 0..100, 0));
        assert_eq!(started.len(), TRIAL as usize);
        accounts.with("lake/second/", |account| {
            assert_eq!(plan(account, 0..100, 0), [0; 0]);
            account.note_request(&target(20), 0);
            assert_eq!(account.take_due(), Vec::from_iter(21..21 + PATIENCE));
        });
    }

    #[test]
    fn a_plan_is_made_again_only_for_more_bytes() {
        Accounts::new(vec![None]).with("lake/", |account| {
            account.credit.earn(GRAIN);
            let started = [0, 0, GRAIN, GRAIN].map(|price| plan(account, 0..1, price).len());
            assert_eq!(started, [1, 0, 1, 0]);
        });
    }

    #[test]
    fn no_dataset_spends_the_credit_of_another() {
        let accounts = Accounts::<u32>::new(vec![None]);
        accounts.with("lake/tenant1/", |account| account.credit.earn(GRAIN));
        assert_eq!(accounts.credit("lake/tenant1/"), 3 * GRAIN);
        assert_eq!(
            accounts.with("lake/tenant2/", |account| plan(account, 0..9, GRAIN)),
            [0; 0]
        );
    }
}
