//! `nearside check`: tries what `serve` would need, and takes nothing from a proxy that is running.

mod scratch;
mod trials;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use futures_util::future::join_all;
use http::Method;
use tokio::net::TcpSocket;
use tokio::time::{Instant, timeout};

use self::scratch::Scratch;
use super::output::{counted, harmless, say};
use super::serve::Signals;
use crate::config::{Credentials, Disk, Sources, Store, Trace, Upstream};
use crate::metrics::Metrics;
use crate::proxy::check_trace_file;
use crate::s3::{Error, Name, Operation, Request, stripe, xml};
use crate::{server, upstream};

/// Longer than an upstream's own timeouts, whose messages say more.
const TIMEOUT: Duration = Duration::from_secs(20);

/// What was found when nothing needs fixing.
enum Finding {
    Fine(String),
    Warning(String),
}

/// `write` is `Some` for `--write`, and holds the prefix if that flag names one.
pub async fn run(sources: Sources, write: Option<Option<Name>>) -> Result<()> {
    let (config, warnings) = sources.load()?;
    let mut problems = 0;
    let mut report = |subject: &str, outcome: Result<Finding>| {
        problems += u64::from(outcome.is_err());
        let (mark, text) = match outcome {
            Ok(Finding::Fine(text)) => ("ok", text),
            Ok(Finding::Warning(text)) => ("warning", text),
            Err(error) => ("FAILED", format!("{error:#}")),
        };
        // Errors of other modules may name the setting already.
        let text = text
            .strip_prefix(subject)
            .and_then(|rest| rest.strip_prefix(": "))
            .unwrap_or(&text);
        say(harmless(&format!("{mark:<8} {subject}: {text}")));
    };

    let memory = ByteSize(config.cache.memory);
    report("settings", Ok(Finding::Fine(format!("valid, with {memory} of memory"))));
    for warning in warnings {
        report("settings", Ok(Finding::Warning(warning)));
    }
    report("server.listen", listener(config.server.listen));
    report("server.admin_listen", listener(config.server.admin_listen));
    if let Some(tls) = &config.server.tls {
        let loaded = server::load_tls(tls);
        report(
            "TLS",
            loaded.map(|_| Finding::Fine("the certificate and its key match".into())),
        );
    }
    if let Some(Disk { paths, capacity, .. }) = config.cache.disk {
        let share = capacity / paths.len() as u64;
        for path in paths {
            let silent = anyhow!("{} does not answer", path.display());
            let trial = timeout(TIMEOUT, tokio::task::spawn_blocking(move || disk(&path, share))).await;
            report("cache.disk_path", trial.unwrap_or(Ok(Err(silent)))?);
        }
    }
    if config.prefetch.enabled
        && let Some(Trace::File(path)) = &config.prefetch.trace
    {
        let usable = Finding::Fine(format!("{} is a trace, or not there yet", path.display()));
        report("prefetch.trace", check_trace_file(path).await.map(|()| usable));
    }
    let metrics = Metrics::new()?;
    let outcomes = join_all(config.upstreams.iter().map(|each| store(each, &metrics))).await;
    for (each, outcome) in config.upstreams.iter().zip(outcomes) {
        report(&format!("upstreams.{}", each.name), outcome);
    }
    if let Some(settings) = &config.shared_cache {
        report("shared_cache", shared_cache(settings, &config.upstreams).await);
    }
    if let Some(place) = write {
        match places_to_write(&config.upstreams, place) {
            Ok(places) => try_writes(places, &metrics, &mut report).await?,
            Err(error) => report("--write", Err(error)),
        }
    }
    ensure!(problems == 0, "{} to fix", counted(problems, "problem"));
    Ok(())
}

/// The prefix that was given, at the upstream that serves it; or else the root of each upstream that has one bucket.
fn places_to_write(upstreams: &[Upstream], given: Option<Name>) -> Result<Vec<(&Upstream, Name)>> {
    if let Some(prefix) = given {
        let serving = |bucket| upstreams.iter().find(|each| each.bucket.as_deref() == bucket);
        let upstream = serving(Some(prefix.bucket())).or(serving(None));
        let upstream = upstream.with_context(|| format!("no upstream serves the bucket {}", prefix.bucket()))?;
        return Ok(vec![(upstream, prefix)]);
    }
    let mut places = Vec::new();
    for upstream in upstreams {
        let Some(bucket) = &upstream.bucket else {
            bail!(
                "upstreams.{} serves every bucket, so say which one may be written to: --write s3://BUCKET/PREFIX",
                upstream.name
            );
        };
        places.push((upstream, Name::new(bucket, "")?));
    }
    Ok(places)
}

