//! Ends idle Pods early when queued work needs their capacity.
//!
//! The runner is asked to exit and is not killed, so it still serves a message that arrives in the meantime.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::time::Instant;

use super::{context::EnvironmentContext, handle::EnvironmentHandle};
use crate::{
    context::Context,
    controllers::session::{SessionMessage, TurnState, get_turn_state},
    crd::{Phase, SandboxSession},
    rate_limiter::Priority,
};

/// Each check is two API reads.
const MAX_CHECKS_PER_ROUND: usize = 4;
/// A Pod that was asked to exit and still runs after this time has received new work.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// A session is queued when it is created, shortly before its first message. It does not count as idle for this time.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct IdleEviction {
    /// By the UID of each running `SandboxSession`.
    last_checks: HashMap<String, Check>,
}

#[derive(Clone, Copy)]
struct Check {
    checked_at: Instant,
    outcome: CheckOutcome,
}

#[derive(Clone, Copy, PartialEq)]
enum CheckOutcome {
    Kept,
    ReleaseRequested,
}

struct Candidate {
    environment: Arc<EnvironmentHandle>,
    session: Arc<SandboxSession>,
    running_since: Timestamp,
    last_checked_at: Option<Instant>,
}

enum Activity {
    IdleSince(Timestamp),
    Busy,
}

impl IdleEviction {
    /// Asks idle Pods of `environments` to exit, until `needed_count` Pods are exiting.
    pub async fn free_capacity(
        &mut self,
        context: &EnvironmentContext,
        environments: &[Arc<EnvironmentHandle>],
        needed_count: u32,
    ) {
        let (mut candidates, exiting_count) = self.list_candidates(&context.operator, environments);
        let mut remaining_count = needed_count.saturating_sub(exiting_count);
        if remaining_count == 0 {
            return;
        }
        candidates.sort_by_key(|candidate| (candidate.last_checked_at, candidate.running_since));
        let checks = (candidates.into_iter().take(MAX_CHECKS_PER_ROUND))
            .map(async |candidate| Some((read_activity(&context.operator, &candidate).await?, candidate)));
        let mut checked: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
        // The session that has been idle longest is the least likely to need its Pod again.
        checked.sort_by_key(|(activity, _)| match activity {
            Activity::IdleSince(time) => Some(*time),
            Activity::Busy => None,
        });
        for (activity, Candidate { environment, session, .. }) in checked {
            let outcome = match activity {
                Activity::IdleSince(_) if remaining_count > 0 => {
                    remaining_count -= 1;
                    context.sessions.send_message(
                        &environment.key,
                        &session.name_any(),
                        SessionMessage::ReleaseRequested,
                    );
                    CheckOutcome::ReleaseRequested
                }
                Activity::IdleSince(_) | Activity::Busy => CheckOutcome::Kept,
            };
            self.last_checks.insert(session.uid().unwrap_or_default(), Check { checked_at: Instant::now(), outcome });
        }
    }

    /// Returns the running sessions that could be asked to exit, and the number of Pods that are already exiting.
    fn list_candidates(
        &mut self,
        operator: &Context,
        environments: &[Arc<EnvironmentHandle>],
    ) -> (Vec<Candidate>, u32) {
        let mut previous_checks = std::mem::take(&mut self.last_checks);
        let (mut candidates, mut exiting_count) = (Vec::new(), 0);
        for environment in environments {
            for session in operator.caches.sessions.snapshot(&environment.key).iter() {
                let Some(status) = &session.status else { continue };
                exiting_count += u32::from(status.retiring.is_some() && !status.phase.needs_pod());
                if status.phase != Phase::Running {
                    continue;
                }
                let uid = session.uid().unwrap_or_default();
                let last_check = previous_checks.remove(&uid);
                self.last_checks.extend(last_check.map(|check| (uid, check)));
                match last_check {
                    Some(Check { checked_at, outcome: CheckOutcome::ReleaseRequested })
                        if checked_at.elapsed() < RELEASE_TIMEOUT =>
                    {
                        exiting_count += 1;
                    }
                    _ => candidates.push(Candidate {
                        environment: environment.clone(),
                        session: session.clone(),
                        running_since: status.since.0,
                        last_checked_at: last_check.map(|check| check.checked_at),
                    }),
                }
            }
        }
        (candidates, exiting_count)
    }
}

/// Returns `None` if the API cannot be asked.
async fn read_activity(operator: &Context, candidate: &Candidate) -> Option<Activity> {
    let client = candidate.environment.get_background_client(&operator.rate_limiter)?;
    operator.rate_limiter.acquire(Priority::Busy).await;
    operator.rate_limiter.acquire(Priority::Busy).await;
    let turn = get_turn_state(&client, &candidate.session.spec.session_id, &Default::default()).await;
    let (turn, _) = turn.inspect_err(|error| operator.record_api_error(&candidate.environment.key, error)).ok()?;
    Some(match turn {
        TurnState::Idle { since: Some(since) } => Activity::IdleSince(since),
        TurnState::Idle { since: None } if Timestamp::now() >= candidate.running_since + FIRST_MESSAGE_TIMEOUT => {
            Activity::IdleSince(candidate.running_since)
        }
        TurnState::SessionEnded => Activity::IdleSince(Timestamp::MIN),
        _ => Activity::Busy,
    })
}
