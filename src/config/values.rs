//! Single values, as people write them. Each error says what would be valid.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use secrecy::SecretString;

use super::{FOREVER, Trace};

type Parsed<T> = Result<T, String>;

/// Below this a tier holds next to nothing, and the likely cause is a missing unit.
pub const MIN_SIZE: u64 = 1 << 20;
const MAX_SIZE: u64 = 1 << 50;
/// Anything longer is `forever`, so that adding it to a time cannot overflow unnoticed.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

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
    match humantime::parse_duration(text.trim())
        .ok()
        .filter(|_| !text.contains('M'))
    {
        Some(duration) => Ok(if duration >= CENTURY { FOREVER } else { duration }),
        None => Err(format!(
            "{text:?} is not a duration; expected a unit, as in 500ms, 10s, 5m or 1h, or forever"
        )),
    }
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is not valid; expected true or false")),
    }
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not valid; expected one of {}", names.join(", "))
    })
}

pub fn address(text: &str) -> Parsed<SocketAddr> {
    let address = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
    address.map_err(|_| format!("{text:?} is not an address; expected IP:PORT, as in 127.0.0.1:9800 or [::]:9800"))
}

pub fn domain(text: &str) -> Parsed<String> {
    let domain = text.trim().trim_matches('.').to_ascii_lowercase();
    match domain.split('.').all(|label| is_word(label, b"-_")) {
        true => Ok(domain),
        false => Err(format!(
            "{text:?} is not valid; expected a host name with no scheme or port: s3.example.com"
        )),
    }
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => Ok(home.join(rest)),
        _ if text.trim().is_empty() => Err("is empty; expected a path".into()),
        _ => Ok(text.into()),
    }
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

/// It stands between `=` and `/` in a signature's header, so it cannot hold that header's separators.
pub fn access_key_id(text: &str) -> Parsed<String> {
    let id = text.trim();
    match !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_graphic() && !b"/,".contains(&byte)) {
        true => Ok(id.to_owned()),
        false => Err("expected ASCII text with no space, comma or slash".into()),
    }
}

/// The names that a request can carry.
pub fn bucket(text: &str) -> Parsed<String> {
    match text.len() <= 255 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_word(text, b"-._:") {
        true => Ok(text.to_owned()),
        false => Err("expected a bucket's name of letters, digits, dots, hyphens and underscores".into()),
    }
}

pub fn region(text: &str) -> Parsed<String> {
    match is_word(text.trim(), b"-_.") {
        true => Ok(text.trim().to_owned()),
        false => Err(format!("{text:?} is not a region; expected a name such as us-east-1")),
    }
}

/// `BUCKET/...`, also when it is written as a URL or with a leading slash.
pub fn without_scheme(text: &str) -> &str {
    text.strip_prefix("s3://")
        .or_else(|| text.strip_prefix('/'))
        .unwrap_or(text)
}

fn is_word(text: &str, punctuation: &[u8]) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}
