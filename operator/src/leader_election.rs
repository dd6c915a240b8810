//! Leader election on a Lease.
//!
//! Every write is a compare-and-swap, and every timeout runs on the local monotonic clock, so no replica depends
//! on another's wall clock.

use std::{sync::Mutex, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, api::PostParams};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::error::{Failure, Request, RequestError, Verb};

const LEASE_NAME: &str = "sandbox-operator";
/// A standby takes over a Lease that has not changed for this time.
const LEASE_DURATION: Duration = Duration::from_secs(10);
/// The leader acts for this time after it starts a successful renewal, which leaves its last write 3 s to arrive.
const TERM_DURATION: Duration = Duration::from_secs(7);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const STANDBY_INTERVAL: Duration = Duration::from_millis(400);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct LeaderElection {
    leases: Api<Lease>,
    namespace: String,
    identity: String,
    /// `None` until this replica first acquires the Lease, and after it resigns.
    term_end: watch::Sender<Option<Instant>>,
    observed_leader: Mutex<Option<ObservedLeader>>,
}

/// The holder of the Lease, as of the last successful read.
#[derive(Clone)]
pub struct ObservedLeader {
    pub identity: String,
    pub observed_at: Instant,
}

enum Attempt {
    Acquired,
    HeldBy(String),
}

/// The Lease's latest resource version, and when this replica first read that version.
struct LeaseVersion {
    resource_version: Option<String>,
    first_read_at: Instant,
}

impl LeaderElection {
    /// `identity` is the Pod's name. A restarted container keeps it, and so can continue its own term.
    pub fn new(kube: &kube::Client, namespace: &str, identity: &str) -> Self {
        Self {
            leases: Api::namespaced(kube.clone(), namespace),
            namespace: namespace.into(),
            identity: identity.into(),
            term_end: watch::Sender::new(None),
            observed_leader: Mutex::default(),
        }
    }

    /// Check this right before each write, because the process can be suspended at any point.
    pub fn is_leader(&self) -> bool {
        self.term_end.borrow().is_some_and(|end| Instant::now() < end)
    }

    pub fn get_observed_leader(&self) -> Option<ObservedLeader> {
        self.observed_leader.lock().unwrap().clone()
    }

    pub async fn wait_until_leader(&self) {
        let mut term_end = self.term_end.subscribe();
        while !self.is_leader() {
            term_end.changed().await.ok();
        }
    }

    /// Acquires and renews the Lease. A leader that cannot reach Kubernetes only pauses. The function returns the
    /// successor's identity when it finds that another replica has taken over.
    pub async fn run(&self) -> String {
        let mut version = LeaseVersion { resource_version: None, first_read_at: Instant::now() };
        loop {
            let started_at = Instant::now();
            match self.limit_attempt(self.try_acquire(&mut version)).await {
                Ok(Attempt::Acquired) => {
                    self.record_leader(&self.identity, started_at);
                    self.term_end.send_replace(Some(started_at + TERM_DURATION));
                    sleep(RENEW_INTERVAL).await;
                    continue;
                }
                Ok(Attempt::HeldBy(holder)) => {
                    self.record_leader(&holder, started_at);
                    if self.term_end.borrow().is_some() {
                        return holder;
                    }
                }
                // Another replica wrote the Lease first.
                Err(error) if error.is_stale() => {}
                Err(error) => tracing::warn!(%error, "cannot acquire or renew the leader Lease"),
            }
            sleep(STANDBY_INTERVAL).await;
        }
    }

    /// Releases the Lease, so that a standby takes over without waiting for it to expire.
    pub async fn resign(&self) {
        self.term_end.send_replace(None);
        let release = async {
            let mut lease = self.describe_request(Verb::Get).send(self.leases.get(LEASE_NAME)).await?;
            if get_holder(&lease) != Some(&self.identity) {
                return Ok(());
            }
            lease.spec = Some(LeaseSpec::default());
            self.replace_lease(&lease).await
        };
        if let Err(error) = self.limit_attempt(release).await {
            tracing::warn!(%error, "cannot release the leader Lease; a standby takes over when it expires");
        }
    }

    async fn try_acquire(&self, version: &mut LeaseVersion) -> Result<Attempt, RequestError> {
        let Some(mut lease) = self.describe_request(Verb::Get).send(self.leases.get_opt(LEASE_NAME)).await? else {
            let metadata = ObjectMeta { name: Some(LEASE_NAME.into()), ..Default::default() };
            let lease = Lease { metadata, spec: Some(self.build_lease_spec()) };
            self.describe_request(Verb::Create).send(self.leases.create(&PostParams::default(), &lease)).await?;
            return Ok(Attempt::Acquired);
        };
        let resource_version = lease.metadata.resource_version.clone();
        if version.resource_version != resource_version {
            *version = LeaseVersion { resource_version, first_read_at: Instant::now() };
        }
        if let Some(holder) = get_holder(&lease)
            && holder != self.identity
            && version.first_read_at.elapsed() < LEASE_DURATION
        {
            return Ok(Attempt::HeldBy(holder.into()));
        }
        lease.spec = Some(self.build_lease_spec());
        self.replace_lease(&lease).await?;
        Ok(Attempt::Acquired)
    }

    async fn replace_lease(&self, lease: &Lease) -> Result<(), RequestError> {
        let request = self.describe_request(Verb::Replace);
        request.send(self.leases.replace(LEASE_NAME, &PostParams::default(), lease)).await.map(drop)
    }

    /// Gives a read and the write that follows it one shared timeout.
    async fn limit_attempt<T>(
        &self,
        attempt: impl Future<Output = Result<T, RequestError>>,
    ) -> Result<T, RequestError> {
        timeout(ATTEMPT_TIMEOUT, attempt)
            .await
            .unwrap_or_else(|_| Err(self.describe_request(Verb::Replace).into_error(Failure::Timeout(ATTEMPT_TIMEOUT))))
    }

    fn record_leader(&self, identity: &str, observed_at: Instant) {
        *self.observed_leader.lock().unwrap() = Some(ObservedLeader { identity: identity.into(), observed_at });
    }

    fn build_lease_spec(&self) -> LeaseSpec {
        LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..Default::default()
        }
    }

    fn describe_request(&self, verb: Verb) -> Request {
        Request::new::<Lease>(verb, &self.namespace, LEASE_NAME)
    }
}

fn get_holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
