//! The HTTP transport that all endpoints share: URLs, headers, timeouts, body size limits and error responses.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::body::{Body, MAX_BODY_BYTES, get_request_id};
use crate::error::{ApiError, Error, Result};
use crate::event_page::EventPageReader;
use crate::extra_headers::ExtraHeaders;
use crate::tls::build_http_client;

/// The base URL of Anthropic's API.
pub const DEFAULT_BASE_URL: &str = "https://api.anthropic.com";

const API_VERSION: &str = "2026-10-21";
const BEARER_PREFIX: &str = "Bearer ";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Short enough to detect a dead HTTP/2 connection before a timed-out event stream is reopened on it.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const MAX_ERROR_BODY_BYTES: usize = 64 << 10;
/// Limits `Retry-After`, so that adding it to an `Instant` cannot overflow.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// An API client with one credential. Clones share a connection pool, and a memory budget for pages of events.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    base_url: Arc<Url>,
    authorization: HeaderValue,
    extra_headers: Arc<ExtraHeaders>,
    pub(crate) event_page_reader: EventPageReader,
    pub(crate) request_timeout: Duration,
}

impl Client {
    /// Creates a client. `credential` is an environment key, a sessions token or an API key; surrounding whitespace is
    /// ignored.
    pub fn new(base_url: &str, credential: &SecretString) -> Result<Self> {
        let base_url = parse_base_url(base_url)?;
        let http = build_http_client(&base_url, || {
            reqwest::Client::builder()
                .user_agent(concat!("sandbox-operator/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .http2_keep_alive_interval(PING_INTERVAL)
                .http2_keep_alive_timeout(PING_INTERVAL)
        })?;
        Ok(Self {
            http,
            base_url: Arc::new(base_url),
            authorization: build_authorization_header(credential)?,
            extra_headers: Arc::default(),
            event_page_reader: EventPageReader::default(),
            request_timeout: DEFAULT_REQUEST_TIMEOUT,
        })
    }

    /// Returns a client that shares this one's base URL and connections, and uses `credential`.
    pub fn with_credential(&self, credential: &SecretString) -> Result<Self> {
        Ok(Self { authorization: build_authorization_header(credential)?, ..self.clone() })
    }

    /// Returns a client that adds `extra_headers` to every request, as do the clients that are derived from it.
    pub fn with_extra_headers(&self, extra_headers: ExtraHeaders) -> Self {
        Self { extra_headers: Arc::new(extra_headers), ..self.clone() }
    }

    /// The argument of [`Self::with_extra_headers`].
    pub fn extra_headers(&self) -> &ExtraHeaders {
        &self.extra_headers
    }

    /// Returns a client whose requests time out after `request_timeout` instead of the default 30 s. For an event
    /// stream or a download, it limits the wait for the response headers.
    pub fn with_timeout(&self, request_timeout: Duration) -> Self {
        Self { request_timeout, ..self.clone() }
    }

    /// Builds a request for `/v1/<segments>`. Each element is percent-encoded as exactly one path segment.
    pub(crate) fn build_request(&self, method: Method, segments: &[&str]) -> Result<RequestBuilder> {
        // URL parsing resolves or strips these segments, so the request would address another resource.
        let is_invalid = |segment: &str| matches!(segment, "" | "." | "..") || segment.contains(char::is_control);
        if let Some(id) = segments.iter().find(|segment| is_invalid(segment)) {
            return Err(Error::InvalidInput(format!("{id:?} is not a valid id for a request path")));
        }
        let mut url = Url::clone(&self.base_url);
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().push("v1").extend(segments);

        let beta_flag = match segments.first() {
            Some(&"skills") => None,
            Some(&"memory_stores") => Some("agent-memory-2026-07-22"),
            _ => Some("managed-agents-2026-04-01"),
        };
        let mut headers = self.extra_headers.0.clone();
        headers.entry("anthropic-version").or_insert(HeaderValue::from_static(API_VERSION));
        if let Some(beta_flag) = beta_flag {
            // The header is a list, and an extra header must not remove the flag that the endpoint requires.
            let flags = match headers.get("anthropic-beta").filter(|extra_flags| !extra_flags.is_empty()) {
                Some(extra_flags) => {
                    HeaderValue::from_bytes(&[beta_flag.as_bytes(), b",", extra_flags.as_bytes()].concat())
                        .expect("both parts are valid header values")
                }
                None => HeaderValue::from_static(beta_flag),
            };
            headers.insert("anthropic-beta", flags);
        }
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        if method == Method::POST {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        headers.insert(AUTHORIZATION, self.authorization.clone());
        Ok(self.http.request(method, url).headers(headers))
    }

    /// Sends `request`, and returns once the headers of a successful response have arrived.
    pub(crate) async fn send_request(&self, request: RequestBuilder) -> Result<Response> {
        let exchange = async {
            let response = request.send().await?;
            if response.status().is_success() { Ok(response) } else { Err(self.read_error_response(response).await) }
        };
        timeout(self.request_timeout, exchange).await.unwrap_or(Err(Error::Timeout))
    }

    /// Like [`Client::send_request`], but the request timeout also covers reading the body.
    pub(crate) async fn start_request(&self, request: RequestBuilder) -> Result<Response> {
        self.send_request(request.timeout(self.request_timeout)).await
    }

    /// Sends `request` and reads the whole response body.
    pub(crate) async fn fetch_body(&self, request: RequestBuilder) -> Result<Body> {
        Body::read(self.start_request(request).await?, MAX_BODY_BYTES).await
    }

    /// Sends `request` and deserializes the response body.
    pub(crate) async fn fetch_json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.fetch_body(request).await?.parse_json()
    }

    async fn read_error_response(&self, response: Response) -> Error {
        let status = response.status().as_u16();
        let request_id = get_request_id(&response);
        let headers = response.headers();
        let retry_after = parse_retry_after(headers);
        let should_retry = get_header(headers, "x-should-retry").and_then(|value| value.parse().ok());
        let body = if response.status().is_redirection() {
            b"a redirect, which is not followed; check the base URL".into()
        } else {
            Body::read(response, MAX_ERROR_BODY_BYTES).await.map(|body| body.bytes).unwrap_or_default()
        };
        let error = self.parse_error_body(status, &body);
        ApiError { retry_after, should_retry, request_id: request_id.or(error.request_id), ..error }.into()
    }

    /// Parses an error body and redacts every credential, because a proxy may quote the request's headers.
    pub(crate) fn parse_error_body(&self, status: u16, body: &[u8]) -> ApiError {
        let credential = &self.authorization.as_bytes()[BEARER_PREFIX.len()..];
        let mut body = String::from_utf8_lossy(body).into_owned();
        for secret in self.extra_headers.secret_values().chain([credential]) {
            body = body.replace(&*String::from_utf8_lossy(secret), "[redacted]");
        }
        ApiError::from_body(status, &body)
    }
}

fn parse_base_url(base_url: &str) -> Result<Url> {
    // The errors do not quote `base_url`, because it may contain a password.
    let build_error = |cause: &str| Error::InvalidInput(format!("the base URL {cause}"));
    let url = Url::parse(base_url).map_err(|error| build_error(&format!("is not a URL: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(build_error("must start with https:// or http://"));
    }
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err(build_error("must have no user name, password or query"));
    }
    Ok(url)
}

fn build_authorization_header(credential: &SecretString) -> Result<HeaderValue> {
    let credential = credential.expose_secret().trim_start_matches('\u{feff}').trim();
    if credential.is_empty() || !credential.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::InvalidInput(
            "the credential is empty, or contains a space or a character that is not printable ASCII".into(),
        ));
    }
    let mut value =
        HeaderValue::try_from(format!("{BEARER_PREFIX}{credential}")).expect("printable ASCII is a valid header value");
    value.set_sensitive(true);
    Ok(value)
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Parses `retry-after-ms`, or else `retry-after` as a number of seconds or as an HTTP date.
fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let parse_number = |name| get_header(headers, name)?.parse::<f64>().ok();
    let parse_date = || {
        let parser = jiff::fmt::rfc2822::DateTimeParser::new();
        let retry_at = parser.parse_timestamp(get_header(headers, "retry-after")?).ok()?;
        Some(retry_at.duration_since(jiff::Timestamp::now()).as_secs_f64())
    };
    let seconds = parse_number("retry-after-ms")
        .map(|millis| millis / 1000.0)
        .or_else(|| parse_number("retry-after"))
        .or_else(parse_date)?;
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(MAX_RETRY_AFTER.as_secs_f64())))
}
