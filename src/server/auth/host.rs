//! What the `Host` header says: which bucket is meant, and whether a web page is behind the request.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::header::{HOST, ORIGIN};
use http::{HeaderMap, HeaderName};

use crate::s3::{Error, header};

static FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

pub struct Host<'a> {
    /// Without a final dot. An IPv6 address keeps its brackets.
    name: &'a str,
    port: &'a str,
}

impl<'a> Host<'a> {
    pub fn of(headers: &'a HeaderMap) -> Self {
        // Only HTTP/1.0 tools leave the header out, and never a browser.
        Self::parse(
            headers
                .get(HOST)
                .map_or("localhost", |value| value.to_str().unwrap_or_default()),
        )
    }

    fn parse(authority: &'a str) -> Self {
        let before_digits = authority.trim_end_matches(|digit: char| digit.is_ascii_digit());
        let (name, port) = match before_digits.strip_suffix(':') {
            Some(name) => (name, authority.get(before_digits.len()..).unwrap_or_default()),
            None => (authority, ""),
        };
        Self {
            name: name.strip_suffix('.').unwrap_or(name),
            port,
        }
    }

    /// The bucket of a virtual-hosted request.
    pub fn bucket(&self, domain: Option<&str>) -> Option<String> {
        self.labels_before_own_name(domain)
            .filter(|labels| !labels.is_empty())
            .map(str::to_ascii_lowercase)
    }

    /// Refuses what a web page could send to a listener that trusts its callers for being on this machine:
    /// a request under a name of the page's own (DNS rebinding), or from another origin.
    pub fn check(&self, headers: &HeaderMap, domain: Option<&str>) -> Result<(), Error> {
        if self.name != "127.0.0.1" && self.labels_before_own_name(domain).is_none() && self.address().is_none() {
            return Err(Error::access_denied(
                "Without a key, the Host must be localhost, an IP address or a name under server.domain.",
            ));
        }
        let is_foreign = match headers.get(ORIGIN) {
            Some(origin) => !origin.to_str().is_ok_and(|origin| self.is_origin(origin)),
            // A page's images and scripts are fetched with no Origin. A link may be followed, into a sandbox.
            None => {
                matches!(header(headers, &FETCH_SITE), Some("cross-site" | "same-site"))
                    && header(headers, "sec-fetch-dest") != Some("document")
            }
        };
        if is_foreign {
            Err(Error::access_denied(
                "Web pages of another origin cannot use the proxy.",
            ))
        } else {
            Ok(())
        }
    }

    /// The labels in front of `domain` or `localhost`; `None` if the name ends in neither.
    fn labels_before_own_name(&self, domain: Option<&str>) -> Option<&'a str> {
        domain.into_iter().chain(["localhost"]).find_map(|own| {
            let (labels, end) = self.name.split_at_checked(self.name.len().checked_sub(own.len())?)?;
            if !end.eq_ignore_ascii_case(own) {
                None
            } else if labels.is_empty() {
                Some(labels)
            } else {
                labels.strip_suffix('.')
            }
        })
    }

    fn address(&self) -> Option<IpAddr> {
        match self.name.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok().map(IpAddr::from),
            None => self.name.parse::<Ipv4Addr>().ok().map(IpAddr::from),
        }
    }

    fn is_loopback(&self) -> bool {
        self.name.eq_ignore_ascii_case("localhost") || self.address().is_some_and(|address| address.is_loopback())
    }

    fn is_origin(&self, origin: &str) -> bool {
        origin
            .split_once("://")
            .map(|(_, authority)| Host::parse(authority))
            .is_some_and(|origin| {
                let is_same_host =
                    origin.name.eq_ignore_ascii_case(self.name) || origin.is_loopback() && self.is_loopback();
                is_same_host && origin.port == self.port
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::sigv4::signer::head;

    const DOMAIN: Option<&str> = Some("s3.example.com");

    fn passes(headers: &str) -> bool {
        let headers = head(&format!("GET /\n{headers}")).headers;
        Host::of(&headers).check(&headers, DOMAIN).is_ok()
    }

    #[test]
    fn only_names_that_no_page_can_own_pass() {
        for host in [
            "localhost:1",
            "B.LocalHost.",
            "10.0.0.1",
            "[::1]:9",
            "[::1]",
            "b.s3.example.com:443",
        ] {
            assert!(passes(&format!("host: {host}")), "{host}");
        }
        for host in [
            "page.example",
            "xlocalhost",
            "localhost.example",
            "127.0.0.1.example",
            "xs3.example.com",
            "",
        ] {
            assert!(!passes(&format!("host: {host}")), "{host}");
        }
    }

    #[test]
    fn only_the_listeners_own_origin_passes() {
        let from = |origin| passes(&format!("host: 127.0.0.1:9800\norigin: {origin}"));
        assert_eq!(["http://127.0.0.1:9800", "http://localhost:9800"].map(from), [true; 2]);
        assert_eq!(
            [
                "null",
                "https://page.example",
                "http://localhost:3000",
                "http://10.0.0.1:9800"
            ]
            .map(from),
            [false; 4]
        );
        assert!(!passes("sec-fetch-site: cross-site\nsec-fetch-dest: script"));
        assert!(passes("sec-fetch-site: cross-site\nsec-fetch-dest: document"));
    }

    #[test]
    fn virtual_hosts_name_their_bucket() {
        let bucket = |host| Host::parse(host).bucket(DOMAIN).unwrap_or_default();
        assert_eq!(["A.b.localhost:1", "c.S3.example.com"].map(bucket), ["a.b", "c"]);
        assert_eq!(
            ["localhost", "s3.example.com", "127.0.0.1:1", "nearside.svc"].map(bucket),
            [""; 4]
        );
        assert_eq!(Host::parse("s3.localhost").bucket(Some("s3.localhost")), None);
    }
}
