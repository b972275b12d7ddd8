//! Learns the storage classes of a trace's first objects, which may have been archived since the trace was written.
//!
//! A HEAD shows an object's class without a fee. But dozens of steps start at once, before any answer has come, so a
//! HEAD for each would add as many requests. The first few objects of a neighbourhood therefore get a HEAD, and the others
//! share one listing. An object that the listing does not reach gets a HEAD after all.
//!
//! Objects that are on disk from an earlier run wait for that listing too, where an age is allowed. It revalidates them
//! all at once, where each would otherwise send a HEAD.
//!
//! A name's *neighbourhood* is the directory above the first number in its key, as `cache/names/archived.rs` explains.

use std::sync::Arc;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::cache::NameRef;
use crate::s3::Name;

/// A page may be hundreds of kilobytes, so a neighbourhood of one or two files is not listed.
const HEADS_PER_NEIGHBOURHOOD: usize = 2;
/// More than there are steps under way.
const MAX_NEIGHBOURHOODS: u64 = 128;

#[derive(Default)]
struct Neighbourhood {
    headed: Mutex<Vec<Name>>,
    /// The last name of its first page, or `None` if there is no page.
    listed_until: OnceCell<Option<Name>>,
}

impl Neighbourhood {
    fn may_head(&self, name: &Name) -> bool {
        let mut headed = self.headed.lock();
        if headed.len() < HEADS_PER_NEIGHBOURHOOD && !headed.contains(name) {
            headed.push(name.clone());
        }
        headed.contains(name)
    }
}

pub struct Classes(Cache<String, Arc<Neighbourhood>>);

impl Default for Classes {
    fn default() -> Self {
        let neighbourhoods = Cache::builder()
            .max_capacity(MAX_NEIGHBOURHOODS)
            .eviction_policy(EvictionPolicy::lru());
        Self(neighbourhoods.build())
    }
}

impl Classes {
    /// Asks the store for this object's storage class, unless it has already told that of one in the same neighbourhood.
    pub async fn learn(&self, name: &NameRef) {
        let is_seen = name.prefetch().is_in_a_seen_neighbourhood();
        if is_seen && !name.prefetch().awaits_confirmation().await {
            return;
        }
        let neighbourhood = self.0.get_with_by_ref(name.prefetch().neighbourhood(), Arc::default);
        if !neighbourhood.may_head(name.name()) {
            let last = neighbourhood.listed_until.get_or_init(|| last_listed(name)).await;
            if last.as_ref().is_some_and(|last| name.name().key() <= last.key()) {
                return;
            }
        }
        if !is_seen {
            drop(name.prefetch().open(None).await);
        }
    }
}

/// The cache notes the class of every object that a listing names.
async fn last_listed(name: &NameRef) -> Option<Name> {
    let listing = name
        .prefetch()
        .peek_listing(&Name::parse(name.prefetch().neighbourhood()).ok()?)
        .await?;
    // Some stores list in no order, and the last name of such a page says nothing of which others are on it.
    if !listing.objects.is_sorted_by_key(|listed| listed.name.key()) {
        return None;
    }
    Some(listing.objects.last()?.name.clone())
}
