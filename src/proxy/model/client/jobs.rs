//! What a client does next: one request, a job of several, or something behind the proxy's back.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::{JoinSet, spawn_blocking};

use super::list::{Pager, list};
use super::partial::read_in_part;
use super::read::{get, read};
use super::session::Session;
use super::write::write;
use crate::proxy::model::content::COLUMNS;
use crate::proxy::model::history::{Effect, Purge, Question, Right};
use crate::proxy::model::random::{one_in, pick};
use crate::proxy::model::settings::BUCKET;
use crate::proxy::model::world::{Clock, Dataset, STRIPE, World};
use crate::s3::{ByteRange, Name};

pub async fn act(session: &Session) {
    let world = &session.world;
    think(world).await;
    // Most actions go to the first keys, so that they collide.
    let key = world.used[fastrand::usize(..pick([1, 2, world.used.len()]))];
    if world.quirks.changes_rights && one_in(6) {
        change_rights(world, key);
    }
    if world.is_forgetful && one_in(3) {
        evict(session);
    }
    match (world.dataset, fastrand::u8(..100)) {
        (Dataset::TrainingSet, 0..12) => _ = session.leaving_sometimes(read_shuffled(session)).await,
        (Dataset::Paged, 0..50) => _ = session.leaving_sometimes(list_beside_writes(session)).await,
        (Dataset::Lake, _) => read_in_part(session).await,
        (Dataset::Crowded, 0..50) => overlap_with_a_listing(session).await,
        (_, 0..48) => _ = session.leaving_sometimes(read(session, question(world, key))).await,
        (_, 48..52) => _ = session.leaving_sometimes(read_in_sequence(session, key)).await,
        (_, 52..55) => _ = session.leaving_sometimes(scan(session, key)).await,
        (_, 55..57) => _ = session.leaving_sometimes(poll(session, key)).await,
        (_, 57..63) => _ = session.leaving_sometimes(list(session, prefix_of(world, key))).await,
        (_, 63..78) => write(session, key).await,
        (_, 78..93) => write_around(world, key),
        (_, 93..95) => evict(session),
        (_, 95..97) => purge(session, pick([&world.keys[key].name, prefix_of(world, key)])).await,
        (_, 97..99) => {
            let name = Name::new(BUCKET, &world.keys[key].name).unwrap();
            world.history.lock().note_warming(session.node, key);
            session.leaving_sometimes(session.proxy.warm(name)).await;
        }
        _ => world.damage_disk(),
    }
}

/// A name stays in the catalog while it has blocks, so those are usually evicted first. Only the fences and the disk
/// then remember the name.
fn evict(session: &Session) {
    if !one_in(3) {
        session.proxy.cache.evict_blocks();
    }
    session.proxy.cache.evict_names();
}

async fn think(world: &World) {
    let longest_ms = match world.clock {
        Clock::Paused if one_in(100) => pick([400_000, 400_000, 5_000_000]),
        Clock::Paused => pick([0, 0, 5, 50, 50, 500, 3000, 12_000]),
        Clock::Real => pick([0, 0, 2]),
    };
    world.pause(Duration::from_millis(fastrand::u64(..=longest_ms))).await;
}

fn prefix_of(world: &World, key: usize) -> &str {
    pick(["", world.directory_of(key), world.directory_of(key)])
}

fn question(world: &World, key: usize) -> Question {
    let size = world.keys[key].size;
    let reach = size + size / 8 + 1;
    let length = fastrand::u64(1..=pick([100, 20_000, reach]));
    let start = match fastrand::u8(..5) {
        0 => 0,
        1 | 2 if size > STRIPE => STRIPE.saturating_sub(fastrand::u64(..=length)),
        _ => fastrand::u64(..reach),
    };
    let part = Some(ByteRange::of(&(start..start + length)));
    let range = pick([
        None,
        None,
        part,
        part,
        part,
        Some(ByteRange::From(start)),
        Some(ByteRange::Suffix(length)),
    ]);
    let condition = if one_in(6) { world.earlier_content(key) } else { None };
    let (if_match, if_none_match) = pick([(condition, None), (None, condition)]);
    Question {
        key,
        is_head: range.is_none() && one_in(2),
        range,
        if_match,
        if_none_match,
        no_cache: one_in(20),
        ..Question::default()
    }
}

async fn read_in_sequence(session: &Session, key: usize) {
    let size = session.world.keys[key].size;
    let step = size / fastrand::u64(3..8) + 1;
    for start in (0..size).step_by(step as usize) {
        read(session, get(key, Some(ByteRange::of(&(start..start + step))))).await;
    }
}

