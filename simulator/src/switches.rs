//! Per-environment switches for the server behaviour that Anthropic's SDKs and documentation do not specify.
//!
//! Each defaults to the interpretation that is stricter for a worker, except that a work secret is issued, is valid for
//! the whole run and can download skills, and that responses include their optional fields. `docs/simulator.md`
//! documents every switch.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::clock::Seconds;
use crate::error::{ApiError, Result};

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Switches {
    // Queue and lease.
    pub lease_ttl_seconds: NonZeroU32,
    pub honour_desired_ttl: bool,
    pub reclaim_after_ack: bool,
    pub expiry_requeues: bool,
    pub requeue_resets_lease: bool,
    pub heartbeat_before_ack: bool,
    pub second_ack_succeeds: bool,
    pub max_reclaim_ms: Option<u64>,
    pub healthcheck_needs_heartbeat: bool,
    pub work_requests_per_minute: Option<NonZeroU32>,
    pub list_newest_first: bool,
    pub list_keeps_stopped: bool,

    // Stopping.
    pub stop_returns_204: bool,
    pub stop_requeues_open_calls: bool,
    pub stop_requeues_raced_message: bool,
    pub late_stop_ends_next_run: bool,
    pub stopping_ends_by_itself: bool,
    pub session_end_stops_work: bool,

    // Credentials.
    pub issue_secret: bool,
    pub token_downloads_skills: bool,
    pub token_lifetime_seconds: Option<Seconds>,
    pub token_expiry_stops_work: bool,
    pub token_outlives_run_seconds: Seconds,
    pub redelivered_secret: RedeliveredSecret,
    pub revoking_key_ends_tokens: bool,
    pub token_reads_queue: bool,
    pub api_key_claims_work: bool,
    pub workers_may_interrupt: bool,

    // Events.
    pub results_need_lease: bool,
    pub duplicate_result_status: u16,
    pub call_timeout_seconds: Option<Seconds>,
    pub thread_results_visible: bool,
    pub max_send_bytes: usize,
    pub ping_seconds: Option<Seconds>,
    pub stream_lifetime_seconds: Option<Seconds>,

    // Responses.
    pub omit_optional_fields: bool,
}

/// How the token of a redelivery within one run relates to the token of the earlier delivery.
#[derive(Clone, Copy, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum RedeliveredSecret {
    /// The new token revokes the earlier one.
    Replaces,
    /// Both tokens are valid.
    Adds,
    /// The earlier token is returned again.
    Same,
}

impl Default for Switches {
    fn default() -> Self {
        Self {
            lease_ttl_seconds: NonZeroU32::new(300).expect("300 is not zero"),
            honour_desired_ttl: false,
            reclaim_after_ack: false,
            expiry_requeues: false,
            requeue_resets_lease: true,
            heartbeat_before_ack: false,
            second_ack_succeeds: false,
            max_reclaim_ms: Some(240_000),
            healthcheck_needs_heartbeat: true,
            work_requests_per_minute: NonZeroU32::new(1200),
            list_newest_first: false,
            list_keeps_stopped: true,
            stop_returns_204: true,
            stop_requeues_open_calls: false,
            stop_requeues_raced_message: false,
            late_stop_ends_next_run: true,
            stopping_ends_by_itself: false,
            session_end_stops_work: false,
            issue_secret: true,
            token_downloads_skills: true,
            token_lifetime_seconds: None,
            token_expiry_stops_work: true,
            token_outlives_run_seconds: Seconds::from_secs(0),
            redelivered_secret: RedeliveredSecret::Replaces,
            revoking_key_ends_tokens: true,
            token_reads_queue: false,
            api_key_claims_work: false,
            workers_may_interrupt: false,
            results_need_lease: false,
            duplicate_result_status: 409,
            call_timeout_seconds: None,
            thread_results_visible: false,
            max_send_bytes: 32_000_000,
            ping_seconds: Some(Seconds::from_secs(10)),
            stream_lifetime_seconds: Some(Seconds::from_secs(300)),
            omit_optional_fields: false,
        }
    }
}

impl Switches {
    /// Sets the switches in `changes`, or none of them if a name is unknown or a value is invalid.
    pub fn apply_changes(&mut self, changes: Map<String, Value>) -> Result<()> {
        let mut merged = json!(self);
        for (name, value) in changes {
            merged[name] = value;
        }
        let updated: Self = serde_json::from_value(merged).map_err(ApiError::bad_request)?;
        if ![200, 400, 409].contains(&updated.duplicate_result_status) {
            return Err(ApiError::bad_request("duplicate_result_status must be 200, 400 or 409"));
        }
        if updated.ping_seconds.is_some_and(|interval| interval.0.is_zero()) {
            return Err(ApiError::bad_request("ping_seconds must be positive or null"));
        }
        *self = updated;
        Ok(())
    }

    pub fn lease_ttl(&self) -> Duration {
        Duration::from_secs(self.lease_ttl_seconds.get().into())
    }
}
