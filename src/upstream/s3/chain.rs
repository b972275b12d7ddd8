//! What AWS's usual variables and profiles say: credentials, the region and how to reach the service.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{env, io};

use anyhow::Context;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::ProvideCredentials;
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode};
use aws_types::os_shim_internal::{Env, Fs};
use aws_types::service_config::ServiceConfigKey;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::endpoint::AwsHosts;
use super::renewal::Renewing;
use crate::config::Profiles;
use crate::s3::Error;
use crate::upstream::http::Proxy;

/// Where S3 answers for every bucket, if only to name the right region.
const FIRST_GUESS: &str = "us-east-1";
/// The settings by which a profile gets keys that the files do not show.
const SOURCES_OF_KEYS: [&str; 5] = [
    "credential_process",
    "login_session",
    "role_arn",
    "sso_session",
    "sso_start_url",
];
/// Profiles that agree in these have the same endpoint.
const ENDPOINT_SETTINGS: [&str; 3] = ["endpoint_url", "ignore_configured_endpoint_urls", "services"];

#[derive(Clone, Default)]
pub struct AwsSettings {
    pub hosts: AwsHosts,
    /// The text of `AWS_CA_BUNDLE`.
    pub ca_pem: Option<String>,
    pub sts_endpoint: Option<String>,
    needs_mfa: bool,
}

impl AwsSettings {
    pub async fn load() -> anyhow::Result<Self> {
        let shared = shared_config(None).await;
        let bundle = setting(&shared, "S3", "AWS_CA_BUNDLE", "ca_bundle");
        let read = |path: String| std::fs::read_to_string(&path).with_context(|| format!("AWS_CA_BUNDLE {path}"));
        Ok(Self {
            hosts: AwsHosts {
                is_fips: shared.use_fips().unwrap_or_default(),
                is_dual_stack: shared.use_dual_stack().unwrap_or_default(),
            },
            ca_pem: bundle.map(read).transpose()?,
            // Not the endpoint for all services, which usually names the proxy itself.
            sts_endpoint: env::var("AWS_ENDPOINT_URL_STS").ok().filter(|url| !url.is_empty()),
            needs_mfa: setting(&shared, "STS", "AWS_MFA_SERIAL", "mfa_serial").is_some(),
        })
    }
}

/// The endpoint at which an AWS SDK in this environment would look for S3; `None` for AWS's own.
pub async fn configured_endpoint() -> Option<String> {
    endpoint_of(None).await
}

/// `None` stands for AWS.
pub fn is_same_endpoint(one: Option<&str>, other: Option<&str>) -> bool {
    let parse = |url: &str| url::Url::parse(url.trim_end_matches('/'));
    one.map(parse) == other.map(parse)
}

/// Sorts the profiles by whether they name another S3 endpoint than `store` and the current profile.
pub async fn profiles_by_store(store: Option<&str>) -> Profiles {
    let mut sorted = Profiles {
        own_keys: BTreeSet::from_iter(env::var("AWS_ACCESS_KEY_ID")),
        ..Profiles::default()
    };
    let (files, variables, places) = (Fs::real(), Env::real(), Default::default());
    let loading = aws_config::profile::load(&files, &variables, &places, None);
    let Ok(profiles) = loading.with_subscriber(Dispatch::none()).await else {
        return sorted;
    };
    let current = configured_endpoint().await;
    // Finding one parses the files again, and there may be hundreds of profiles.
    let mut endpoints = BTreeMap::new();
    for profile in profiles.profiles().filter_map(|name| profiles.get_profile(name)) {
        let name = profile.name();
        let id = profile.get("aws_access_key_id").map(str::to_owned);
        let endpoint = match endpoints.entry(ENDPOINT_SETTINGS.map(|setting| profile.get(setting))) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(endpoint_of(Some(name)).await),
        };
        if *endpoint == current || is_same_endpoint(endpoint.as_deref(), store) {
            sorted.own_keys.extend(id);
            continue;
        }
        sorted.other_keys.extend(id.map(|id| (id, name.to_owned())));
        if SOURCES_OF_KEYS.iter().any(|source| profile.get(source).is_some()) {
            match is_on_aws(endpoint.as_deref()) {
                true => sorted.keyless_on_aws = Some(name.to_owned()).filter(|_| !is_on_aws(store)),
                false => sorted.keyless_elsewhere = Some(name.to_owned()),
            }
        }
    }
    sorted
}

fn is_on_aws(endpoint: Option<&str>) -> bool {
    endpoint.is_none_or(|url| url.contains(".amazonaws.com"))
}

async fn endpoint_of(profile: Option<&str>) -> Option<String> {
    setting(&shared_config(profile).await, "S3", "AWS_ENDPOINT_URL", "endpoint_url")
}

