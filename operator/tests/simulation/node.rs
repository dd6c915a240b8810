//! A model of one Pod on its node. Its status reaches the API server late, or never if the node is lost.

use std::sync::Arc;

use runner_protocol::{Outcome, Report};
use sandbox_operator::{
    cache::{NodeState, PodLifecycle, PodView, Role, StartProblem},
    crd::{Reason, StatusReason},
};

use crate::{
    api_session::{ApiSession, SESSION_NAMES, Token},
    fault_schedule::{FaultSchedule, Millis, draw_bool, trace},
    kubernetes::{Conflict, DeletionKind, Kubernetes, Object},
    runner::{ApiConnection, Assignment, Connectivity, ContainerStart, Runner, RunnerEvent},
};

// The defaults of the node controller and the kubelet.
const NODE_MONITOR_GRACE_PERIOD: Millis = 40_000;
const LOST_NODE_EVICTION_DELAY: Millis = 340_000;
const SECRET_SYNC_INTERVAL: Millis = 60_000;
const RESTART_BACKOFF: Millis = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum PodState {
    Unscheduled,
    Starting,
    /// The Pod is scheduled, and its containers do not start.
    Stuck,
    Running,
    /// The runner's container has crashed, and will be restarted.
    Restarting,
    Terminated,
}

/// A period in which the node cannot reach the Kubernetes API server.
#[derive(Clone, Copy, Debug)]
struct NodeOutage {
    started_at: Millis,
    ends_at: Millis,
    /// Whether the runner can still reach the Managed Agents API.
    api_connectivity: Connectivity,
}

pub struct Pod {
    pub name: Arc<str>,
    uid: u64,
    secret_name: String,
    pvc_name: Option<String>,
    pub mounted_pvc_uid: Option<u64>,
    state: PodState,
    next_transition_at: Millis,
    /// When the kubelet next refreshes the Secret volume.
    secret_sync_at: Millis,
    mounted_assignment: Option<Assignment>,
    pub runner: Option<Runner>,
    has_started: bool,
    restart_count: u32,
    report: Option<Report>,
    /// When the kubelet posts the Pod's status. `None` if the status has not changed.
    status_update_at: Option<Millis>,
    outage: Option<NodeOutage>,
}

impl Pod {
    /// Creates the Pod object from `view`, and returns the Pod's state on its node.
    pub fn create(
        kubernetes: &mut Kubernetes,
        view: PodView,
        pvc_name: Option<String>,
        faults: &FaultSchedule,
    ) -> Result<Self, Conflict> {
        let (name, secret_name) = (Arc::from(view.name.as_str()), view.secret_name.clone());
        let created_at = faults.clock.wall;
        let uid = kubernetes.pods.create(&name, |uid| PodView { uid: uid.to_string(), created_at, ..view })?;
        Ok(Self {
            name,
            uid,
            secret_name,
            pvc_name,
            mounted_pvc_uid: None,
            state: PodState::Unscheduled,
            next_transition_at: faults.draw_time_after(0..500),
            secret_sync_at: Millis::MAX,
            mounted_assignment: None,
            runner: None,
            has_started: false,
            restart_count: 0,
            report: None,
            status_update_at: None,
            outage: None,
        })
    }

    pub fn uid(&self) -> u64 {
        self.uid
    }

    /// A patch makes the kubelet refresh the Secret volume, without effect if the kubelet's Secret cache is stale.
    pub fn handle_patch(&mut self, faults: &FaultSchedule) {
        if !faults.occurs(faults.rates.stale_cache) {
            self.secret_sync_at = self.secret_sync_at.min(faults.draw_time_after(0..300));
        }
    }

    /// Whether the Pod still has a running runner or an object in the API server.
    pub fn exists(&self, kubernetes: &Kubernetes) -> bool {
        self.runner.is_some() || self.get_object(kubernetes).is_some()
    }