/// Runs the trials in a scratch prefix at each place, and cleans up, after Ctrl-C too.
async fn try_writes(
    places: Vec<(&Upstream, Name)>,
    metrics: &Metrics,
    report: &mut impl FnMut(&str, Result<Finding>),
) -> Result<()> {
    let mut signals = Signals::listen()?;
    for (settings, place) in places {
        let scratch = Scratch::new(upstream::connect(settings, metrics).await?, &place)?;
        report(
            "--write",
            Ok(Finding::Fine(format!(
                "trying upstreams.{} under {scratch}",
                settings.name
            ))),
        );
        let mut tell =
            |subject: &str, outcome: Result<&str>| report(subject, outcome.map(|text| Finding::Fine(text.into())));
        let is_interrupted = tokio::select! {
            () = trials::run_all(&scratch, &mut tell) => false,
            () = signals.stop() => true,
        };
        tell("cleaning up", scratch.clean_up().await.map(|()| "nothing is left"));
        ensure!(!is_interrupted, "interrupted");
    }
    Ok(())
}

/// Binds without listening, which accepts nobody and keeps nobody from binding.
fn listener(address: SocketAddr) -> Result<Finding> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    match socket.bind(address) {
        Ok(()) => Ok(Finding::Fine(format!("{address} is free"))),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(Finding::Warning(format!(
            "{address} is in use; unless that is this proxy, choose another port"
        ))),
        Err(error) => bail!("cannot listen on {address}: {error}; choose an address of this machine, above port 1023"),
    }
}

/// Writes one file of its own to the directory, or to where `serve` would make the directory, and removes it.
fn disk(path: &Path, capacity: u64) -> Result<Finding> {
    let path = std::path::absolute(path)?;
    let directory = path
        .ancestors()
        .find(|directory| directory.symlink_metadata().is_ok())
        .unwrap_or(&path);
    let unusable = || {
        format!(
            "cannot use {}; choose a directory that this user may write to",
            path.display()
        )
    };
    let trial = directory.join(format!(".nearside-check-{:x}", fastrand::u64(..)));
    let written = File::create_new(&trial).with_context(unusable)?.write_all(b"trial");
    written.and(fs::remove_file(&trial)).with_context(unusable)?;

    let space = rustix::fs::statvfs(directory).with_context(unusable)?;
    let free = ByteSize(space.f_bavail.saturating_mul(space.f_frsize));
    let wanted = ByteSize(capacity);
    let text = format!(
        "{} is writable, with {free} free for a cache of {wanted}",
        path.display()
    );
    Ok(if free >= wanted {
        Finding::Fine(text)
    } else {
        Finding::Warning(format!(
            "{text}; lower cache.disk, unless the cache holds the difference already"
        ))
    })
}

async fn store(settings: &Upstream, metrics: &Metrics) -> Result<Finding> {
    let place = settings.describe();
    let started = Instant::now();
    let store = upstream::connect(settings, metrics).await?;
    let answer = timeout(TIMEOUT, list(&*store, settings.bucket.as_deref())).await;
    match answer.unwrap_or_else(|_| Err(Error::unavailable("There was no answer in time."))) {
        Ok(()) => Ok(Finding::Fine(format!(
            "{place} answered a listing in {} ms",
            started.elapsed().as_millis()
        ))),
        Err(error) if settings.bucket.is_none() && only_forbids_listing(&error) => {
            let advice = "to try a bucket, name it in url and not in endpoint";
            Ok(Finding::Warning(format!(
                "{place} answers, but does not list its buckets ({}); {advice}",
                error.code
            )))
        }
        // This error's message already says what to do, for the kind of credentials that the profile has.
        Err(error) if upstream::aws::is_lack_of_credentials(&error) => bail!("{place}: {error}"),
        Err(error) => bail!("{place}: {error} To fix: {}.", remedy(&error, settings)),
    }
}

/// Sends a request for a stripe, but with no range. A Nearside refuses that for its form once it has accepted the key,
/// so no object has to exist, and no store is asked.
async fn shared_cache(settings: &Upstream, stores: &[Upstream]) -> Result<Finding> {
    let url = settings.endpoint.as_ref().map(ToString::to_string).unwrap_or_default();
    let bucket = stores.iter().find_map(|store| store.bucket.as_deref());
    let name = Name::new(bucket.unwrap_or("nearside"), "nearside-check")?;
    let mut request = Request::new(Operation::GetObject, Method::GET, name);
    request.headers.insert(stripe::STRIPE, 0.into());
    let cache = upstream::connect_shared_cache(settings)?;
    let started = Instant::now();
    let asking = async {
        let (head, body) = cache.send(request).await.map_err(|failure| failure.error)?.into_parts();
        Ok(Error::from_reply(head.status, &body.read_all(xml::MAX_BODY).await?))
    };
    let answer = timeout(TIMEOUT, asking).await;
    let error = match answer.unwrap_or_else(|_| Err(Error::unavailable("There was no answer in time."))) {
        Ok(refusal) if stripe::is_bad_range(&refusal) => {
            let took = started.elapsed().as_millis();
            return Ok(Finding::Fine(format!("{url} accepted a request in {took} ms")));
        }
        Ok(error) | Err(error) => error,
    };
    match error.status.as_u16() {
        // The bucket and the name are made up, so a shared cache may rightly know neither.
        403 | 404 if is_beyond_reach(&error, settings) => Ok(Finding::Warning(format!(
            "{url} answers, but not for the name that was tried ({error})"
        ))),
        401 | 403 => bail!("{url}: {error} To fix: set access_key_id and its secret to a key that it accepts."),
        500.. if error.message.contains("certificate") => bail!("{url}: {error} To fix: name its CA in ca_file."),
        // This proxy may be the shared cache's first node, and works without it in any case.
        500.. => Ok(Finding::Warning(format!(
            "{url}: {error} Until it answers, all bytes come from the store."
        ))),
        _ => bail!("{url}: {error} To fix: make sure that url leads to a Nearside, and not to a store."),
    }
}

