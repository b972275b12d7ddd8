//! Which HTTP proxy leads to a store.

use std::env;

use anyhow::ensure;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

/// The default has no URL, and so means a direct connection.
#[derive(Default)]
pub struct Proxy {
    pub url: String,
    /// As in `NO_PROXY`.
    pub excludes: String,
}

impl Proxy {
    /// What the environment names for `https://` URLs.
    pub fn for_https() -> Self {
        Self::from_env("HTTPS_PROXY")
    }

    fn from_env(name: &str) -> Self {
        Self {
            url: variable(name).or_else(|| variable("ALL_PROXY")).unwrap_or_default(),
            excludes: expand_wildcards(&variable("NO_PROXY").unwrap_or_default()),
        }
    }
}

/// With no `proxy`, the environment decides.
pub fn matcher(proxy: Option<&Proxy>) -> anyhow::Result<Matcher> {
    let Some(proxy) = proxy else {
        let https = Proxy::for_https();
        let builder = Matcher::builder().http(Proxy::from_env("HTTP_PROXY").url);
        return Ok(builder.https(https.url).no(https.excludes).build());
    };
    let builder = || Matcher::builder().all(proxy.url.clone());
    let is_usable = builder().build().intercept(&Uri::from_static("https://host")).is_some();
    ensure!(is_usable || proxy.url.is_empty(), "the proxy's URL is not valid");
    Ok(builder().no(expand_wildcards(&proxy.excludes)).build())
}

/// An empty variable is an unset one, and does not hide its lower-case twin.
fn variable(name: &str) -> Option<String> {
    let value = |name: &str| env::var(name).ok().filter(|text| !text.is_empty());
    value(name).or_else(|| value(&name.to_lowercase()))
}

/// To the matcher, `*` covers names but no addresses, and `*.example.com` nothing.
fn expand_wildcards(excludes: &str) -> String {
    let entries = excludes.split([',', ' ']).map(|entry| match entry {
        "*" => "*,0.0.0.0/0,::/0",
        _ => entry.trim_start_matches('*').trim_matches(['[', ']']),
    });
    entries.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usual_spelling_of_an_exception_holds() {
        for (excludes, url, is_direct) in [
            ("*", "http://127.0.0.1:9000", true),
            ("*", "http://[::1]:9000", true),
            ("a.test *.store.test", "https://s3.store.test", true),
            ("a.test, [::1]", "http://[::1]", true),
            ("*.store.test", "https://otherstore.test", false),
            ("", "http://127.0.0.1", false),
        ] {
            let proxy = Proxy {
                url: "proxy.test:3128".into(),
                excludes: excludes.into(),
            };
            let intercept = matcher(Some(&proxy)).unwrap().intercept(&url.parse().unwrap());
            assert_eq!(intercept.is_none(), is_direct, "{excludes} {url}");
        }
    }
}
