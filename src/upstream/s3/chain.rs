//! AWS's usual sources of credentials and of a region.

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};

/// Where S3 answers for every bucket, if only to name the right region.
const FIRST_GUESS: &str = "us-east-1";

fn settings() -> ProviderConfig {
    let client = aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring)).build_https();
    ProviderConfig::without_region().with_http_client(client).with_behavior_version(Some(BehaviorVersion::latest()))
}

pub async fn region(asks_instance: bool) -> String {
    let mut chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    if asks_instance {
        chain = chain.or_else(ImdsRegionProvider::builder().configure(&settings()).build());
    }
    chain.region().await.map_or(FIRST_GUESS.to_owned(), |region| region.to_string())
}

pub async fn provider(region: &str) -> SharedCredentialsProvider {
    let region = Region::new(region.to_owned());
    let chain = DefaultCredentialsChain::builder().configure(settings().with_region(Some(region.clone())));
    SharedCredentialsProvider::new(chain.region(region).build().await)
}
