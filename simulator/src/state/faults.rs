//! Fault injection: which requests a fault matches, and its effect on them.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use serde::{Deserialize, Serialize};

use super::credentials::CredentialKind;
use crate::clock::{Seconds, Time};
use crate::error::{ApiError, Result};
use crate::route::Route;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Effect {
    /// Responds with `code` instead of running the handler. The default `body` is in the API's error format.
    Status {
        code: u16,
        #[serde(default)]
        headers: BTreeMap<String, String>,
        body: Option<String>,
    },
    /// Responds with a 404 in HTML, as a proxy would.
    #[serde(rename = "proxy_404")]
    Proxy404,
    /// Responds with a 307 to this location.
    Redirect(String),
    /// Delays the request. Combines with any other effect.
    Latency(Seconds),
    /// Closes the connection without running the handler.
    Drop,
    /// Closes the connection after running the handler.
    LoseResponse,
    /// Like `Drop`, and also aborts open event streams.
    Outage,
    /// Aborts an event stream after `after_events` events, optionally with an `error` frame first.
    CutStream {
        #[serde(default)]
        after_events: usize,
        #[serde(default)]
        error_frame: bool,
    },
    /// Keeps an event stream open and sends nothing more, not even pings.
    SilenceStream,
}

impl Effect {
    /// The name of the effect in the request log.
    fn name(&self) -> &'static str {
        match self {
            Self::Status { .. } => "status",
            Self::Proxy404 => "proxy_404",
            Self::Redirect(_) => "redirect",
            Self::Latency(_) => "latency",
            Self::Drop => "drop",
            Self::LoseResponse => "lose_response",
            Self::Outage => "outage",
            Self::CutStream { .. } => "cut_stream",
            Self::SilenceStream => "silence_stream",
        }
    }

    /// Builds the response that replaces the handler's, if this effect has one. Fails for an invalid status code or
    /// header, which [`Fault::new`] rules out.
    pub fn build_response(&self) -> Result<Option<Response>> {
        Ok(Some(match self {
            Self::Status { code, headers, body } => {
                let status = StatusCode::from_u16(*code).map_err(ApiError::bad_request)?;
                let headers = parse_headers(headers.iter().map(|(name, value)| (name.as_str(), value.as_str())))?;
                let response = match body {
                    Some(body) => (status, body.clone()).into_response(),
                    None => ApiError::new(status, "injected fault").into_response(),
                };
                (headers, response).into_response()
            }
            Self::Proxy404 => (StatusCode::NOT_FOUND, Html("<h1>404 Not Found</h1>")).into_response(),
            Self::Redirect(location) => {
                (StatusCode::TEMPORARY_REDIRECT, parse_headers([("location", location.as_str())])?).into_response()
            }
            _ => return Ok(None),
        }))
    }

    pub fn affects_open_streams(&self) -> bool {
        self.affects_only_streams() || matches!(self, Self::Outage)
    }

    fn affects_only_streams(&self) -> bool {
        matches!(self, Self::CutStream { .. } | Self::SilenceStream)
    }
}

fn parse_headers<'a>(headers: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<HeaderMap> {
    let parse_header = |(name, value): (&str, &str)| {
        let name: HeaderName = name.parse().map_err(ApiError::bad_request)?;
        Ok((name, value.parse().map_err(ApiError::bad_request)?))
    };
    headers.into_iter().map(parse_header).collect()
}

/// The attributes of a request that faults match on and that the request log filters by.
#[derive(Serialize)]
pub struct RequestAttributes {
    pub route: Route,
    method: String,
    credential: CredentialKind,
    #[serde(rename = "environment")]
    pub environment_id: Option<String>,
    #[serde(rename = "session")]
    pub session_id: Option<String>,
}

impl RequestAttributes {
    pub fn new(
        route: Route,
        credential: CredentialKind,
        environment_id: Option<&str>,
        session_id: Option<&str>,
    ) -> Self {
        let (method, _) = route.method_and_path();
        Self {
            route,
            method: method.to_string(),
            credential,
            environment_id: environment_id.map(str::to_owned),
            session_id: session_id.map(str::to_owned),
        }
    }
}

/// The body of `POST /_sim/faults`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FaultSpec {
    effect: Effect,
    /// An empty list matches every route.
    #[serde(default)]
    routes: Vec<Route>,
    method: Option<String>,
    environment: Option<String>,
    session: Option<String>,
    /// `None` matches every credential except the API key, so that a test can drive a session during a fault.
    credential: Option<CredentialKind>,
    /// The number of matching requests to leave unaffected before the first hit.
    #[serde(default)]
    skip: u64,
    /// The maximum number of hits.
    count: Option<u64>,
    /// How long after its installation the fault expires.
    seconds: Option<Seconds>,
    /// The probability that a matching request is hit.
    probability: Option<f64>,
    #[serde(default)]
    seed: u64,
}

