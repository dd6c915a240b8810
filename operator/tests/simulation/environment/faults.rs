//! The clock, and the faults of one schedule.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_operator::{clock::Now, crd::DEFAULT_PROFILE};
use tokio::time::Instant;

use crate::fault_schedule::draw_bool;

pub type Seconds = u64;

pub const PROFILES: [&str; 2] = [DEFAULT_PROFILE, "gpu"];
/// How long a Pod must be unschedulable before the autoscaler's node is ready.
pub const SCALE_UP_DELAY: Seconds = 40;

/// What keeps every Pod of one profile from starting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProfileFault {
    /// No node matches, and the autoscaler cannot add one. Afterwards it adds one only for a pending Pod.
    NoNode,
    ImagePullFails,
    AdmissionRefuses,
}

#[derive(Debug)]
pub struct Faults {
    pub now: Seconds,
    start: Now,
    /// After this time only the permanent faults remain.
    pub injection_ends_at: Seconds,
    /// For each of [`PROFILES`], its fault and when that ends.
    profile_faults: [Option<(ProfileFault, Seconds)>; PROFILES.len()],
    /// The probability that a Pod's volume never mounts.
    pub stuck_volume_rate: f64,
    /// The probability that a validation cannot connect to the canary.
    pub canary_failure_rate: f64,
    /// The probability of a failover in each step.
    pub failover_rate: f64,
    /// How long admission delays the writes of each reconciliation, for the whole schedule.
    pub admission_latency: Seconds,
}

impl Faults {
    pub fn generate() -> Self {
        let injection_ends_at = fastrand::u64(60..400);
        let draw_rate = |max_rate: f64| if fastrand::bool() { 0.0 } else { max_rate * fastrand::f64() };
        let draw_profile_fault = |_| {
            let kinds = [ProfileFault::NoNode, ProfileFault::ImagePullFails, ProfileFault::AdmissionRefuses];
            let ends_at = if draw_bool(0.4) { Seconds::MAX } else { fastrand::u64(..injection_ends_at) };
            fastrand::choice(kinds).filter(|_| draw_bool(0.6)).map(|kind| (kind, ends_at))
        };
        Self {
            now: 0,
            start: Now { wall: Timestamp::constant(1_800_000_000, 0), monotonic: Instant::now() },
            injection_ends_at,
            profile_faults: PROFILES.map(draw_profile_fault),
            stuck_volume_rate: draw_rate(0.6),
            canary_failure_rate: draw_rate(0.5),
            failover_rate: draw_rate(0.05),
            admission_latency: if draw_bool(0.2) { fastrand::u64(3..10) } else { 0 },
        }
    }

    pub fn get_clock(&self) -> Now {
        let elapsed = Duration::from_secs(self.now);
        Now { wall: self.start.wall + elapsed, monotonic: self.start.monotonic + elapsed }
    }

    pub fn is_injecting(&self) -> bool {
        self.now < self.injection_ends_at
    }

    /// Draws whether a fault with this probability occurs. None does after `injection_ends_at`.
    pub fn occurs(&self, probability: f64) -> bool {
        self.is_injecting() && draw_bool(probability)
    }

    pub fn get_profile_fault(&self, profile_index: usize) -> Option<ProfileFault> {
        self.profile_faults[profile_index].filter(|(_, ends_at)| self.now < *ends_at).map(|(fault, _)| fault)
    }

    pub fn has_permanent_fault(&self, profile_index: usize) -> bool {
        self.profile_faults[profile_index].is_some_and(|(_, ends_at)| ends_at == Seconds::MAX)
    }
}
