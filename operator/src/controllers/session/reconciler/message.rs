//! The messages that wake a session's task.

use std::time::Duration;

use secrecy::SecretString;
use tokio::{sync::oneshot, time::Instant};

use crate::controllers::session::state_machine::{StrandedWorkItem, WorkOffer};

pub enum SessionMessage {
    /// One of the session's objects, or its environment, has changed. Ignored if the session has no run and no task.
    ObjectChanged,
    /// The time from `retention::get_next_action_time` has passed. The sender is dropped when the task has done what
    /// it can.
    RetentionDue(oneshot::Sender<!>),
    /// Ignored unless the session has a `SandboxSession` without a run.
    WorkItemStranded(StrandedWorkItem),
    WorkItemPolled(Box<PolledWorkItem>),
    /// The API has reported the session as terminated or deleted.
    SessionEnded,
    /// Queued work needs the session's slot. Ignored if the session has no run and no task.
    ReleaseRequested,
}

/// A work item between the poll that returned it and its ack.
pub struct PolledWorkItem {
    pub session_id: String,
    pub offer: WorkOffer,
    pub work_secret: Option<SecretString>,
    /// The extra headers of the poll. Every request with the work secret has them too.
    pub custom_headers: Option<SecretString>,
    /// A guard that reserves the item's slot and warm Pod. It is dropped when the item is acked or abandoned.
    pub slot_reservation: Box<dyn Send + Sync>,
    pub polled_at: Instant,
    /// Known only for a session's first work item, because later ones repeat its creation time.
    pub queue_duration: Option<Duration>,
}