    /// Returns the runner's assignment if it started a tool call in this step.
    pub fn run_step(
        &mut self,
        kubernetes: &mut Kubernetes,
        sessions: &mut [ApiSession],
        faults: &FaultSchedule,
        max_idle: Millis,
    ) -> Option<Assignment> {
        self.inject_faults(kubernetes, faults);
        if self.outage.take_if(|outage| faults.now >= outage.ends_at).is_some() {
            self.status_update_at = Some(faults.now);
        }
        if faults.is_kubernetes_available() {
            match self.outage {
                None => self.run_kubelet(kubernetes, faults),
                Some(outage) => self.run_node_controller(kubernetes, faults, faults.now - outage.started_at),
            }
        }
        let runner = self.runner.as_mut()?;
        let assignment = runner.assignment;
        let mut api = ApiConnection {
            faults,
            session: &mut sessions[assignment.session_index],
            token: assignment.token,
            connectivity: self.outage.map_or(Connectivity::Connected, |outage| outage.api_connectivity),
        };
        match runner.run_step(&mut api, max_idle)? {
            RunnerEvent::CallStarted => Some(assignment),
            RunnerEvent::Exited(report) => {
                trace!(faults, "  {}: {report:?}", self.name);
                self.report = Some(report);
                self.runner = None;
                self.enter_state(PodState::Terminated, faults);
                None
            }
        }
    }

