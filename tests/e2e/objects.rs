//! Reads and writes arrive as they were meant.

use crate::rig::{OWNER, Proxy, Store, blob, crc32, text};

#[tokio::test]
async fn reads_are_right_and_then_cached() {
    let (store, data) = (Store::start().await, blob(3_000_000));
    let proxy = Proxy::start(&store.settings()).await;
    store.seed("/lake/a", &data);
    assert_eq!(store.state().connections, 0, "nothing is sent until a client asks");
    assert!(proxy.client.get("/lake/a").await.body == data);
    assert_eq!(
        proxy.client.ask("HEAD", "/lake/a", &[]).await.header("content-length"),
        "3000000"
    );
    store.take_methods();
    let range = proxy
        .client
        .ask("GET", "/lake/a", &[("range", "bytes=1000000-1000099")])
        .await;
    assert_eq!(
        (range.status, range.header("x-cache"), &range.body[..]),
        (206, "HIT", &data[1_000_000..][..100])
    );
    assert!(store.take_methods().is_empty());
    assert_eq!(proxy.client.get("/lake/none").await.field("Code"), "NoSuchKey");
    assert_eq!(
        proxy
            .client
            .get("/lake?list-type=2&prefix=a%20%2B%2F%C3%A9*")
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn keys_and_metadata_are_never_normalised() {
    let store = Store::start().await;
    let proxy = Proxy::start(&store.settings()).await;
    let spellings = ["a+b", "a%20b", "a%252Fb", "a//b", "a/./b", "../b", "/b", "%C3%A9*:~"];
    for (spelling, key) in spellings
        .iter()
        .zip(["a+b", "a b", "a%2Fb", "a//b", "a/./b", "../b", "/b", "é*:~"])
    {
        let target = format!("/lake/{spelling}");
        let reply = proxy
            .client
            .send("PUT", &target, &[("x-amz-meta-city", "Zürich,  CH")], key.as_bytes())
            .await;
        assert_eq!(reply.status, 200, "{key}");
        assert_eq!(
            text(&store.state().log.last().unwrap().headers, "x-amz-meta-city"),
            "Zürich,  CH"
        );
        assert_eq!(store.object(&format!("/lake/{key}")).unwrap(), key);
        assert_eq!(proxy.client.get(&target).await.body, key);
    }
}

#[tokio::test]
async fn every_payload_form_arrives_signed_or_anonymous() {
    for is_anonymous in [false, true] {
        let store = Store::start().await;
        store.state().gate.is_public = is_anonymous;
        let settings = if is_anonymous {
            store.table() + "anonymous = true"
        } else {
            store.settings()
        };
        let proxy = Proxy::start(&settings).await;
        let last = |name| text(&store.state().log.last().unwrap().headers, name).to_owned();
        for data in [0, 1, 65_536, 300_001].map(blob) {
            assert_eq!(
                proxy
                    .client
                    .put_with_trailer("/lake/trailer", &data, &crc32(&data))
                    .await
                    .status,
                200
            );
            assert!(last("content-encoding").ends_with("gzip"));
            assert_eq!(
                last("x-amz-trailer") == "x-amz-checksum-crc32",
                !is_anonymous && !data.is_empty()
            );
            assert_eq!(proxy.client.put_signed_chunks("/lake/chunks", &data).await.status, 200);
            assert_eq!(
                (last("content-encoding"), last("authorization").is_empty()),
                (String::new(), is_anonymous)
            );
            assert_eq!(proxy.client.put("/lake/hashed", &data).await.status, 200);
            let unsigned = [("x-amz-content-sha256", "UNSIGNED-PAYLOAD")];
            assert_eq!(
                proxy
                    .client
                    .send("PUT", "/lake/unsigned", &unsigned, &data)
                    .await
                    .status,
                200
            );
            for form in ["trailer", "chunks", "hashed", "unsigned"] {
                assert!(
                    store.object(&format!("/lake/{form}")).unwrap() == data,
                    "{form}, {} bytes",
                    data.len()
                );
            }
        }
    }
}

#[tokio::test]
async fn a_bad_body_leaves_the_old_object() {
    let store = Store::start().await;
    let proxy = Proxy::start(&store.settings()).await;
    assert_eq!(proxy.client.put("/lake/a", b"old").await.status, 200);
    for data in [0, 10, 300_000].map(blob) {
        let reply = proxy.client.put_with_trailer("/lake/a", &data, &crc32(b"other")).await;
        assert_eq!((reply.status, reply.field("Code")), (400, "BadDigest"));
        assert_eq!(proxy.client.get("/lake/a").await.body, "old");
    }
}

#[tokio::test]
async fn each_kind_of_write_is_read_back_whatever_the_max_age() {
    let (store, data) = (Store::start().await, blob(500_000));
    let proxy = Proxy::start(&format!("freshness.max_age = 'forever'\n{}", store.settings())).await;
    let client = proxy.client;
    client.put("/lake/a", b"first").await;
    assert_eq!(
        client
            .send("PUT", "/lake/a", &[("if-none-match", "*")], b"second")
            .await
            .status,
        412
    );
    assert_eq!(client.get("/lake/a").await.body, "first");

    assert_eq!(
        client.ask("POST", "/lake/a?uploads", &[]).await.field("UploadId"),
        "a/b+c"
    );
    let (upload, (front, back)) = ("/lake/a?uploadId=a%2Fb%2Bc", data.split_at(200_000));
    assert_eq!(
        client
            .put_with_trailer(&format!("{upload}&partNumber=2"), back, &crc32(back))
            .await
            .status,
        200
    );
    assert_eq!(client.put(&format!("{upload}&partNumber=1"), front).await.status, 200);
    assert_eq!(
        client
            .send("POST", upload, &[], b"<CompleteMultipartUpload/>")
            .await
            .status,
        200
    );
    assert!(client.get("/lake/a").await.body == data);

    assert_eq!(client.ask("DELETE", "/lake/a", &[]).await.status, 204);
    assert_eq!(client.get("/lake/a").await.status, 404);
}

#[tokio::test]
async fn payer_and_owner_count_on_a_fill_and_on_a_hit() {
    let (store, data) = (Store::start().await, blob(12_000_000));
    store.state().gate.requester_pays = true;
    store.seed("/lake/a", &data);
    let proxy = Proxy::start(&format!("freshness.max_age = '1h'\n{}", store.settings())).await;
    let (pays, owner) = (("x-amz-request-payer", "requester"), "x-amz-expected-bucket-owner");
    for _cold_and_warm in 0..2 {
        assert_eq!(proxy.client.get("/lake/a").await.status, 403);
        assert_eq!(
            proxy
                .client
                .ask("GET", "/lake/a", &[pays, (owner, "999999999999")])
                .await
                .status,
            403
        );
        assert!(proxy.client.ask("GET", "/lake/a", &[pays, (owner, OWNER)]).await.body == data);
    }
    assert_eq!(
        proxy
            .client
            .ask("GET", "/lake/a", &[pays, (owner, OWNER)])
            .await
            .header("x-cache"),
        "HIT"
    );
}
