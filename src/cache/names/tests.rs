//! The freshness state, event by event. Moments are plain numbers here.

mod fences;
mod listings;

use std::sync::{Arc, Weak};

use super::access::{Access, Directories, Directory, Terms};
use super::catalog::{Catalog, Entry};
use super::listed::{ListedVersions, Scope};
use super::lookup::CachedHead;
use super::openings::{NamedBy, OpenedBy, Opening};
use super::state::State;
use crate::cache::base::address::ContentId;
use crate::cache::base::budget::{Budget, Use};
use crate::cache::base::time::{Exchange, Moment};
use crate::cache::blocks::map::BlockMap;
use crate::s3::{Head, Listed, Listing, Name, Version};

fn at(sent: i64, answered: i64) -> Exchange {
    Exchange {
        sent: Moment(sent),
        answered: Moment(answered),
        true_at: Moment(sent),
    }
}

fn version(etag: &str) -> Version {
    Version::new(etag, 1).unwrap()
}

fn head_with(etag: &str, change: impl FnOnce(&mut Head)) -> Arc<CachedHead> {
    let mut head = Head::from_lines(version(etag), b"", false).unwrap();
    change(&mut head);
    let blocks = BlockMap::new(ContentId { name: 0, version: 0 }, 1, Weak::<()>::new());
    CachedHead::new(head, blocks, &Budget::new(0))
}

fn head(etag: &str) -> Arc<CachedHead> {
    head_with(etag, |_| {})
}

fn directory(identity: Option<&str>) -> Arc<Directory> {
    let terms = Terms::new(identity.map(Arc::from), &Default::default());
    Directories::new(Budget::new(0)).of(&Name::service(), &terms)
}

/// The ETag that a read of bytes would get, when it was confirmed, and when reading was allowed.
fn readable(state: &State, directory: &Directory) -> Option<(String, i64, i64)> {
    let validity = state.validity(&directory.terms, Access::Bytes)?;
    let is_valid = validity.confirmed != Moment::NEVER && validity.allowed != Moment::NEVER;
    is_valid.then(|| {
        (
            validity.cached.head.version.etag.to_string(),
            validity.confirmed.0,
            validity.allowed.0,
        )
    })
}

fn list(state: &mut State, directory: &Directory, etag: &str, exchange: Exchange) {
    state.listed(&directory.terms, Some(&version(etag)), None, exchange);
}

#[test]
fn a_listing_that_is_applied_late_does_not_move_the_write_barrier_back() {
    let (mut state, directory) = (State::default(), directory(None));
    state.begin_write();
    state.end_write(Moment(30), Moment::NEVER);
    list(&mut state, &directory, "old", at(5, 10));
    state.found(&head("old"), &directory, Access::Bytes, at(20, 40));
    assert_eq!(readable(&state, &directory), None);
    list(&mut state, &directory, "old", at(50, 60));
    assert_eq!(
        readable(&state, &directory),
        None,
        "nor does a lagging listing confirm that answer"
    );
    state.found(&head("new"), &directory, Access::Bytes, at(70, 80));
    assert_eq!(readable(&state, &directory), Some(("new".into(), 70, 70)));
}

#[test]
fn nothing_is_confirmed_while_a_write_may_land() {
    let (mut state, directory) = (State::default(), directory(None));
    state.begin_write();
    state.found(&head("a"), &directory, Access::Bytes, at(1, 2));
    assert_eq!(readable(&state, &directory), None);
    state.end_write(Moment(3), Moment(100));
    state.found(&head("a"), &directory, Access::Bytes, at(50, 51));
    assert_eq!(readable(&state, &directory), None);
    state.found(&head("b"), &directory, Access::Bytes, at(101, 102));
    assert_eq!(readable(&state, &directory), Some(("b".into(), 101, 101)));
    assert_eq!(state.changed_outside(), Moment::NEVER);
}

#[test]
fn of_two_answers_that_overlapped_and_differ_neither_is_trusted() {
    let (mut state, directory) = (State::default(), directory(None));
    state.found(&head("a"), &directory, Access::Bytes, at(2, 5));
    state.found(&head("b"), &directory, Access::Bytes, at(1, 6));
    assert_eq!(readable(&state, &directory), None);
    assert_eq!(state.changed_outside(), Moment(6));
}

#[test]
fn a_listing_confirms_only_a_settled_head_and_never_the_right_to_read() {
    let directory = directory(None);
    for (is_settled, confirmed) in [(true, 10), (false, 1)] {
        let mut state = State::default();
        state.found(
            &head_with("a", |head| head.is_settled = is_settled),
            &directory,
            Access::Bytes,
            at(1, 2),
        );
        list(&mut state, &directory, "a", at(10, 11));
        assert_eq!(readable(&state, &directory), Some(("a".into(), confirmed, 1)));
    }
}

