//! The HTTP client under the crate's own, which decides when a request has stalled or has failed for good.
//!
//! The crate retries what fails here for a passing reason. Left to itself, it would give a whole body
//! 30 seconds, not retry a listing that is cut, and repeat a server's error text, which can hold a token.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use http::{StatusCode, header};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, RetryConfig};

/// A reply that sends nothing for so long has stalled.
const STALL: Duration = Duration::from_secs(10);
/// Sending cannot be watched, so it has stalled if it takes longer than it would at this speed.
const UPLOAD_BYTES_PER_SECOND: u64 = 1 << 20;
/// A link may just be slow, so each timeout doubles the time for sending, up to this many times.
const MOST_DOUBLINGS: u32 = 5;

/// Waits of up to about ten seconds in all, and no new attempt after half a minute.
pub fn retries() -> RetryConfig {
    let backoff = BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_secs(2),
        base: 3.0,
    };
    RetryConfig { backoff, max_retries: 10, retry_timeout: Duration::from_secs(30) }
}

/// What the caller's options are applied to.
pub fn default_options() -> ClientOptions {
    ClientOptions::new()
        .with_timeout_disabled()
        .with_user_agent(header::HeaderValue::from_static("tensorpack_rs"))
}

/// A server's answer that no retry will change.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    /// S3's and GCS's name for the reason, such as `NoSuchBucket`.
    pub code: Option<String>,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "the server answered {}", self.status)?;
        self.code.as_ref().map_or(Ok(()), |code| write!(formatter, " ({code})"))
    }
}

impl std::error::Error for Refusal {}

/// A client for requests that send no body.
pub fn reading_client(options: &ClientOptions) -> object_store::Result<HttpClient> {
    let mut options = options.clone();
    if options.get_config_value(&ClientConfigKey::ReadTimeout).is_none() {
        options = options.with_read_timeout(STALL);
    }
    ReqwestConnector::default().connect(&options)
}

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Transport {
            reading: reading_client(options)?,
            writing: OnceLock::new(),
            options: options.clone(),
            timeouts: AtomicU32::new(0),
        }))
    }
}

#[derive(Debug)]
struct Transport {
    reading: HttpClient,
    /// A read timeout would also count the time of sending a body.
    writing: OnceLock<HttpClient>,
    options: ClientOptions,
    /// How often sending has timed out.
    timeouts: AtomicU32,
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let sent = request.body().content_length() as u64;
        if sent == 0 {
            return exchange(&self.reading, request).await;
        }
        let writing = match self.writing.get() {
            Some(writing) => writing,
            None => {
                let connected = ReqwestConnector::default().connect(&self.options);
                let client = connected.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
                self.writing.get_or_init(|| client)
            }
        };
        // Completing a large upload keeps a server busy for minutes.
        let is_completion = request.method() == http::Method::POST;
        let speed = if is_completion { 1 << 10 } else { UPLOAD_BYTES_PER_SECOND };
        let doublings = self.timeouts.load(Relaxed).min(MOST_DOUBLINGS);
        let limit = STALL + Duration::from_secs((sent / speed) << doublings);
        tokio::time::timeout(limit, exchange(writing, request)).await.unwrap_or_else(|elapsed| {
            self.timeouts.fetch_add(1, Relaxed);
            Err(HttpError::new(HttpErrorKind::Timeout, elapsed))
        })
    }
}

/// Only an object's bytes are streamed. Any other reply is read here, so that a cut one is retried.
async fn exchange(client: &HttpClient, request: HttpRequest) -> Result<HttpResponse, HttpError> {
    let is_ranged = request.headers().contains_key(header::RANGE);
    let response = client.execute(request).await?;
    let status = response.status();
    if is_ranged && status.is_success() {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let body = body.bytes().await.map_err(|error| match error.kind() {
        HttpErrorKind::Timeout => error,
        _ => HttpError::new(HttpErrorKind::Interrupted, error),
    })?;
    if status.is_success() {
        return Ok(HttpResponse::from_parts(head, body.into()));
    }
    let code = error_code(&String::from_utf8_lossy(&body));
    if code.as_deref() == Some("RequestTimeout") {
        return Err(HttpError::new(HttpErrorKind::Timeout, Refusal { status, code }));
    }
    if matches!(status.as_u16(), 301 | 400 | 401 | 403 | 404) {
        return Err(HttpError::new(HttpErrorKind::Unknown, Refusal { status, code }));
    }
    Ok(HttpResponse::from_parts(head, code.unwrap_or_else(|| "no reason given".to_owned()).into()))
}

fn error_code(body: &str) -> Option<String> {
    let (_, rest) = body.split_once("<Code>")?;
    let (code, _) = rest.split_once("</Code>")?;
    (code.len() < 100 && code.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| code.to_owned())
}
