//! Azure Blob Storage's REST API.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Method};
use object_store::azure::{AzureAuthorizer, AzureConfigKey, AzureCredentialProvider, MicrosoftAzureBuilder};
use object_store::client::{HttpRequest, HttpRequestBody};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;

use super::link::{self, Call, Link, Reply, one_header, unreadable};
use super::{Dialect, Entries};
use crate::config::{self, Credentials};
use crate::s3::xml::Element;
use crate::s3::{Body, CONTENT_HEADERS, Error};
use crate::upstream::Failure;
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::{Condition, Result, Summary, unfit_key};

/// The first with `startFrom` in listings is 2023-05-03.
const VERSION: &str = "2023-11-03";
/// What is larger goes up in blocks of this size, of which a blob may have 50,000. It is Azure's limit for a block.
const BLOCK: u64 = 4000 << 20;
const EMULATOR: (&str, &str) = ("http://127.0.0.1:10000", "devstoreaccount1");

pub struct Azure {
    account: String,
    container: String,
    link: Link,
    credentials: Option<AzureCredentialProvider>,
    block: u64,
}

impl Azure {
    pub fn new(settings: &config::Upstream) -> anyhow::Result<Self> {
        let container = settings
            .real_bucket
            .clone()
            .context("url names no container: write az://CONTAINER")?;
        let (client, retry) = link::token_options(settings)?;
        let mut builder = MicrosoftAzureBuilder::from_env().with_retry(retry);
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
        let is_set = |key| value(key).is_some_and(|text| link::is_true(&text));
        anyhow::ensure!(
            value(AzureConfigKey::EncryptionKey).is_none(),
            "a customer's encryption key is not supported"
        );
        let is_emulator = is_set(AzureConfigKey::UseEmulator);
        let account = value(AzureConfigKey::AccountName).or(is_emulator.then(|| EMULATOR.1.to_owned()));
        let account = account.context("az:// needs options.account_name or AZURE_STORAGE_ACCOUNT_NAME")?;
        let endpoint = settings
            .endpoint
            .as_ref()
            .map(ToString::to_string)
            .or_else(|| value(AzureConfigKey::Endpoint));
        let service = endpoint.unwrap_or_else(|| match (is_emulator, is_set(AzureConfigKey::UseFabricEndpoint)) {
            (true, _) => {
                format!(
                    "{}/{account}",
                    std::env::var("AZURITE_BLOB_STORAGE_URL").unwrap_or(EMULATOR.0.into())
                )
            }
            (_, true) => format!("https://{account}.blob.fabric.microsoft.com"),
            _ => format!("https://{account}.blob.core.windows.net"),
        });
        let link = Link::new(settings, &service, &container, |key| value(AzureConfigKey::Client(key)))?;
        let is_anonymous =
            matches!(settings.credentials, Credentials::Anonymous) || is_set(AzureConfigKey::SkipSignature);
        let credentials = match is_anonymous {
            true => None,
            false => Some(builder.with_container_name(&container).build()?.credentials().clone()),
        };
        Ok(Self {
            account,
            container,
            link,
            credentials,
            block: BLOCK,
        })
    }

    #[cfg(test)]
    pub fn with_block(self, block: u64) -> Self {
        Self { block, ..self }
    }

    /// Blocks show only once their list is committed, and Azure drops those that never are.
    async fn put_in_blocks(&self, key: &str, headers: HeaderMap, size: u64, body: Body) -> Result<Reply> {
        let (source, upload) = (Arc::new(Mutex::new((body, Bytes::new()))), fastrand::u64(..));
        let mut list = String::from("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>");
        for number in 0..size.div_ceil(self.block) {
            let id = BASE64_STANDARD.encode(format!("{upload:016x}{number:08}"));
            let length = self.block.min(size - number * self.block);
            let mut call = Call::put(key, HeaderMap::new(), length, take(source.clone(), length));
            call.query.set("comp", "block");
            call.query.set("blockid", &id);
            let staged = async { self.send(call).await?.accepted().await };
            staged.await.map_err(|failure| Failure::from(failure.error))?;
            list += &format!("<Latest>{id}</Latest>");
        }
        list += "</BlockList>";
        let mut call = Call::put(key, headers, list.len() as u64, list.into());
        call.query.set("comp", "blocklist");
        self.send(call).await
    }
}

/// The next `length` bytes of a body, which is kept with what is left of its current piece.
fn take(source: Arc<Mutex<(Body, Bytes)>>, length: u64) -> Body {
    Body::from_stream(stream::try_unfold((source, length), |(source, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let mut guard = source.lock().await;
        let (body, rest) = &mut *guard;
        if rest.is_empty() {
            *rest = body
                .next_piece()
                .await?
                .ok_or_else(|| Error::internal("The body ended early."))?;
        }
        let piece = rest.split_to(left.min(rest.len() as u64) as usize);
        drop(guard);
        let left = left - piece.len() as u64;
        Ok(Some((piece, (source, left))))
    }))
}

