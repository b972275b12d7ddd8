//! A request's query, decoded.

use std::fmt;

use super::name::decode;
use super::{Error, encode_component};

/// Far more than any operation takes, presigned or not.
const MAX_PARAMETERS: usize = 128;

/// No name stands twice, so the proxy and the upstream cannot each believe a different value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Query(Vec<(String, String)>);

impl Query {
    /// Of a ListObjectsV2. Keys come URL-encoded, since XML cannot carry every one.
    pub fn listing(prefix: &str) -> Self {
        let mut query = Self::default();
        query.set("list-type", "2");
        query.set("encoding-type", "url");
        query.set("prefix", prefix);
        query
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let part = |text: &str| Ok::<_, Error>(decode(&text.replace('+', " "))?.into_owned());
        let mut query = Self::default();
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = part(name)?;
            if query.has(&name) {
                return Err(Error::invalid_argument(format!(
                    "The query parameter {name:?} is given twice."
                )));
            }
            if query.0.len() == MAX_PARAMETERS {
                return Err(Error::invalid_argument("The query has too many parameters."));
            }
            query.0.push((name, part(value)?));
        }
        Ok(query)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(each, _)| *each == name).map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.retain(|each| each != name);
        self.0.push((name.to_owned(), value.into()));
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

/// The encoded form, without the `?`.
impl fmt::Display for Query {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (name, value)) in self.iter().enumerate() {
            let separator = if position == 0 { "" } else { "&" };
            write!(out, "{separator}{}={}", encode_component(name), encode_component(value))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plus_is_a_space_and_the_output_is_canonical() {
        let query = Query::parse("uploads&prefix=a+b%2Bc/&&").unwrap();
        assert_eq!((query.get("uploads"), query.get("prefix")), (Some(""), Some("a b+c/")));
        assert_eq!(query.to_string(), "uploads=&prefix=a%20b%2Bc%2F");
    }

    #[test]
    fn a_repeated_name_is_refused() {
        assert_eq!(Query::parse("prefix=a&%70refix=").unwrap_err().code, "InvalidArgument");
    }
}
