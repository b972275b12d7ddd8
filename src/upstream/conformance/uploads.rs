//! Multipart uploads.

use futures_util::future::join_all;

use super::{Client, Gap, PART};

pub async fn parts_in_any_order(client: &Client, gap: Option<Gap>) {
    client.put("tail", "0123456789").await;
    let before = client.list("list-type=2&delimiter=/").await;
    let id = client.begin("big", &[("content-type", "text/csv")]).await;
    let source = format!("/{}/tail", client.bucket);
    let copy = [
        ("x-amz-copy-source", &*source),
        ("x-amz-copy-source-range", "bytes=2-4"),
    ];
    let last = client
        .ok(&format!("PUT big?uploadId={id}&partNumber=7"), &copy, "")
        .await
        .one("ETag");
    client.put_part("big", &id, 2, "a first try").await;
    let first = client.put_part("big", &id, 2, vec![b'a'; PART]).await;
    client.put_part("big", &id, 5, "left out").await;

    let parts = client.ok(&format!("GET big?uploadId={id}&max-parts=2"), &[], "").await;
    assert_eq!(
        (parts.all("PartNumber"), parts.all("Size")),
        (vec!["2".into(), "5".into()], vec![PART.to_string(), "8".into()])
    );
    assert_eq!(
        ["Bucket", "Key", "IsTruncated", "ETag"].map(|it| parts.one(it)),
        [&client.bucket, "big", "true", &first]
    );
    let rest = client
        .ok(&format!("GET big?uploadId={id}&part-number-marker=5"), &[], "")
        .await;
    assert_eq!(rest.all("PartNumber"), ["7"]);
    assert_eq!(
        client.list("list-type=2&delimiter=/").await,
        before,
        "an unfinished upload shows in a listing"
    );

    let done = client.complete("big", &id, &[(2, &first), (7, &last)], &[]).await;
    assert_eq!(
        (done.status, done.one("Bucket"), done.one("Key")),
        (200, client.bucket.clone(), "big".into())
    );
    let found = client.get("big").await;
    assert!(found.body == [&vec![b'a'; PART][..], b"234"].concat());
    assert_eq!(
        (found.header("etag"), found.header("content-type")),
        (&*done.one("ETag"), "text/csv")
    );
    assert_eq!(
        client.send(&format!("GET big?uploadId={id}"), &[], "").await.refusal(),
        "404 NoSuchUpload"
    );
    if gap != Some(Gap::GoogleHeaders) {
        let second = client.ok("GET big?partNumber=2", &[], "").await;
        assert_eq!(
            (second.status, second.text(), second.header("x-amz-mp-parts-count")),
            (206, "234", "2")
        );
    }
    if gap.is_none() {
        let id = client.begin("even", &[]).await;
        let first = client.put_part("even", &id, 1, vec![b'a'; PART]).await;
        let last = client.put_part("even", &id, 2, "").await;
        client.complete("even", &id, &[(1, &first), (2, &last)], &[]).await;
        let empty = client.ok("GET even?partNumber=2", &[], "").await;
        assert_eq!((empty.text(), empty.header("content-length")), ("", "0"));
    }
}

pub async fn refusals_and_abort(client: &Client) {
    let id = client.begin("never", &[]).await;
    let (one, two) = (
        client.put_part("never", &id, 1, "1").await,
        client.put_part("never", &id, 2, "2").await,
    );
    for (parts, refusal) in [
        (&[(1, &*one), (2, &*two)][..], "400 EntityTooSmall"),
        (&[(2, &two), (1, &one)], "400 InvalidPartOrder"),
        (&[(1, &two)], "400 InvalidPart"),
        (&[(3, &one)], "400 InvalidPart"),
    ] {
        assert_eq!(client.complete("never", &id, parts, &[]).await.refusal(), refusal);
    }
    assert_eq!(
        client.complete("another", &id, &[(1, &one)], &[]).await.refusal(),
        "404 NoSuchUpload"
    );
    assert_eq!(
        client
            .send(&format!("DELETE never?uploadId={id}"), &[], "")
            .await
            .status,
        204
    );
    assert_eq!(
        client
            .send(&format!("PUT never?uploadId={id}&partNumber=1"), &[], "x")
            .await
            .refusal(),
        "404 NoSuchUpload"
    );
    assert_eq!(client.get("never").await.status, 404);
}

pub async fn conditional_completion(client: &Client) {
    let mut uploads = Vec::new();
    for writer in 0..4 {
        let id = client.begin("raced", &[]).await;
        uploads.push((client.put_part("raced", &id, 1, writer.to_string()).await, id));
    }
    let complete = async |(etag, id): &(String, String)| {
        client
            .complete("raced", id, &[(1, etag)], &[("if-none-match", "*")])
            .await
            .status
    };
    let statuses = join_all(uploads.iter().map(complete)).await;
    assert_eq!(
        statuses.iter().filter(|status| **status == 412).count(),
        3,
        "{statuses:?}"
    );
    assert_eq!(
        client.get("raced").await.text(),
        statuses.iter().position(|status| *status == 200).unwrap().to_string()
    );
}

pub async fn listing_uploads(client: &Client) {
    let mut begun = Vec::new();
    for key in ["u/b", "u/a", "u/a", "u/deep/c"] {
        begun.push((key.to_owned(), client.begin(key, &[]).await));
    }
    begun.sort();
    let (mut listed, mut position) = (Vec::new(), String::new());
    for left in (0..begun.len()).rev() {
        let page = client
            .ok(&format!("GET ?uploads&prefix=u/&max-uploads=1{position}"), &[], "")
            .await;
        assert_eq!(page.one("IsTruncated"), (left > 0).to_string());
        listed.push((page.one("Key"), page.one("UploadId")));
        position = format!(
            "&key-marker={}&upload-id-marker={}",
            page.one("NextKeyMarker"),
            page.one("NextUploadIdMarker")
        );
    }
    assert_eq!(listed, begun);
    assert_eq!(
        client
            .ok("GET ?uploads&prefix=u/&delimiter=/", &[], "")
            .await
            .all("CommonPrefixes"),
        ["u/deep/"]
    );
}
