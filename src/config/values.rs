//! Single values, as people write them. Each error says what would be valid.
//!
//! None quotes a secret, nor a URL, since people put passwords and tokens in them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use globset::{GlobBuilder, GlobMatcher, GlobSet};
use percent_encoding::percent_decode_str;
use secrecy::SecretString;

use super::file::read_text;

type Parsed<T> = Result<T, String>;

/// `forever`, wherever a duration is allowed.
pub const FOREVER: Duration = Duration::MAX;
/// Below this a tier holds next to nothing, and the likely cause is a missing unit.
pub const MIN_SIZE: u64 = 1 << 20;
const MAX_SIZE: u64 = 1 << 50;
/// Anything longer is `forever`, so that adding it to a time cannot overflow unnoticed.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
pub const URLS: &str =
    "expected s3://, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX, file:///DIR or memory://";
pub const GLOB: &str = r#"expected a glob over BUCKET/KEY, as in "lake/raw/**""#;

pub fn size(text: &str) -> Parsed<u64> {
    match text.trim().replace('_', "").parse::<ByteSize>() {
        Ok(ByteSize(bytes @ MIN_SIZE..=MAX_SIZE)) => Ok(bytes),
        Ok(_) => Err(format!(
            "{text:?} is out of range; expected 1MiB to 1PiB, and a number with no unit is bytes"
        )),
        Err(_) => Err(format!(
            "{text:?} is not a size; expected 512MiB, 512 mb, 2Gi or a number of bytes"
        )),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(FOREVER);
    }
    // To humantime `10M` is ten months, where minutes were probably meant.
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if !text.contains('M') => Ok(if duration >= CENTURY { FOREVER } else { duration }),
        _ => Err(format!(
            "{text:?} is not a duration; expected 500ms, 10s, 5m, 1h or forever"
        )),
    }
}

pub fn price(text: &str) -> Parsed<f64> {
    match text.trim().parse() {
        Ok(price @ 0.0..=1e9) => Ok(price),
        _ => Err(format!(
            "{text:?} is not a price; expected a number such as 0.09, with a point and no currency"
        )),
    }
}

pub fn currency(text: &str) -> Parsed<String> {
    if text.chars().count() > 8 || text.contains(char::is_control) {
        return Err(format!(
            "{text:?} is not a currency; expected a sign or a code, such as $ or EUR"
        ));
    }
    Ok(text.trim().to_owned())
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is not valid; expected true or false")),
    }
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not valid; expected one of {}", names.join(", "))
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    #[default]
    Read,
    Write,
    Admin,
}

const LEVELS: [(&str, Access); 4] = [
    ("none", Access::None),
    ("read", Access::Read),
    ("write", Access::Write),
    ("admin", Access::Admin),
];

pub fn any_access(text: &str) -> Parsed<Access> {
    choice(text, &LEVELS)
}

pub fn key_access(text: &str) -> Parsed<Access> {
    choice(text, &LEVELS[1..])
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

pub fn log_format(text: &str) -> Parsed<LogFormat> {
    choice(text, &[("text", LogFormat::Text), ("json", LogFormat::Json)])
}

/// What a proxy without `[auth.keys]` does with a request that is signed with a key that is not its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OtherKeys {
    #[default]
    Accept,
    Refuse,
}

pub fn other_keys(text: &str) -> Parsed<OtherKeys> {
    choice(text, &[("accept", OtherKeys::Accept), ("refuse", OtherKeys::Refuse)])
}

pub fn address(text: &str) -> Parsed<SocketAddr> {
    let address = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
    address.map_err(|_| format!("{text:?} is not an address; expected IP:PORT, as in 127.0.0.1:9800 or [::]:9800"))
}

pub fn domain(text: &str) -> Parsed<String> {
    let domain = text.trim().trim_matches('.').to_ascii_lowercase();
    if domain.split('.').all(|label| is_word(label, b"-_")) {
        Ok(domain)
    } else {
        Err(format!(
            "{text:?} is not valid; expected a host name with no scheme or port: s3.example.com"
        ))
    }
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => Ok(home.join(rest)),
        _ if text.trim().is_empty() => Err("is empty; expected a path".into()),
        _ => Ok(text.into()),
    }
}

/// Where a job's trace is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trace {
    File(PathBuf),
    /// In a bucket as clients name it.
    Object {
        bucket: String,
        key: String,
    },
}

pub fn trace(text: &str) -> Parsed<Trace> {
    if !text.contains("://") {
        return path(text).map(Trace::File);
    }
    match text.strip_prefix("s3://").and_then(|rest| rest.split_once('/')) {
        Some((name, key)) if !key.is_empty() && !key.ends_with('/') => Ok(Trace::Object {
            bucket: bucket(name)?,
            key: key.to_owned(),
        }),
        _ => Err("expected a file's path, or s3://BUCKET/KEY whatever the store".into()),
    }
}

/// Trimmed, since a secret made with `echo` ends in a line break.
pub fn secret(text: &str) -> Parsed<SecretString> {
    match text.trim() {
        "" => Err("is empty; give it a value or leave it out".into()),
        secret if secret.contains(char::is_control) => Err("expected one line of text".into()),
        secret => Ok(secret.into()),
    }
}

pub fn secret_file(text: &str) -> Parsed<SecretString> {
    secret(&read_text(&path(text)?).map_err(|error| format!("{error:#}"))?)
}

/// Empty text means no token, since that is what Compose and Helm make of an unset variable.
pub fn token(text: &str) -> Parsed<Option<SecretString>> {
    match text.trim() {
        "" => Ok(None),
        token => secret(token).map(Some),
    }
}

