use tokio::time::{Instant, sleep};

use super::super::connection::ACTIVE_BYTES;
use super::super::watchdog::MAX_CONNECTIONS;
use super::*;
use crate::cache::Lease;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

async fn seconds_until_closed(mut client: impl AsyncRead + Unpin) -> u64 {
    let began = Instant::now();
    client.read_to_end(&mut Vec::new()).await.unwrap();
    began.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn a_head_has_30_seconds_however_it_trickles() {
    let rig = Rig::open().await;
    assert!((30..=31).contains(&seconds_until_closed(rig.connect().await).await));

    let mut client = rig.connect().await;
    assert_eq!(ask(&mut client, head("GET /b/k"), "").await.status, 200);
    sleep(seconds(20)).await;
    let (reading, mut writing) = tokio::io::split(client);
    tokio::spawn(async move {
        while writing.write_all(b"G").await.is_ok() {
            sleep(seconds(7)).await;
        }
    });
    assert!((30..=31).contains(&seconds_until_closed(reading).await));
}

#[tokio::test(start_paused = true)]
async fn a_slow_store_is_no_stall() {
    assert_eq!(Rig::open().await.ask(head("PUT /b/slow"), "data").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn an_upload_may_pause_for_under_60_seconds() {
    let rig = Rig::open().await;
    let mut client = rig.begin("PUT /b/k\ncontent-length: 9", "").await;
    for _ in 0..3 {
        sleep(seconds(59)).await;
        client.write_all(b"a").await.unwrap();
    }
    let paused = Instant::now();
    assert_eq!(
        (read(&mut client).await.code(), paused.elapsed().as_secs()),
        ("RequestTimeout", 60)
    );
    assert!(rig.store.0.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_reader_may_pause_for_under_60_seconds() {
    let rig = Rig::open().await;
    let mut client = rig.begin("GET /b/endless?partNumber=1", "").await;
    for _ in 0..3 {
        sleep(seconds(59)).await;
        client.read_exact(&mut vec![0; 100_000]).await.unwrap();
    }
    sleep(seconds(59)).await;
    assert_eq!(rig.metrics.connections.get(), 1);
    sleep(seconds(3)).await;
    assert_eq!(rig.metrics.connections.get(), 0);
}

#[tokio::test(start_paused = true)]
async fn heads_and_documents_have_a_size_limit() {
    let rig = Rig::open().await;
    let padded = |size| head(&format!("GET /b/k\nx-padding: {}", "x".repeat(size)));
    assert_eq!(rig.ask(padded(65_000), "").await.status, 200);
    // All of it can be written before the refusal is read.
    assert_eq!(rig.ask(padded(1 << 20), "").await.status, 431);

    let document = "x".repeat(xml::MAX_BODY + 1);
    assert_eq!(rig.ask(head("PUT /b?policy"), &document[1..]).await.status, 200);
    assert_eq!(
        rig.ask(head("PUT /b?policy"), &document).await.code(),
        "MaxMessageLengthExceeded"
    );
    let chunked = format!("{:x}\r\n{document}\r\n0\r\n\r\n", document.len());
    let mut client = rig.begin("PUT /b?policy\ntransfer-encoding: chunked", &chunked).await;
    assert_eq!(read(&mut client).await.code(), "MaxMessageLengthExceeded");
}

#[tokio::test(start_paused = true)]
async fn connections_past_the_limit_are_closed() {
    let rig = Rig::open().await;
    let mut clients = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        clients.push(rig.connect().await);
    }
    assert_eq!(seconds_until_closed(rig.connect().await).await, 0);
    assert_eq!(ask(&mut clients.pop().unwrap(), head("GET /b/k"), "").await.status, 200);
    sleep(seconds(1)).await;
    assert_eq!(rig.ask(head("GET /b/k"), "").await.status, 200);
}

fn take_all_memory(rig: &Rig) -> Vec<Lease> {
    [1 << 20, 1 << 10, 1]
        .into_iter()
        .flat_map(|size| std::iter::from_fn(move || rig.proxy.lease(size)))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn past_the_budget_is_slow_down_until_there_is_room() {
    let rig = Rig::open().await;
    let for_connections = rig.proxy.lease(ACTIVE_BYTES);
    let all = take_all_memory(&rig);
    assert_eq!(rig.ask(head("GET /b/k?tagging"), "").await.code(), "SlowDown");

    drop(for_connections);
    let bulky = format!("GET /b/{}?tagging", "k".repeat(1000));
    for (text, size, code) in [
        ("GET /b/k?tagging", 0, ""),
        (&bulky, 0, "SlowDown"),
        ("PUT /b/k", 1, "SlowDown"),
        ("PUT /b/k", 100_000, "SlowDown"),
        ("PUT /b?policy", 1, "SlowDown"),
    ] {
        assert_eq!(
            rig.ask(head(text), &"x".repeat(size)).await.code(),
            code,
            "{text} {size}"
        );
        sleep(seconds(1)).await;
    }
    let large_head = rig
        .begin(&format!("GET /b/k\nx-padding: {}", "x".repeat(9000)), "")
        .await;
    assert_eq!(seconds_until_closed(large_head).await, 0);
    drop(all);
    assert_eq!(rig.ask(head("PUT /b/k"), &"x".repeat(100_000)).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn the_smallest_cache_has_room_for_64_uploads_and_gets_it_back() {
    let mut config = config_with(None, &[]);
    config.cache.memory = 1 << 20;
    let rig = Rig::new(&config).await;
    let room = take_all_memory(&rig).len();
    let mut uploads = Vec::new();
    for _ in 0..64 {
        uploads.push(
            rig.begin("PUT /b/k\ncontent-length: 999999999\nexpect: 100-continue", "")
                .await,
        );
        assert_eq!(read(uploads.last_mut().unwrap()).await.status, 100);
    }
    drop(uploads);
    sleep(seconds(1)).await;
    assert_eq!(take_all_memory(&rig).len(), room);
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_gives_its_buffers_back_and_loses_no_input() {
    let rig = Rig::open().await;
    let room = take_all_memory(&rig).len();
    let mut client = rig.connect().await;
    assert_eq!(
        ask(&mut client, head("PUT /b?policy"), &"x".repeat(100_000))
            .await
            .status,
        200
    );
    assert_ne!(take_all_memory(&rig).len(), room);
    sleep(seconds(3)).await;
    assert_eq!(take_all_memory(&rig).len(), room);

    client
        .write_all(b"GET /b/k?tagging HTTP/1.1\r\n\r\nGET /b/k?ta")
        .await
        .unwrap();
    assert_eq!(read(&mut client).await.status, 200);
    sleep(seconds(3)).await;
    client.write_all(b"gging HTTP/1.1\r\n\r\n").await.unwrap();
    assert_eq!(read(&mut client).await.status, 200);
    assert!((30..=31).contains(&seconds_until_closed(client).await));
}

#[tokio::test(start_paused = true)]
async fn the_unread_end_of_an_answer_is_paid_for_or_dropped() {
    let rig = Rig::open().await;
    let _paid = rig.begin("GET /b/large?partNumber=1", "").await;
    sleep(seconds(2)).await;
    let for_connections = rig.proxy.lease(4 * ACTIVE_BYTES);
    let _all = take_all_memory(&rig);
    drop(for_connections);
    let _unpaid = rig.begin("GET /b/large?partNumber=1", "").await;
    for (wait, open) in [(1, 2), (4, 1), (50, 1), (6, 0)] {
        sleep(seconds(wait)).await;
        assert_eq!(rig.metrics.connections.get(), open);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_is_asked_for_even_if_empty_but_not_if_refused() {
    let rig = Rig::open().await;
    let mut client = rig.connect().await;
    for body in ["", "data", ""] {
        let head = head(&format!(
            "PUT /b/k\nexpect: 100-continue\ncontent-length: {}",
            body.len()
        ));
        assert_eq!(ask(&mut client, head, "").await.status, 100);
        client.write_all(body.as_bytes()).await.unwrap();
        assert_eq!(read(&mut client).await.status, 200);
    }
    let refused = ask(
        &mut client,
        head("PUT /b/k\nexpect: 100-continue\ncontent-length: 9\norigin: null"),
        "",
    )
    .await;
    assert!(refused.status == 403 && refused.head.contains("Connection: close"));
}

#[tokio::test(start_paused = true)]
async fn an_empty_upload_is_verified_before_it_goes_on() {
    let rig = Rig::open().await;
    let text = "PUT /b/k\nx-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER\nx-amz-decoded-content-length: 0\n\
                x-amz-trailer: x-amz-checksum-crc32";
    let put = async |crc| {
        rig.ask(head(text), &format!("0\r\nx-amz-checksum-crc32:{crc}\r\n\r\n"))
            .await
            .status
    };
    assert_eq!([put("AAAAAQ==").await, put("AAAAAA==").await], [400, 200]);
    let [(request, _)] = &rig.store.0.lock()[..] else {
        panic!("only the good one arrives")
    };
    assert!(request.headers["x-amz-checksum-crc32"] == "AAAAAA==" && request.payload.trailer.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_drain_does_not_wait_for_a_connection_that_has_been_idle() {
    let rig = Rig::open().await;
    let mut client = rig.connect().await;
    for _ in 0..2 {
        assert_eq!(ask(&mut client, head("GET /b/k?acl"), "").await.status, 200);
        sleep(seconds(3)).await;
    }
    drop(rig.arrivals);
    assert_eq!(seconds_until_closed(client).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hangs_up_ends_its_request_at_once() {
    for (request, body) in [("GET /b/slow?acl", ""), ("PUT /b/slow\ncontent-length: 4", "data")] {
        let rig = Rig::open().await;
        let client = rig.begin(request, body).await;
        sleep(seconds(5)).await;
        assert_eq!(rig.metrics.connections.get(), 1);
        drop(client);
        sleep(Duration::from_millis(1)).await;
        assert_eq!(rig.metrics.connections.get(), 0, "{request}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_running_requests_until_its_deadline() {
    let rig = Rig::open().await;
    let idle = rig.connect().await;
    let mut finishing = rig.begin("PUT /b/k\ncontent-length: 2", "a").await;
    let stuck = rig.begin("PUT /b/k\ncontent-length: 2", "a").await;
    sleep(seconds(1)).await;
    drop(rig.arrivals);
    assert_eq!(seconds_until_closed(idle).await, 0);
    sleep(seconds(20)).await;
    finishing.write_all(b"b").await.unwrap();
    assert_eq!(read(&mut finishing).await.status, 200);
    assert_eq!(
        [seconds_until_closed(finishing).await, seconds_until_closed(stuck).await],
        [0, 5]
    );
    rig.serving.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_answer_is_counted_and_has_an_id() {
    let rig = Rig::open().await;
    for (text, labels) in [
        ("PUT /b/k", ["PutObject", "200", "none"]),
        ("GET /b/k\norigin: null", ["GetObject", "403", "none"]),
        ("INVENTED /b/k", ["Unknown", "405", "none"]),
    ] {
        assert!(rig.ask(head(text), "").await.head.contains("x-amz-request-id: "));
        assert_eq!(rig.metrics.requests.with_label_values(&labels).get(), 1, "{text}");
    }
}
