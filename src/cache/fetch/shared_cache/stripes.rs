//! Keeps two caches from waiting for each other.
//!
//! A request from another cache may have to wait for a fill of this one. If that fill were waiting for the shared
//! cache, it could be waiting for that very request. So while this cache answers for a stripe, its own fills of that
//! stripe go to the store, also those that have asked the shared cache already.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::cache::base::span::STRIPE;
use crate::s3::Name;

/// The same number on every machine and in every release, for the stripe that holds the byte at `offset`.
pub fn stripe_id(name: &Name, offset: u64) -> u64 {
    let digest: [u8; 32] = Sha256::digest(format!("{} {}", offset / STRIPE, name.as_str())).into();
    u64::from_be_bytes(std::array::from_fn(|at| digest[at]))
}

/// The stripes that requests are under way for, in either direction. Those requests are admitted, which bounds this.
#[derive(Default)]
pub struct Stripes(Arc<Mutex<HashMap<u64, InUse>>>);

#[derive(Default)]
struct InUse {
    holders: usize,
    is_answered_here: CancellationToken,
}

pub struct StripeHold {
    stripes: Arc<Mutex<HashMap<u64, InUse>>>,
    id: u64,
    is_answered_here: CancellationToken,
}

impl Stripes {
    pub fn hold(&self, id: u64) -> StripeHold {
        let mut stripes = self.0.lock();
        let stripe = stripes.entry(id).or_default();
        stripe.holders += 1;
        StripeHold {
            stripes: self.0.clone(),
            id,
            is_answered_here: stripe.is_answered_here.clone(),
        }
    }
}

impl StripeHold {
    pub(super) fn answer_here(&self) {
        self.is_answered_here.cancel();
    }

    pub(super) async fn is_answered_here(&self) {
        self.is_answered_here.cancelled().await;
    }
}

impl Drop for StripeHold {
    fn drop(&mut self) {
        let mut stripes = self.stripes.lock();
        if let Some(stripe) = stripes.get_mut(&self.id) {
            stripe.holders -= 1;
            if stripe.holders == 0 {
                stripes.remove(&self.id);
            }
        }
    }
}