pub struct Fault {
    spec: FaultSpec,
    installed_at: Time,
    rng: fastrand::Rng,
    hit_count: u64,
}

impl Fault {
    /// Validates `spec`.
    pub fn new(spec: FaultSpec) -> Result<Self> {
        spec.effect.build_response()?;
        if spec.probability.is_some_and(|probability| !(0.0..=1.0).contains(&probability)) {
            return Err(ApiError::bad_request("probability must be from 0 to 1"));
        }
        Ok(Self { rng: fastrand::Rng::with_seed(spec.seed), installed_at: Time::now(), hit_count: 0, spec })
    }

    pub fn effect(&self) -> &Effect {
        &self.spec.effect
    }

    /// Returns whether the fault hits `request`, and counts the request towards `skip` or `count`. Ignores expiry, so
    /// that a fault with `seconds: 0` still hits the streams that are open when it is installed.
    pub fn try_hit(&mut self, request: &RequestAttributes) -> bool {
        if !self.matches(request) || self.spec.count.is_some_and(|max_hits| self.hit_count >= max_hits) {
            return false;
        }
        if self.spec.skip > 0 {
            self.spec.skip -= 1;
            return false;
        }
        let is_hit = self.spec.probability.is_none_or(|probability| self.rng.f64() < probability);
        self.hit_count += u64::from(is_hit);
        is_hit
    }

    fn matches(&self, request: &RequestAttributes) -> bool {
        let spec = &self.spec;
        (spec.routes.is_empty() || spec.routes.contains(&request.route))
            && (request.route == Route::Stream || !spec.effect.affects_only_streams())
            && spec.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case(&request.method))
            && (spec.environment.is_none() || spec.environment == request.environment_id)
            && (spec.session.is_none() || spec.session == request.session_id)
            && match spec.credential {
                Some(credential) => credential == request.credential,
                None => request.credential != CredentialKind::ApiKey,
            }
    }

    fn is_expired(&self) -> bool {
        self.spec.seconds.is_some_and(|lifetime| self.installed_at.elapsed() >= lifetime.0)
    }
}

/// The combined effect of all faults on one request.
#[derive(Default)]
pub struct InjectedFaults {
    /// The sum of all latency faults.
    pub latency: Option<Duration>,
    /// The effect of the oldest fault of any other type.
    pub effect: Option<Effect>,
}

impl InjectedFaults {
    /// The name to record in the request log.
    pub fn name(&self) -> Option<&'static str> {
        self.effect.as_ref().map(Effect::name).or(self.latency.map(|_| "latency"))
    }
}

/// The installed faults.
#[derive(Default)]
pub struct Faults {
    /// Ids increase in the order of installation.
    faults_by_id: BTreeMap<u64, Fault>,
    last_id: u64,
}

impl Faults {
    /// Returns the id of the new fault.
    pub fn insert(&mut self, fault: Fault) -> u64 {
        self.last_id += 1;
        self.faults_by_id.insert(self.last_id, fault);
        self.last_id
    }

    /// Returns the final hit count of the removed fault.
    pub fn remove(&mut self, id: u64) -> Result<u64> {
        let hit_count = self.get_hit_count(id)?;
        self.faults_by_id.remove(&id);
        Ok(hit_count)
    }

    pub fn get_hit_count(&self, id: u64) -> Result<u64> {
        let fault = self.faults_by_id.get(&id).ok_or_else(|| ApiError::not_found("Fault", &id.to_string()))?;
        Ok(fault.hit_count)
    }

    /// Selects the faults that hit `request`, and counts their hits.
    pub fn select_for_request(&mut self, request: &RequestAttributes) -> InjectedFaults {
        let mut injected = InjectedFaults::default();
        for fault in self.faults_by_id.values_mut() {
            let is_latency = matches!(fault.effect(), Effect::Latency(_));
            if (is_latency || injected.effect.is_none()) && !fault.is_expired() && fault.try_hit(request) {
                match fault.effect() {
                    Effect::Latency(latency) => *injected.latency.get_or_insert_default() += latency.0,
                    effect => injected.effect = Some(effect.clone()),
                }
            }
        }
        injected
    }
}
