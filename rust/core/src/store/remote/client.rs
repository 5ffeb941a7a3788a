//! Builds the client of a bucket, and decides who it says that we are.
//!
//! That is, in this order: what the options say; keys in the environment; what the cloud's own library
//! finds; without that library, what the crate can find, a metadata service included; nobody.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, resolve_bucket_region};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ObjectStore, StaticCredentialProvider};

use super::credentials::{self, ForGcs, ForS3, Renewed};
use super::runtime::wait;
use super::settings::{Service, Settings, is_true};
use super::transport::{Connector, default_options, retries};
use crate::Result;

/// On a machine that has a metadata service, it answers in milliseconds.
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);

pub trait Api: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Api for T {}

pub struct Client {
    pub api: Box<dyn Api>,
    pub renewed: Option<Arc<Renewed>>,
    /// Why requests are unsigned, if that was not asked for.
    pub anonymous_because: Option<&'static str>,
}

type Options = BTreeMap<String, String>;

pub fn build(settings: &Settings) -> Result<Client> {
    let mut options = settings.merged();
    for (key, value) in &options {
        let is_address = key.starts_with("aws_endpoint") || key == "google_base_url";
        let is_header = key.ends_with("token") || key.ends_with("key_id") || key.ends_with("region");
        let is_url =
            || url::Url::parse(value).is_ok_and(|url| url.has_host()) && value.parse::<http::Uri>().is_ok();
        ensure!(
            !is_address || is_url(),
            InvalidArgument,
            "the option {key} is no URL, such as https://host:port"
        );
        let is_visible = value.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            !is_header || is_visible,
            InvalidArgument,
            "the option {key} has a space or a control character"
        );
    }
    if settings.service == Service::S3 {
        build_s3(settings, &mut options)
    } else {
        build_gcs(settings, &mut options)
    }
}

fn build_s3(settings: &Settings, options: &mut Options) -> Result<Client> {
    let is_decided = settings.gives_identity()
        || options.contains_key("aws_access_key_id")
        || options.get("aws_skip_signature").is_some_and(|value| is_true(value));
    let has_endpoint = |options: &Options| {
        options.keys().any(|key| key.starts_with("aws_endpoint") && !key.ends_with("sts"))
    };
    // The user's profile may name an endpoint too.
    let wants_profile = !is_decided || !has_endpoint(options) && !settings.gives_identity();
    let found = if wants_profile { credentials::look_up("s3")? } else { None };
    for key in ["aws_endpoint", "aws_default_region"] {
        if let Some(value) = found.as_ref().and_then(|found| found.get(key)) {
            options.entry(key.to_owned()).or_insert_with(|| value.clone());
        }
    }
    // This asks Amazon itself, so it must not happen where there is another endpoint.
    if !has_endpoint(options) && !settings.given.keys().any(|key| key.ends_with("region")) {
        let region = wait(async { Ok(resolve_bucket_region(&settings.bucket, &Default::default()).await) })?;
        options.extend(region.map(|region| ("aws_region".to_owned(), region)));
    }
    if let Some(endpoint) = settings.variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        options
            .entry("aws_metadata_endpoint".to_owned())
            .or_insert_with(|| endpoint.trim_end_matches('/').to_owned());
    }

    let mut builder =
        AmazonS3Builder::new().with_client_options(default_options().with_allow_http(is_plain_http(options)));
    // Some servers lack the call that deletes many objects.
    builder = builder.with_retry(retries()).with_http_connector(Connector).with_disable_bulk_delete(true);
    for (key, value) in &*options {
        builder = builder.with_config(key.parse().expect("the key is the crate's own"), value);
    }
    let builder = builder.with_bucket_name(&settings.bucket);
    let client = |builder: AmazonS3Builder, renewed, anonymous_because| {
        Ok(Client {
            api: Box::new(builder.build().map_err(|error| invalid(&error, settings))?),
            renewed,
            anonymous_because,
        })
    };
    let has_role =
        options.keys().any(|key| key.contains("web_identity") || key.contains("container_credentials"));
    let reason = match found {
        _ if is_decided => return client(builder, None, None),
        Some(found) if found.contains_key("aws_access_key_id") => {
            let renewed = Renewed::new("s3", found);
            return client(builder.with_credentials(Arc::new(ForS3(renewed.clone()))), Some(renewed), None);
        }
        Some(_) => "no credentials were found",
        None if has_role => return client(builder, None, None),
        None => {
            if !settings.is_switched_on("AWS_EC2_METADATA_DISABLED") {
                let api = builder.clone().build().map_err(|error| invalid(&error, settings))?;
                if answers_in_time(api.credentials().get_credential())? {
                    return Ok(Client { api: Box::new(api), renewed: None, anonymous_because: None });
                }
            }
            "no credentials were found, and profiles are read only with the extra \"s3\" installed"
        }
    };
    client(builder.with_skip_signature(true), None, Some(reason))
}

