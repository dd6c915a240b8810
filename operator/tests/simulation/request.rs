//! The effect of each action on the world. A request can arrive after its sender has timed out or crashed.

use kube::api::ObjectMeta;
use sandbox_operator::{
    builders::RunInstructions,
    cache::{AssignmentView, PodView, PvcView, Role, SecretView},
    controllers::session::state_machine::{
        Action, ActionFailure, ActionResult, ApiCall, Credential, PodDeleteMode, Snapshot, list_secrets_to_refresh,
    },
    crd::{SandboxSession, SessionSpec, SessionStatus},
};

use crate::{
    api_session::{Authorization, CallResult, SESSION_NAMES, Token},
    fault_schedule::Millis,
    kubernetes::{Conflict, DeletionKind},
    mutation::Mutation,
    node::Pod,
    world::World,
};

/// An action, with the values that its sender held when it was decided.
pub struct Request {
    pub session_index: usize,
    pub action: Action,
    pub snapshot: Snapshot,
    pub template_hash: Option<String>,
    /// The token from the run's Secret.
    pub run_token: Option<Token>,
    /// The token of the work item that is waiting for its ack.
    pub offered_token: Option<Token>,
    /// The call that `FailOpenCalls` answers. `GetTurnState` sets it.
    pub open_call: Option<usize>,
    /// The UID precondition of a deletion.
    pub target_uid: Option<u64>,
}

/// A request whose sender no longer waits for the response.
pub struct DelayedRequest {
    pub request: Request,
    pub arrives_at: Millis,
}

pub fn build_session(name: &str, uid: u64, status: Option<SessionStatus>) -> SandboxSession {
    SandboxSession {
        metadata: ObjectMeta {
            name: Some(name.into()),
            uid: Some(uid.to_string()),
            resource_version: Some(uid.to_string()),
            ..Default::default()
        },
        spec: SessionSpec { environment_id: String::new(), session_id: String::new() },
        status,
    }
}

impl Request {
    /// Applies the request to the Managed Agents API or to the Kubernetes API server.
    pub fn execute(&mut self, world: &mut World) -> ActionResult {
        match &self.action {
            Action::CallApi(credential, call) => self.call_api(*credential, &call.clone(), world),
            _ => self.call_kubernetes(world).map_or_else(ActionResult::Failed, |()| ActionResult::Succeeded),
        }
    }

    /// Stores the response of a successful Kubernetes request in the operator's cache.
    pub fn cache_response(&self, world: &mut World) {
        let (kubernetes, now) = (&mut world.kubernetes, world.faults.clock.monotonic);
        let session_name = self.get_session_name();
        match (&self.action, self.snapshot.get_status()) {
            (Action::RefreshCache, _) => self.refresh_session_objects(world),
            (Action::UpdateStatus(_) | Action::DeleteSession, _) => {
                kubernetes.sessions.refresh_cache(session_name, now)
            }
            (Action::CreatePod | Action::PatchPod, Some(SessionStatus { pod: Some(name), .. })) => {
                kubernetes.pods.refresh_cache(name, now);
            }
            (Action::DeleteRetiringPod(_), Some(SessionStatus { retiring: Some(retiring), .. })) => {
                kubernetes.pods.refresh_cache(&retiring.pod, now);
            }
            (Action::WriteSecret(_), Some(SessionStatus { secret: Some(name), .. }))
            | (Action::DeleteSecret(name), _) => kubernetes.secrets.refresh_cache(name, now),
            (Action::CreatePvc | Action::AdoptPvc, Some(SessionStatus { volume_claim: Some(name), .. }))
            | (Action::DeleteDiscardedPvc, Some(SessionStatus { discarded_claim: Some(name), .. })) => {
                kubernetes.pvcs.refresh_cache(name, now);
            }
            _ => {}
        }
    }

    fn refresh_session_objects(&self, world: &mut World) {
        let (kubernetes, now) = (&mut world.kubernetes, world.faults.clock.monotonic);
        kubernetes.sessions.refresh_cache(self.get_session_name(), now);
        let session_pvcs = kubernetes.pvcs.cache.iter_by_session(self.get_session_name());
        for name in session_pvcs.map(|pvc| pvc.name.clone()).collect::<Vec<_>>() {
            kubernetes.pvcs.refresh_cache(&name, now);
        }
        let session = kubernetes.sessions.cache.get(self.get_session_name());
        let status = session.and_then(|session| session.status.as_ref()).or(self.snapshot.get_status());
        for name in list_secrets_to_refresh(&kubernetes.snapshot_cache(), self.get_session_name(), status) {
            kubernetes.secrets.refresh_cache(&name, now);
        }
        let Some(status) = status else { return };
        for name in status.pod.iter().chain(status.retiring.iter().map(|retiring| &retiring.pod)) {
            kubernetes.pods.refresh_cache(name, now);
        }
        if let Some(name) = &status.volume_claim {
            kubernetes.pvcs.refresh_cache(name, now);
        }
    }

