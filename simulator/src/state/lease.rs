//! The lifecycle of a work item after its delivery: ack, heartbeats, lease expiry and stop.

use std::num::NonZeroU32;
use std::time::Duration;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::records::Actor;
use super::server_state::ServerState;
use super::work_item::{WorkItem, WorkRef, WorkState};
use crate::clock::Time;
use crate::error::{ApiError, Result};

const NO_HEARTBEAT: &str = "NO_HEARTBEAT";

#[derive(Clone, Copy, PartialEq)]
pub enum StopMode {
    /// Moves the work item to `stopping`.
    Graceful,
    /// Moves the work item to `stopped`.
    Force,
}

impl ServerState {
    pub fn ack_work(&mut self, work: &WorkRef) -> Result<()> {
        let (item, switches) = self.get_work_item_and_switches(work)?;
        let is_acked = item.current_run().acked_at.is_some();
        if item.state == WorkState::Stopped || (is_acked && !switches.second_ack_succeeds) {
            return Err(ApiError::conflict("the work item is not queued"));
        }
        item.current_run_mut().acked_at.get_or_insert_with(Time::now);
        if item.state != WorkState::Queued {
            return Ok(());
        }
        item.state = WorkState::Starting;
        if switches.reclaim_after_ack {
            let ttl = switches.lease_ttl();
            self.schedule_if_unchanged(work, ttl, |state, work| {
                state.end_run(work, Actor::LeaseExpiry)?;
                state.requeue_work(work)
            })?;
        }
        self.dequeue_work(work)
    }

    /// Extends the lease unless the work item is stopping or stopped, and returns the response body.
    pub fn record_heartbeat(
        &mut self,
        work: &WorkRef,
        expected_last_heartbeat: Option<&str>,
        desired_ttl_seconds: Option<NonZeroU32>,
    ) -> Result<Value> {
        let (item, switches) = self.get_work_item_and_switches(work)?;
        let ttl_seconds =
            desired_ttl_seconds.filter(|_| switches.honour_desired_ttl).unwrap_or(switches.lease_ttl_seconds);
        let extends_lease = !matches!(item.state, WorkState::Stopping | WorkState::Stopped);
        if extends_lease {
            check_heartbeat_precondition(item, expected_last_heartbeat, ttl_seconds)?;
            if item.state == WorkState::Queued && !switches.heartbeat_before_ack {
                return Err(ApiError::conflict("the work item has not been acked"));
            }
            extend_lease(item);
        }
        let response = json!({
            "state": item.state,
            "last_heartbeat": item.last_heartbeat.as_deref().unwrap_or_default(),
            "lease_extended": extends_lease,
            "ttl_seconds": ttl_seconds,
            "type": "work_heartbeat",
        });
        if extends_lease {
            self.dequeue_work(work)?;
            self.schedule_if_unchanged(work, Duration::from_secs(ttl_seconds.get().into()), Self::expire_lease)?;
        }
        Ok(response)
    }

    pub fn stop_work(&mut self, work: &WorkRef, mode: StopMode, actor: Actor) -> Result<()> {
        let (item, switches) = self.get_work_item_and_switches(work)?;
        let targets_previous_run = item.state == WorkState::Queued && item.runs.len() > 1;
        if item.state == WorkState::Stopped || (targets_previous_run && !switches.late_stop_ends_next_run) {
            return Err(ApiError::conflict("the work item is already stopped"));
        }
        item.current_run_mut().stop_requested_at.get_or_insert_with(Time::now);
        if mode == StopMode::Force {
            self.end_run(work, actor)?;
            return if self.should_requeue_after_stop(work)? { self.requeue_work(work) } else { Ok(()) };
        }
        item.state = WorkState::Stopping;
        if switches.stopping_ends_by_itself {
            let ttl = switches.lease_ttl();
            self.schedule_if_unchanged(work, ttl, |state, work| state.end_run(work, Actor::Server))?;
        }
        self.dequeue_work(work)
    }

