//! The reconcile loop of one session.

use std::{mem, ops::ControlFlow, sync::Arc, time::Duration};

use agents_api::{Client, ToolCall};
use futures::future::OptionFuture;
use tokio::{
    sync::{mpsc::UnboundedReceiver, oneshot},
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::{
    environment_source::{EnvironmentSource, ResolvedEnvironment},
    error::{ActionError, require_value},
    message::{PolledWorkItem, SessionMessage},
};
use crate::{
    builders::Template,
    cache::CacheKey,
    clock::Now,
    context::Context,
    controllers::session::state_machine::{
        Action, ActionResult, ActionTiming, Observation, OfferDisposition, PvcState, SessionObject, Snapshot,
        StateMachine, TokenCache,
    },
    crd::{Phase, Reason, SandboxSession, SessionStatus},
    metrics::StartKind,
};

/// The longest wait of [`Action::Tick`].
const TICK_INTERVAL: Duration = Duration::from_millis(250);

/// The state of one session's task. The sibling modules implement its requests and its reporting.
pub struct SessionTask {
    pub(super) context: Arc<Context>,
    environments: Arc<dyn EnvironmentSource>,
    pub(super) key: CacheKey,
    pub(super) session_name: String,
    machine: StateMachine,
    /// The work item that the state machine's offer describes.
    pub(super) work_item: Option<Box<PolledWorkItem>>,
    /// The `SandboxSession` of the previous snapshot, in case it is deleted during a run.
    pub(super) last_session: SessionObject,
    pub(super) token_cache: TokenCache<Client>,
    /// The tool calls that the last `GetTurnState` found open.
    pub(super) open_calls: Vec<Arc<ToolCall>>,
    pub(super) release_requested: bool,
    /// From [`SessionMessage::RetentionDue`].
    idle_signal: Option<oneshot::Sender<!>>,
    /// Set from a run's ack until the run is `Running`, for the start time metrics.
    pub(super) pending_start: Option<PendingStart>,
}

pub(super) struct PendingStart {
    pub kind: StartKind,
    pub acked_at: Instant,
}

/// What an action was decided from. The action is executed with the same values, even if the cache has changed.
pub(super) struct StepInput {
    pub snapshot: Snapshot,
    /// `None` while the `SelfHostedEnvironment` is deleted.
    pub environment: Option<ResolvedEnvironment>,
}

impl StepInput {
    pub fn require_session(&self) -> Result<&SandboxSession, ActionError> {
        require_value(self.snapshot.session.as_resource(), "the SandboxSession")
    }

    pub fn require_status(&self) -> Result<&SessionStatus, ActionError> {
        require_value(self.snapshot.get_status(), "the SandboxSession's status")
    }

    pub fn require_template(&self) -> Result<&Template, ActionError> {
        require_value(self.get_template(), "the environment's Pod template")
    }

    pub fn get_template(&self) -> Option<&Template> {
        self.environment.as_ref()?.template.as_deref()
    }
}

impl SessionTask {
    pub fn new(
        context: Arc<Context>,
        environments: Arc<dyn EnvironmentSource>,
        key: CacheKey,
        session_name: String,
    ) -> Self {
        Self {
            context,
            environments,
            key,
            session_name,
            machine: StateMachine::new(Instant::now()),
            work_item: None,
            last_session: SessionObject::Absent,
            token_cache: TokenCache::default(),
            open_calls: Vec::new(),
            release_requested: false,
            idle_signal: None,
            pending_start: None,
        }
    }

    /// Reconciles the session until it has no run and no action is due.
    pub async fn run(&mut self, inbox: &mut UnboundedReceiver<SessionMessage>) {
        while self.reconcile(inbox).await.is_continue() {}
    }

    /// Observes the session, decides one action, executes it, and passes the result to the state machine.
    async fn reconcile(&mut self, inbox: &mut UnboundedReceiver<SessionMessage>) -> ControlFlow<()> {
        while let Ok(message) = inbox.try_recv() {
            self.handle_message(message);
        }
        let (input, now) = (self.read_input(), Now::read());
        let action = self.machine.decide(&self.build_observation(&input, now));
        self.idle_signal.take_if(|_| action.is_idle());
        // Nothing waits for this write. The retention controller limits those of sessions without a run.
        let is_background_write = action == Action::AdoptPvc
            && input.snapshot.pvc != PvcState::Warm
            && input.snapshot.get_status().is_some_and(|status| status.phase == Phase::Running);
        let context = self.context.clone();
        let permit = OptionFuture::from(is_background_write.then(|| context.background_write_permits.acquire())).await;
        let result = match action {
            Action::Finish | Action::Tick | Action::Watch { .. } => ActionResult::Succeeded,
            // The future is boxed so that the thousands of tasks that are only waiting stay small.
            _ => Box::pin(self.execute_and_log(&action, &input)).await,
        };
        drop(permit);
        let timing = ActionTiming { started_at: now.monotonic, finished_at: Instant::now() };
        self.machine.apply_result(&action, result, timing);
        if !self.machine.needs_work_item() {
            // This releases the slot reservation. After an ack, the `SandboxSession` holds the slot.
            self.work_item = None;
        }
        let max_wait = match action {
            Action::Finish => return ControlFlow::Break(()),
            Action::Tick => TICK_INTERVAL,
            Action::Watch { deadline: None } => Duration::MAX,
            Action::Watch { deadline: Some(deadline) } => {
                deadline.duration_since(now.wall).try_into().unwrap_or_default()
            }
            _ => return ControlFlow::Continue(()),
        };
        if let Ok(Some(message)) = timeout(max_wait, inbox.recv()).await {
            self.handle_message(message);
        }
        ControlFlow::Continue(())
    }

    fn handle_message(&mut self, message: SessionMessage) {
        match message {
            SessionMessage::ObjectChanged => {}
            SessionMessage::RetentionDue(idle_signal) => self.idle_signal = Some(idle_signal),
            SessionMessage::SessionEnded => self.machine.mark_session_ended(Instant::now()),
            SessionMessage::ReleaseRequested => self.release_requested = true,
            SessionMessage::WorkItemStranded(item) => self.machine.receive_stranded_item(item),
            SessionMessage::WorkItemPolled(work_item) => self.receive_work_item(work_item),
        }
    }

    fn receive_work_item(&mut self, work_item: Box<PolledWorkItem>) {
        // The session may have ended since the poller read its phase.
        let session = self.context.caches.sessions.get(&self.key, &self.session_name);
        if session.is_some_and(|session| session.status.as_ref().is_some_and(|status| status.phase == Phase::Ended)) {
            return;
        }
        let disposition = self.machine.receive_offer(work_item.offer.clone(), work_item.polled_at, Instant::now());
        match (disposition, &mut self.work_item) {
            (OfferDisposition::Drop, _) => {}
            (OfferDisposition::UpdateWorkSecret, Some(current)) => current.work_secret = work_item.work_secret,
            (OfferDisposition::UpdateWorkSecret | OfferDisposition::Replace, _) => {
                self.work_item = Some(work_item);
                self.release_requested = false;
            }
        }
    }

    fn read_input(&mut self) -> StepInput {
        let objects = self.context.caches.snapshot(&self.key);
        let snapshot = Snapshot::capture(&objects, &self.session_name, mem::take(&mut self.last_session));
        self.last_session = snapshot.session.clone();
        self.token_cache.update(&snapshot, |base_url, token, extra_headers| {
            self.context.create_api_client(base_url, token, extra_headers).ok()
        });
        let environment = self.environments.resolve_environment(&self.key, snapshot.get_profile());
        StepInput { snapshot, environment }
    }

    fn build_observation<'a>(&self, input: &'a StepInput, now: Now) -> Observation<'a> {
        // Counting slots visits every session of the environment, so it is skipped unless the count is needed.
        let is_waiting_for_slot =
            input.snapshot.get_status().is_some_and(|status| status.has_reason(&Reason::WaitingForSlot));
        Observation {
            now,
            snapshot: &input.snapshot,
            policy: input.environment.as_ref().map(|environment| &environment.policy),
            is_leader: self.context.election.is_leader(),
            has_token: self.token_cache.get_client().is_some(),
            has_slot: is_waiting_for_slot && self.environments.has_slot_for(&self.key, &self.session_name),
            release_requested: self.release_requested,
        }
    }

    async fn execute_and_log(&mut self, action: &Action, input: &StepInput) -> ActionResult {
        let step = action.as_str();
        let span = tracing::debug_span!("step", otel.name = step);
        self.execute_action(action, input).instrument(span).await.unwrap_or_else(|error| {
            if error.is_conflict() {
                tracing::debug!(step, %error, "session action conflicted with another write");
            } else {
                tracing::warn!(step, %error, "session action failed");
            }
            ActionResult::Failed(error.to_failure())
        })
    }

    async fn execute_action(&mut self, action: &Action, input: &StepInput) -> Result<ActionResult, ActionError> {
        match action {
            Action::Finish | Action::Watch { .. } | Action::Tick => {}
            Action::CallApi(credential, call) => return self.call_api(*credential, call, input).await,
            Action::GetEviction { pod_uid } => return self.get_eviction(pod_uid).await,
            Action::RefreshCache => self.refresh_cache().await?,
            Action::UpdateStatus(update) => self.update_status(update, input).await?,
            Action::DeleteSession => self.delete_session().await?,
            Action::WriteSecret(instructions) => self.write_secret(*instructions, input).await?,
            Action::DeleteSecret(name) => self.delete_secret(name).await?,
            Action::CreatePvc => self.create_pvc(input).await?,
            Action::AdoptPvc => self.adopt_pvc(input).await?,
            Action::DeleteDiscardedPvc => self.delete_discarded_pvc(input).await?,
            Action::DryRunPod => self.dry_run_pod(input).await?,
            Action::CreatePod => self.create_pod(input).await?,
            Action::PatchPod => self.patch_pod(input).await?,
            Action::DeleteRetiringPod(mode) => self.delete_retiring_pod(*mode, input).await?,
        }
        Ok(ActionResult::Succeeded)
    }
}