    fn call_api(&mut self, credential: Credential, call: &ApiCall, world: &mut World) -> ActionResult {
        let session = &mut world.sessions[self.session_index];
        let authorization = match credential {
            Credential::SessionToken => {
                Authorization::SessionToken(self.run_token.expect("the task must hold a token"))
            }
            Credential::EnvironmentKey => Authorization::EnvironmentKey,
        };
        let result = match call {
            ApiCall::Heartbeat { expected_value } => {
                Ok(ActionResult::Heartbeat(session.send_heartbeat(authorization, expected_value)))
            }
            ApiCall::Ack => session.ack_work().map(|()| ActionResult::Succeeded),
            ApiCall::Stop => session.stop_work(authorization).map(|()| ActionResult::Succeeded),
            ApiCall::GetTurnState => session.get_turn_state(authorization).map(|(turn_state, open_call)| {
                self.open_call = open_call;
                ActionResult::TurnState(turn_state)
            }),
            ApiCall::FailOpenCalls(_) => match self.open_call {
                Some(call_index) if world.mutation != Some(Mutation::SkipErrorResults) => session
                    .send_tool_result(authorization, call_index, CallResult::NoSandbox)
                    .map(|()| ActionResult::Succeeded),
                _ => Ok(ActionResult::Succeeded),
            },
        };
        result.unwrap_or_else(|error| ActionResult::Failed((&error).into()))
    }

    fn call_kubernetes(&self, world: &mut World) -> Result<(), ActionFailure> {
        let kubernetes = &mut world.kubernetes;
        match &self.action {
            Action::RefreshCache | Action::GetEviction { .. } => {}
            Action::UpdateStatus(update) => self.update_status(&update.status, world)?,
            Action::DeleteSession => self.delete_session(world),
            Action::WriteSecret(instructions) => self.write_secret(*instructions, world)?,
            Action::DeleteSecret(_) if world.mutation == Some(Mutation::SkipSecretDeletion) => {}
            Action::DeleteSecret(_) => kubernetes.secrets.delete_where(|secret| Some(secret.uid) == self.target_uid),
            Action::CreatePvc => self.create_pvc(world)?,
            Action::AdoptPvc => self.adopt_pvc(world)?,
            Action::DeleteDiscardedPvc => kubernetes.pvcs.delete_where(|pvc| Some(pvc.uid) == self.target_uid),
            Action::DryRunPod | Action::CreatePod if world.faults.is_quota_exhausted() => {
                return Err(ActionFailure::QuotaExceeded(String::new()));
            }
            Action::DryRunPod => {
                // A dry run also fails if the name is taken.
                if kubernetes.pods.get(self.get_object_name(|status| &status.pod)?).is_some() {
                    return Err(Conflict.into());
                }
            }
            Action::CreatePod => self.create_pod(world)?,
            Action::PatchPod => self.patch_pod(world)?,
            Action::DeleteRetiringPod(mode) => self.delete_retiring_pod(*mode, world)?,
            Action::Finish | Action::Watch { .. } | Action::Tick | Action::CallApi(..) => {
                unreachable!("{} is not a Kubernetes request", self.action.as_str())
            }
        }
        Ok(())
    }

    fn update_status(&self, status: &SessionStatus, world: &mut World) -> Result<(), Conflict> {
        let (sessions, name) = (&mut world.kubernetes.sessions, self.get_session_name());
        let Some(observed) = self.snapshot.session.as_resource() else {
            return sessions.create(name, |uid| build_session(name, uid, Some(status.clone()))).map(drop);
        };
        sessions.update(
            name,
            |stored| stored.view.metadata.resource_version == observed.metadata.resource_version,
            |session, resource_version| {
                session.status = Some(status.clone());
                session.metadata.resource_version = Some(resource_version.to_string());
            },
        )
    }

    fn delete_session(&self, world: &mut World) {
        let Some(observed) = self.snapshot.session.as_resource() else { return };
        (world.kubernetes.sessions)
            .delete_where(|stored| stored.view.metadata.resource_version == observed.metadata.resource_version);
    }