pub fn verbatim(text: &str) -> Parsed<SecretString> {
    Ok(text.into())
}

/// It stands between `=` and `/` in a signature's header, so it cannot hold that header's separators.
pub fn access_key_id(text: &str) -> Parsed<String> {
    let id = text.trim();
    if !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_graphic() && !b"/,".contains(&byte)) {
        Ok(id.to_owned())
    } else {
        Err("expected ASCII text with no space, comma or slash".into())
    }
}

/// The lengths are those that STS takes.
pub fn role_arn(text: &str) -> Parsed<String> {
    let arn = text.trim();
    if !arn.starts_with("arn:") || !(20..=2048).contains(&arn.len()) || !arn.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err("expected a role's ARN, as in arn:aws:iam::111122223333:role/etl".into());
    }
    Ok(arn.to_owned())
}

/// The names that a request can carry.
pub fn bucket(text: &str) -> Parsed<String> {
    if text.len() <= 255 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_word(text, b"-._:") {
        Ok(text.to_owned())
    } else {
        Err("expected a bucket's name of letters, digits, dots, hyphens and underscores".into())
    }
}

pub fn region(text: &str) -> Parsed<String> {
    if is_word(text.trim(), b"-_.") {
        Ok(text.trim().to_owned())
    } else {
        Err(format!("{text:?} is not a region; expected a name such as us-east-1"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Store {
    #[default]
    S3,
    Gcs,
    Azure,
    File(PathBuf),
    Memory,
}

/// An upstream's `url`.
#[derive(Default)]
pub struct Location {
    pub store: Store,
    pub bucket: Option<String>,
    pub prefix: String,
}

pub fn location(text: &str) -> Parsed<Location> {
    let (scheme, rest) = text.trim().split_once("://").ok_or(URLS)?;
    let is_bare = matches!(rest, "" | "/");
    let store = match &*scheme.to_ascii_lowercase() {
        "s3" | "s3a" => Store::S3,
        "gs" => Store::Gcs,
        "az" => Store::Azure,
        "file" => Store::File(directory(rest)?),
        "memory" if is_bare => Store::Memory,
        "http" | "https" => return Err(format!("{URLS}; a server's address goes in endpoint (--endpoint)")),
        _ => return Err(URLS.into()),
    };
    if is_bare || matches!(store, Store::File(_)) {
        return Ok(Location {
            store,
            ..Location::default()
        });
    }
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket(name).is_err() || name.contains(':') {
        return Err("expected a bucket's name after ://; a host goes in endpoint, a key in access_key_id".into());
    }
    let segments = prefix.split_terminator('/');
    if segments.clone().any(|segment| matches!(segment, "" | "." | "..")) {
        return Err("expected a prefix with no empty, . or .. segment".into());
    }
    Ok(Location {
        store,
        bucket: Some(name.to_owned()),
        prefix: segments.flat_map(|segment| [segment, "/"]).collect(),
    })
}

fn directory(rest: &str) -> Parsed<PathBuf> {
    match percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest)).decode_utf8() {
        Ok(path) if path.starts_with('/') => Ok(path.as_ref().into()),
        _ => Err("expected file:///DIR, with three slashes and an absolute path".into()),
    }
}

pub fn endpoint(text: &str) -> Parsed<http::Uri> {
    let expected = "expected http://HOST:PORT or https://HOST, with no password or query";
    let url = url::Url::parse(text.trim()).map_err(|_| expected)?;
    let has_extras = !url.username().is_empty() || url.password().or(url.query()).or(url.fragment()).is_some();
    if has_extras || !matches!(url.scheme(), "http" | "https") {
        return Err(expected.into());
    }
    url.as_str().trim_end_matches('/').parse().map_err(|_| expected.into())
}

pub fn glob(text: &str) -> Parsed<GlobMatcher> {
    // An empty alternative lets `lake/t/{,*.csv}` cover the directory's listing as well as its files.
    let glob = GlobBuilder::new(without_scheme(text)?)
        .literal_separator(true)
        .empty_alternates(true)
        .build();
    let glob = glob.map_err(|error| format!("{}; {GLOB}", error.kind()))?;
    // `compile_matcher` panics on a pattern that is too large, where a set reports it.
    GlobSet::new([&glob]).map_err(|error| error.kind().to_string())?;
    Ok(glob.compile_matcher())
}

/// `lake` becomes `lake/`, since the prefix `lake` would also give access to the bucket `lakehouse`.
pub fn prefix(text: &str) -> Parsed<String> {
    let path = without_scheme(text)?;
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    if bucket(name).is_err() || prefix.ends_with('*') {
        return Err(format!(
            r#"expected BUCKET/PREFIX with no wildcard, as in "lake/raw/", not {text:?}"#
        ));
    }
    Ok(format!("{name}/{prefix}"))
}

/// `BUCKET/...`, also when it is written as a URL or with a leading slash.
fn without_scheme(text: &str) -> Parsed<&str> {
    match text.split_once("://").filter(|(scheme, _)| is_word(scheme, b"")) {
        Some((scheme, path)) if ["s3", "s3a", "s3n"].contains(&&*scheme.to_ascii_lowercase()) => Ok(path),
        Some((scheme, _)) => Err(format!("expected BUCKET/KEY as clients name it, without {scheme}://")),
        None => Ok(text.strip_prefix('/').unwrap_or(text)),
    }
}

fn is_word(text: &str, punctuation: &[u8]) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || punctuation.contains(&byte);
    !text.is_empty() && text.bytes().all(is_allowed)
}