#[async_trait]
impl Dialect for Azure {
    const METADATA: &'static str = "x-ms-meta-";
    const NAMES_ARE_IDENTIFIERS: bool = true;
    const HAS_SUFFIX_RANGES: bool = false;

    fn bucket(&self) -> &str {
        &self.container
    }

    async fn send(&self, mut call: Call) -> Result<Reply> {
        call.set("x-ms-version", VERSION)?;
        let mut url = self.link.url(&call);
        if let Some(credentials) = &self.credentials {
            let credential = link::credential(credentials.get_credential()).await?;
            let mut head = HttpRequest::new(HttpRequestBody::empty());
            *head.uri_mut() = url
                .parse()
                .map_err(|_| Error::invalid_argument("The request is too long for this store."))?;
            *head.method_mut() = call.method.clone();
            *head.headers_mut() = call.headers;
            let signed = AzureAuthorizer::new(&credential, &self.account).try_authorize(&mut head);
            signed.map_err(|_| Error::internal("The request to the store could not be signed."))?;
            url = head.uri().to_string();
            call.headers = head.into_parts().0.headers;
        }
        self.link.send(&url, call).await
    }

    fn content_header(name: &str) -> Option<String> {
        (CONTENT_HEADERS.contains(&name) && name != "expires").then(|| format!("x-ms-blob-{name}"))
    }

    /// Azure would refuse these, or take them for another name.
    fn check_key(key: &str) -> std::result::Result<(), Error> {
        let is_odd = |character: char| character.is_control() || ['\\', '\u{FFFE}', '\u{FFFF}'].contains(&character);
        if key.contains(is_odd) || key.split('/').any(|segment| segment.ends_with('.')) || key.split('/').count() > 254
        {
            return Err(unfit_key(
                "Azure takes up to 254 segments, none ending in a dot, and no \\ or control character",
            ));
        }
        Ok(())
    }

    async fn precondition(&self, key: &str, condition: &Condition) -> Result<HeaderMap> {
        match condition {
            Condition::Always => Ok(HeaderMap::new()),
            Condition::Absent => one_header("if-none-match", "*"),
            // Azurite lets `*` match a blob that is missing.
            Condition::Present => {
                self.send(Call::new(Method::HEAD, key)).await?.accepted().await?;
                one_header("if-match", "*")
            }
            Condition::Matches(etag) => one_header("if-match", format!("\"{etag}\"")),
        }
    }

    async fn put(&self, key: &str, headers: HeaderMap, size: u64, body: Body) -> Result<Reply> {
        if size > self.block {
            return self.put_in_blocks(key, headers, size, body).await;
        }
        let mut call = Call::put(key, headers, size, body);
        call.set("x-ms-blob-type", "BlockBlob")?;
        self.send(call).await
    }

    async fn list(&self, page: &Page, count: usize, token: Option<&str>) -> Result<(Entries, Option<String>)> {
        let mut call = Call::new(Method::GET, "");
        // From the marker itself: the floor past a common prefix is no name that Azure takes.
        let start = if page.after < page.prefix {
            ""
        } else {
            page.after.trim_end_matches(char::MAX)
        };
        let position = token.map_or(("startFrom", start), |token| ("marker", token));
        let asked = [
            ("restype", "container"),
            ("comp", "list"),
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
        call.query.set("maxresults", count.to_string());
        let document = self.send(call).await?.document().await?;
        let next = document.text_of("NextMarker").filter(|marker| !marker.is_empty());
        Ok((entries(&document).ok_or_else(unreadable)?, next.map(str::to_owned)))
    }
}

fn entries(document: &Element) -> Option<Entries> {
    let mut entries = Entries::new();
    for entry in &document.all("Blobs").next()?.children {
        let name = entry.text_of("Name")?.to_owned();
        if entry.name == "BlobPrefix" {
            entries.push((name, None));
            continue;
        }
        let properties = entry.all("Properties").next()?;
        if properties.text_of("ResourceType") != Some("directory") {
            let summary = Summary {
                etag: properties.text_of("Etag")?.trim_matches('"').to_owned(),
                size: properties.text_of("Content-Length")?.parse().ok()?,
                modified: httpdate::parse_http_date(properties.text_of("Last-Modified")?).ok()?,
            };
            entries.push((name, Some(summary)));
        }
    }
    Some(entries)
}