    fn write_secret(&self, instructions: RunInstructions, world: &mut World) -> Result<(), Conflict> {
        let name = self.get_object_name(|status| &status.secret)?;
        let observed = self.snapshot.secret.as_deref();
        let work_secret = (self.offered_token.map(Token::to_work_secret))
            .or_else(|| Some(observed?.assignment.as_ref()?.work_secret.clone()))
            .ok_or(Conflict)?;
        let build_secret = |resource_version: u64| SecretView {
            name: name.into(),
            resource_version: Some(resource_version.to_string()),
            created_at: observed.map_or(world.faults.clock.wall, |secret| secret.created_at),
            session: Some(self.get_session_name().into()),
            pod_uid: observed.and_then(|secret| secret.pod_uid.clone()),
            base_url: Some(String::new()),
            assignment: Some(AssignmentView {
                work_id: String::new(),
                work_secret,
                custom_headers: None,
                instructions,
            }),
        };
        let secrets = &mut world.kubernetes.secrets;
        match observed {
            Some(observed) => secrets.update(
                name,
                |stored| stored.view.resource_version == observed.resource_version,
                |secret, resource_version| *secret = build_secret(resource_version),
            )?,
            None => drop(secrets.create(name, build_secret)?),
        }
        if instructions.release_when_idle {
            world.notify_pod_patched(name);
        }
        Ok(())
    }

    fn create_pvc(&self, world: &mut World) -> Result<(), Conflict> {
        let name = self.get_object_name(|status| &status.volume_claim)?;
        let mut pvc = PvcView { name: name.into(), created_at: world.faults.clock.wall, ..Default::default() };
        self.mark_as_adopted(&mut pvc);
        world.kubernetes.pvcs.create(name, |_| pvc).map(drop)
    }

    fn adopt_pvc(&self, world: &mut World) -> Result<(), Conflict> {
        let name = self.get_object_name(|status| &status.volume_claim)?;
        world.kubernetes.pvcs.update(name, |_| true, |pvc, _| self.mark_as_adopted(pvc))
    }

    fn mark_as_adopted(&self, pvc: &mut PvcView) {
        pvc.session = Some(self.get_session_name().into());
        pvc.session_id = Some(String::new());
        pvc.session_uid = self.get_session_uid();
        pvc.has_owner = false;
    }

    fn create_pod(&self, world: &mut World) -> Result<(), Conflict> {
        let view = PodView {
            name: self.get_object_name(|status| &status.pod)?.into(),
            session: Some(self.get_session_name().into()),
            secret_name: self.get_object_name(|status| &status.secret)?.into(),
            template_hash: self.template_hash.clone().ok_or(Conflict)?,
            ..Default::default()
        };
        let pvc_name = self.snapshot.get_status().and_then(|status| status.volume_claim.clone());
        world.pods.push(Pod::create(&mut world.kubernetes, view, pvc_name, &world.faults)?);
        Ok(())
    }

    fn patch_pod(&self, world: &mut World) -> Result<(), Conflict> {
        let observed = self.snapshot.pod.as_ref().ok_or(Conflict)?;
        let set_labels = |pod: &mut PodView, _| {
            pod.role = Role::Session;
            pod.session = Some(self.get_session_name().into());
        };
        world.kubernetes.pods.update(&observed.name, |stored| stored.view.uid == observed.uid, set_labels)?;
        world.notify_pod_patched(&observed.name);
        Ok(())
    }

    fn delete_retiring_pod(&self, mode: PodDeleteMode, world: &mut World) -> Result<(), Conflict> {
        let pod = self.snapshot.retiring_pod.as_ref().ok_or(Conflict)?;
        let kind = match mode {
            PodDeleteMode::Graceful | PodDeleteMode::SidecarsOnly => DeletionKind::Graceful,
            PodDeleteMode::Forced => DeletionKind::Forced,
        };
        if let Some(uid) = self.target_uid {
            world.kubernetes.delete_pod(&pod.name, uid, kind, &world.faults);
        }
        Ok(())
    }

    fn get_session_name(&self) -> &'static str {
        SESSION_NAMES[self.session_index]
    }

    fn get_session_uid(&self) -> Option<String> {
        self.snapshot.session.as_resource()?.metadata.uid.clone()
    }

    /// Returns the name in one field of the observed status. As in production, a missing name forces an uncached read.
    fn get_object_name(&self, select_field: fn(&SessionStatus) -> &Option<String>) -> Result<&str, Conflict> {
        self.snapshot.get_status().and_then(|status| select_field(status).as_deref()).ok_or(Conflict)
    }
}
