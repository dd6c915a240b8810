//! Reports a session's progress in logs, Kubernetes Events and metrics.

use kube::{Resource, runtime::events::EventType};
use tokio::time::Instant;

use super::task::{PendingStart, SessionTask};
use crate::{
    crd::{Phase, Reason, SandboxSession, SessionStatus, StatusReason},
    metrics::{StartKind, StartStage},
};

impl SessionTask {
    /// Reports what `status` adds to `previous`, which is `None` for a new `SandboxSession`.
    pub(super) fn report_status_change(
        &mut self,
        session: &SandboxSession,
        previous: Option<&SessionStatus>,
        status: &SessionStatus,
    ) {
        self.report_phase_and_reason(session, previous, status);
        self.report_pod_exit(session, previous, status);
        if let Some(start) = self.pending_start.take_if(|_| status.phase == Phase::Running) {
            self.context.metrics.observe_start(StartStage::Pod, start.kind, start.acked_at.elapsed());
        }
    }

    fn report_phase_and_reason(
        &self,
        session: &SandboxSession,
        previous: Option<&SessionStatus>,
        status: &SessionStatus,
    ) {
        let is_new_phase = previous.is_none_or(|previous| previous.phase != status.phase);
        let is_new_reason = previous.is_none_or(|previous| previous.reason != status.reason);
        if is_new_phase || is_new_reason {
            tracing::info!(
                phase = ?status.phase,
                run = status.runs,
                pod = status.pod,
                reason = status.reason.as_ref().map(Reason::as_str),
                detail = status.message,
                "session status changed"
            );
        }
        let (Some(reason), Some(message)) = (&status.reason, &status.message) else { return };
        if is_new_phase && status.phase == Phase::Failing {
            self.context.metrics.count_session_failure(reason);
        }
        if is_new_reason {
            let event_type = match reason {
                Reason::ReplacingPod | Reason::WaitingForSlot => EventType::Normal,
                _ => EventType::Warning,
            };
            self.context.publish_event(session.object_ref(&()), event_type, StatusReason::new(reason.clone(), message));
            if matches!(reason, Reason::WaitingForQuota | Reason::WaitingForStorage) {
                self.context.metrics.count_quota_wait();
            }
        }
    }

    fn report_pod_exit(&self, session: &SandboxSession, previous: Option<&SessionStatus>, status: &SessionStatus) {
        if let Some(exit) = &status.last_exit
            && previous.and_then(|previous| previous.last_exit.as_ref()) != Some(exit)
        {
            self.context.metrics.count_pod_exit(&exit.reason);
        }
        for problem in &status.problems {
            if previous.is_none_or(|previous| !previous.problems.contains(problem)) {
                self.context.metrics.count_run_problem(&problem.reason);
                let reason = StatusReason::new(problem.reason.clone(), &problem.message);
                self.context.publish_event(session.object_ref(&()), EventType::Warning, reason);
            }
        }
    }

    /// Records the start time metrics that end with the ack, and starts the one that ends with `Running`.
    pub(super) fn report_ack(&mut self, status: &SessionStatus) {
        let Some(work_item) = &self.work_item else { return };
        let offer = &work_item.offer;
        let kind = if offer.warm_pod.is_some() && status.pod == offer.warm_pod {
            StartKind::Warm
        } else if status.volume_claim.as_ref().is_some_and(|pvc_name| *pvc_name != offer.object_name) {
            StartKind::Resume
        } else {
            StartKind::Cold
        };
        self.context.metrics.observe_start(StartStage::Claim, kind, work_item.polled_at.elapsed());
        if let Some(queue_duration) = work_item.queue_duration {
            self.context.metrics.observe_start(StartStage::Queue, kind, queue_duration);
        }
        self.pending_start = Some(PendingStart { kind, acked_at: Instant::now() });
    }
}
