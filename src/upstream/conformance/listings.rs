//! Listings, against a plain sorted list.

use super::{Client, Gap};
use crate::s3::encode_component;

/// In order. `-`, `.` and `0` lie on both sides of `/`, where a walk of folders by name would go wrong.
const KEYS: [&str; 9] = [
    "l/B", "l/a-b/x", "l/a-c", "l/a.b", "l/a/x", "l/a/y/1", "l/a/y/2", "l/a0", "l/é",
];

pub fn expected(keys: &[&str], prefix: &str, delimiter: &str, after: &str) -> Vec<String> {
    let entry = |key: &&str| {
        let end = key
            .strip_prefix(prefix)?
            .find(delimiter)
            .filter(|_| !delimiter.is_empty());
        Some(key[..end.map_or(key.len(), |end| prefix.len() + end + delimiter.len())].to_owned())
    };
    let mut entries: Vec<_> = keys
        .iter()
        .filter_map(entry)
        .filter(|entry| entry.as_str() > after)
        .collect();
    entries.sort();
    entries.dedup();
    entries
}

pub async fn order_and_paging(client: &Client, gap: Option<Gap>) {
    for key in KEYS.iter().rev() {
        client.put(key, "x").await;
    }
    for (prefix, delimiter) in [
        ("l/", ""),
        ("l/", "/"),
        ("l/", "-"),
        ("l/a", ""),
        ("l/a", "/"),
        ("l/a/", "/"),
        ("l/a/y", ""),
        ("l/no", ""),
    ] {
        for (version, size) in [("list-type=2", 1), ("list-type=2", 1000), ("", 2)] {
            if gap == Some(Gap::MinioQuirks) && delimiter == "-" && size < KEYS.len() {
                continue;
            }
            let query = format!("{version}&prefix={prefix}&delimiter={delimiter}&max-keys={size}");
            assert_eq!(
                client.list(&query).await,
                expected(&KEYS, prefix, delimiter, ""),
                "{query}"
            );
        }
    }
    for after in ["l/a.b", "l/a/y", "l/a/y/1", "l/é"] {
        for marker in ["list-type=2&start-after", "marker"] {
            let query = format!("prefix=l/&{marker}={}", encode_component(after));
            assert_eq!(client.list(&query).await, expected(&KEYS, "l/", "", after), "{query}");
        }
    }
    let page = client
        .ok("GET ?list-type=2&prefix=l/a&delimiter=/&max-keys=2", &[], "")
        .await;
    assert_eq!(
        ["Name", "Prefix", "KeyCount", "IsTruncated"].map(|it| page.one(it)),
        [&client.bucket, "l/a", "2", "true"]
    );
    client.ok("HEAD", &[], "").await;
    client.ok("GET ?location", &[], "").await;
}

pub async fn folder_markers(client: &Client) {
    client.put("m/empty/", "").await;
    client.put("m/full/", "").await;
    client.put("m/full/file", "x").await;
    assert_eq!(client.ok("HEAD m/empty/", &[], "").await.header("content-length"), "0");
    assert_eq!(client.get("m/empty").await.status, 404);
    assert_eq!(
        client.list("list-type=2&prefix=m/&delimiter=/").await,
        ["m/empty/", "m/full/"]
    );
    assert_eq!(
        client.list("list-type=2&prefix=m/full/&delimiter=/").await,
        ["m/full/", "m/full/file"]
    );
    client.ok("DELETE m/full/file", &[], "").await;
    client.ok("DELETE m/empty/", &[], "").await;
    assert_eq!(client.list("list-type=2&prefix=m/").await, ["m/full/"]);
}
