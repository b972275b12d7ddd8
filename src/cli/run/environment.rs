//! The variables by which clients find a store: read to learn where the command would go, and set to lead it here.

use std::env;

use crate::cli::remote::{URL_VARIABLE, reachable};
use crate::config::{Config, Credentials, Store, Upstream};
use crate::server::Instance;
use crate::upstream::configured_endpoint;

pub const PLACEHOLDER_KEY: &str = "nearside";
/// What data jobs call beside S3, at an endpoint that serves them all, as LocalStack does.
const OTHER_SERVICES: [&str; 10] = [
    "AWS_ENDPOINT_URL_ATHENA",
    "AWS_ENDPOINT_URL_DYNAMODB",
    "AWS_ENDPOINT_URL_GLUE",
    "AWS_ENDPOINT_URL_KINESIS",
    "AWS_ENDPOINT_URL_KMS",
    "AWS_ENDPOINT_URL_SECRETS_MANAGER",
    "AWS_ENDPOINT_URL_SNS",
    "AWS_ENDPOINT_URL_SQS",
    "AWS_ENDPOINT_URL_SSM",
    "AWS_ENDPOINT_URL_STS",
];

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// `None` for AWS itself.
pub async fn store_endpoint() -> Option<String> {
    let bare = |host: &str, uses_tls: &str| {
        let host = variable(host).filter(|host| !host.ends_with("amazonaws.com"))?;
        let is_plain =
            variable(uses_tls).is_some_and(|value| ["no", "false", "off", "0"].contains(&&*value.to_lowercase()));
        Some(match (host.contains("://"), is_plain) {
            (true, _) => host,
            (false, true) => format!("http://{host}"),
            (false, false) => format!("https://{host}"),
        })
    };
    configured_endpoint()
        .await
        .or_else(|| {
            ["AWS_ENDPOINT", "FSSPEC_S3_ENDPOINT_URL", "S3_ENDPOINT_URL"]
                .into_iter()
                .find_map(variable)
        })
        .or_else(|| bare("AWS_S3_ENDPOINT", "AWS_HTTPS"))
        .or_else(|| bare("DUCKDB_S3_ENDPOINT", "DUCKDB_S3_USE_SSL"))
}

pub fn uses_aws(upstream: &Upstream) -> bool {
    upstream.store == Store::S3 && matches!(upstream.credentials, Credentials::Chain)
}

/// The first of these variables that is set, with this machine added.
fn exempting_loopback(names: [&str; 2]) -> String {
    match names.into_iter().find_map(variable).as_deref() {
        Some("*") => "*".to_owned(),
        Some(others) => format!("{others},127.0.0.1,localhost,.localhost"),
        None => "127.0.0.1,localhost,.localhost".to_owned(),
    }
}

/// Credentials stay as they are, since the command may need them for other services.
pub fn for_clients(instance: &Instance, config: &Config) -> Vec<(&'static str, String)> {
    let url = instance.status.endpoint();
    let address = reachable(instance.address);
    let has_tls = config.server.tls.is_some();
    let mut variables = vec![
        (URL_VARIABLE, format!("http://{}", reachable(instance.admin_address))),
        // The AWS SDKs and CLI, s3fs and pyarrow
        ("AWS_ENDPOINT_URL_S3", url.clone()),
        ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "false".into()),
        // Polars, delta-rs, Lance and whatever else is built on object_store
        ("AWS_ENDPOINT", url.clone()),
        ("AWS_ALLOW_HTTP", "true".into()),
        // GDAL
        ("AWS_S3_ENDPOINT", address.to_string()),
        ("AWS_HTTPS", if has_tls { "YES" } else { "NO" }.into()),
        ("AWS_VIRTUAL_HOSTING", "FALSE".into()),
        // DuckDB puts the bucket in the host's name.
        ("DUCKDB_S3_ENDPOINT", format!("localhost:{}", address.port())),
        ("DUCKDB_S3_USE_SSL", has_tls.to_string()),
        // s5cmd
        ("S3_ENDPOINT_URL", url.clone()),
        ("NO_PROXY", exempting_loopback(["NO_PROXY", "no_proxy"])),
        ("no_proxy", exempting_loopback(["no_proxy", "NO_PROXY"])),
    ];
    if variable("FSSPEC_S3_ENDPOINT_URL").is_some() {
        variables.push(("FSSPEC_S3_ENDPOINT_URL", url.clone()));
    }
    // Once it has an endpoint, delta-rs stops looking in profiles and SSO.
    if variable("AWS_ACCESS_KEY_ID").is_none() && config.upstreams.iter().any(uses_aws) {
        variables.push(("AWS_FORCE_CREDENTIAL_LOAD", "true".into()));
    }
    // This one is for every service, so it is changed only where it would win. Those that go with S3 stay behind.
    if let Some(store) = variable("AWS_ENDPOINT_URL") {
        variables.push(("AWS_ENDPOINT_URL", url));
        for service in OTHER_SERVICES {
            variables.push((service, variable(service).unwrap_or_else(|| store.clone())));
        }
    }
    // With a store of another kind the user may have no AWS credentials, and SDKs send nothing without some.
    let has_own = variable("AWS_ACCESS_KEY_ID")
        .or_else(|| variable("AWS_PROFILE"))
        .is_some();
    if !has_own && !config.upstreams.iter().any(uses_aws) {
        variables.push(("AWS_ACCESS_KEY_ID", PLACEHOLDER_KEY.into()));
        variables.push(("AWS_SECRET_ACCESS_KEY", PLACEHOLDER_KEY.into()));
        variables.push((
            "AWS_REGION",
            variable("AWS_REGION").unwrap_or_else(|| "us-east-1".into()),
        ));
    }
    variables
}
