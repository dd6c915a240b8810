//! The clients, caches and limiters that every controller uses.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use agents_api::{Client, ExtraHeaders};
use k8s_openapi::api::{core::v1::ObjectReference, events};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use secrecy::SecretString;
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::{
    cache::{CacheKey, Caches},
    config::Config,
    crd::{Reason, StatusReason},
    error::{Request, Verb},
    leader_election::LeaderElection,
    metrics::Metrics,
    rate_limiter::RateLimiter,
};

/// How long polls pause after a 429 response that has no `Retry-After` header.
const DEFAULT_RATE_LIMIT_PAUSE: Duration = Duration::from_secs(5);
const MAX_BACKGROUND_WRITES: usize = 16;
const MAX_CONCURRENT_VALIDATIONS: usize = 16;

/// Identifies one of the operator's Pods.
#[derive(clap::Args, Clone, Debug)]
pub struct Replica {
    /// This replica's name in the leader election
    #[arg(long, env = "POD_NAME")]
    pub name: String,
    /// The namespace of the leader's Lease
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
}

pub struct Context {
    pub config: Config,
    pub replica: Replica,
    pub kube: kube::Client,
    pub caches: Caches,
    pub rate_limiter: RateLimiter,
    pub election: LeaderElection,
    pub metrics: Metrics,
    /// After an upgrade or a restore, every running session patches its PVC. Each concurrent request needs a connection.
    pub background_write_permits: Semaphore,
    /// A new leader validates every environment at once, with several requests for each.
    pub validation_permits: Semaphore,
    /// Cancelled by SIGTERM or SIGINT. No work item is claimed afterwards.
    pub shutdown: CancellationToken,
    recorder: Recorder,
    /// One connection pool for each base URL.
    api_clients: Mutex<HashMap<String, Client>>,
}

impl Context {
    /// Spawns the rate limiter's task in `tasks`.
    pub fn new(
        config: Config,
        replica: Replica,
        kube: kube::Client,
        caches: Caches,
        shutdown: CancellationToken,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let reporter = Reporter { controller: "sandbox-operator".into(), instance: Some(replica.name.clone()) };
        Self {
            rate_limiter: RateLimiter::new(config.polls_per_minute, tasks),
            election: LeaderElection::new(&kube, &replica.namespace, &replica.name),
            recorder: Recorder::new(kube.clone(), reporter),
            metrics: Metrics::default(),
            background_write_permits: Semaphore::new(MAX_BACKGROUND_WRITES),
            validation_permits: Semaphore::new(MAX_CONCURRENT_VALIDATIONS),
            api_clients: Mutex::default(),
            config,
            replica,
            kube,
            caches,
            shutdown,
        }
    }

    /// The only way to get an API client, so that no credential is sent to a URL outside `allowedBaseUrls`.
    pub fn create_api_client(
        &self,
        base_url: &str,
        credential: &SecretString,
        extra_headers: ExtraHeaders,
    ) -> Result<Client, StatusReason> {
        if !self.config.allows_base_url(base_url) {
            let allowed = self.config.allowed_base_urls.join(", ");
            let message = format!("{base_url} is not among the operator's allowedBaseUrls ({allowed})");
            return Err(StatusReason::new(Reason::BaseUrlNotAllowed, message));
        }
        let mut clients = self.api_clients.lock().unwrap();
        let client = match clients.get(base_url) {
            Some(client) => client.with_credential(credential),
            None => Client::new(base_url, credential).inspect(|client| {
                clients.insert(base_url.into(), client.clone());
            }),
        };
        client
            .map(|client| client.with_extra_headers(extra_headers))
            .map_err(|error| StatusReason::new(Reason::KeyInvalid, error.to_string()))
    }

    /// Counts a failed API request, and pauses the environment's polls if the response was a 429.
    pub fn record_api_error(&self, key: &CacheKey, error: &agents_api::Error) {
        self.metrics.count_api_error(error);
        if error.status() == Some(429) {
            self.rate_limiter.pause_environment(key, error.retry_after().unwrap_or(DEFAULT_RATE_LIMIT_PAUSE));
        }
    }

    /// Publishes a Kubernetes Event about `object` in the background. A failure is only logged.
    pub fn publish_event(&self, object: ObjectReference, event_type: EventType, reason: StatusReason) {
        let recorder = self.recorder.clone();
        let event = Event {
            type_: event_type,
            reason: reason.reason.to_string(),
            note: Some(reason.message),
            action: "Reconcile".into(),
            secondary: None,
        };
        tokio::spawn(async move {
            let (namespace, name) = (object.namespace.as_deref(), object.name.as_deref());
            let request = Request::new::<events::v1::Event>(
                Verb::Create,
                namespace.unwrap_or_default(),
                name.unwrap_or_default(),
            );
            if let Err(error) = request.send(recorder.publish(&event, &object)).await {
                tracing::debug!(%error, "cannot publish an Event");
            }
        });
    }
}
