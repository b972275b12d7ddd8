//! AWS's usual sources of credentials and of a region.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};

/// Where S3 answers for every bucket, if only to name the right region.
const FIRST_GUESS: &str = "us-east-1";

fn settings() -> ProviderConfig {
    let client = aws_smithy_http_client::Builder::new().build_with_connector_fn(|timeouts, components| {
        let mut builder = Connector::builder().proxy_config(https_proxy());
        builder
            .set_connector_settings(timeouts.cloned())
            .set_sleep_impl(components.and_then(|all| all.sleep_impl()));
        builder.tls_provider(Provider::Rustls(CryptoMode::Ring)).build()
    });
    ProviderConfig::without_region()
        .with_http_client(client)
        .with_behavior_version(Some(BehaviorVersion::latest()))
}

/// For STS and SSO. The container's and the instance's credentials are plain HTTP, and no proxy could reach them.
fn https_proxy() -> ProxyConfig {
    let variable = |name: &str| {
        [name, &name.to_lowercase()]
            .into_iter()
            .find_map(|name| env::var(name).ok().filter(|text| !text.is_empty()))
    };
    let url = variable("HTTPS_PROXY").or_else(|| variable("ALL_PROXY"));
    let url = url.map(|url| {
        if url.contains("://") {
            url
        } else {
            format!("http://{url}")
        }
    });
    match url.and_then(|url| ProxyConfig::https(url).ok()) {
        Some(proxy) => proxy.no_proxy(variable("NO_PROXY").unwrap_or_default()),
        None => ProxyConfig::disabled(),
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

pub async fn region(asks_instance: bool) -> String {
    let mut chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    if asks_instance {
        chain = chain.or_else(ImdsRegionProvider::builder().configure(&settings()).build());
    }
    chain
        .region()
        .await
        .map_or(FIRST_GUESS.to_owned(), |region| region.to_string())
}

pub async fn provider(region: &str) -> SharedCredentialsProvider {
    let region = Region::new(region.to_owned());
    let chain = DefaultCredentialsChain::builder().configure(settings().with_region(Some(region.clone())));
    SharedCredentialsProvider::new(chain.region(region).build().await)
}
