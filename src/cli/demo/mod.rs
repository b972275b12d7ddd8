//! `nearside demo`: the real proxy, with its default settings, in front of a built-in store that seems far away.

mod far;
mod samples;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::future::try_join_all;
use http::Method;
use http::header::{CONTENT_TYPE, RANGE};
use tracing::level_filters::LevelFilter;

use super::arguments::{Listeners, Settings};
use super::logs;
use super::output::say;
use super::remote::{plain_client, reachable};
use super::serve::{Signals, until_stopped};
use crate::metrics::Metrics;
use crate::s3::{Name, Operation, Request};
use crate::server::{Instance, OwnKeys};
use crate::upstream::{self, Upstream, bridge};
use far::{Far, ROUND_TRIP};

const BUCKET: &str = "demo";
const PIECE: usize = 256 << 10;
const PIECES: usize = 32;
const HERD: usize = 16;

struct Object {
    name: Name,
    data: Bytes,
}

pub async fn run(listeners: Listeners, exit: bool) -> Result<()> {
    let mut sources = Settings::in_memory(listeners).into_sources();
    // Variables meant for a real proxy must not give the demo a real store or disk. Only the one that allows listening
    // beyond loopback is kept.
    sources.variables.retain(|(name, _)| name == "NEARSIDE_AUTH__ANONYMOUS");
    let (config, _) = sources.load()?;
    logs::start(config.log.format, LevelFilter::WARN);

    let settings = &config.upstreams[0];
    let store = bridge::open(settings).await?;
    let (first, second) = stock(&*store).await?;
    let far = Arc::new(Far::new(store));
    let metrics = Arc::new(Metrics::new()?);
    let upstreams = vec![upstream::with_layers(far.clone(), &settings.name, &metrics)];
    let signals = Signals::listen()?;
    let instance = Instance::with_upstreams(&config, upstreams, OwnKeys::of_machine(&config), metrics).await?;
    instance.status.note.get_or_init(|| {
        format!("This is the demo. Its store is built in, and has the bucket s3://{BUCKET}. The figures include the demo's own reads.")
    });
    let address = reachable(instance.address);
    compare(&far, address, &first, &second).await?;
    if exit {
        instance.drain().await;
        return Ok(());
    }
    say(invitation(address, reachable(instance.admin_address)));
    until_stopped(&instance, &config, sources, signals).await
}

/// Fills the store behind the proxy's back, so that the cache starts cold. Returns two objects to time.
async fn stock(store: &dyn Upstream) -> Result<(Object, Object)> {
    let put = async |operation, key: &str, content_type: &str, data: Bytes| {
        let name = Name::new(BUCKET, key)?;
        let mut request = Request::new(operation, Method::PUT, name.clone());
        request.headers.insert(CONTENT_TYPE, content_type.parse()?);
        request.payload = data.clone().into();
        let status = store.send(request).await?.status();
        ensure!(status.is_success(), "the built-in store answered {status} for {name:?}");
        Ok(Object { name, data })
    };
    let shard = |number: u64| async move {
        let data = samples::noise(number, PIECES * PIECE);
        put(
            Operation::PutObject,
            &format!("shards/{number}.bin"),
            "application/octet-stream",
            data,
        )
        .await
    };
    put(Operation::CreateBucket, "", "application/xml", Bytes::new()).await?;
    put(
        Operation::PutObject,
        "trips.parquet",
        "application/vnd.apache.parquet",
        samples::trips_parquet()?,
    )
    .await?;
    put(Operation::PutObject, "cities.csv", "text/csv", samples::cities_csv()).await?;
    Ok((shard(1).await?, shard(2).await?))
}

async fn compare(far: &Far, proxy: SocketAddr, first: &Object, second: &Object) -> Result<()> {
    let direct = async |name: &Name, range: String| {
        let mut request = Request::new(Operation::GetObject, Method::GET, name.clone());
        request.headers.insert(RANGE, range.parse()?);
        Ok(far.send(request).await?.into_body().read_all(PIECE).await?)
    };
    let client = plain_client().build()?;
    let proxied = async |name: &Name, range: String| {
        let request = client
            .get(format!("http://{proxy}{}", name.to_path()))
            .header(RANGE, range);
        Ok(request.send().await?.error_for_status()?.bytes().await?)
    };

    let size = ByteSize((PIECES * PIECE) as u64);
    let milliseconds = ROUND_TRIP.as_millis();
    say(format!(
        "Reading {size} in {PIECES} ranges, one after another, from a store {milliseconds} ms away.\n"
    ));
    say(format!(
        "{:<40}{:>10}{:>17}{:>14}",
        "", "time", "store requests", "store bytes"
    ));
    row("direct  without the proxy", far, read(first, &direct)).await?;
    row("cold    the first time through it", far, read(first, &proxied)).await?;
    row("warm    the second time", far, read(first, &proxied)).await?;
    let herd = async { try_join_all((0..HERD).map(|_| read(second, &proxied))).await.map(drop) };
    row(&format!("herd    {HERD} readers at once, all cold"), far, herd).await
}

async fn read(object: &Object, get: &impl AsyncFn(&Name, String) -> Result<Bytes>) -> Result<()> {
    for (expected, start) in object.data.chunks(PIECE).zip((0..).step_by(PIECE)) {
        let piece = get(&object.name, format!("bytes={start}-{}", start + expected.len() - 1)).await?;
        ensure!(
            piece == expected,
            "a read of {:?} at {start} returned the wrong bytes",
            object.name
        );
    }
    Ok(())
}

async fn row(title: &str, far: &Far, work: impl Future<Output = Result<()>>) -> Result<()> {
    let started = Instant::now();
    work.await?;
    let milliseconds = 1000.0 * started.elapsed().as_secs_f64();
    let (requests, bytes) = far.take_counts();
    say(format!(
        "{title:<40}{milliseconds:>7.1} ms{requests:>17}{:>14}",
        ByteSize(bytes).to_string()
    ));
    Ok(())
}

fn invitation(proxy: SocketAddr, admin: SocketAddr) -> String {
    format!(
        r#"
The proxy stays up until Ctrl-C. Watch it at http://{admin}/ and paste these into another terminal:

export AWS_ENDPOINT_URL=http://{proxy} AWS_ACCESS_KEY_ID=demo AWS_SECRET_ACCESS_KEY=demo AWS_REGION=us-east-1

# AWS CLI
aws s3 ls s3://{BUCKET}/ && aws s3 cp s3://{BUCKET}/cities.csv -

# Polars
python3 -c "import polars as pl; print(pl.scan_parquet('s3://{BUCKET}/trips.parquet').group_by('city').agg(pl.mean('fare')).collect())"

# DuckDB
duckdb -c "CREATE SECRET (TYPE s3, ENDPOINT '{proxy}', URL_STYLE 'path', USE_SSL false);
  SELECT country, avg(fare) FROM 's3://{BUCKET}/trips.parquet' JOIN 's3://{BUCKET}/cities.csv' USING (city) GROUP BY ALL"
"#
    )
}
