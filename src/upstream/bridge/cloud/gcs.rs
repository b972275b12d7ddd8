//! Google Cloud Storage's XML API.

use anyhow::Context;
use async_trait::async_trait;
use http::{HeaderMap, Method};
use object_store::gcp::{GcpCredentialProvider, GoogleCloudStorageBuilder, GoogleConfigKey};
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;

use super::link::{self, Call, Link, Reply, one_header, unreadable};
use super::{Dialect, Entries, objects};
use crate::config::{self, Credentials};
use crate::s3::xml::Element;
use crate::s3::{Body, CONTENT_HEADERS, Error, header};
use crate::upstream::bridge::headers::unsupported;
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::{Condition, Result, Summary, unfit_key};

const SERVICE: &str = "https://storage.googleapis.com";
const IF_GENERATION_MATCH: &str = "x-goog-if-generation-match";

pub struct Gcs {
    bucket: String,
    link: Link,
    credentials: Option<GcpCredentialProvider>,
}

impl Gcs {
    pub fn new(settings: &config::Upstream) -> anyhow::Result<Self> {
        let bucket = settings
            .real_bucket
            .clone()
            .context("url names no bucket: write gs://BUCKET")?;
        let (client, retry) = link::token_options(settings)?;
        let mut builder = GoogleCloudStorageBuilder::from_env().with_retry(retry);
        if let Some(client) = client {
            builder = builder.with_client_options(client);
        }
        for (key, value) in &settings.options {
            builder = builder.with_config(
                key.parse().with_context(|| format!("options.{key}"))?,
                value.expose_secret(),
            );
        }
        let value = |key| builder.get_config_value(&key);
        let endpoint = settings.endpoint.as_ref().map(ToString::to_string);
        let service = endpoint
            .or_else(|| value(GoogleConfigKey::BaseUrl))
            .or_else(|| base_url_in_key(&builder));
        let link = Link::new(settings, service.as_deref().unwrap_or(SERVICE), &bucket, |key| {
            value(GoogleConfigKey::Client(key))
        })?;
        let is_anonymous = matches!(settings.credentials, Credentials::Anonymous)
            || value(GoogleConfigKey::SkipSignature).is_some_and(|text| link::is_true(&text));
        let credentials = match is_anonymous {
            true => None,
            false => Some(builder.with_bucket_name(&bucket).build()?.credentials().clone()),
        };
        Ok(Self {
            bucket,
            link,
            credentials,
        })
    }
}

/// object_store lets a service account's key name an emulator.
fn base_url_in_key(builder: &GoogleCloudStorageBuilder) -> Option<String> {
    let from_file = || std::fs::read_to_string(builder.get_config_value(&GoogleConfigKey::ServiceAccount)?).ok();
    let key = builder
        .get_config_value(&GoogleConfigKey::ServiceAccountKey)
        .or_else(from_file)?;
    Some(
        serde_json::from_str::<serde_json::Value>(&key)
            .ok()?
            .get("gcs_base_url")?
            .as_str()?
            .to_owned(),
    )
}

#[async_trait]
impl Dialect for Gcs {
    const METADATA: &'static str = "x-goog-meta-";
    const NAMES_ARE_IDENTIFIERS: bool = false;
    const HAS_SUFFIX_RANGES: bool = true;

    fn bucket(&self) -> &str {
        &self.bucket
    }

    async fn send(&self, mut call: Call) -> Result<Reply> {
        if let Some(credentials) = &self.credentials {
            let credential = link::credential(credentials.get_credential()).await?;
            if !credential.bearer.is_empty() {
                call.set("authorization", format!("Bearer {}", credential.bearer))?;
            }
        }
        // Without this, an object that is stored with `Content-Encoding: gzip` comes unpacked.
        if call.method.is_safe() && !call.key.is_empty() {
            call.set("accept-encoding", "gzip")?;
        }
        self.link.send(&self.link.url(&call), call).await
    }

    /// The `Expires` that GCS sends is its own.
    fn content_header(name: &str) -> Option<String> {
        (CONTENT_HEADERS.contains(&name) && name != "expires").then(|| name.to_owned())
    }

    fn check_key(key: &str) -> std::result::Result<(), Error> {
        if key.contains(['\r', '\n']) || key.starts_with(".well-known/acme-challenge/") {
            return Err(unfit_key(
                "Google Cloud Storage allows no line break, and no .well-known/acme-challenge/",
            ));
        }
        Ok(())
    }

    /// Writes can depend only on a generation, so the ETag is checked here and its generation there.
    async fn precondition(&self, key: &str, condition: &Condition) -> Result<HeaderMap> {
        match condition {
            Condition::Always => Ok(HeaderMap::new()),
            Condition::Absent => one_header(IF_GENERATION_MATCH, 0),
            Condition::Present | Condition::Matches(_) => {
                let reply = self.send(Call::new(Method::HEAD, key)).await?.accepted().await?;
                condition.check(Some(&objects::read::<Self>(&reply)?.summary.etag))?;
                let generation = header(&reply.headers, "x-goog-generation");
                one_header(
                    IF_GENERATION_MATCH,
                    generation.ok_or_else(|| unsupported("If-Match: it has no generations"))?,
                )
            }
        }
    }

    async fn put(&self, key: &str, headers: HeaderMap, size: u64, body: Body) -> Result<Reply> {
        self.send(Call::put(key, headers, size, body)).await
    }

    async fn list(&self, page: &Page, count: usize, token: Option<&str>) -> Result<(Entries, Option<String>)> {
        let mut call = Call::new(Method::GET, "");
        let floor = if page.after < page.prefix {
            String::new()
        } else {
            page.floor()
        };
        let position = token.map_or(("start-after", floor.as_str()), |token| ("continuation-token", token));
        let asked = [
            ("list-type", "2"),
            ("encoding-type", "url"),
            ("prefix", &page.prefix),
            ("delimiter", &page.delimiter),
        ];
        for (name, value) in asked
            .into_iter()
            .chain([position])
            .filter(|(_, value)| !value.is_empty())
        {
            call.query.set(name, value);
        }
        call.query.set("max-keys", count.to_string());
        let document = self.send(call).await?.document().await?;
        let next = document
            .text_of("NextContinuationToken")
            .filter(|token| !token.is_empty());
        Ok((entries(&document).ok_or_else(unreadable)?, next.map(str::to_owned)))
    }
}

fn entries(document: &Element) -> Option<Entries> {
    let decode = |text: &str| match document.text_of("EncodingType") {
        Some("url") => Some(
            percent_decode_str(&text.replace('+', " "))
                .decode_utf8()
                .ok()?
                .into_owned(),
        ),
        _ => Some(text.to_owned()),
    };
    let objects = document.all("Contents").map(|object| {
        let summary = Summary {
            etag: object.text_of("ETag")?.trim_matches('"').to_owned(),
            size: object.text_of("Size")?.parse().ok()?,
            modified: chrono::DateTime::parse_from_rfc3339(object.text_of("LastModified")?)
                .ok()?
                .into(),
        };
        Some((decode(object.text_of("Key")?)?, Some(summary)))
    });
    let groups = document
        .all("CommonPrefixes")
        .map(|group| Some((decode(group.text_of("Prefix")?)?, None)));
    objects
        .chain(groups)
        .collect::<Option<_>>()
        .filter(|_| document.name == "ListBucketResult")
}
