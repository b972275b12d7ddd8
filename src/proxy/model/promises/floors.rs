//! What reads and listings are both held to.

use std::time::Duration;

use crate::proxy::model::history::{Denial, History, Stamp};
use crate::proxy::model::world::{Lag, World};

/// The promise that was broken.
pub type Verdict = Result<(), &'static str>;

pub fn require(holds: bool, promise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(promise) }
}

/// How much older than it seems the version in a listing may be.
pub fn trailing(world: &World) -> Duration {
    match world.quirks.lag {
        Lag::Trails(lag) => lag,
        Lag::None | Lag::Omits(_) => Duration::ZERO,
    }
}

/// A request that begins after a write has ended, even a refused one, relies on nothing from before that write.
pub fn after_writes(history: &History, node: usize, key: usize, began: Stamp) -> Stamp {
    let mut floor = Stamp::default();
    for write in history.writes.iter().filter(|write| write.node == node) {
        if write.ended < began && write.received != Stamp::NEVER && write.keys.contains(&key) {
            let has_landed = write.landed != Stamp::NEVER;
            floor = floor.max(if has_landed { write.landed } else { write.received });
        }
    }
    // One that has yet to land leaves nothing to rely on.
    floor.min(began)
}

pub fn after_purges(history: &History, node: usize, key: usize, began: Stamp) -> Stamp {
    let purges = history.purges.iter().filter(|purge| purge.node == node);
    let over = purges.filter(|purge| purge.ended < began && purge.keys.contains(&key));
    over.map(|purge| purge.began).max().unwrap_or_default()
}

/// Whether some point from `floor` to `ended` was in none of `denials`, which are in the order of their starts.
pub fn was_allowed(denials: &[&Denial], floor: Stamp, ended: Stamp) -> bool {
    let mut earliest = floor;
    for denial in denials {
        if denial.from <= earliest {
            earliest = earliest.max(denial.until);
        }
    }
    earliest < ended
}

/// When one of `denials` was first in force, from `began` to `ended`.
pub fn first_denied(denials: &[&Denial], began: Stamp, ended: Stamp) -> Option<Stamp> {
    let overlapping = denials
        .iter()
        .find(|denial| denial.from < ended && denial.until > began);
    overlapping.map(|denial| denial.from.max(began))
}
