//! Only bytes that a client was sent pay for prefetching.

use tokio::time::sleep;

use super::rig::{HOUR, MINUTE, Rig, get, get_range, list};
use super::store::Store;

const CHANGING: &str = "lake/set/z";

/// How many requests reach the store while a client lists a directory and reads its two small files, but none of the
/// large ones that follow. Before that, the client may ask for 8 MiB of an object that has shrunk.
async fn requests_for_two_files(reads_in_vain: bool) -> usize {
    let names = ["a", "b", "c", "d", "e", "f", "z"].map(|name| format!("lake/set/{name}"));
    let store = Store::new(names.clone(), 2 << 20);
    store.change(CHANGING, |object| object.size = 64 << 20);
    for small in &names[..2] {
        store.change(small, |object| object.size = 1000);
    }
    let rig = Rig::new(store, |config| config.freshness.max_age = HOUR).await;
    assert_eq!(rig.send(get_range(CHANGING, "100-199")).await.status, 206);
    rig.store
        .change(CHANGING, |object| (object.version, object.size) = (1, 10));
    if reads_in_vain {
        assert_eq!(rig.send(get_range(CHANGING, "8388608-16777215")).await.status, 416);
    }
    sleep(MINUTE).await;
    let at_once = rig.cost([list("set/"), get(&names[0]), get(&names[1])]).await;
    sleep(MINUTE).await;
    at_once + rig.store.take_asked().len()
}

#[tokio::test(start_paused = true)]
async fn a_read_that_got_no_bytes_pays_for_no_prefetch() {
    assert_eq!(requests_for_two_files(true).await, requests_for_two_files(false).await);
}
