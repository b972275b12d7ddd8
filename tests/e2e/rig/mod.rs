//! What the tests are made of. Everything listens on loopback, and nothing is shared with the product's code.

mod client;
mod gate;
mod objects;
mod proxy;
mod sigv4;
mod store;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
pub use client::{Client, Reply};
pub use gate::OWNER;
pub use proxy::Proxy;
pub use store::{Fault, Store, serve};

pub const KEY: (&str, &str) = ("store-key", "store-secret");

pub fn blob(size: usize) -> Bytes {
    let mut data = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut data);
    data.into()
}

pub fn crc32(data: &[u8]) -> String {
    BASE64_STANDARD.encode((crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, data) as u32).to_be_bytes())
}

/// A header's value, or "".
pub fn text<'a>(headers: &'a http::HeaderMap, name: &str) -> &'a str {
    headers
        .get(name)
        .map_or("", |value| std::str::from_utf8(value.as_bytes()).unwrap())
}

/// The limit only keeps a failing test from hanging.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("never happened: {what}");
}
