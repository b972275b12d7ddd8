//! Reads and writes of single objects.

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;

use super::Client;
use crate::s3::{Body, Error, encode_path};

pub async fn reads(client: &Client) {
    assert_eq!(client.get("read").await.refusal(), "404 NoSuchKey");
    assert_eq!(client.send("HEAD read", &[], "").await.status, 404);
    let old = client.put("read", "9876543210").await;
    let etag = client.put("read", "0123456789").await;
    assert_ne!(old, etag);

    let head = client.ok("HEAD read", &[], "").await;
    assert_eq!(
        (head.header("etag"), head.header("content-length"), head.text()),
        (&*etag, "10", "")
    );
    let modified = head.header("last-modified");
    let listed = client.ok("GET ?list-type=2&prefix=read", &[], "").await;
    let listed_at = chrono::DateTime::parse_from_rfc3339(&listed.one("LastModified")).unwrap();
    assert_eq!((listed.one("ETag"), listed.one("Size")), (etag.clone(), "10".into()));
    assert_eq!(httpdate::fmt_http_date(listed_at.into()), modified);

    for (range, text, span) in [
        ("2-4", "234", "2-4"),
        ("7-", "789", "7-9"),
        ("-2", "89", "8-9"),
        ("8-99", "89", "8-9"),
        ("-99", "0123456789", "0-9"),
    ] {
        let part = client
            .ok(
                "GET read",
                &[("range", &format!("bytes={range}")), ("if-match", &etag)],
                "",
            )
            .await;
        assert_eq!(
            (part.status, part.text(), part.header("content-range")),
            (206, text, &*format!("bytes {span}/10"))
        );
        assert_eq!((part.header("etag"), part.header("last-modified")), (&*etag, modified));
        assert_eq!(part.header("content-length"), text.len().to_string());
    }
    assert_eq!(
        client.send("GET read", &[("range", "bytes=10-")], "").await.refusal(),
        "416 InvalidRange"
    );
    assert_eq!(
        client.send("GET read", &[("if-match", &old)], "").await.refusal(),
        "412 PreconditionFailed"
    );
    assert_eq!(
        client.ok("GET read", &[("if-none-match", &old)], "").await.text(),
        "0123456789"
    );
    for condition in [("if-none-match", &*etag), ("if-modified-since", modified)] {
        let same = client.send("GET read", &[condition, ("range", "bytes=0-1")], "").await;
        assert_eq!(
            (same.status, same.header("etag"), same.header("last-modified")),
            (304, &*etag, modified)
        );
    }
    let named = client.ok("GET read?response-content-type=text%2Fplain", &[], "").await;
    assert_eq!(named.header("content-type"), "text/plain");

    client.put("nothing", "").await;
    assert_eq!(client.ok("GET nothing", &[], "").await.header("content-length"), "0");
    assert_eq!(
        client.send("GET nothing", &[("range", "bytes=0-9")], "").await.status,
        416
    );
}

/// A key is either kept apart from all others, or refused.
pub async fn odd_keys(client: &Client) {
    let usual = ["a b", "a+b", "a%2Fb", "a/b", "k=v/ü日本.bin", "q?#&<x>'\""];
    let mut kept = Vec::new();
    for key in usual.into_iter().chain(["a//b", "a/./b", "a/../b", "dot."]) {
        let key = format!("odd/{key}");
        match client
            .send(&format!("PUT {}", encode_path(&key)), &[], key.clone())
            .await
            .status
        {
            200 => kept.push(key),
            status => assert!(status == 400 && kept.len() >= usual.len(), "{key}: {status}"),
        }
    }
    for key in &kept {
        assert_eq!(client.get(key).await.text(), key);
    }
    kept.sort();
    assert_eq!(client.list("list-type=2&prefix=odd/").await, kept);
    let encoded = client
        .list("list-type=2&prefix=odd/&encoding-type=url&max-keys=1")
        .await;
    let decode = |key: &String| {
        percent_encoding::percent_decode_str(&key.replace('+', " "))
            .decode_utf8_lossy()
            .into_owned()
    };
    assert_eq!(encoded.iter().map(decode).collect::<Vec<_>>(), kept);
}

pub async fn broken_bodies(client: &Client) {
    client.put("whole", "old").await;
    let bad_digest = Error::bad_request("BadDigest", "The body is not what it should be.");
    for (sent, declared) in [("new", 4), ("", 0)] {
        let mut request = client.request("PUT whole", &[], vec![0; declared]);
        request.payload.body = Body::from_stream(stream::iter([Ok(Bytes::from(sent)), Err(bad_digest.clone())]));
        let failure = client.upstream.send(request).await.unwrap_err();
        assert_eq!((failure.error, failure.may_land), (bad_digest.clone(), false));
        assert_eq!(client.get("whole").await.text(), "old");
    }
}

