//! A store that errs, breaks connections and closes idle ones.

use std::time::Duration;

use crate::rig::{Fault, Proxy, Store, blob};

#[tokio::test]
async fn reads_ride_out_two_faults_cached_or_relayed() {
    let (store, data) = (Store::start().await, blob(400_000));
    let proxy = Proxy::start(&store.settings()).await;
    for (turn, fault) in [Fault::Status(500), Fault::LoseReply, Fault::CutAfter(100_001)]
        .into_iter()
        .enumerate()
    {
        store.seed(&format!("/lake/{turn}"), &data);
        for query in ["", "?versionId=1"] {
            store.state().faults = [fault; 2].into();
            assert!(
                proxy.client.get(&format!("/lake/{turn}{query}")).await.body == data,
                "{turn}{query}"
            );
        }
    }
    store.state().faults = [Fault::CutAfter(5); 2].into();
    assert!(
        proxy
            .client
            .get("/lake?list-type=2")
            .await
            .body
            .ends_with(b"</ListBucketResult>")
    );
}

#[tokio::test]
async fn a_write_is_sent_once_and_its_unknown_outcome_is_looked_up() {
    let store = Store::start().await;
    let proxy = Proxy::start(&format!("freshness.max_age = 'forever'\n{}", store.settings())).await;
    proxy.client.put("/lake/a", b"old").await;
    for (fault, status, left) in [(Fault::Status(500), 500, "old"), (Fault::LoseReply, 503, "new")] {
        assert_eq!(proxy.client.get("/lake/a").await.body, "old");
        store.take_methods();
        store.state().faults = [fault].into();
        assert_eq!(proxy.client.put("/lake/a", b"new").await.status, status);
        assert_eq!(store.take_methods(), ["PUT"]);
        assert_eq!(proxy.client.get("/lake/a").await.body, left);
    }
}

#[tokio::test]
async fn a_connection_closed_as_idle_fails_no_request() {
    let store = Store::start().await;
    let proxy = Proxy::start(&store.settings()).await;
    store.state().longest_idle = Some(Duration::from_millis(500));
    for method in ["PUT", "PUT", "HEAD"] {
        assert_eq!(proxy.client.ask(method, "/lake/a", &[]).await.status, 200);
        assert_eq!(store.take_methods(), [method]);
        tokio::time::sleep(Duration::from_millis(600)).await;
    }
}

#[tokio::test]
async fn one_connection_serves_read_after_read() {
    let store = Store::start().await;
    let proxy = Proxy::start(&store.settings()).await;
    store.seed("/lake/a", &blob(100));
    for (method, target, status) in [("HEAD", "/lake/a", 200), ("GET", "/lake/b", 404), ("GET", "/lake", 200)].repeat(5)
    {
        assert_eq!(proxy.client.ask(method, target, &[]).await.status, status);
    }
    assert_eq!(store.state().connections, 1);
}
