//! Finding the store: TLS, proxies on the way, regions and loops.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use crate::rig::{Proxy, Store, blob, serve};

/// A store whose certificate is self-signed for `name`, and that certificate's file.
async fn store_with_tls(name: &str, is_ca: IsCa) -> (Store, NamedTempFile) {
    let (mut params, key) = (
        CertificateParams::new([name.to_owned()]).unwrap(),
        KeyPair::generate().unwrap(),
    );
    params.is_ca = is_ca;
    let (certificate, file) = (params.self_signed(&key).unwrap(), NamedTempFile::new().unwrap());
    std::fs::write(&file, certificate.pem()).unwrap();
    let (chain, key) = (vec![certificate.der().clone()], key.serialize_der().try_into().unwrap());
    #[allow(deprecated, reason = "the product uses ring too")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let tls = tls.with_no_client_auth().with_single_cert(chain, key).unwrap();
    (Store::start_with(Some(Arc::new(tls).into())).await, file)
}

fn trusting(store: &Store, ca_file: &NamedTempFile) -> String {
    format!("{}ca_file = {:?}\n", store.settings(), ca_file.path())
}

/// An HTTP proxy that leads to `port`, whatever it is asked; also gives the first head of each connection.
async fn forwarder(port: Arc<OnceLock<u16>>) -> (u16, Arc<Mutex<Vec<String>>>) {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let seen = heads.clone();
    let each = move |mut near: TcpStream| {
        let (heads, port) = (heads.clone(), *port.get().unwrap());
        async move {
            let (mut head, mut far) = (String::new(), TcpStream::connect(("127.0.0.1", port)).await?);
            while !head.ends_with("\r\n\r\n") {
                head.push(near.read_u8().await?.into());
            }
            heads.lock().push(head.clone());
            match head.starts_with("CONNECT") {
                true => near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
                false => far.write_all(head.as_bytes()).await?,
            }
            copy_bidirectional(&mut near, &mut far).await
        }
    };
    (serve(each).await, seen)
}

#[tokio::test]
async fn tls_trusts_ca_file_and_checks_the_name() {
    let authority = || IsCa::Ca(BasicConstraints::Unconstrained);
    let (_, other_file) = store_with_tls("127.0.0.1", authority()).await;
    for (name, is_ca, is_trusted, status) in [
        ("127.0.0.1", IsCa::NoCa, true, 200),
        ("127.0.0.1", authority(), true, 200),
        ("127.0.0.1", authority(), false, 503),
        ("other.test", authority(), true, 503),
    ] {
        let ((store, file), data) = (store_with_tls(name, is_ca).await, blob(300_000));
        let proxy = Proxy::start(&trusting(&store, if is_trusted { &file } else { &other_file })).await;
        assert_eq!(proxy.client.put("/lake/a", b"data").await.status, status);
        store.seed("/lake/b", &data);
        let reply = proxy.client.get("/lake/b").await;
        assert!(if status == 200 {
            reply.body == data
        } else {
            reply.field("Message").contains("certificate")
        });
    }
}

#[tokio::test]
async fn the_environments_proxy_is_used_unless_excepted() {
    let ((secure, file), plain) = (store_with_tls("127.0.0.1", IsCa::NoCa).await, Store::start().await);
    for (store, variable, no_proxy, first_line) in [
        (
            &secure,
            "HTTPS_PROXY",
            "",
            Some(format!("CONNECT 127.0.0.1:{} ", secure.port)),
        ),
        (
            &plain,
            "http_proxy",
            "",
            Some(format!("PUT http://127.0.0.1:{}/lake/a ", plain.port)),
        ),
        (&secure, "HTTPS_PROXY", "example.test,127.0.0.0/8", None),
    ] {
        let (port, heads) = forwarder(Arc::new(store.port.into())).await;
        let url = format!("http://user:password@127.0.0.1:{port}");
        let proxy = Proxy::start_with(&trusting(store, &file), &[(variable, &url), ("NO_PROXY", no_proxy)]).await;
        assert_eq!(proxy.client.put("/lake/a", b"data").await.status, 200);
        let heads = heads.lock();
        match first_line {
            Some(line) => assert!(heads[0].starts_with(&line) && heads[0].contains("Basic dXNlcjpwYXNzd29yZA==")),
            None => assert!(heads.is_empty()),
        }
    }
}

#[tokio::test]
async fn any_first_request_finds_the_region_and_it_is_remembered() {
    for has_region_header in [true, false] {
        let (store, large) = (Store::start().await, blob(1_000_000));
        store.state().gate.region = "eu-north-1";
        store.state().gate.has_region_header = has_region_header;
        let proxy = Proxy::start(&store.settings()).await;
        let firsts = [("GET", &b""[..]), ("HEAD", b""), ("PUT", b"small"), ("PUT", &large)];
        for (turn, (method, data)) in firsts.into_iter().enumerate() {
            let target = format!("/bucket-{turn}/a");
            store.seed(&target, &blob(10));
            assert_eq!(
                proxy.client.send(method, &target, &[], data).await.status,
                200,
                "{turn}"
            );
            store.take_methods();
            assert_eq!(proxy.client.put(&target, &large).await.status, 200);
            assert_eq!(store.take_methods(), ["PUT"]);
        }
    }
}

#[tokio::test]
async fn a_proxy_that_is_its_own_upstream_refuses() {
    let target = Arc::new(OnceLock::new());
    let (port, heads) = forwarder(target.clone()).await;
    let table = format!("[upstreams.default]\nurl = 's3://'\nendpoint = 'http://127.0.0.1:{port}'\nanonymous = true");
    let proxy = Proxy::start(&table).await;
    target.set(proxy.client.port).unwrap();
    assert!(proxy.client.get("/lake/a").await.field("Message").contains("itself"));
    assert_eq!(heads.lock().len(), 1);
}