fn build_gcs(settings: &Settings, options: &mut Options) -> Result<Client> {
    let skips_signature = options.get("google_skip_signature").is_some_and(|value| is_true(value));
    let is_decided = settings.gives_identity()
        || options.keys().any(|key| key.contains("service_account") || key.ends_with("bearer_token"));
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_client_options(default_options().with_allow_http(is_plain_http(options)));
    builder = builder.with_retry(retries()).with_http_connector(Connector);
    for (key, value) in &*options {
        builder = builder.with_config(key.parse().expect("the key is the crate's own"), value);
    }
    let builder = builder.with_bucket_name(&settings.bucket);
    let client = |builder: GoogleCloudStorageBuilder, renewed, anonymous_because| {
        Ok(Client {
            api: Box::new(builder.build().map_err(|error| invalid(&error, settings))?),
            renewed,
            anonymous_because,
        })
    };
    // Even unsigned, the crate would ask the metadata service for a token before a write.
    let unsigned = |builder: GoogleCloudStorageBuilder| {
        let nobody = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
        builder.with_skip_signature(true).with_credentials(Arc::new(nobody))
    };
    if skips_signature {
        return client(unsigned(builder), None, None);
    }
    if is_decided {
        return client(builder, None, None);
    }
    let reason = match credentials::look_up("gs")? {
        Some(found) if found.contains_key("google_bearer_token") => {
            let renewed = Renewed::new("gs", found);
            return client(builder.with_credentials(Arc::new(ForGcs(renewed.clone()))), Some(renewed), None);
        }
        Some(_) => "no credentials were found",
        None if options.contains_key("google_application_credentials") || has_gcloud_file(settings) => {
            return client(builder, None, None);
        }
        None => {
            if !settings.is_switched_on("NO_GCE_CHECK") {
                let api = builder.clone().build().map_err(|error| invalid(&error, settings))?;
                if answers_in_time(api.credentials().get_credential())? {
                    return Ok(Client { api: Box::new(api), renewed: None, anonymous_because: None });
                }
            }
            "no credentials were found, and some kinds are read only with the extra \"gcs\" installed"
        }
    };
    client(unsigned(builder), None, Some(reason))
}

fn has_gcloud_file(settings: &Settings) -> bool {
    let file = ".config/gcloud/application_default_credentials.json";
    settings.variable("HOME").is_some_and(|home| std::path::Path::new(home).join(file).exists())
}

/// Whoever names an `http://` endpoint means it.
fn is_plain_http(options: &Options) -> bool {
    let is_address = |key: &str| key.starts_with("aws_endpoint") || key == "google_base_url";
    options.iter().any(|(key, value)| is_address(key) && value.starts_with("http://"))
}

fn answers_in_time<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<bool> {
    wait(async { Ok(matches!(tokio::time::timeout(METADATA_TIMEOUT, request).await, Ok(Ok(_)))) })
}

pub fn invalid(error: &object_store::Error, settings: &Settings) -> crate::Error {
    err!(InvalidArgument, "the storage options cannot be used: {}", settings.redact(error.to_string()))
}
