//! How a key is declared, and the parsers of `values` in the form that `#[serde(deserialize_with)]` takes. No error of
//! serde's own passes through them, since it would quote the value.

use std::net::SocketAddr;
use std::path::{PathBuf, absolute};
use std::time::Duration;

use config::Value;
use secrecy::SecretString;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::values::{self, Access, Location, LogFormat, OtherKeys, Trace};

/// Declares a TOML table for serde, with one line for each key: `name: Type as "reader" = default`.
macro_rules! table {
    ($(#[$outer:meta])* $shown:vis struct $name:ident {
        $($(#[$inner:meta])* $visible:vis $key:ident: $type:ty $(as $reader:literal)? $(= $default:expr)?,)*
    }) => {
        $(#[$outer])*
        #[derive(serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $shown struct $name {
            $($(#[$inner])* $(#[serde(deserialize_with = $reader)])? $visible $key: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: table!(or $($default)?),)* }
            }
        }
    };
    (or) => { Default::default() };
    (or $default:expr) => { $default };
}
pub(super) use table;

/// Each reader fills a field of its type, or an `Option` of it.
macro_rules! readers {
    ($($name:ident: $type:ty),*) => {$(
        pub fn $name<'de, D: Deserializer<'de>, T: From<$type>>(input: D) -> Result<T, D::Error> {
            let text = String::deserialize(input);
            let text = text.map_err(|_| D::Error::custom("expected one value, not a list or a table"))?;
            values::$name(&text).map(T::from).map_err(D::Error::custom)
        }
    )*};
}

readers! {
    size: u64, duration: Duration, boolean: bool, address: SocketAddr, domain: String, path: PathBuf, trace: Trace,
    glob: globset::GlobMatcher, log_format: LogFormat, location: Location, endpoint: http::Uri, bucket: String,
    region: String, access_key_id: String, secret: SecretString, secret_file: SecretString,
    token: Option<SecretString>, verbatim: SecretString, any_access: Access, key_access: Access, role_arn: String,
    other_keys: OtherKeys, price: f64, currency: String
}

/// A list may also be one text with commas, or with brackets and quotes, since a variable can hold nothing else.
pub fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let value = Value::deserialize(input)?;
    let items = match value.clone().into_string() {
        Err(_) => value.try_deserialize().ok(),
        Ok(text) if text.trim().starts_with('[') => toml_list(&text),
        Ok(text) => {
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            Some(items.map(str::to_owned).collect())
        }
    };
    items.ok_or_else(|| D::Error::custom(r#"expected a list, such as ["one", "two"] or one,two"#))
}

/// One directory or a list of them. A comma is part of a name.
pub fn directories<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    let value = Value::deserialize(input)?;
    let names = match value.clone().into_string() {
        Ok(text) => toml_list(&text).or(Some(vec![text])),
        Err(_) => value.try_deserialize().ok(),
    };
    let names = names.ok_or_else(|| D::Error::custom(r#"expected a path, or a list such as ["/mnt/a", "/mnt/b"]"#))?;
    let mut paths = Vec::new();
    for name in names {
        let path = values::path(&name).map_err(D::Error::custom)?;
        let is_same = |other: &PathBuf| absolute(other).ok() == absolute(&path).ok();
        if paths.iter().any(is_same) {
            return Err(D::Error::custom(format!("names {name:?} twice; give each drive once")));
        }
        paths.push(path);
    }
    Ok(paths)
}

fn toml_list(text: &str) -> Option<Vec<String>> {
    let list = toml::de::ValueDeserializer::parse(text.trim());
    list.and_then(Vec::deserialize).ok()
}

pub fn prefixes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    let prefixes: Result<_, _> = list(input)?.iter().map(|text| values::prefix(text)).collect();
    prefixes.map(Some).map_err(D::Error::custom)
}