/// Opens each listed object in turn and reads one column of it, as an engine does.
async fn scan(session: &Session, near: usize) {
    let world = &session.world;
    let (is_head, range) = pick([
        (true, None),
        (false, None),
        (false, Some(ByteRange::Suffix(4096))),
        (false, Some(ByteRange::Between(0, 999))),
    ]);
    let column = fastrand::usize(..COLUMNS);
    let is_pinned = one_in(3);
    let mut keys = list(session, prefix_of(world, near)).await;
    keys.retain(|key| world.used.contains(key));
    for key in keys.into_iter().take(8) {
        let opening = Question {
            is_head,
            ..get(key, range)
        };
        let Some(content) = read(session, opening).await else {
            continue;
        };
        let ranges = match content.as_parquet() {
            Some(file) => {
                let chunks = file.chunks.iter().map(|group| ByteRange::of(&group[column]));
                [ByteRange::Suffix(4096)].into_iter().chain(chunks).collect()
            }
            None => vec![ByteRange::Between(0, 999)],
        };
        for range in ranges {
            let question = Question {
                if_match: is_pinned.then_some(content),
                ..get(key, Some(range))
            };
            read(session, question).await;
        }
    }
}

/// Keeps one object in use by listings and range reads alone, while other clients may delete it or revoke access.
async fn poll(session: &Session, key: usize) {
    let world = &session.world;
    let interval = Duration::from_millis(pick([400, 2500]));
    for _ in 0..8 {
        list(session, world.directory_of(key)).await;
        read(
            session,
            get(key, Some(pick([ByteRange::Between(1, 9), ByteRange::Suffix(8)]))),
        )
        .await;
        world.pause(interval).await;
    }
}

/// Takes a long listing at an uneven pace. Between its pages, the keys that it has yet to reach are written through the
/// proxy and around it, and those that it has just reached are read.
async fn list_beside_writes(session: &Session) {
    let world = &session.world;
    let mut pager = Pager::new(session, pick(["", "a/"]));
    while pager.next().await.is_some() {
        let last = *pager.keys.last().unwrap();
        let ahead = fastrand::usize(last..world.keys.len().min(last + 12));
        match fastrand::u8(..20) {
            0..3 => write(session, ahead).await,
            3..9 => write_around(world, ahead),
            9..11 => _ = read(session, question(world, pick([last, ahead]))).await,
            11 => think(world).await,
            12 if one_in(2) => {
                world.pause(Duration::from_millis(50)).await;
                write_around(world, ahead);
                world.pause(Duration::from_millis(pick([700, 4000]))).await;
            }
            13 if one_in(4) => return,
            _ => {}
        }
    }
}

/// A training epoch that outlasts the shorter ages, while others change its objects.
async fn read_shuffled(session: &Session) {
    let world = &session.world;
    let mut keys = world.used.clone();
    fastrand::shuffle(&mut keys);
    let interval = Duration::from_millis(pick([0, 30, 150]));
    for key in keys {
        read(session, get(key, None)).await;
        if one_in(8) {
            write_around(world, *fastrand::choice(&world.used).unwrap());
        }
        world.pause(interval).await;
    }
}

/// Reads and writes every object once while another thread works through a long page, and then reads each again.
/// Nothing else touches them meanwhile, so no later event hides a wrong verdict.
async fn overlap_with_a_listing(session: &Session) {
    let world = &session.world;
    let mut tasks = JoinSet::new();
    let page_sent = world.page_sent.notified();
    let lister = session.clone();
    // The listing gets a thread of its own. On one of the runtime's workers, the tasks that it wakes would wait for it.
    let mut listing = spawn_blocking(move || Handle::current().block_on(list(&lister, "a/")));
    tokio::select! {
        () = page_sent => {}
        _ = &mut listing => return,
    }
    for &key in &world.used {
        let session = session.clone();
        tasks.spawn(async move {
            let question = Question {
                no_cache: true,
                ..get(key, None)
            };
            tokio::join!(read(&session, question), write(&session, key));
        });
    }
    tasks.join_all().await;
    listing.await.unwrap();
    let again = |&key| read(session, get(key, Some(ByteRange::From(1))));
    join_all(world.used.iter().map(again)).await;
}

async fn purge(session: &Session, prefix: &str) {
    let world = &session.world;
    let began = world.history.lock().stamp();
    // On a damaged disk a purge may fail to outlast a restart, but it must still take effect now.
    _ = session.proxy.purge(&format!("{BUCKET}/{prefix}")).await;
    let keys = world.keys_under(prefix, "");
    let mut history = world.history.lock();
    let ended = history.stamp();
    history.purges.push(Purge {
        node: session.node,
        keys,
        began,
        ended,
    });
}

pub fn write_around(world: &World, key: usize) {
    let effect = if one_in(8) {
        Effect::Delete
    } else {
        Effect::Store(world.new_content(key))
    };
    world.history.lock().apply(key, effect);
}

fn change_rights(world: &World, key: usize) {
    let principal = *fastrand::choice(&world.principals).unwrap();
    let [directory, object] = world.rights_to_read(key);
    let mut history = world.history.lock();
    match fastrand::u8(..10) {
        0 | 1 => history.deny(principal, directory),
        2 => history.deny(principal, object),
        3 => history.deny(principal, Right::List),
        _ => history.grant_some(),
    }
}
