//! What a client is built from: the caller's options over the environment's variables.

use std::collections::BTreeMap;
use std::sync::Arc;

use object_store::ClientConfigKey;
use object_store::aws::AmazonS3ConfigKey;
use object_store::gcp::GoogleConfigKey;

use crate::Result;
use crate::store::options::StorageOptions;

/// Variables that decide which credentials, certificates and proxies a new client would find.
const DECIDING_PREFIXES: &[&str] = &[
    "AWS_",
    "CLOUDSDK_",
    "GCE_",
    "GOOGLE_",
    "HOME",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_GCE",
    "NO_PROXY",
    "SSL_CERT_",
];
/// Parts of the names of options whose values are secrets.
const SECRET_WORDS: &[&str] = &["key", "proxy_url", "token"];
/// Parts of the names of options that say who we are.
const IDENTITY_WORDS: &[&str] =
    &["access_key", "credentials", "role_arn", "service_account", "skip_signature", "token"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    S3,
    Gcs,
    Web,
}

/// Equal settings share a client.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Settings {
    pub service: Service,
    pub bucket: String,
    /// From the caller, by the crate's own name for each key.
    pub given: BTreeMap<String, String>,
    environment: BTreeMap<String, String>,
}

impl Service {
    /// The crate's own name for an option, which has several.
    fn canonical(self, key: &str) -> Option<String> {
        match self {
            Self::S3 => key.parse::<AmazonS3ConfigKey>().ok().map(|key| key.as_ref().to_owned()),
            Self::Gcs => key.parse::<GoogleConfigKey>().ok().map(|key| key.as_ref().to_owned()),
            Self::Web => key.parse::<ClientConfigKey>().ok().map(|key| key.as_ref().to_owned()),
        }
    }
}

impl Settings {
    /// One call may use two services, so the options of another are passed over.
    pub fn new(service: Service, bucket: &str, options: &StorageOptions) -> Result<Arc<Self>> {
        let mut given = BTreeMap::new();
        for (key, value) in options {
            let is_known = [Service::S3, Service::Gcs].iter().any(|any| any.canonical(key).is_some());
            ensure!(is_known, InvalidArgument, "{key:?} is not a storage option");
            given.extend(service.canonical(key).map(|key| (key, value.clone())));
        }
        let mut environment = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
                && !value.is_empty()
                && DECIDING_PREFIXES.iter().any(|prefix| name.to_uppercase().starts_with(prefix))
            {
                environment.insert(name.to_owned(), value.to_owned());
            }
        }
        Ok(Arc::new(Self { service, bucket: bucket.to_owned(), given, environment }))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    pub fn is_switched_on(&self, variable: &str) -> bool {
        self.variable(variable).is_some_and(is_true)
    }

    /// Whether the caller has said who we are.
    pub fn gives_identity(&self) -> bool {
        self.given.iter().any(|(key, value)| is_about_identity(key, value))
    }

    /// The given options, and those of the environment that do not compete with them.
    pub fn merged(&self) -> BTreeMap<String, String> {
        let prefix = match self.service {
            Service::S3 => "AWS_",
            Service::Gcs => "GOOGLE_",
            Service::Web => return self.given.clone(),
        };
        let gives_endpoint = self.given.keys().any(|key| key.starts_with("aws_endpoint"));
        let mut merged = BTreeMap::new();
        for (name, value) in self.environment.iter().filter(|(name, _)| name.starts_with(prefix)) {
            let Some(key) = self.service.canonical(&name.to_lowercase()) else { continue };
            let competes = self.gives_identity() && is_about_identity(&key, value)
                || gives_endpoint && key.starts_with("aws_endpoint");
            if !competes {
                merged.insert(key, value.clone());
            }
        }
        merged.extend(self.given.clone());
        merged
    }

    /// The text with every secret of these settings blanked.
    pub fn redact(&self, mut text: String) -> String {
        for (key, value) in self.merged() {
            if value.len() >= 4 && SECRET_WORDS.iter().any(|word| key.contains(word)) {
                text = text.replace(&value, "<secret>");
            }
        }
        text
    }
}

pub fn is_true(value: &str) -> bool {
    matches!(value.to_lowercase().as_str(), "1" | "true" | "on" | "yes" | "y")
}

fn is_about_identity(key: &str, value: &str) -> bool {
    let asks_for_signing = key.ends_with("skip_signature") && !is_true(value);
    IDENTITY_WORDS.iter().any(|word| key.contains(word)) && !asks_for_signing
}