fn is_beyond_reach(error: &Error, settings: &Upstream) -> bool {
    let is_signed = matches!(settings.credentials, Credentials::Static { .. });
    error.code == "NoSuchBucket" || error.code == "AccessDenied" && is_signed
}

/// Whether the key is valid, but may not list buckets, as is common for a key that is limited to a few. S3 has codes of
/// its own for a bad key. Other stores say `AccessDenied` for both, and only their message tells the difference.
fn only_forbids_listing(error: &Error) -> bool {
    let blames_key = ["signature", "key"]
        .iter()
        .any(|word| error.message.to_lowercase().contains(word));
    error.code == "NotImplemented" || error.code == "AccessDenied" && !blames_key
}

async fn list(store: &dyn upstream::Upstream, bucket: Option<&str>) -> Result<(), Error> {
    let mut request = Request::new(Operation::ListBuckets, Method::GET, Name::service());
    if let Some(bucket) = bucket {
        request = Request::new(Operation::ListObjectsV2, Method::GET, Name::new(bucket, "")?);
        request.query.set("list-type", "2");
        request.query.set("max-keys", "1");
    }
    let (head, body) = store.send(request).await.map_err(|failure| failure.error)?.into_parts();
    let body = body.read_all(xml::MAX_BODY).await?;
    if !head.status.is_success() {
        return Err(Error::from_reply(head.status, &body));
    }
    match xml::parse(&body) {
        Ok(document) if bucket.is_none() && document.name == "ListBucketResult" => Err(Error::bad_request(
            "EndpointIsABucket",
            "Asked for its buckets, it listed the objects of one.",
        )),
        Ok(document) if document.name.starts_with("List") => Ok(()),
        _ => Err(Error::bad_request("NotS3", "The answer is not an S3 listing.")),
    }
}

fn remedy(error: &Error, settings: &Upstream) -> &'static str {
    match (&*error.code, error.status.as_u16(), &settings.credentials) {
        // Behind an endpoint that names a bucket, the store takes the listed bucket's name for an object's key.
        ("EndpointIsABucket" | "NoSuchKey", ..) => {
            "take the bucket's name out of endpoint, and put it in url, as in s3://BUCKET"
        }
        ("NoSuchBucket", ..) => "correct the bucket's name in url, or create the bucket",
        ("RequestTimeTooSkewed", ..) => "set this machine's clock",
        ("AuthorizationHeaderMalformed" | "PermanentRedirect", ..) => "set region to the bucket's region",
        _ if matches!(settings.store, Store::File(_)) => {
            "make sure that the directory exists and this user may read it"
        }
        (_, 401 | 403, Credentials::Anonymous) => "give this upstream credentials, since the store is not public",
        ("AccessDenied", ..) => "give it valid credentials that may list and read the bucket",
        ("InvalidAccessKeyId" | "SignatureDoesNotMatch", _, Credentials::Static { .. }) => {
            "correct access_key_id and secret_access_key"
        }
        ("ExpiredToken" | "InvalidToken", ..) | (_, 401 | 403, _) => "correct or renew the credentials",
        _ if error.message.contains("credentials") => "set the cloud's usual variables, or anonymous = true",
        _ if error.message.contains("certificate") => "name the endpoint's CA in ca_file, and use its certified name",
        _ => "make sure that endpoint is the store's API address, and that this machine reaches it",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trying_a_disk_leaves_nothing_behind() {
        let home = tempfile::tempdir().unwrap();
        let try_disk = |name: &str, capacity| disk(&home.path().join(name), capacity);
        assert!(matches!(try_disk("not/yet", 1), Ok(Finding::Fine(_))));
        assert!(matches!(try_disk("", u64::MAX), Ok(Finding::Warning(_))));
        assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
        fs::write(home.path().join("file"), "").unwrap();
        assert!(try_disk("file", 1).is_err() && try_disk("file/below", 1).is_err());
    }

    #[test]
    fn a_bad_key_is_told_from_a_narrow_one() {
        let forbids = |code, message| only_forbids_listing(&Error::new(http::StatusCode::FORBIDDEN, code, message));
        assert!(forbids("AccessDenied", "Access Denied"));
        assert!(!forbids("AccessDenied", "Invalid signature") && !forbids("InvalidAccessKeyId", ""));
    }

    #[test]
    fn a_port_in_use_is_only_a_warning() {
        let running = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(matches!(
            listener(running.local_addr().unwrap()),
            Ok(Finding::Warning(_))
        ));
    }
}