pub async fn deletes(client: &Client) {
    for key in ["gone/1", "gone/2", "gone/deep/3 &"] {
        client.put(key, "x").await;
    }
    for _ in 0..2 {
        assert_eq!(client.send("DELETE gone/1", &[], "").await.status, 204);
    }
    let mut deleted = client
        .delete_many(&["gone/2", "gone/deep/3 &", "gone/never"])
        .await
        .all("Deleted");
    deleted.sort();
    assert_eq!(deleted, ["gone/2", "gone/deep/3 &", "gone/never"]);
    assert_eq!(client.list("list-type=2&prefix=gone&delimiter=/").await, [""; 0]);
}

pub async fn metadata_and_copies(client: &Client) {
    let described = [
        ("content-type", "text/csv"),
        ("content-encoding", "gzip"),
        ("content-language", "de"),
        ("content-disposition", "attachment; filename=\"a b\""),
        ("cache-control", "max-age=60"),
        ("x-amz-meta-owner", "me"),
        ("x-amz-meta-1-odd.name", "kept"),
    ];
    // Checked apart, since MinIO's copies lose it.
    let expires = ("expires", "Tue, 01 Jan 2030 00:00:00 GMT");
    let etag = client
        .ok("PUT described", &[&described[..], &[expires]].concat(), "data")
        .await
        .header("etag")
        .to_owned();
    assert_eq!(client.get("described").await.header("expires"), expires.1);
    let source = format!("/{}/described", client.bucket);
    let source = ("x-amz-copy-source", &*source);
    let copied = client
        .ok("PUT copy", &[source, ("x-amz-copy-source-if-match", &etag)], "")
        .await;
    for key in ["described", "copy"] {
        let found = client.get(key).await;
        assert_eq!(
            (described.map(|(name, _)| (name, found.header(name))), found.text()),
            (described, "data")
        );
    }
    assert_eq!(copied.one("ETag"), client.get("copy").await.header("etag"));
    assert_eq!(
        client
            .send("PUT other", &[source, ("x-amz-copy-source-if-none-match", &etag)], "")
            .await
            .status,
        412
    );
    assert_eq!(client.send("PUT described", &[source], "").await.status, 400);
    client
        .ok(
            "PUT described",
            &[source, ("x-amz-metadata-directive", "REPLACE"), ("x-amz-meta-new", "1")],
            "",
        )
        .await;
    let found = client.get("described").await;
    assert_eq!(
        (
            found.header("x-amz-meta-owner"),
            found.header("x-amz-meta-new"),
            found.text()
        ),
        ("", "1", "data")
    );
    let missing = format!("/{}/missing", client.bucket);
    assert_eq!(
        client
            .send("PUT other", &[("x-amz-copy-source", &missing)], "")
            .await
            .refusal(),
        "404 NoSuchKey"
    );
}

pub async fn racing_commits(client: &Client) {
    let mut condition = ("if-none-match", "*".to_owned());
    for round in 0..2 {
        let headers = [(condition.0, &*condition.1)];
        let answers =
            join_all((0..8).map(|writer| client.send("PUT commit", &headers, format!("{round} {writer}")))).await;
        let statuses: Vec<_> = answers.iter().map(|answer| answer.status).collect();
        assert_eq!(
            statuses.iter().filter(|status| **status == 412).count(),
            7,
            "{statuses:?}"
        );
        let winner = statuses.iter().position(|status| *status == 200).unwrap();
        let found = client.get("commit").await;
        assert_eq!(
            (found.text(), found.header("etag")),
            (&*format!("{round} {winner}"), answers[winner].header("etag"))
        );
        condition = ("if-match", found.header("etag").to_owned());
    }
}

pub async fn other_conditional_writes(client: &Client) {
    let old = client.put("guarded", "old").await;
    let etag = client.put("guarded", "new").await;
    assert_eq!(
        client.send("PUT absent", &[("if-match", &etag)], "x").await.refusal(),
        "404 NoSuchKey"
    );
    client.put("source", "copied").await;
    let source = format!("/{}/source", client.bucket);
    for condition in [("if-none-match", "*"), ("if-match", &old)] {
        assert_eq!(
            client
                .send("PUT guarded", &[("x-amz-copy-source", &source), condition], "")
                .await
                .status,
            412
        );
    }
    assert_eq!(
        client.send("DELETE guarded", &[("if-match", &old)], "").await.status,
        412
    );
    assert_eq!(client.get("guarded").await.text(), "new");
    client.ok("DELETE guarded", &[("if-match", &etag)], "").await;
    assert_eq!(client.get("guarded").await.status, 404);
}
