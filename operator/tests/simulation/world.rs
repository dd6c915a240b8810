//! The state that outlives an operator process.

use std::time::Duration;

use sandbox_operator::controllers::session::SessionPolicy;

use crate::{
    api_session::{ApiSession, ProtocolAssumptions, SESSION_COUNT},
    fault_schedule::{FaultMode, FaultSchedule, Millis, draw_bool, trace},
    kubernetes::Kubernetes,
    mutation::Mutation,
    node::Pod,
};

/// The spec of the one `SelfHostedEnvironment`.
#[derive(Debug)]
pub struct EnvironmentSettings {
    pub policy: SessionPolicy,
    pub has_warm_pool: bool,
    pub max_idle: Millis,
}

impl EnvironmentSettings {
    fn generate(mode: FaultMode) -> Self {
        let draw_seconds = |range| Duration::from_secs(fastrand::u64(range));
        let policy = SessionPolicy {
            has_persistent_workspace: draw_bool(0.85),
            has_environment_key: true,
            template_hash: Some("0".into()),
            max_sessions: fastrand::u32(1..=SESSION_COUNT as u32),
            start_deadline: draw_seconds(30..120),
            max_run_duration: (mode == FaultMode::Faulty && draw_bool(0.05)).then(|| draw_seconds(5..40)),
            retention: draw_seconds(0..30),
            idle_retention: draw_bool(0.1).then(|| draw_seconds(0..10)),
        };
        Self { policy, has_warm_pool: fastrand::bool(), max_idle: fastrand::u64(0..6_000) }
    }
}

pub struct World {
    pub faults: FaultSchedule,
    pub environment: EnvironmentSettings,
    pub sessions: [ApiSession; SESSION_COUNT],
    pub kubernetes: Kubernetes,
    pub pods: Vec<Pod>,
    pub mutation: Option<Mutation>,
}

impl World {
    pub fn generate(mutation: Option<Mutation>) -> Self {
        let faults = FaultSchedule::generate();
        let assumptions = ProtocolAssumptions::generate(faults.mode);
        let environment = EnvironmentSettings::generate(faults.mode);
        trace!(faults, "{faults:?}\n{assumptions:?}\n{environment:?}");
        let sessions = std::array::from_fn(|_| ApiSession::new(assumptions));
        Self { faults, environment, sessions, kubernetes: Kubernetes::default(), pods: Vec::new(), mutation }
    }

    /// Notifies the kubelet that the Pod with this name was patched.
    pub fn notify_pod_patched(&mut self, pod_name: &str) {
        for pod in self.pods.iter_mut().filter(|pod| *pod.name == *pod_name) {
            pod.handle_patch(&self.faults);
        }
    }
}
