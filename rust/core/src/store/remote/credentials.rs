//! Credentials from the cloud's own library, which the host program looks up for us.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use object_store::gcp::GcpCredential;

use crate::Result;
use crate::runtime::fork::lock;

/// The libraries renew credentials some minutes before they expire, but only when they are asked.
const ASKING_INTERVAL: Duration = Duration::from_secs(60);

/// Storage options, by the crate's own names. It is empty if the user has no credentials.
pub type Found = BTreeMap<String, String>;

/// Takes "s3" or "gs". It gives nothing if that cloud's library is not installed.
pub type LookUp = fn(&str) -> Result<Option<Found>>;

static LOOK_UP: OnceLock<LookUp> = OnceLock::new();

pub fn set_look_up(look_up: LookUp) {
    LOOK_UP.get_or_init(|| look_up);
}

pub(super) fn look_up(scheme: &str) -> Result<Option<Found>> {
    LOOK_UP.get().map_or(Ok(None), |look_up| look_up(scheme))
}

/// What the last look-up found. The threads that make requests renew it, and the runtime's only read it.
pub(super) struct Renewed {
    scheme: &'static str,
    latest: Mutex<(Instant, Found)>,
}

impl Renewed {
    pub fn new(scheme: &'static str, found: Found) -> Arc<Self> {
        Arc::new(Self { scheme, latest: Mutex::new((Instant::now(), found)) })
    }

    /// No lock is held during the look-up, which may wait for a lock of the host program's own.
    pub fn renew_if_due(&self) -> Result<()> {
        let is_due = lock(&self.latest).0.elapsed() > ASKING_INTERVAL;
        if is_due && let Some(found) = look_up(self.scheme)? {
            *lock(&self.latest) = (Instant::now(), found);
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Option<String> {
        lock(&self.latest).1.get(key).cloned()
    }

    fn require(&self, key: &str) -> object_store::Result<String> {
        let gone =
            || object_store::Error::Generic { store: self.scheme, source: "the credentials are gone".into() };
        self.get(key).ok_or_else(gone)
    }
}

impl std::fmt::Debug for Renewed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("credentials")
    }
}

#[derive(Debug)]
pub(super) struct ForS3(pub Arc<Renewed>);

#[async_trait]
impl CredentialProvider for ForS3 {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        // One copy, so that all three parts are of one look-up.
        let latest = Renewed::new(self.0.scheme, lock(&self.0.latest).1.clone());
        Ok(Arc::new(AwsCredential {
            key_id: latest.require("aws_access_key_id")?,
            secret_key: latest.require("aws_secret_access_key")?,
            token: latest.get("aws_session_token"),
        }))
    }
}

#[derive(Debug)]
pub(super) struct ForGcs(pub Arc<Renewed>);

#[async_trait]
impl CredentialProvider for ForGcs {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        Ok(Arc::new(GcpCredential { bearer: self.0.require("google_bearer_token")? }))
    }
}
