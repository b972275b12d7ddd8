//! Which host and path a name has at the store.

use anyhow::Context;
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Uri};

use crate::config;
use crate::s3::{Error, Name, Query, encode_path};

/// Where a connection leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub scheme: Scheme,
    pub authority: Authority,
}

impl Origin {
    pub fn host_header(&self) -> Result<HeaderValue, Error> {
        HeaderValue::from_str(self.authority.as_str()).map_err(|_| Error::internal("The upstream's host is not valid."))
    }

    pub fn url(&self, target: &str) -> Result<Uri, http::Error> {
        Uri::builder()
            .scheme(self.scheme.clone())
            .authority(self.authority.clone())
            .path_and_query(target)
            .build()
    }
}

pub enum Endpoint {
    Aws,
    Custom {
        origin: Origin,
        base_path: String,
        virtual_hosted: bool,
        serves_every_bucket: bool,
    },
}

impl Endpoint {
    pub fn new(settings: &config::Upstream) -> anyhow::Result<Self> {
        let Some(url) = &settings.endpoint else {
            return Ok(Self::Aws);
        };
        let (scheme, authority) = url
            .scheme()
            .zip(url.authority())
            .context("endpoint must be like https://HOST")?;
        let usual_port = if *scheme == Scheme::HTTPS { 443 } else { 80 };
        let authority = match authority.port_u16().filter(|port| *port != usual_port) {
            Some(port) => format!("{}:{port}", authority.host()).parse()?,
            None => authority.host().parse()?,
        };
        Ok(Self::Custom {
            origin: Origin {
                scheme: scheme.clone(),
                authority,
            },
            base_path: url.path().trim_end_matches('/').to_owned(),
            virtual_hosted: settings.virtual_hosted,
            serves_every_bucket: settings.real_bucket.is_none() && settings.bucket.is_none(),
        })
    }

    pub fn is_aws(&self) -> bool {
        matches!(self, Self::Aws)
    }

    /// Where to connect, and the path and query to ask for.
    pub fn locate(&self, name: &Name, query: &Query, region: &str) -> Result<(Origin, Uri), Error> {
        let bucket = name.bucket();
        let (mut origin, base_path, in_host) = match self {
            Self::Aws => {
                let authority = authority(format!("s3.{region}.{}", aws_domain(region)))?;
                (
                    Origin {
                        scheme: Scheme::HTTPS,
                        authority,
                    },
                    "",
                    is_label(bucket),
                )
            }
            Self::Custom {
                serves_every_bucket: true,
                ..
            } if is_admin_api(bucket) => {
                return Err(Error::access_denied(format!(
                    "Stores keep their admin API under /{bucket}/."
                )));
            }
            Self::Custom {
                origin,
                base_path,
                virtual_hosted,
                ..
            } => {
                // A wildcard certificate covers one label.
                let fits = is_label(bucket) || (origin.scheme == Scheme::HTTP && bucket.split('.').all(is_label));
                (origin.clone(), base_path.as_str(), *virtual_hosted && fits)
            }
        };
        let mut target = if in_host {
            origin.authority = authority(format!("{bucket}.{}", origin.authority))?;
            format!("{base_path}/{}", encode_path(name.key()))
        } else {
            format!("{base_path}{}", name.to_path().replace(':', "%3A"))
        };
        if !query.is_empty() {
            target = format!("{target}?{query}");
        }
        let target = target
            .try_into()
            .map_err(|_| Error::bad_request("InvalidURI", "The URI is too long."))?;
        Ok((origin, target))
    }
}

fn authority(text: String) -> Result<Authority, Error> {
    text.try_into()
        .map_err(|_| Error::internal("The upstream's region makes no valid host name."))
}

fn is_admin_api(bucket: &str) -> bool {
    bucket.eq_ignore_ascii_case("minio") || bucket.eq_ignore_ascii_case("admin")
}

fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) && !text.ends_with('-')
}

fn aws_domain(region: &str) -> &'static str {
    match region.split_once('-') {
        Some(("cn", _)) => "amazonaws.com.cn",
        Some(("eusc", _)) => "amazonaws.eu",
        _ => "amazonaws.com",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(endpoint: &Endpoint, name: &str, region: &str) -> Result<String, Error> {
        let (origin, target) = endpoint.locate(&Name::parse(name)?, &Query::default(), region)?;
        Ok(origin.url(&target.to_string()).unwrap().to_string())
    }

    fn custom(url: &str, settings: config::Upstream) -> Endpoint {
        Endpoint::new(&config::Upstream {
            endpoint: Some(url.parse().unwrap()),
            ..settings
        })
        .unwrap()
    }

    #[test]
    fn aws_is_virtual_hosted_where_the_name_allows() {
        for (name, region, expected) in [
            (
                "lake//a/../b c",
                "eu-west-1",
                "https://lake.s3.eu-west-1.amazonaws.com//a/../b%20c",
            ),
            ("a.b/k", "us-east-1", "https://s3.us-east-1.amazonaws.com/a.b/k"),
            ("Old_Name", "us-east-1", "https://s3.us-east-1.amazonaws.com/Old_Name"),
            ("admin", "cn-north-1", "https://admin.s3.cn-north-1.amazonaws.com.cn/"),
        ] {
            assert_eq!(url(&Endpoint::Aws, name, region).unwrap(), expected);
        }
    }

    #[test]
    fn custom_endpoints() {
        let plain = custom("https://store.test:443/s3/", config::Upstream::default());
        assert_eq!(url(&plain, "lake/k", "auto").unwrap(), "https://store.test/s3/lake/k");
        assert_eq!(url(&plain, "minio/admin/v3/info", "auto").unwrap_err().status, 403);
        let hosted = custom(
            "http://store.test:9000",
            config::Upstream {
                virtual_hosted: true,
                ..Default::default()
            },
        );
        assert_eq!(url(&hosted, "a.b/k", "auto").unwrap(), "http://a.b.store.test:9000/k");
        assert_eq!(
            url(&hosted, "elsewhere:1/k", "auto").unwrap(),
            "http://store.test:9000/elsewhere%3A1/k"
        );
        let one = custom(
            "http://store.test",
            config::Upstream {
                real_bucket: Some("admin".into()),
                ..Default::default()
            },
        );
        assert_eq!(url(&one, "admin/k", "auto").unwrap(), "http://store.test/admin/k");
    }
}
