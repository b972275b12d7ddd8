//! The lookup of a hit, and the revalidation in the background that keeps an object in use a hit.
//!
//! A hit needs two things to be recent: the confirmation of the version, and the proof that the reader may read it.
//! Once either is half as old as allowed, the hit starts a request that renews it, and does not wait for the answer.

use std::sync::Arc;
use std::time::Duration;

use super::bulk;
use super::name_ref::NameRef;
use super::options::LookupOptions;
use super::pinned::PinnedVersion;
use super::probe::ProbeOptions;
use super::register::Registered;
use super::tuning::{LOOKUP_MEMORY, REFRESH_AFTER_DIVISOR, REFRESH_PAUSE_DIVISOR, REFRESH_UPSTREAM_AGE_DIVISOR};
use crate::cache::base::budget::Priority;
use crate::cache::base::time::Moment;
use crate::cache::names::lookup::{CachedHead, LookupKind};

/// The version and its age, if the catalog's confirmation is young enough. Otherwise `name` is handed back.
pub fn fresh(name: NameRef, options: &LookupOptions<'_>) -> Result<(PinnedVersion, Duration), NameRef> {
    match fresh_head(&name, options) {
        Some((cached, age)) => Ok((PinnedVersion { handle: name, cached }, age)),
        None => Err(name),
    }
}

fn fresh_head(name: &NameRef, options: &LookupOptions<'_>) -> Option<(Arc<CachedHead>, Duration)> {
    if options.max_age.is_zero() || options.limits.access_max_age.is_zero() {
        return None;
    }
    let now = name.cache().time.now();
    let state = name.entry.read();
    let validity = state.validity(name.terms(), options.access())?;
    if !options.is_version_met(&validity, now) || !options.is_access_met(&validity, now) {
        return None;
    }
    let age = now.since(validity.confirmed);
    let cached = validity.cached.clone();
    let access_max_age = options.limits.access_max_age;
    let is_version_due = age > options.max_age / REFRESH_AFTER_DIVISOR && state.may_refresh(now);
    let is_access_due = now.since(validity.allowed) > access_max_age / REFRESH_AFTER_DIVISOR;
    let mut directory_to_check = None;
    if is_access_due && validity.directory.next_check.load() <= now {
        directory_to_check = Some(validity.directory.clone());
    }
    drop(state);

    if is_version_due && refresh(name, options, now) {
        return Some((cached, age));
    }
    if let Some(directory) = directory_to_check {
        // Several hits may get here at once. Only the one that moves the next check into the future sends a request.
        let was_due_at = directory
            .next_check
            .advance(now.after(access_max_age / REFRESH_PAUSE_DIVISOR));
        if was_due_at <= now {
            ask_in_background(name, LookupKind::OneByte, Duration::ZERO);
        }
    }
    Some((cached, age))
}

/// Renews the confirmation of the version. True if that takes a lookup, which renews the right to read as well.
fn refresh(name: &NameRef, options: &LookupOptions<'_>, now: Moment) -> bool {
    let max_age = options.max_age;
    let pause = max_age / REFRESH_PAUSE_DIVISOR;
    if !name.entry.update(|state| state.begin_refresh(now, pause)) {
        return false;
    }
    if options.revalidates_in_bulk() {
        if bulk::confirm_by_page(name, max_age) {
            return false;
        }
        bulk::note_revalidation(name, max_age);
    }
    let needs_get = options.range.is_some() && name.entry.read().needs_get(name.terms());
    let kind = if needs_get {
        LookupKind::OneByte
    } else {
        LookupKind::Head
    };
    let upstream_age = max_age.min(options.limits.access_max_age) / REFRESH_UPSTREAM_AGE_DIVISOR;
    ask_in_background(name, kind, upstream_age);
    true
}

fn ask_in_background(name: &NameRef, kind: LookupKind, max_age: Duration) {
    let Some(lease) = name.tiers().admission.try_lease(Priority::ReadAhead, LOOKUP_MEMORY) else {
        return;
    };
    let options = ProbeOptions {
        max_age,
        with_checksums: false,
        must_show_access: false,
        is_prefetch: true,
        is_for_a_get: false,
        via: Vec::new(),
        lease: lease.into(),
    };
    name.entry
        .update(|state| Registered::new(name, state, kind, options))
        .send(name);
}
