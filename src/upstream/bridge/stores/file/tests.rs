use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use md5::{Digest, Md5};
use proptest::prelude::*;
use tempfile::TempDir;

use super::bucket::Bucket;
use super::directory::{Directory, Stamp};
use super::keys::MARKER;
use super::order::Order;
use super::walk::Walk;
use super::{Files, record};
use crate::s3::{Body, Name};
use crate::upstream::bridge::object::NewObject;
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::{PIECE, Store};
use crate::upstream::conformance::{Client, expected, folder};

async fn lake() -> (TempDir, Client) {
    let root = tempfile::tempdir().unwrap();
    let client = folder(root.path()).await;
    (root, client)
}

fn plant(root: &Path, key: &str, data: &str) {
    let path = root.join(if key.ends_with('/') {
        format!("{key}{MARKER}")
    } else {
        key.to_owned()
    });
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, data).unwrap();
}

fn records_of(root: &Path, key: &str) -> PathBuf {
    let (shard, name) = record::place_of(key);
    root.join(".nearside/meta").join(shard).join(name)
}

/// Changes the bytes, and leaves size and modification time as they were.
fn tamper(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[fs::read(path).unwrap()[0] + 1], 0).unwrap();
    file.set_modified(modified).unwrap();
}

#[tokio::test]
async fn format_1_is_read_and_written() {
    let (root, client) = lake().await;
    let records = root
        .path()
        .join(".nearside/meta/c1/4cddc033f64b9dea80ea675cf280a015e672516090a5626781153dc68fea11");
    let line = |etag: &str| {
        let it = fs::metadata(root.path().join("a/b")).unwrap();
        let (modified, changed) = ((it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec()));
        let file = format!(
            r#""size":4,"modified":[{},{}],"seal":[{},[{},{}]]"#,
            modified.0,
            modified.1,
            it.ino(),
            changed.0,
            changed.1
        );
        let metadata = r#""headers":{"content-type":"text/csv"},"tags":{"k":"v"},"parts":[]"#;
        format!(r#"{{"format":1,"key":"a/b",{file},"etag":"{etag}",{metadata}}}"#)
    };
    client
        .ok(
            "PUT a/b",
            &[("content-type", "text/csv"), ("x-amz-tagging", "k=v")],
            "data",
        )
        .await;
    assert_eq!(
        fs::read_to_string(&records).unwrap().lines().last().unwrap(),
        line("8d777f385d3dfec8815d20f7496026dc")
    );

    plant(root.path(), "a/b", "mine");
    fs::write(
        &records,
        format!("{}\n{}\n{{\"torn", line("one"), line("two").replace(":1,", ":2,")),
    )
    .unwrap();
    let found = client.get("a/b").await;
    assert_eq!(
        ["etag", "content-type", "x-amz-tagging-count"].map(|it| found.header(it)),
        ["\"one\"", "text/csv", "1"]
    );
}

#[tokio::test]
async fn any_change_of_the_bytes_changes_the_etag() {
    let (root, client) = lake().await;
    plant(root.path(), "theirs", "a");
    client.put("ours", "a").await;
    for key in ["theirs", "ours"] {
        let mut seen = Vec::new();
        for _ in 0..10 {
            let etag = client.get(key).await.header("etag").to_owned();
            assert!(!seen.contains(&etag), "{key}");
            assert_eq!(
                client.ok(&format!("GET ?prefix={key}"), &[], "").await.one("ETag"),
                etag
            );
            seen.push(etag);
            tamper(&root.path().join(key));
        }
    }
}

#[tokio::test]
async fn a_read_outlives_a_replacement_but_not_a_change_in_place() {
    let (root, client) = lake().await;
    let open = async || {
        client
            .upstream
            .send(client.request("GET file", &[], ""))
            .await
            .unwrap()
            .into_body()
    };
    client.put("file", vec![1; 3 * PIECE]).await;
    let replaced = open().await;
    client.put("file", vec![2; 3 * PIECE]).await;
    assert!(replaced.read_all(usize::MAX).await.unwrap() == vec![1; 3 * PIECE]);

    fs::hard_link(root.path().join("file"), root.path().join("twin")).unwrap();
    let bereft = open().await;
    client.ok("DELETE twin", &[], "").await;
    assert!(bereft.read_all(usize::MAX).await.unwrap() == vec![2; 3 * PIECE]);

    let mut changed = open().await;
    changed.next_piece().await.unwrap();
    tamper(&root.path().join("file"));
    assert!(changed.read_all(usize::MAX).await.is_err());
}

#[tokio::test]
async fn a_link_within_the_bucket_is_an_object_of_its_own() {
    let (root, client) = lake().await;
    plant(root.path(), "blobs/1", "weights");
    fs::create_dir_all(root.path().join("snapshots/a")).unwrap();
    let link = |target: &Path, name| symlink(target, root.path().join("snapshots/a").join(name)).unwrap();
    link("../../blobs/1".as_ref(), "relative");
    link(&root.path().join("blobs/1"), "absolute");
    link("relative".as_ref(), "chained");
    link("endless".as_ref(), "endless");
    link("../../../blobs/1".as_ref(), "outside");
    client.ok("PUT other", &[], "data").await;
    let record = records_of(root.path(), "other");
    link(&record, "internal");

    let keys = ["absolute", "chained", "relative"].map(|name| format!("snapshots/a/{name}"));
    assert_eq!(client.list("prefix=snapshots/").await, keys);
    assert_eq!(client.list("prefix=snapshots/&delimiter=/").await, ["snapshots/a/"]);
    for key in &keys {
        assert_eq!(client.get(key).await.text(), "weights");
    }
    client.ok("PUT snapshots/a/absolute", &[], "new").await;
    client.ok("DELETE snapshots/a/relative", &[], "").await;
    assert_eq!(client.get("snapshots/a/absolute").await.text(), "new");
    assert_eq!(client.get("blobs/1").await.text(), "weights");
}

#[tokio::test]
async fn a_link_whose_target_was_deleted_can_be_deleted_or_replaced() {
    let (root, client) = lake().await;
    plant(root.path(), "blobs/1", "weights");
    for name in ["deleted", "replaced"] {
        symlink("blobs/1", root.path().join(name)).unwrap();
    }
    client.ok("DELETE blobs/1", &[], "").await;
    client.ok("DELETE deleted", &[], "").await;
    client.ok("PUT replaced", &[("if-none-match", "*")], "new").await;
    client.put("blobs/1", "again").await;
    assert_eq!(client.list("").await, ["blobs/1", "replaced"]);
    assert_eq!(client.get("replaced").await.text(), "new");
}

#[test]
fn creating_by_a_link_replaces_nothing() {
    let root = tempfile::tempdir().unwrap();
    plant(root.path(), "staged", "loser");
    plant(root.path(), "taken", "winner");
    let directory = Directory::open(root.path()).unwrap();
    let refusal = directory.link_to_new("staged", &directory, "taken").unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::AlreadyExists);
    directory.link_to_new("staged", &directory, "free").unwrap();
    let read = |name| fs::read_to_string(root.path().join(name)).unwrap_or_default();
    assert_eq!(["taken", "free", "staged"].map(read), ["winner", "loser", ""]);
}

