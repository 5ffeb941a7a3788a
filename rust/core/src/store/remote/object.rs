//! One key of a bucket, and what reading, listing and uploading it share.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use object_store::{GetOptions, GetResult, ObjectMeta};

use super::client::{self, Client};
use super::errors::translate;
use super::runtime::{Clients, wait};
use super::settings::Settings;
use crate::store::version::Version;
use crate::{Context, Error, Result};

static CLIENTS: Clients<Client> = Clients::new();

#[derive(Clone)]
pub struct Object {
    pub key: object_store::path::Path,
    /// Its URL.
    pub path: Arc<Path>,
    pub settings: Arc<Settings>,
}

impl Object {
    /// This process's client, with credentials that will last for a request.
    pub fn client(&self) -> Result<Arc<Client>> {
        let client =
            CLIENTS.get_or_build(&self.settings, || client::build(&self.settings)).in_file(&self.path)?;
        if let Some(renewed) = &client.renewed {
            renewed.renew_if_due()?;
        }
        Ok(client)
    }

    pub fn wait<T>(
        &self,
        client: &Client,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        wait(async { request.await.map_err(|error| self.failure(client, &error)) })
    }

    pub fn failure(&self, client: &Client, error: &object_store::Error) -> Error {
        let error = translate(error, &self.path, &self.settings);
        match client.anonymous_because {
            Some(reason) if error.is_io(ErrorKind::PermissionDenied) => Error::io(
                &self.path,
                io::Error::new(ErrorKind::PermissionDenied, format!("{}; {reason}", error.message)),
            ),
            _ => error,
        }
    }

    /// All that is known of the object but its bytes, if it is there.
    pub fn head(&self) -> Result<Option<GetResult>> {
        let client = self.client()?;
        match self
            .wait(&client, client.api.get_opts(&self.key, GetOptions { head: true, ..Default::default() }))
        {
            Err(error) if error.is_io(ErrorKind::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }
}

pub fn version_of(meta: &ObjectMeta) -> Version {
    // Listings and replies differ in their quotes.
    let etag = meta.e_tag.as_ref().map(|etag| etag.trim_matches('"').to_owned());
    let modified_nanos =
        if etag.is_some() { 0 } else { meta.last_modified.timestamp().saturating_mul(1_000_000_000) };
    Version { size: meta.size, modified_nanos, etag, inode: None }
}
