//! The promises for a page of a listing.

use std::time::Duration;

use super::floors::{self, Verdict, require};
use crate::proxy::model::history::{History, Listing, Right, Stamp, State};
use crate::proxy::model::settings::is_commit_log;
use crate::proxy::model::world::{Lag, World};

/// Gives the broken promise, and a key that shows it.
pub fn check(world: &World, history: &History, listing: &Listing) -> Result<(), (&'static str, usize)> {
    check_permission(world, history, listing).map_err(|promise| (promise, world.used[0]))?;
    if listing.entries.is_some() {
        let floor = floor(world, listing);
        for key in listing.keys.clone() {
            check_key(world, history, listing, key, floor).map_err(|promise| (promise, key))?;
        }
    }
    Ok(())
}

/// The page may come from the cache, or have been fetched ahead since its listing began.
fn floor(world: &World, listing: &Listing) -> Stamp {
    let names = || {
        listing
            .entries
            .iter()
            .flatten()
            .map(|entry| &world.keys[entry.key].name)
    };
    if listing.no_cache || names().any(|name| is_commit_log(name)) {
        return listing.began;
    }
    let ages = world.settings.ages(&listing.prefix);
    let mut cached_for = ages.absence;
    if listing.is_stale {
        cached_for = cached_for.saturating_add(ages.stale_absence);
    }
    let of_names = names().map(|name| world.settings.ages(name).page_ahead);
    let ahead_for = of_names.fold(ages.page_ahead, Duration::min);
    let fetched_ahead = listing.began.before(ahead_for).max(listing.first_began);
    listing.began.before(cached_for).min(fetched_ahead)
}

fn check_permission(world: &World, history: &History, listing: &Listing) -> Verdict {
    let denials = history.denials.iter();
    let denials =
        Vec::from_iter(denials.filter(|each| each.principal == listing.principal && each.right == Right::List));
    match listing.status {
        None | Some(500..) => Ok(()),
        Some(200) => require(
            floors::was_allowed(&denials, floor(world, listing), listing.ended),
            "a listing needs the right to list",
        ),
        Some(status) => {
            let was_denied = floors::first_denied(&denials, listing.began, listing.ended).is_some();
            require(
                status == 403 && was_denied,
                "a listing is refused only if the store refuses it",
            )
        }
    }
}

fn check_key(world: &World, history: &History, listing: &Listing, key: usize, floor: Stamp) -> Verdict {
    let entry = listing.entry(key);
    // Until when the store could have listed a state in this way.
    let listed_until = |state: &State| match (entry, world.quirks.lag) {
        (Some(entry), _) => entry.describes(state).then_some(state.until),
        (None, _) if state.content.is_none() => Some(state.until),
        (None, Lag::Omits(_)) => Some(state.from),
        (None, _) => None,
    };
    let earlier = history.states[key].iter().filter(|state| state.from < listing.ended);
    let until = earlier
        .filter_map(listed_until)
        .max()
        .ok_or("a page is one that the store would have given")?;
    let lag = match world.quirks.lag {
        Lag::None => Duration::ZERO,
        Lag::Omits(_) if entry.is_some() => Duration::ZERO,
        Lag::Omits(lag) | Lag::Trails(lag) => lag,
    };
    let began = listing.began;
    require(
        until >= floor.before(lag),
        "no listing is older than the settings allow",
    )?;
    require(
        until >= floors::after_writes(history, listing.node, key, began).before(lag),
        "a listing follows your writes",
    )?;
    require(
        until >= floors::after_purges(history, listing.node, key, began).before(lag),
        "a purge forgets listings",
    )
}
