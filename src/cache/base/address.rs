//! The addresses of cached bytes. A purge changes the addresses under a prefix, so nothing has to find the bytes.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use arc_swap::ArcSwap;
use sha2::{Digest, Sha256};

use crate::s3::{Name, Version};

/// The most purged prefixes that are remembered. Beyond that, the two with the longest common start are replaced by a
/// purge of that start, which also drops some objects that nobody asked to purge.
const MAX_PURGES: usize = 1024;
/// No `BUCKET/KEY` is longer.
const MAX_NAME: usize = 255 + 1 + 1024;

/// One version of one object. Both halves are well-mixed hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ContentId {
    pub name: u64,
    pub version: u64,
}

/// All that addresses depend on besides the object.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::cache) struct Scheme {
    /// Secret, so that no client can choose two names with one address.
    pub salt: [u8; 32],
    /// Each purged prefix and its generation. A purge replaces those under it, so the longest match is the latest.
    pub purges: BTreeMap<Vec<u8>, u64>,
}

impl Scheme {
    pub fn new() -> Self {
        Self {
            salt: random(),
            purges: BTreeMap::new(),
        }
    }

    fn generation(&self, mut name: &[u8]) -> u64 {
        while let Some((prefix, generation)) = self.purges.range::<[u8], _>((Unbounded, Included(name))).next_back() {
            if name.starts_with(prefix) {
                return *generation;
            }
            name = common_prefix(name, prefix);
        }
        0
    }

    fn purge(&mut self, prefix: &[u8]) {
        self.purges.retain(|each, _| !each.starts_with(prefix));
        // The generation is random. A counter could give the same number twice, if a crash lost the first purge's state
        // file.
        self.purges.insert(prefix.into(), u64::from_le_bytes(random()));
        if self.purges.len() > MAX_PURGES {
            let neighbours = self.purges.keys().zip(self.purges.keys().skip(1));
            let shared = neighbours
                .map(|(one, next)| common_prefix(one, next))
                .max_by_key(|shared| shared.len());
            let wider = shared.unwrap_or_default().to_vec();
            self.purge(&wider);
        }
    }

    fn hash_name(&self, store: &str, name: &Name) -> Sha256 {
        let mut hash = Sha256::new_with_prefix(self.salt);
        hash.update(self.generation(name.as_str().as_bytes()).to_le_bytes());
        add_field(&mut hash, store);
        add_field(&mut hash, name.as_str());
        hash
    }
}

#[derive(Clone)]
pub struct Addresses {
    /// The disk tier shares the scheme and stores it, so that addresses stay the same after a restart.
    pub scheme: Arc<ArcSwap<Scheme>>,
}

impl Addresses {
    pub fn new(scheme: Scheme) -> Self {
        Self {
            scheme: Arc::new(ArcSwap::from_pointee(scheme)),
        }
    }

    /// `store` identifies the upstream, so that a bucket which is pointed at another store does not get the old one's
    /// bytes.
    pub fn name_key(&self, store: &str, name: &Name) -> u64 {
        finish(self.scheme.load().hash_name(store, name))
    }

    pub fn content_id(&self, store: &str, name: &Name, version: &Version) -> ContentId {
        let mut hash = self.scheme.load().hash_name(store, name);
        let name = finish(hash.clone());
        add_field(&mut hash, &version.etag);
        hash.update(version.size.to_le_bytes());
        ContentId {
            name,
            version: finish(hash),
        }
    }

    /// Gives new addresses to the names that start with `prefix`.
    pub fn purge(&self, prefix: &str) {
        if prefix.len() <= MAX_NAME {
            self.scheme.rcu(|scheme| {
                let mut scheme = Scheme::clone(scheme);
                scheme.purge(prefix.as_bytes());
                scheme
            });
        }
    }
}

fn add_field(hash: &mut Sha256, field: &str) {
    hash.update((field.len() as u32).to_le_bytes());
    hash.update(field);
}

fn finish(hash: Sha256) -> u64 {
    let digest: [u8; 32] = hash.finalize().into();
    u64::from_le_bytes(std::array::from_fn(|at| digest[at]))
}

fn common_prefix<'a>(one: &'a [u8], other: &[u8]) -> &'a [u8] {
    &one[..one.iter().zip(other).take_while(|(left, right)| left == right).count()]
}

/// The keys of a `RandomState` come from the system. Tests draw from the thread's generator, so that a seed replays.
fn random<const N: usize>() -> [u8; N] {
    let secret = RandomState::new();
    std::array::from_fn(|at| {
        if cfg!(test) {
            fastrand::u8(..)
        } else {
            secret.hash_one(at) as u8
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn key(addresses: &Addresses, name: &str) -> u64 {
        addresses.name_key("store", &Name::parse(name).unwrap())
    }

    #[test]
    fn every_field_counts() {
        let addresses = Addresses::new(Scheme::new());
        let id = |store, name, etag, size| {
            addresses.content_id(store, &Name::parse(name).unwrap(), &Version::new(etag, size).unwrap())
        };
        let first = id("store", "ab/k", "1", 1);
        assert_eq!(first.name, key(&addresses, "ab/k"));
        assert_ne!(first.name, key(&Addresses::new(Scheme::new()), "ab/k"));
        for other in [id("store", "ab/k", "2", 1), id("store", "ab/k", "1", 2)] {
            assert!(other.name == first.name && other.version != first.version);
        }
        for other in [id("storea", "b/k", "1", 1), id("other", "ab/k", "1", 1)] {
            assert!(other.name != first.name && other.version != first.version);
        }
    }

    proptest! {
        #![proptest_config(crate::s3::seeded())]
        #[test]
        fn a_purge_moves_its_prefix_alone_and_never_back(
            prefixes in prop::collection::vec("b/[ab]{0,3}", 1..12),
            name in "b/[ab]{0,4}",
        ) {
            let addresses = Addresses::new(Scheme::new());
            let mut seen = vec![key(&addresses, &name)];
            for prefix in prefixes {
                addresses.purge(&prefix);
                let now = key(&addresses, &name);
                prop_assert_eq!(seen.last() != Some(&now), name.starts_with(&prefix));
                prop_assert_eq!(!seen.contains(&now), name.starts_with(&prefix));
                seen.push(now);
            }
        }
    }

    #[test]
    fn too_many_purges_are_merged_and_none_is_undone() {
        let mut scheme = Scheme::new();
        let names = Vec::from_iter((0..MAX_PURGES + 50).map(|number| format!("lake/{number}/")));
        names.iter().for_each(|name| scheme.purge(name.as_bytes()));
        assert!(scheme.purges.len() <= MAX_PURGES);
        assert!(names.iter().all(|name| scheme.generation(name.as_bytes()) != 0));
        assert_eq!(scheme.generation(b"lake/other"), 0);
    }
}