#[test]
fn only_a_later_get_undoes_a_refusal() {
    let (mut state, directory) = (State::default(), directory(None));
    state.found(&head("a"), &directory, Access::Bytes, at(1, 2));
    state.refused(&directory, Moment(10));
    list(&mut state, &directory, "a", at(11, 12));
    state.found(&head("a"), &directory, Access::Bytes, at(9, 13));
    assert!(!state.found(&head("a"), &directory, Access::Head, at(14, 15)));
    assert_eq!(readable(&state, &directory), None);
    state.found(&head("a"), &directory, Access::Bytes, at(16, 17));
    assert_eq!(readable(&state, &directory), Some(("a".into(), 16, 16)));
}

#[test]
fn one_read_vouches_for_its_directory_until_another_is_refused() {
    let directory = directory(None);
    let [mut idle, mut busy] = [(); 2].map(|()| State::default());
    idle.found(&head("a"), &directory, Access::Bytes, at(1, 2));
    busy.found(&head("b"), &directory, Access::Bytes, at(5, 6));
    assert_eq!(readable(&idle, &directory), Some(("a".into(), 1, 5)));
    busy.refused(&directory, Moment(7));
    busy.found(&head("b"), &directory, Access::Bytes, at(8, 9));
    assert_eq!(readable(&idle, &directory), Some(("a".into(), 1, 1)));
}

#[test]
fn a_head_shows_no_right_to_bytes_under_a_kms_key_or_for_a_new_identity() {
    let (own, team) = (directory(None), directory(Some("team")));
    let mut state = State::default();
    assert!(!state.found(
        &head_with("a", |head| head.is_under_kms = true),
        &own,
        Access::Head,
        at(1, 2)
    ));
    let mut state = State::default();
    assert!(state.found(&head("a"), &own, Access::Head, at(1, 2)));
    assert!(!state.found(&head("a"), &team, Access::Head, at(3, 4)));
    assert_eq!(readable(&state, &team), None);
    state.refused(&team, Moment(5));
    assert_eq!(readable(&state, &own), Some(("a".into(), 1, 1)));
}

#[test]
fn neither_an_earlier_version_nor_a_plain_neighbour_gives_the_right_to_a_kms_key() {
    let directory = directory(Some("team"));
    let secret = head_with("b", |head| head.is_under_kms = true);
    let mut state = State::default();
    state.found(&head("a"), &directory, Access::Bytes, at(1, 2));
    state.found(&secret, &directory, Access::Head, at(3, 4));
    assert_eq!(readable(&state, &directory), None);

    state.found(&secret, &directory, Access::Bytes, at(5, 6));
    state.found(&secret, &directory, Access::Head, at(7, 8));
    State::default().found(&head("c"), &directory, Access::Bytes, at(9, 10));
    assert_eq!(readable(&state, &directory), Some(("b".into(), 7, 5)));
    State::default().found(&secret, &directory, Access::Bytes, at(11, 12));
    assert_eq!(readable(&state, &directory), Some(("b".into(), 7, 11)));
}

#[test]
fn the_right_to_one_kms_key_is_not_the_right_to_another() {
    let under = |key: u8| {
        let lines =
            format!("x-amz-server-side-encryption:aws:kms\nx-amz-server-side-encryption-aws-kms-key-id:{key}\n");
        head_with("a", |head| {
            *head = Head::from_lines(version("a"), lines.as_bytes(), false).unwrap();
        })
    };
    let directory = directory(None);
    let mut state = State::default();
    state.found(&under(0), &directory, Access::Bytes, at(1, 2));
    for key in 1..10 {
        State::default().found(&under(key), &directory, Access::Bytes, at(3, 4));
        assert_eq!(readable(&state, &directory), Some(("a".into(), 1, 1)));
    }
    State::default().found(&under(0), &directory, Access::Bytes, at(5, 6));
    assert_eq!(readable(&state, &directory), Some(("a".into(), 1, 5)));

    // S3 can change an object's key and leave its ETag and date.
    state.found(&under(1), &directory, Access::Head, at(7, 8));
    assert_eq!(readable(&state, &directory), None);
}

#[test]
fn new_metadata_within_the_same_second_outdates_the_heads_of_other_identities() {
    let (own, team) = (directory(None), directory(Some("team")));
    let relabelled = head_with("a", |head| {
        *head = Head::from_lines(version("a"), b"x-amz-meta-label:2\n", false).unwrap();
    });
    let mut state = State::default();
    let unsettled = head_with("a", |head| head.is_settled = false);
    state.found(&unsettled, &own, Access::Bytes, at(1, 2));
    state.found(&relabelled, &team, Access::Bytes, at(3, 4));
    assert_eq!(readable(&state, &own), None);
    assert_eq!(readable(&state, &team), Some(("a".into(), 3, 3)));
}

