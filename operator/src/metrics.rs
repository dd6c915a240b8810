//! Prometheus metrics. No label value is a session id or text from a response, so cardinality stays bounded.

use std::{sync::atomic::AtomicU64, time::Duration};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    crd::{EnvironmentStatus, Reason},
    quantity::{Amount, parse_quantity},
};

type Labels = Vec<(&'static str, String)>;
type GaugeFamily = Family<Labels, Gauge<f64, AtomicU64>>;

/// A part of the time between a work item's creation and its running Pod.
#[derive(Clone, Copy, Debug)]
pub enum StartStage {
    /// From the work item's creation to the poll that returned it.
    Queue,
    /// From the poll to the ack.
    Claim,
    /// From the ack until the Pod serves.
    Pod,
}

/// Where a run's Pod and workspace come from.
#[derive(Clone, Copy, Debug)]
pub enum StartKind {
    /// A warm Pod.
    Warm,
    /// A new Pod with the session's existing PVC.
    Resume,
    /// A new Pod with a new workspace.
    Cold,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReplicaRole {
    Leader,
    Standby,
}

/// The current values of one environment's gauges.
pub struct EnvironmentGauges {
    pub namespace: String,
    pub name: String,
    pub status: EnvironmentStatus,
    pub oldest_queued_age: Duration,
}

pub struct Metrics {
    start_seconds: Family<Labels, Histogram>,
    session_failures: Family<Labels, Counter>,
    pod_exits: Family<Labels, Counter>,
    run_problems: Family<Labels, Counter>,
    quota_waits: Counter,
    api_errors: Family<Labels, Counter>,
    webhooks: Family<Labels, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            // From 5 ms to 22 minutes.
            start_seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 19))),
            session_failures: Family::default(),
            pod_exits: Family::default(),
            run_problems: Family::default(),
            quota_waits: Counter::default(),
            api_errors: Family::default(),
            webhooks: Family::default(),
        }
    }
}

impl Metrics {
    pub fn observe_start(&self, stage: StartStage, kind: StartKind, duration: Duration) {
        let stage = match stage {
            StartStage::Queue => "queue",
            StartStage::Claim => "claim",
            StartStage::Pod => "pod",
        };
        let kind = match kind {
            StartKind::Warm => "warm",
            StartKind::Resume => "resume",
            StartKind::Cold => "cold",
        };
        let labels = vec![("stage", stage.into()), ("start", kind.into())];
        self.start_seconds.get_or_create(&labels).observe(duration.as_secs_f64());
    }

    pub fn count_session_failure(&self, reason: &Reason) {
        increment_counter(&self.session_failures, "reason", reason);
    }

    pub fn count_pod_exit(&self, reason: &Reason) {
        increment_counter(&self.pod_exits, "reason", reason);
    }

    pub fn count_run_problem(&self, reason: &Reason) {
        increment_counter(&self.run_problems, "reason", reason);
    }

    pub fn count_quota_wait(&self) {
        self.quota_waits.inc();
    }

    pub fn count_api_error(&self, error: &agents_api::Error) {
        let status = error.status().map_or("none".into(), |status| status.to_string());
        increment_counter(&self.api_errors, "status", status);
    }

    pub fn count_webhook(&self, outcome: &'static str) {
        increment_counter(&self.webhooks, "outcome", outcome);
    }

    /// Returns every metric in the OpenMetrics text format. Gauges are built from the arguments on each call, so a
    /// deleted environment leaves no series behind.
    pub fn encode_text(&self, role: ReplicaRole, environments: Vec<EnvironmentGauges>) -> String {
        let mut registry = Registry::with_prefix("sandbox_operator");
        registry.register("start_seconds", "Duration of each stage of a run's start", self.start_seconds.clone());
        registry.register("session_failures", "Runs that entered the Failing phase", self.session_failures.clone());
        registry.register("pod_exits", "Pods that ended unexpectedly", self.pod_exits.clone());
        registry.register("run_problems", "Failed hooks, skills, tools and memory uploads", self.run_problems.clone());
        registry.register("quota_waits", "Times that a quota began to delay work", self.quota_waits.clone());
        registry.register("api_errors", "Failed requests to the Managed Agents API", self.api_errors.clone());
        registry.register("webhooks", "Webhook deliveries by outcome", self.webhooks.clone());
        let set_leader = register_gauge(&mut registry, "leader", "Whether this replica is the leader");
        set_leader(&Vec::new(), f64::from(role == ReplicaRole::Leader));
        register_environment_gauges(&mut registry, environments);
        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a String cannot fail");
        text
    }
}

fn increment_counter(family: &Family<Labels, Counter>, label: &'static str, value: impl ToString) {
    family.get_or_create(&vec![(label, value.to_string())]).inc();
}

/// Returns a function that sets the gauge's value for a label set.
fn register_gauge(registry: &mut Registry, name: &str, help: &str) -> impl Fn(&Labels, f64) + use<> {
    let family = GaugeFamily::default();
    registry.register(name, help, family.clone());
    move |labels, value| {
        family.get_or_create(labels).set(value);
    }
}

fn register_environment_gauges(registry: &mut Registry, environments: Vec<EnvironmentGauges>) {
    let mut register = |name, help| register_gauge(registry, name, help);
    let set_ready = register("environment_ready", "Whether the environment's Ready condition is true");
    let set_profile_ready = register("profile_ready", "Whether the profile's work items are claimed");
    let set_depth = register("queue_depth", "Work items that no worker has claimed");
    let set_age = register("queue_oldest_seconds", "Age of the oldest unclaimed work item");
    let set_abandoned = register("queue_abandoned", "Work items that another worker acknowledged and never started");
    let set_sessions = register("sessions", "Sessions by phase");
    let set_warm_pods = register("warm_pods", "Warm Pods that are ready");
    let set_retained = register("retained_storage_bytes", "Storage requested by sessions that have no Pod");
    for EnvironmentGauges { namespace, name, status, oldest_queued_age } in environments {
        let labels = vec![("namespace", namespace), ("environment", name)];
        set_ready(&labels, f64::from(status.is_ready()));
        for profile in status.profiles.into_iter().flatten() {
            set_profile_ready(&[labels.clone(), vec![("profile", profile.name)]].concat(), profile.ready.into());
        }
        set_depth(&labels, status.queue.depth.into());
        set_abandoned(&labels, status.queue.abandoned.into());
        set_age(&labels, oldest_queued_age.as_secs_f64());
        set_warm_pods(&labels, status.warm_pods.into());
        // The field is empty until the first status is written.
        set_retained(&labels, parse_quantity(&Quantity(status.retained_storage)).map_or(0, Amount::ceil_units) as f64);
        let counts = status.sessions;
        for (phase, count) in [
            ("waiting", counts.waiting),
            ("running", counts.running),
            ("failing", counts.failing),
            ("sleeping", counts.sleeping),
            ("ended", counts.ended),
        ] {
            set_sessions(&[labels.clone(), vec![("phase", phase.into())]].concat(), count.into());
        }
    }
}
