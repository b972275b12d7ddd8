//! Revalidation in bulk: one page of a listing confirms up to a thousand cached objects.
//!
//! Only reads set this off, so an idle prefix costs nothing, and a listing that fails costs only speed. A read whose
//! object is due for revalidation first looks for a page that names the object (`names/listed.rs`), and renews that
//! page if it is old and much used. If there is no such page, the object is revalidated on its own, and that counts
//! towards a new listing (`names/demand.rs`).
//!
//! Each directory is judged on its own, for each identity, so narrower listings go on where a policy refuses a wide
//! one. Without the right to list, each object is asked for. So is an object that is alone in its directory, once
//! `max_age` reaches `range_max_age`, since each directory needs a real read to show the right to read.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Method;

use super::listing::{ListReply, Lister};
use super::name_ref::NameRef;
use super::records;
use super::tuning::{LARGEST_FETCHED_ON_DOUBT, REFRESH_AFTER_DIVISOR, WORTH_RENEWING};
use crate::cache::base::time::Moment;
use crate::cache::names::access::Access;
use crate::cache::names::demand::Trial;
use crate::cache::names::listed::{Page, Scope};
use crate::cache::names::lookup::CachedHead;
use crate::cache::names::state::Validity;
use crate::s3::{Listing, Name, Operation, Query};

/// Confirms the cached version by a page that names it. True if the name then needs no revalidation of its own,
/// because the page is young, or is being renewed and will do until then.
pub fn confirm_by_page(name: &NameRef, max_age: Duration) -> bool {
    let cache = name.cache();
    let state = name.entry.read();
    let Some(validity) = state.validity(name.terms(), Access::Head) else {
        return false;
    };
    let cached = validity.cached.clone();
    let is_read_due = is_read_due(name, &validity, max_age);
    drop(state);
    if !cached.head.is_settled || name.entry.version_id.is_some() {
        return false;
    }
    let bucket = cache.listed.existing_bucket(name.name(), name.terms());
    let page = bucket.and_then(|bucket| cache.listed.page_naming(&bucket, name.name(), &cached.head));
    let Some(page) = page.filter(|page| page.exchange.sent > cache.listings_barrier.load()) else {
        return false;
    };
    if records::may_be_contradicted(name, &cached.head, page.exchange.true_at) {
        return false;
    }
    let age = cache.time.now().since(page.exchange.true_at);
    if age > max_age || !name.update(|state| state.confirm(name.terms(), &cached.head, page.exchange)) {
        return false;
    }
    if is_read_due {
        // The request that checks the right to read revalidates the object too, so the page has saved nothing.
        return true;
    }
    count_saving(name, &page);
    if age <= max_age / REFRESH_AFTER_DIVISOR {
        return true;
    }
    let is_worth_renewing = page.uses.load(Relaxed) >= WORTH_RENEWING;
    if is_worth_renewing && !page.is_renewing.swap(true, Relaxed) {
        let name = name.clone();
        tokio::spawn(async move { list_after(&name, &page.scope, Some(just_before(&page.first))).await });
    }
    is_worth_renewing
}

/// The name's head, if it came from the disk and the store has not confirmed it to this process.
pub fn unconfirmed_head(name: &NameRef) -> Option<Arc<CachedHead>> {
    let state = name.entry.read();
    let validity = state.validity(name.terms(), Access::Head)?;
    (validity.confirmed == Moment::NEVER).then(|| validity.cached.clone())
}

/// Whether the version is an earlier process's, and a page has shown since that the object was overwritten. A HEAD would
/// then only confirm that, so the reader had better ask for the bytes at once. A page can be wrong, which costs a
/// download, so this is for small objects alone.
pub fn is_likely_overwritten(name: &NameRef) -> bool {
    let Some(cached) = unconfirmed_head(name) else {
        return false;
    };
    let (listed, version) = (&name.cache().listed, &cached.head.version);
    let bucket = listed.existing_bucket(name.name(), name.terms());
    version.size <= LARGEST_FETCHED_ON_DOUBT
        && name.entry.version_id.is_none()
        && bucket.is_some_and(|bucket| listed.casts_doubt_on(&bucket, name.name(), version))
}

