//! Revalidation in bulk. Reads drive it: they start a listing once that is cheaper than asking for each object, and
//! renew the pages that they use. So an idle prefix costs nothing, and a listing that fails costs only speed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Method;

use super::listing::{ListReply, Lister};
use super::name_ref::NameRef;
use crate::cache::base::time::Moment;
use crate::cache::names::access::Access;
use crate::cache::names::listed::{Bucket, Scope};
use crate::s3::{Name, Operation, Query};

/// A page is renewed in the second half of its life, once it has saved this many requests.
const WORTH_RENEWING: u32 = 6;
/// After a listing has failed or was refused.
const PAUSE: Duration = Duration::from_secs(30);

impl NameRef {
    /// Confirms the cached version by a page that names it. True if that spares a request of its own: the page is
    /// young, or is being renewed and will do until then.
    pub(super) fn confirm_by_page(&self, max_age: Duration) -> bool {
        let cache = self.cache();
        let state = self.entry.read();
        let Some(cached) = state
            .validity(self.terms(), Access::Head)
            .map(|validity| validity.cached.clone())
        else {
            return false;
        };
        drop(state);
        if !cached.head.is_settled || self.entry.version_id.is_some() {
            return false;
        }
        let bucket = cache.listed.bucket(self.name(), self.terms());
        let page = cache.listed.page_naming(&bucket, self.name(), &cached.head);
        let Some(page) = page.filter(|page| page.exchange.sent > cache.listings_barrier.load()) else {
            return false;
        };
        let age = cache.time.now().since(page.exchange.true_at);
        if age > max_age || !self.update(|state| state.confirm(self.terms(), &cached.head, page.exchange)) {
            return false;
        }
        let uses = page.uses.fetch_add(1, Relaxed) + 1;
        if age > max_age / 2 && uses >= WORTH_RENEWING && !page.is_renewing.swap(true, Relaxed) {
            let name = self.clone();
            tokio::spawn(async move {
                name.list_after(&bucket, &page.scope, Some(just_before(&page.first)))
                    .await
            });
        }
        age <= max_age / 2 || uses >= WORTH_RENEWING
    }

    /// Counts a revalidation of this name alone, and starts a listing if there have been enough.
    pub(super) fn note_revalidation(&self, max_age: Duration) {
        let cache = self.cache();
        let now = cache.time.now();
        let bucket = cache.listed.bucket(self.name(), self.terms());
        let Some(keys) = bucket.demand.lock().note(self.name().key(), now, max_age) else {
            return;
        };
        let name = self.clone();
        tokio::spawn(async move { name.list_around(&bucket, keys, now.before(max_age / 2)).await });
    }

    /// Lists the directory that holds `keys`, from the first of them that no page since `oldest` reaches.
    async fn list_around(&self, bucket: &Arc<Bucket>, mut keys: Vec<String>, oldest: Moment) -> Option<()> {
        let mut prefix = common_directory(keys.first()?, keys.last()?).to_owned();
        if !self.may_list(&prefix) {
            prefix = common_directory(self.name().key(), self.name().key()).to_owned();
            keys.retain(|key| key.starts_with(&prefix));
        }
        let scope = Scope {
            prefix,
            delimiter: None,
        };
        let first = keys.first()?;
        // Starting where the last page ends packs them. If that falls short, the reads are further on.
        let gap = self.cache().listed.covered_until(bucket, first, oldest);
        let mut reply = self
            .list_after(bucket, &scope, gap.filter(|key| key.starts_with(&scope.prefix)))
            .await?;
        if reply
            .listing
            .as_ref()?
            .objects
            .last()
            .is_some_and(|last| last.name.key() < first.as_str())
        {
            reply = self.list_after(bucket, &scope, Some(just_before(first))).await?;
        }
        let mut demand = bucket.demand.lock();
        demand.trial = demand.trial.take().or(reply.page);
        Some(())
    }

    async fn list_after(&self, bucket: &Bucket, scope: &Scope, start_after: Option<String>) -> Option<ListReply> {
        if self.is_throttled() || !self.may_list(&scope.prefix) {
            return None;
        }
        let name = Name::new(self.name().bucket(), "").ok()?;
        let mut request = self.requester.request(Operation::ListObjectsV2, Method::GET, name);
        request.is_prefetch = true;
        request.query = Query::listing(&scope.prefix);
        for (parameter, value) in [("delimiter", &scope.delimiter), ("start-after", &start_after)] {
            if let Some(value) = value {
                request.query.set(parameter, value);
            }
        }
        let reply = self.requester.list(request, Lister::Background).await;
        let reply = reply.ok().filter(|reply| reply.listing.is_some());
        if reply.is_none() {
            bucket.demand.lock().paused_until = self.cache().time.now().after(PAUSE);
        }
        reply
    }

    fn may_list(&self, prefix: &str) -> bool {
        Name::new(self.name().bucket(), prefix).is_ok_and(|prefix| self.requester.may_reach(&prefix))
    }
}

fn common_directory<'a>(one: &'a str, other: &str) -> &'a str {
    let mut directories = one.rmatch_indices('/').map(|(slash, _)| &one[..=slash]);
    directories
        .find(|directory| other.starts_with(directory))
        .unwrap_or_default()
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
mod tests {
    use super::*;

    #[test]
    fn a_listing_starts_in_the_right_directory_and_before_its_key() {
        assert_eq!(common_directory("set/1/a", "set/10/a"), "set/");
        assert_eq!(common_directory("a/b", "ab"), "");
        for (key, before) in [("d/0999", "d/0998~"), ("d/10", "d/1"), ("d/é", "d/")] {
            assert_eq!(just_before(key), before);
        }
    }
}