    /// Moves the work item to `stopped`, unless it is already in that state.
    pub fn end_run(&mut self, work: &WorkRef, actor: Actor) -> Result<()> {
        let item = self.environments.get_mut(&work.environment_id)?.dequeue(&work.id)?;
        if item.state != WorkState::Stopped {
            item.state = WorkState::Stopped;
            let run = item.current_run_mut();
            run.stopped_at = Some(Time::now());
            run.stopped_by = Some(actor);
            if let Ok(session) = self.sessions.get(&work.id) {
                run.stopped_mid_turn = session.is_in_turn();
                run.open_calls_at_stop = session.open_client_calls().filter(|call| !call.is_custom).count();
            }
        }
        Ok(())
    }

    /// Queues the work item again if it is stopped.
    pub fn requeue_work(&mut self, work: &WorkRef) -> Result<()> {
        self.environments.get_mut(&work.environment_id)?.enqueue_if_stopped(&work.id)
    }

    fn dequeue_work(&mut self, work: &WorkRef) -> Result<()> {
        self.environments.get_mut(&work.environment_id)?.dequeue(&work.id).map(drop)
    }

    /// Whether the switches queue the work item again immediately after a forced stop.
    fn should_requeue_after_stop(&self, work: &WorkRef) -> Result<bool> {
        let environment = self.environments.get(&work.environment_id)?;
        let (item, switches) = (environment.work_items.get(&work.id)?, &environment.switches);
        Ok(match self.sessions.get(&work.id) {
            Ok(session) => {
                (switches.stop_requeues_open_calls && session.open_client_calls().next().is_some())
                    || (switches.stop_requeues_raced_message && session.has_unserved_message())
            }
            Err(_) => {
                switches.healthcheck_needs_heartbeat
                    && item.data["type"] == "healthcheck"
                    && item.current_run().heartbeat_count == 0
            }
        })
    }

    fn expire_lease(&mut self, work: &WorkRef) -> Result<()> {
        self.end_run(work, Actor::LeaseExpiry)?;
        if self.environments.get(&work.environment_id)?.switches.expiry_requeues {
            self.requeue_work(work)?;
        }
        Ok(())
    }

    /// Runs `action` after `delay`, unless the work item has a new run, a new state or a new heartbeat by then.
    fn schedule_if_unchanged(
        &mut self,
        work: &WorkRef,
        delay: Duration,
        action: fn(&mut ServerState, &WorkRef) -> Result<()>,
    ) -> Result<()> {
        let take_snapshot = |item: &WorkItem| (item.runs.len(), item.state, item.current_run().heartbeat_count);
        let initial_snapshot = take_snapshot(self.get_work_item(work)?);
        let work = work.clone();
        self.timers.schedule(delay, move |state| {
            if take_snapshot(state.get_work_item(&work)?) == initial_snapshot {
                action(state, &work)?;
            }
            Ok(())
        });
        Ok(())
    }
}

/// Fails with a 412 that contains the lease's current state if `expected_last_heartbeat` does not match.
fn check_heartbeat_precondition(
    item: &WorkItem,
    expected_last_heartbeat: Option<&str>,
    ttl_seconds: NonZeroU32,
) -> Result<()> {
    let last_heartbeat = item.last_heartbeat.as_deref().unwrap_or(NO_HEARTBEAT);
    if expected_last_heartbeat.is_none_or(|expected| expected == last_heartbeat) {
        return Ok(());
    }
    let details = json!({
        "error_code": "heartbeat_precondition_failed",
        "current_state": {
            "state": item.state,
            "last_heartbeat": item.last_heartbeat,
            "lease_extended": false,
            "ttl_seconds": ttl_seconds,
        },
    });
    let error = ApiError::new(StatusCode::PRECONDITION_FAILED, "expected_last_heartbeat does not match");
    Err(error.with_field("details", details))
}

fn extend_lease(item: &mut WorkItem) {
    let now = Time::now();
    // With `+00:00` in place of `Z`, a client that reformats the value or does not percent-encode it gets a 412.
    item.last_heartbeat = Some(now.to_rfc3339().replace('Z', "+00:00"));
    item.state = WorkState::Active;
    let run = item.current_run_mut();
    run.started_at.get_or_insert(now);
    run.last_heartbeat_at = Some(now);
    run.heartbeat_count += 1;
}