#[tokio::test]
async fn no_link_leads_out_of_its_bucket() {
    let ((root, client), outside) = (lake().await, tempfile::tempdir().unwrap());
    plant(outside.path(), "secret", "private");
    symlink(outside.path(), root.path().join("folder")).unwrap();
    symlink(outside.path().join("secret"), root.path().join("file")).unwrap();
    let up = format!("../{}/secret", outside.path().file_name().unwrap().display());
    for key in ["folder/secret", "folder/new", "folder/", "file", &up, "/etc", "a%00"] {
        assert!(
            [400, 404].contains(&client.send(&format!("GET {key}"), &[], "").await.status),
            "{key}"
        );
        assert_eq!(
            client.send(&format!("PUT {key}"), &[], "changed").await.status,
            400,
            "{key}"
        );
        assert!(
            client
                .send("PUT copy", &[("x-amz-copy-source", &format!("lake/{key}"))], "")
                .await
                .status
                >= 400
        );
        client.send(&format!("DELETE {key}"), &[], "").await;
    }
    for prefix in ["", "folder/", "../", "/"] {
        assert_eq!(client.list(&format!("prefix={prefix}")).await, [""; 0]);
    }
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.path().join("secret")).unwrap(), "private");
}

#[tokio::test]
async fn a_file_and_a_folder_cannot_share_a_name() {
    let (_root, client) = lake().await;
    client.put("a/b", "kept").await;
    for key in ["a", "a/b/c", "a/b/", "a/.nearside-folder", &"x".repeat(256)] {
        assert_eq!(
            client.send(&format!("PUT {key}"), &[], "").await.refusal(),
            "400 InvalidArgument",
            "{key}"
        );
    }
    assert_eq!(client.get("a/b").await.text(), "kept");
    client.ok("DELETE a/b", &[], "").await;
    client.put("a", "the folder has gone").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_proxies_on_one_folder_lose_no_update() {
    let (root, client) = lake().await;
    client.put("counter", "0").await;
    let mut writers = tokio::task::JoinSet::new();
    for _ in 0..4 {
        let client = folder(root.path()).await;
        writers.spawn(async move {
            let mut done = 0;
            while done < 5 {
                let found = client.get("counter").await;
                assert_eq!(
                    found.header("etag"),
                    format!("\"{}\"", hex::encode(Md5::digest(&found.body)))
                );
                let next = (found.text().parse::<u32>().unwrap() + 1).to_string();
                done += u32::from(
                    client
                        .send("PUT counter", &[("if-match", found.header("etag"))], next)
                        .await
                        .status
                        == 200,
                );
            }
        });
    }
    writers.join_all().await;
    assert_eq!(client.get("counter").await.text(), "20");
}

#[tokio::test]
async fn clean_uping_removes_only_what_nobody_needs() {
    let root = tempfile::tempdir().unwrap();
    let files = Files::new(root.path(), Some("lake")).unwrap();
    for key in ["kept", "deleted"] {
        files
            .write(&Name::new("lake", key).unwrap(), NewObject::default(), Body::Empty)
            .await
            .unwrap();
    }
    fs::remove_file(root.path().join("deleted")).unwrap();
    plant(root.path(), ".nearside/tmp/crashed", "half");
    let running = Bucket {
        path: root.path().into(),
        folder: Directory::open(root.path()).unwrap(),
    }
    .stage()
    .unwrap();
    files.clean_up("lake").await.unwrap();
    assert_eq!(Stamp::of(&running.file).unwrap().links, 1);
    drop(running);
    assert_eq!(fs::read_dir(root.path().join(".nearside/tmp")).unwrap().count(), 0);
    assert_eq!(
        ["kept", "deleted"].map(|key| records_of(root.path(), key).exists()),
        [true, false]
    );
}

#[test]
fn a_large_folders_window_is_kept_until_the_folder_changes() {
    let root = tempfile::tempdir().unwrap();
    (0..1200).for_each(|number| plant(root.path(), &format!("{number:0200}"), ""));
    let (order, folder) = (Order::default(), Directory::open(root.path()).unwrap());
    std::thread::sleep(folder.stamp().unwrap().unsettled_for());
    let first = order.window(&folder, "", "", false).unwrap();
    assert!(Arc::ptr_eq(&first, &order.window(&folder, "", "000", true).unwrap()));
    plant(root.path(), "new", "");
    assert_eq!(
        order.window(&folder, "", "", false).unwrap().names_from("n").next(),
        Some("new")
    );
}

proptest! {
    #![proptest_config(crate::s3::seeded())]

    #[test]
    fn pages_add_up_to_the_sorted_keys(
        keys in prop::collection::btree_set("([a0-]{1,2}/){0,2}([a0-]{0,2}[!z]|a/)", 0..25),
        prefix in "[a0/-]{0,2}",
        delimiter in "/|-|a/|",
        start in "[a0/-]{0,4}",
        limit in 1..6usize,
    ) {
        let root = tempfile::tempdir().unwrap();
        keys.iter().for_each(|key| plant(root.path(), key, ""));
        fs::create_dir_all(root.path().join("a/0/nothing")).unwrap();
        let (bucket, order) = (Bucket { path: root.path().into(), folder: Directory::open(root.path()).unwrap() }, Order::with_window(100));
        let (mut found, mut after) = (Vec::new(), start.clone());
        loop {
            let page = Page { delimiter: delimiter.clone(), limit, ..Page::of(&prefix, &after) };
            let (page, _) = Walk::fill(&bucket, &order, page).unwrap();
            found.extend(page.entries.into_iter().map(|(key, _)| key));
            after = page.after;
            if !page.is_truncated {
                break;
            }
        }
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        prop_assert_eq!(found, expected(&keys, &prefix, &delimiter, &start));
    }
}

#[tokio::test]
async fn a_copy_onto_itself_does_not_undo_a_later_write() {
    let (root, client) = lake().await;
    // More pieces than tokio lets one poll work through, so that the copy can be held before it commits.
    plant(root.path(), "key", &"old".repeat(PIECE).repeat(50));
    let headers = [
        ("x-amz-copy-source", "lake/key"),
        ("x-amz-metadata-directive", "REPLACE"),
    ];
    let mut copy = Box::pin(client.send("PUT key", &headers, ""));
    while !fs::read_dir(root.path().join(".nearside/tmp")).is_ok_and(|mut staged| staged.next().is_some()) {
        assert!(futures_util::FutureExt::now_or_never(&mut copy).is_none());
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    client.put("key", "new").await;
    assert_eq!(copy.await.refusal(), "409 OperationAborted");
    assert_eq!(client.get("key").await.text(), "new");
}

#[test]
fn a_new_name_is_not_taken_from_another_program() {
    let root = tempfile::tempdir().unwrap();
    ["ours", "theirs"]
        .iter()
        .for_each(|name| plant(root.path(), name, name));
    let folder = Directory::open(root.path()).unwrap();
    assert_eq!(
        folder.rename_to_new("ours", &folder, "theirs").unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    assert_eq!(fs::read_to_string(root.path().join("theirs")).unwrap(), "theirs");
}

#[tokio::test]
async fn a_write_keeps_the_files_mode_and_clears_empty_folders() {
    let (root, client) = lake().await;
    plant(root.path(), "private", "a");
    fs::set_permissions(root.path().join("private"), PermissionsExt::from_mode(0o600)).unwrap();
    client.put("private", "b").await;
    assert_eq!(fs::metadata(root.path().join("private")).unwrap().mode() & 0o777, 0o600);
    fs::create_dir_all(root.path().join("d/e/f")).unwrap();
    client.put("d", "file").await;
    assert_eq!(client.get("d").await.text(), "file");
}