/// Whether the store must be asked anyway, since no read in this directory has lately shown the right to read.
/// A page then saves nothing, as happens when each object has a directory of its own.
fn is_read_due(name: &NameRef, validity: &Validity<'_>, max_age: Duration) -> bool {
    let now = name.cache().time.now();
    let access_max_age = name.limits().access_max_age;
    if validity.confirmed < now.before(max_age) {
        return validity.allowed < now.before(access_max_age);
    }
    // The read is a hit. A hit checks the right to read in the background once half of the allowed age has passed,
    // unless another hit has just done so.
    validity.allowed < now.before(access_max_age / REFRESH_AFTER_DIVISOR) && validity.directory.next_check.load() <= now
}

fn count_saving(name: &NameRef, page: &Page) {
    let uses = page.uses.fetch_add(1, Relaxed).saturating_add(1);
    if page.is_trial.load(Relaxed) {
        let demand = &name.cache().demand;
        demand.credit(name.name(), name.terms(), &page.scope.prefix, uses);
    }
}

/// Counts a revalidation of this name alone, and starts a listing if there have been enough.
pub fn note_revalidation(name: &NameRef, max_age: Duration) {
    if name.entry.version_id.is_some() || name.requester.is_throttled() {
        return;
    }
    let cache = name.cache();
    let now = cache.time.now();
    let may_list = |prefix: &str| may_list(name, prefix);
    if let Some(trial) = cache.demand.note(name.name(), name.terms(), may_list, now, max_age) {
        let name = name.clone();
        tokio::spawn(async move { list_up_to_key(&name, &trial, now.before(max_age / REFRESH_AFTER_DIVISOR)).await });
    }
}

/// Fetches one or two pages, so that one of them names the trial's key. Pages from before `oldest` count as gone.
async fn list_up_to_key(name: &NameRef, trial: &Trial, oldest: Moment) -> Option<()> {
    // A directory takes the fewest pages if each starts where the last one ended, or at the directory's start. But such
    // a page may end in front of the key and so cost a second request. Where an earlier trial has not paid, that risk
    // is not taken, and the page starts right at the key.
    if !trial.is_retry {
        let listed = &name.cache().listed;
        let end_of_last = listed
            .existing_bucket(name.name(), name.terms())
            .and_then(|bucket| listed.covered_until(&bucket, &trial.key, oldest))
            .filter(|key| key.starts_with(&trial.prefix));
        let listing = list_for(name, trial, end_of_last).await?;
        if listing.objects.last()?.name.key() >= trial.key.as_str() {
            return Some(());
        }
    }
    list_for(name, trial, Some(just_before(&trial.key))).await.map(drop)
}

async fn list_for(name: &NameRef, trial: &Trial, start_after: Option<String>) -> Option<Arc<Listing>> {
    let scope = Scope {
        prefix: trial.prefix.clone(),
        delimiter: None,
    };
    let Some(reply) = list_after(name, &scope, start_after).await else {
        let now = name.cache().time.now();
        name.cache().demand.pause(name.name(), name.terms(), &trial.prefix, now);
        return None;
    };
    reply.page?.is_trial.store(true, Relaxed);
    reply.listing
}

/// `None` unless the store gave a listing.
async fn list_after(name: &NameRef, scope: &Scope, start_after: Option<String>) -> Option<ListReply> {
    if name.requester.is_throttled() || !may_list(name, &scope.prefix) {
        return None;
    }
    let bucket = Name::new(name.name().bucket(), "").ok()?;
    let mut request = name.requester.request(Operation::ListObjectsV2, Method::GET, bucket);
    request.is_prefetch = true;
    request.query = Query::listing(&scope.prefix);
    for (parameter, value) in [("delimiter", &scope.delimiter), ("start-after", &start_after)] {
        if let Some(value) = value {
            request.query.set(parameter, value);
        }
    }
    let reply = name.requester.list(request, Lister::Background).await;
    reply.ok().filter(|reply| reply.listing.is_some())
}

fn may_list(name: &NameRef, prefix: &str) -> bool {
    Name::new(name.name().bucket(), prefix).is_ok_and(|prefix| name.requester.may_reach(&prefix))
}

/// A `start-after` that leaves little before `key`, in characters that every store takes.
fn just_before(key: &str) -> String {
    let mut before = key.to_owned();
    if let Some(last @ '1'..='~') = before.pop() {
        before.extend([char::from(last as u8 - 1), '~']);
    }
    before
}

#[cfg(test)]
mod tests;
