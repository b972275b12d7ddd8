//! The proxy's own credentials, and the keys of its clients.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use http_body_util::Full;
use hyper_util::rt::TokioIo;

use crate::rig::{Client, KEY, Proxy, Reply, Store, blob, eventually, serve};

/// A proxy that gets keys which last for `life` from a stand-in for the container's agent, and the number issued.
async fn with_agent(store: &Store, life: Duration, log: &str) -> (Proxy, Arc<AtomicU32>) {
    let issued = Arc::new(AtomicU32::new(0));
    let (accounts, turns) = (store.clone(), issued.clone());
    let agent = hyper::service::service_fn(move |_| {
        let (turn, expiry) = (turns.fetch_add(1, SeqCst), SystemTime::now() + life);
        let [id, secret, token] = ["id", "hidden-secret", "hidden-token"].map(|part| format!("{part}-{turn}"));
        accounts.add_account(&id, &secret, &token, Some(expiry));
        let expiry = chrono::DateTime::<chrono::Utc>::from(expiry).to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
        let keys =
            serde_json::json!({"AccessKeyId": id, "SecretAccessKey": secret, "Token": token, "Expiration": expiry});
        std::future::ready(http::Response::builder().body(Full::new(bytes::Bytes::from(keys.to_string()))))
    });
    let each =
        move |stream| hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), agent.clone());
    let url = format!("http://127.0.0.1:{}/keys", serve(each).await);
    let variables = [("AWS_CONTAINER_CREDENTIALS_FULL_URI", url.as_str()), ("RUST_LOG", log)];
    (Proxy::start_with(&store.table(), &variables).await, issued)
}

#[tokio::test]
async fn keys_that_expire_under_load_fail_no_request() {
    let store = Store::start().await;
    let (proxy, issued) = with_agent(&store, Duration::from_secs(4), "info").await;
    assert_eq!(issued.load(SeqCst), 0, "none are fetched until a client asks");
    let work = async |worker: u32| {
        let (target, mut rounds) = (format!("/lake/{worker}"), 0);
        while issued.load(SeqCst) < 4 {
            assert_eq!(proxy.client.put(&target, b"data").await.status, 200);
            assert_eq!(proxy.client.get(&target).await.body, "data");
            tokio::time::sleep(Duration::from_millis(20)).await;
            rounds += 1;
        }
        rounds
    };
    assert!(
        join_all((0..4).map(work)).await.iter().all(|rounds| *rounds > 4),
        "keys are kept between requests"
    );
}

#[tokio::test]
async fn keys_that_are_withdrawn_early_are_replaced_and_never_logged() {
    let store = Store::start().await;
    store.seed("/lake/a", &blob(10));
    let (proxy, issued) = with_agent(&store, Duration::from_secs(3600), "trace").await;
    let withdraw = || {
        store
            .state()
            .gate
            .accounts
            .values_mut()
            .for_each(|each| each.expiry = Some(SystemTime::now()))
    };
    for (fetches, method) in [(1, "GET"), (2, "GET"), (3, "HEAD")] {
        let replies: Vec<Reply> = join_all((0..8).map(|_| proxy.client.ask(method, "/lake/a", &[]))).await;
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert_eq!(issued.load(SeqCst), fetches);
        withdraw();
    }
    assert_eq!(proxy.client.put("/lake/a", b"small").await.status, 200);
    withdraw();
    let large = blob(70_000);
    assert_eq!(
        proxy.client.put("/lake/a", &large).await.status,
        503,
        "a stream is the client's to send again"
    );
    assert_eq!(proxy.client.put("/lake/a", &large).await.status, 200);
    assert!(!proxy.log().contains("hidden-"));
}

#[tokio::test]
async fn the_clients_endpoint_variable_does_not_reach_the_chain() {
    let (store, home) = (Store::start().await, tempfile::tempdir().unwrap());
    store.state().gate.region = "eu-north-1";
    let (script, profile) = (home.path().join("keys.sh"), home.path().join("config"));
    let keys = serde_json::json!({"Version": 1, "AccessKeyId": KEY.0, "SecretAccessKey": KEY.1});
    std::fs::write(&script, format!("[ -z \"$AWS_ENDPOINT_URL\" ] && echo '{keys}'")).unwrap();
    std::fs::write(
        &profile,
        format!(
            "[default]\nregion = eu-north-1\ncredential_process = sh {}",
            script.display()
        ),
    )
    .unwrap();
    let decoy = Store::start().await;
    let decoy_url = format!("http://127.0.0.1:{}", decoy.port);
    let variables = [
        ("AWS_CONFIG_FILE", profile.to_str().unwrap()),
        ("AWS_ENDPOINT_URL", &decoy_url),
    ];
    let proxy = Proxy::start_with(&store.table(), &variables).await;
    assert_eq!(proxy.client.put("/lake/a", b"data").await.status, 200);
    assert_eq!((store.take_methods().len(), decoy.state().connections), (1, 0));
}

#[tokio::test]
async fn sighup_replaces_keys_and_rules_and_a_bad_file_changes_nothing() {
    let store = Store::start().await;
    store.seed("/lake/a", &blob(10));
    let key =
        |secret| format!("[auth.keys.etl]\naccess_key_id = 'etl'\nsecret_access_key = '{secret}'\naccess = 'read'\n");
    let proxy = Proxy::start(&(store.settings() + &key("first-secret"))).await;
    let [first, second] = ["first-secret", "second-secret"].map(|secret| Client {
        key: ("etl", secret),
        ..proxy.client
    });
    assert_eq!(
        [first.get("/lake/a").await.status, second.get("/lake/a").await.status],
        [200, 403]
    );

    proxy.reload(&(store.settings() + &key("second-secret") + "[rules.all]\nmatch = 'lake/**'\ncache = false"));
    eventually("the new key and rule", async || {
        second.get("/lake/a").await.header("x-cache") == "BYPASS"
    })
    .await;
    assert_eq!(first.get("/lake/a").await.status, 403);

    proxy.reload(&(store.settings() + "no_such_setting = 1"));
    eventually("a complaint", async || proxy.log().contains("no_such_setting")).await;
    assert_eq!(
        [first.get("/lake/a").await.status, second.get("/lake/a").await.status],
        [403, 200]
    );
}