/// Reads the variables and files, and asks no server.
async fn shared_config(profile: Option<&str>) -> SdkConfig {
    let mut loader = aws_config::defaults(BehaviorVersion::latest()).no_credentials();
    if let Some(profile) = profile {
        loader = loader.profile_name(profile);
    }
    let loader = loader
        .region(FIRST_GUESS)
        .http_client(aws_smithy_http_client::Builder::new().build_http());
    // Its warnings quote lines of the credentials file.
    Box::pin(loader.load()).with_subscriber(Dispatch::none()).await
}

fn setting(shared: &SdkConfig, service: &str, variable: &str, profile_key: &str) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id(service)
        .env(variable)
        .profile(profile_key);
    let value = shared.service_config()?.load_config(key.build().ok()?);
    value.filter(|text| !text.is_empty())
}

fn provider_config(aws: &AwsSettings) -> ProviderConfig {
    let mut trust = TrustStore::default();
    if let Some(pem) = &aws.ca_pem {
        trust.add_pem_certificate(pem.as_bytes());
    }
    let tls = TlsContext::builder()
        .with_trust_store(trust)
        .build()
        .unwrap_or_default();
    let client = aws_smithy_http_client::Builder::new().build_with_connector_fn(move |timeouts, components| {
        let mut builder = Connector::builder().proxy_config(https_proxy());
        builder
            .set_connector_settings(timeouts.cloned())
            .set_sleep_impl(components.and_then(|all| all.sleep_impl()));
        builder
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .tls_context(tls.clone())
            .build()
    });
    ProviderConfig::without_region()
        .with_http_client(client)
        .with_use_fips(Some(aws.hosts.is_fips))
        .with_use_dual_stack(Some(aws.hosts.is_dual_stack))
        .with_behavior_version(Some(BehaviorVersion::latest()))
}

/// For STS and SSO. The container's and the instance's credentials are plain HTTP, and no proxy could reach them.
fn https_proxy() -> ProxyConfig {
    let Proxy { mut url, excludes } = Proxy::for_https();
    if !url.contains("://") {
        url.insert_str(0, "http://");
    }
    match ProxyConfig::https(url) {
        Ok(proxy) => proxy.no_proxy(excludes),
        Err(_) => ProxyConfig::disabled(),
    }
}

/// Starts the program over without `AWS_ENDPOINT_URL`, if that is set. Call it before anything else is done.
///
/// The variable usually names this proxy, and the AWS SDK, like any `credential_process`, would ask there for
/// credentials. The SDK has no switch for that, and safe Rust cannot remove a variable from a running process.
pub fn shed_endpoint_variable() -> io::Result<()> {
    const NAME: &str = "AWS_ENDPOINT_URL";
    if env::var_os(NAME).is_none() {
        return Ok(());
    }
    let (mut command, mut arguments) = (Command::new(env::current_exe()?), env::args_os());
    Err(command
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env_remove(NAME)
        .exec())
}

pub async fn region(asks_instance: bool, aws: &AwsSettings) -> String {
    let mut chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    if asks_instance {
        chain = chain.or_else(ImdsRegionProvider::builder().configure(&provider_config(aws)).build());
    }
    chain
        .region()
        .await
        .map_or(FIRST_GUESS.to_owned(), |region| region.to_string())
}

pub async fn credentials(region: &str, aws: &AwsSettings) -> Arc<Renewing> {
    let region = Region::new(region.to_owned());
    let chain = DefaultCredentialsChain::builder().configure(provider_config(aws).with_region(Some(region.clone())));
    let chain = Arc::new(chain.region(region).build().await);
    let needs_mfa = aws.needs_mfa;
    Renewing::new(move || {
        let chain = chain.clone();
        async move {
            // The SDK's own debug logs can hold tokens.
            let keys = chain.provide_credentials().with_subscriber(Dispatch::none()).await;
            keys.map_err(|why| no_credentials(&format!("{:#}", anyhow::Error::new(why)), needs_mfa))
        }
    })
}

fn no_credentials(why: &str, needs_mfa: bool) -> Error {
    const EXPORT: &str = "Start it after `eval $(aws configure export-credentials --format env)`";
    let advice = if needs_mfa {
        format!("The profile has mfa_serial, and the proxy cannot ask for a code. {EXPORT}")
    } else if why.contains("login/cache") {
        "Run `aws login` again".to_owned()
    } else if why.contains("external process") {
        format!("A credential_process needs sh and its own program, which the container image lacks. {EXPORT}")
    } else {
        "Give it some, or set anonymous = true".to_owned()
    };
    Error::unavailable(format!("The proxy found no AWS credentials ({why}). {advice}."))
}