#[test]
fn a_404_that_a_refusal_has_overtaken_is_not_kept() {
    let directory = directory(None);
    let mut state = State::default();
    state.refused(&directory, Moment(3));
    state.missing(Some((Arc::default(), &directory)), at(1, 4));
    assert!(state.not_found(&directory.terms).is_none());
    state.missing(Some((Arc::default(), &directory)), at(5, 6));
    assert!(state.not_found(&directory.terms).is_some());
}

#[test]
fn a_404_stays_until_a_write_or_a_listing_contradicts_it() {
    let directory = directory(None);
    let events: [fn(&mut State, &Directory); 2] = [
        |state, _| state.begin_write(),
        |state, directory| list(state, directory, "a", at(5, 6)),
    ];
    for event in events {
        let mut state = State::default();
        state.missing(Some((Arc::default(), &directory)), at(1, 2));
        assert_eq!(state.not_found(&directory.terms).map(|(_, at)| at), Some(Moment(1)));
        event(&mut state, &directory);
        assert!(state.not_found(&directory.terms).is_none());
    }
}

#[test]
fn an_evicted_name_gives_its_memory_back_and_keeps_its_barrier() {
    let budget = Budget::new(1 << 20);
    let catalog = Catalog::new(budget.clone());
    let name = Name::parse("lake/a").unwrap();
    let entry = catalog.entry(&name);
    let weight = budget.used(Use::Catalog);
    entry.update(|state| state.invalidate(Moment(7)));
    let with_mark = budget.used(Use::Catalog);
    assert!(Arc::ptr_eq(&entry, &catalog.entry(&name)));
    drop(entry);
    assert_eq!(budget.used(Use::Catalog), with_mark - weight);
    let entry = catalog.entry(&name);
    assert_eq!([6, 8].map(|sent| entry.read().trusts(Moment(sent))), [false, true]);
}

/// The allocator's next size class would cost each of a million names 32 bytes that the budget does not count.
#[test]
fn an_entry_and_its_reference_counts_fit_the_size_that_is_charged() {
    assert!(size_of::<Entry>() + 2 * size_of::<usize>() <= 224);
}

#[test]
fn each_key_belongs_to_the_latest_page_that_spanned_it() {
    let versions = ListedVersions::new(Budget::new(1 << 20));
    let name = |key: &str| Name::new("lake", key).unwrap();
    let bucket = versions.bucket(&name(""), &Terms::default());
    let insert = |objects: &[(&str, &str)], exchange| {
        let listed = |(key, etag): &(&str, &str)| Listed {
            name: name(key),
            version: Some(version(etag)),
            modified: None,
            is_in_archive_class: false,
        };
        versions.insert(
            &bucket,
            Scope::default(),
            &Listing {
                objects: objects.iter().map(listed).collect(),
                directories: Vec::new(),
            },
            exchange,
        );
    };
    let sent = |(key, etag)| {
        versions
            .page_naming(&bucket, &name(key), &head(etag).head)
            .map(|page| page.exchange.sent.0)
    };

    insert(&[("a", "1"), ("b", "1"), ("c", "1"), ("d", "1"), ("e", "1")], at(1, 2));
    insert(&[("b", "2"), ("d", "1")], at(3, 4));
    let asked = [("a", "1"), ("b", "1"), ("b", "2"), ("c", "1"), ("d", "1"), ("e", "1")];
    assert_eq!(asked.map(sent), [Some(1), None, Some(3), None, Some(3), Some(1)]);

    // It overlapped the second in time, and contradicts it. What both say keeps the later time.
    insert(&[("b", "1"), ("d", "1")], at(2, 5));
    assert_eq!([("b", "1"), ("b", "2"), ("d", "1")].map(sent), [None, None, Some(3)]);

    // The later of two rivals lends its time only if it spans every key of the other.
    insert(&[("x", "1"), ("y", "1")], at(8, 9));
    insert(&[("x", "1"), ("y", "1"), ("z", "1")], at(7, 10));
    assert_eq!([("x", "1"), ("z", "1")].map(sent), [Some(7); 2]);
}

#[test]
fn a_listing_excuses_one_opening_although_the_name_is_forgotten_in_between() {
    let catalog = Catalog::new(Budget::new(1 << 20));
    let name = Name::new("lake", "a.parquet").unwrap();
    // Nothing holds the entry, so each call gets a new one.
    let open = |listed, now| {
        catalog.entry(&name).update(|state| {
            state.openings.named_to_client(NamedBy::Listing, Moment(listed));
            state.openings.note_read(Opening::Suffix, Moment(now))
        })
    };
    assert_eq!(open(1, 2), OpenedBy::HeadOrListing);
    assert_eq!(open(1, 3), OpenedBy::ThisRead);
    assert_eq!(open(4, 5), OpenedBy::HeadOrListing);
}