    fn get_object<'a>(&self, kubernetes: &'a Kubernetes) -> Option<&'a Object<PodView>> {
        kubernetes.pods.get(&self.name).filter(|object| object.uid == self.uid)
    }

    fn update_object(&self, kubernetes: &mut Kubernetes, modify_view: impl FnOnce(&mut PodView)) {
        kubernetes.pods.update(&self.name, |object| object.uid == self.uid, |view, _| modify_view(view)).ok();
    }

    fn enter_state(&mut self, state: PodState, faults: &FaultSchedule) {
        trace!(faults, "  {}: {state:?}", self.name);
        self.state = state;
        self.next_transition_at = faults.draw_time_after(0..1_500);
        self.status_update_at.get_or_insert_with(|| faults.draw_time_after(0..1_000));
    }

    fn inject_faults(&mut self, kubernetes: &mut Kubernetes, faults: &FaultSchedule) {
        if !faults.is_injecting() || self.outage.is_some() || self.state == PodState::Terminated {
            return;
        }
        // A forced deletion asserts that the node is dead or will observe it, so no partition may follow one.
        if self.get_object(kubernetes).is_none() {
            return;
        }
        let rates = &faults.rates;
        let is_scheduled = self.state != PodState::Unscheduled;
        let is_forced = faults.occurs_in_step(rates.forced_deletion);
        if (is_forced || faults.occurs_in_step(rates.eviction)) && faults.is_kubernetes_available() {
            let kind = if is_forced { DeletionKind::Forced } else { DeletionKind::Graceful };
            trace!(faults, "  {}: {kind:?} deletion", self.name);
            let disruption = (!is_forced).then(|| StatusReason::new(Reason::from("Evicted"), ""));
            self.update_object(kubernetes, |view| view.disruption = disruption);
            kubernetes.delete_pod(&self.name, self.uid, kind, faults);
        } else if self.state == PodState::Running && faults.occurs_in_step(rates.runner_crash) {
            self.runner = None;
            self.enter_state(PodState::Restarting, faults);
            self.next_transition_at += RESTART_BACKOFF * Millis::from(self.restart_count);
        } else if is_scheduled && faults.occurs_in_step(rates.node_failure) {
            trace!(faults, "  {}: node failure", self.name);
            self.runner = None;
            let api_connectivity = Connectivity::Disconnected;
            self.outage = Some(NodeOutage { started_at: faults.now, ends_at: Millis::MAX, api_connectivity });
        } else if is_scheduled && faults.occurs_in_step(rates.network_partition) {
            self.outage = Some(NodeOutage {
                started_at: faults.now,
                ends_at: faults.draw_time_after(10_000..900_000),
                api_connectivity: if fastrand::bool() { Connectivity::Connected } else { Connectivity::Disconnected },
            });
            trace!(faults, "  {}: network partition {:?}", self.name, self.outage);
        }
    }

    fn run_node_controller(&self, kubernetes: &mut Kubernetes, faults: &FaultSchedule, outage_duration: Millis) {
        let Some(Object { view, .. }) = self.get_object(kubernetes) else { return };
        if outage_duration >= LOST_NODE_EVICTION_DELAY && view.deletion.is_none() {
            kubernetes.delete_pod(&self.name, self.uid, DeletionKind::Graceful, faults);
        } else if outage_duration >= NODE_MONITOR_GRACE_PERIOD
            && view.serving_since.is_some()
            && view.node != NodeState::Unreachable
        {
            self.update_object(kubernetes, |view| view.node = NodeState::Unreachable);
        }
    }

    fn run_kubelet(&mut self, kubernetes: &mut Kubernetes, faults: &FaultSchedule) {
        let view = self.get_object(kubernetes).map(|object| &object.view);
        let is_deleted = view.is_none_or(|view| view.deletion.is_some());
        let is_warm = view.is_some_and(|view| view.role == Role::Warm);
        let is_due = faults.now >= self.next_transition_at;
        match (self.state, &mut self.runner) {
            (PodState::Terminated, _) if is_deleted && is_due && self.status_update_at.is_none() => {
                kubernetes.pods.delete_where(|object| object.uid == self.uid);
            }
            (PodState::Terminated, _) => {}
            // The kubelet can take several steps to observe a deletion, and can start a container in the meantime.
            (_, Some(runner)) if is_deleted && draw_bool(0.7) => runner.begin_shutdown(Outcome::Cancelled, faults),
            (_, None) if is_deleted && draw_bool(0.7) => self.enter_state(PodState::Terminated, faults),
            (PodState::Unscheduled, _) if is_due && !is_deleted => self.schedule_pod(kubernetes, faults),
            // A quarter of the stuck Pods never recover.
            (PodState::Stuck, _) if !faults.is_injecting() && !self.uid.is_multiple_of(4) => {
                self.enter_state(PodState::Starting, faults);
            }
            (PodState::Starting | PodState::Restarting, _) if is_due => {
                let is_secret_optional = is_warm || self.has_started;
                if is_secret_optional || kubernetes.secrets.get(&self.secret_name).is_some() {
                    self.restart_count += u32::from(self.has_started);
                    self.has_started = true;
                    self.secret_sync_at = faults.now;
                    self.enter_state(PodState::Running, faults);
                }
            }
            _ => {}
        }
        if self.state == PodState::Running && faults.now >= self.secret_sync_at {
            self.secret_sync_at = faults.now + SECRET_SYNC_INTERVAL;
            self.sync_secret(kubernetes, faults);
        }
        if self.status_update_at.take_if(|update_at| faults.now >= *update_at).is_some() {
            self.update_object(kubernetes, |view| self.write_status(view, faults));
        }
    }

    /// A Pod stays unscheduled while its PVC does not exist.
    fn schedule_pod(&mut self, kubernetes: &mut Kubernetes, faults: &FaultSchedule) {
        if let Some(pvc_name) = &self.pvc_name {
            let Some(pvc) = kubernetes.pvcs.get(pvc_name) else { return };
            self.mounted_pvc_uid = Some(pvc.uid);
        }
        self.update_object(kubernetes, |view| view.node = NodeState::Reachable);
        let state = if faults.occurs(faults.rates.stuck_pod) { PodState::Stuck } else { PodState::Starting };
        self.enter_state(state, faults);
    }

    /// Refreshes the Secret volume, and starts the runner's work once the volume has an assignment.
    fn sync_secret(&mut self, kubernetes: &Kubernetes, faults: &FaultSchedule) {
        if let Some(Object { view: secret, .. }) = kubernetes.secrets.get(&self.secret_name)
            && let (Some(session_name), Some(assignment)) = (&secret.session, &secret.assignment)
        {
            self.mounted_assignment = Some(Assignment {
                session_index: SESSION_NAMES.iter().position(|name| name == session_name).unwrap(),
                token: Token::parse(&agents_api::parse_sessions_token(&assignment.work_secret).unwrap()),
                instructions: assignment.instructions,
            });
        }
        let Some(assignment) = self.mounted_assignment else { return };
        let start = if self.restart_count == 0 { ContainerStart::First } else { ContainerStart::Restart };
        let runner = self.runner.get_or_insert_with(|| Runner::new(assignment, self.mounted_pvc_uid, start, faults));
        runner.assignment.instructions.release_when_idle = assignment.instructions.release_when_idle;
    }

    fn write_status(&self, view: &mut PodView, faults: &FaultSchedule) {
        if view.node == NodeState::Unreachable {
            view.node = NodeState::Reachable;
        }
        view.serving_since = (self.state == PodState::Running).then_some(faults.clock.wall);
        view.start_problem = (self.state == PodState::Stuck)
            .then(|| StartProblem { reason: StatusReason::new(Reason::from("Stuck"), ""), is_transient: true });
        view.crash = (self.state == PodState::Restarting && self.restart_count > 0)
            .then(|| StatusReason::new(Reason::from("Error"), ""));
        view.runner_ended = self.state == PodState::Terminated;
        view.lifecycle = if view.runner_ended { PodLifecycle::Terminated } else { PodLifecycle::Active };
        view.runner_restarted = self.restart_count > 0;
        view.may_have_run_tools = self.has_started;
        view.report.clone_from(&self.report);
    }
}
