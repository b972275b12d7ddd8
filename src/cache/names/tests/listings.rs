//! Listings that overlap with lookups, and the example at the top of `state`.

use std::time::SystemTime;

use tokio::sync::watch;

use super::*;
use crate::cache::names::lookup::{Lookup, LookupKind};
use crate::cache::names::on_disk::{StoredView, StoredViews};
use crate::cache::names::record::Provenance;
use crate::s3::ByteRange;

#[test]
fn the_example_of_the_state_module_holds() {
    let directory = directory(None);
    let mut state = State::default();
    state.found(&head("a"), &directory, Access::Bytes, at(10, 30));
    assert_eq!(readable(&state, &directory), Some(("a".into(), 10, 10)));
    state.begin_write();
    assert_eq!(readable(&state, &directory), None);
    state.end_write(Moment(60), Moment(60));
    assert_eq!(state.barrier_for_any_version(), Moment(60));
    assert!(state.last_head().is_none());
    state.found(&head("a"), &directory, Access::Head, at(40, 70));
    assert_eq!(readable(&state, &directory), None);
    state.found(&head("b"), &directory, Access::Bytes, at(80, 100));
    assert_eq!(readable(&state, &directory), Some(("b".into(), 80, 80)));
    list(&mut state, &directory, "b", at(200, 220));
    assert_eq!(readable(&state, &directory), Some(("b".into(), 200, 80)));
    assert_eq!(state.changed_outside(), Moment::NEVER);
    list(&mut state, &directory, "c", at(300, 320));
    assert_eq!(readable(&state, &directory), None);
    assert_eq!(state.changed_outside(), Moment(320));
    assert!(!state.trusts(Moment(310)));
    state.found(&head("c"), &directory, Access::Head, at(310, 330));
    assert_eq!(readable(&state, &directory), Some(("c".into(), 310, 310)));
}

/// The version that is readable after a lookup that was sent at 1, and listings that overlapped it. The answers are
/// taken in with the lookup's at each possible place, and all orders must give the same. `known` is an earlier head.
fn after_overlap(known: Option<&str>, looked_up: &str, listed: &[&str]) -> Option<String> {
    let directory = directory(None);
    let outcomes = Vec::from_iter((0..=listed.len()).map(|place| {
        let mut state = State::default();
        if let Some(etag) = known {
            state.found(&head(etag), &directory, Access::Bytes, at(-2, -1));
        }
        let mut answers = Vec::from_iter(listed.iter().copied().map(Some));
        answers.insert(place, None);
        for (answered, answer) in (10..).zip(answers) {
            match answer {
                Some(etag) => list(&mut state, &directory, etag, at(2, answered)),
                None => _ = state.found(&head(looked_up), &directory, Access::Bytes, at(1, answered)),
            }
        }
        readable(&state, &directory).map(|(etag, ..)| etag)
    }));
    assert!(outcomes.iter().all(|each| *each == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

#[test]
fn a_lookup_counts_if_every_listing_beside_it_names_its_version_whichever_is_answered_first() {
    for known in [None, Some("a"), Some("b"), Some("older")] {
        for listed in [&["a"][..], &["a", "a"], &["a", "a", "a"]] {
            assert_eq!(after_overlap(known, "a", listed).as_deref(), Some("a"));
        }
        for listed in [&["b"][..], &["a", "b"], &["b", "a"], &["a", "b", "a"], &["b", "b"]] {
            assert_eq!(after_overlap(known, "a", listed), None, "{known:?}, {listed:?}");
        }
    }
}

#[test]
fn a_late_listing_and_a_late_lookup_together_do_not_bring_an_old_version_back() {
    let directory = directory(None);
    let mut state = State::default();
    state.found(&head("new"), &directory, Access::Bytes, at(3, 4));
    list(&mut state, &directory, "old", at(2, 5));
    state.found(&head("old"), &directory, Access::Bytes, at(1, 6));
    assert_eq!(readable(&state, &directory), None);
}

#[test]
fn a_listing_with_another_date_or_no_version_voids_a_lookup_under_way() {
    let directory = directory(None);
    for (version, modified) in [(Some(version("a")), Some(SystemTime::UNIX_EPOCH)), (None, None)] {
        let mut state = State::default();
        state.listed(&directory.terms, version.as_ref(), modified, at(2, 3));
        state.found(&head("a"), &directory, Access::Bytes, at(1, 4));
        assert_eq!(readable(&state, &directory), None);
    }
}

#[test]
fn a_listing_that_agrees_excuses_no_write_invalidation_404_or_refusal() {
    let directory = directory(None);
    let events: [fn(&mut State, &Arc<Directory>); 5] = [
        |state, _| state.begin_write(),
        |state, _| {
            state.begin_write();
            state.end_write(Moment(5), Moment(5));
        },
        |state, _| state.invalidate(Moment(5)),
        |state, _| state.missing(None, at(4, 5)),
        |state, directory| state.refused(directory, Moment(5)),
    ];
    for event in events {
        for listing_is_first in [true, false] {
            let mut state = State::default();
            if listing_is_first {
                list(&mut state, &directory, "a", at(2, 3));
            }
            event(&mut state, &directory);
            list(&mut state, &directory, "a", at(6, 7));
            state.found(&head("a"), &directory, Access::Bytes, at(1, 8));
            assert_eq!(readable(&state, &directory), None);
        }
    }
}

#[test]
fn a_404_that_a_listing_has_overtaken_is_not_kept() {
    let directory = directory(None);
    let mut state = State::default();
    list(&mut state, &directory, "a", at(2, 3));
    state.missing(Some((Arc::default(), &directory)), at(1, 4));
    assert!(state.not_found(&directory.terms).is_none());
}

#[test]
fn an_overtaken_lookup_still_brings_its_bytes_but_no_later_reader_relies_on_it_unseen() {
    let directory = directory(None);
    let mut state = State::default();
    state.lookup_sent(Arc::new(Lookup {
        request: LookupKind::Head,
        kind: LookupKind::Bytes(ByteRange::Between(0, 99)),
        terms: Terms::default(),
        sent: Moment(1),
        oldest: Moment(1),
        with_checksums: false,
        is_prefetch: true,
        answer: watch::Sender::new(None),
    }));
    list(&mut state, &directory, "a", at(2, 3));
    assert!(state.not_in_lookups(&(0..100), 100).is_empty());
    assert!(!state.trusts(Moment(1)));
    let replaces_bytes = |etag| state.is_superseded_by(at(1, 4), Some(&head(etag).head));
    assert_eq!(["a", "b"].map(replaces_bytes), [true, false]);
}

#[test]
fn a_record_that_is_being_read_outlasts_a_listing_and_counts_only_if_they_agree() {
    let directory = directory(None);
    for (listed, expected) in [("a", Some(("a".into(), 1, 1))), ("b", None)] {
        let mut state = State::default();
        let revision = state.revision();
        list(&mut state, &directory, listed, at(2, 3));
        assert!(state.is_blank() && state.revision() == revision);
        let stored = StoredView {
            cached: head("a"),
            provenance: Provenance {
                terms: directory.terms.digest(),
                process: 7,
                principal: 0,
                confirmed: Moment(1),
                access: Access::Bytes,
                allowed: Moment(1),
            },
        };
        state.restored(StoredViews::with(vec![stored], &Budget::new(0)), 7);
        state.claim_stored_view(&directory, |_| (Moment(1), Moment(1)));
        assert_eq!(readable(&state, &directory), expected);
    }
}
