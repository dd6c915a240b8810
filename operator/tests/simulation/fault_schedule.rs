//! The virtual clock of one schedule, and the faults that it injects.
//!
//! All randomness comes from `fastrand`'s thread-local generator, which `Schedule::new` seeds.

use std::{cell::Cell, ops::Range, time::Duration};

use jiff::Timestamp;
use sandbox_operator::clock::Now;
use tokio::time::Instant;

/// A duration in milliseconds, or a time in milliseconds since the start of the schedule.
pub type Millis = u64;

thread_local!(pub static IS_TRACING: Cell<bool> = const { Cell::new(false) });

/// Prints a line with the virtual time, if the schedule is being replayed.
macro_rules! trace {
    ($faults:expr, $($format_arguments:tt)*) => {
        if $crate::fault_schedule::IS_TRACING.get() {
            println!("{:>8} {}", $faults.now, format_args!($($format_arguments)*));
        }
    };
}
pub(crate) use trace;

pub fn draw_bool(probability: f64) -> bool {
    probability > 0.0 && fastrand::f64() < probability
}

/// The probability of each fault. Most are zero in any one schedule, so that they do not mask the others.
#[derive(Debug, Default)]
pub struct FaultRates {
    // Per request, or per Pod.
    pub failed_request: f64,
    pub slow_request: f64,
    pub stale_cache: f64,
    pub stuck_pod: f64,
    // Per second.
    pub operator_crash: f64,
    pub operator_freeze: f64,
    pub api_outage: f64,
    pub kubernetes_outage: f64,
    pub quota_exhaustion: f64,
    pub template_change: f64,
    pub eviction: f64,
    pub forced_deletion: f64,
    pub runner_crash: f64,
    pub node_failure: f64,
    pub network_partition: f64,
    pub token_revocation: f64,
    pub external_stop: f64,
    pub session_archival: f64,
    pub session_restore: f64,
    pub label_removal: f64,
}

impl FaultRates {
    fn generate() -> Self {
        let draw_rate = |max_rate: f64| if draw_bool(0.65) { 0.0 } else { max_rate * fastrand::f64() };
        Self {
            failed_request: draw_rate(0.3),
            slow_request: draw_rate(0.5),
            stale_cache: draw_rate(0.5),
            stuck_pod: draw_rate(0.3),
            operator_crash: draw_rate(0.3),
            operator_freeze: draw_rate(0.1),
            api_outage: draw_rate(0.03),
            kubernetes_outage: draw_rate(0.05),
            quota_exhaustion: draw_rate(0.05),
            template_change: draw_rate(0.05),
            eviction: draw_rate(0.15),
            forced_deletion: draw_rate(0.05),
            runner_crash: draw_rate(0.15),
            node_failure: draw_rate(0.01),
            network_partition: draw_rate(0.01),
            token_revocation: draw_rate(0.02),
            external_stop: draw_rate(0.02),
            session_archival: draw_rate(0.01),
            session_restore: draw_rate(0.2),
            label_removal: draw_rate(0.2),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultMode {
    /// No fault is injected, so every tool call must be served.
    FaultFree,
    Faulty,
}

#[derive(Debug)]
pub struct FaultSchedule {
    pub now: Millis,
    /// `now` in the form that the production code takes.
    pub clock: Now,
    step_duration: Millis,
    pub mode: FaultMode,
    pub rates: FaultRates,
    /// How long admission delays each write. It lasts for the whole schedule, as a slow webhook does.
    pub admission_latency: Millis,
    /// After this time no fault is injected and no user sends a message, so the system must converge.
    pub injection_ends_at: Millis,
    api_outage_ends_at: Millis,
    kubernetes_outage_ends_at: Millis,
    quota_exhaustion_ends_at: Millis,
}

impl FaultSchedule {
    pub fn generate() -> Self {
        let (mode, rates) = if draw_bool(0.1) {
            (FaultMode::FaultFree, FaultRates::default())
        } else {
            (FaultMode::Faulty, FaultRates::generate())
        };
        Self {
            now: 0,
            // Only differences between monotonic times matter, so their origin does not affect the schedule.
            clock: Now { wall: Timestamp::constant(1_800_000_000, 0), monotonic: Instant::now() },
            step_duration: 0,
            mode,
            rates,
            admission_latency: if mode == FaultMode::Faulty && draw_bool(0.05) {
                fastrand::u64(1_000..7_000)
            } else {
                0
            },
            injection_ends_at: fastrand::u64(20_000..60_000),
            api_outage_ends_at: 0,
            kubernetes_outage_ends_at: 0,
            quota_exhaustion_ends_at: 0,
        }
    }

    /// Advances the clock by one step of random length, and may start outages.
    pub fn advance_clock(&mut self) {
        // Longer steps shorten the long timeouts that follow the last fault.
        self.step_duration =
            fastrand::u64(if self.now < self.injection_ends_at + 5_000 { 20..500 } else { 200..2_500 });
        self.now += self.step_duration;
        self.clock.wall += Duration::from_millis(self.step_duration);
        self.clock.monotonic += Duration::from_millis(self.step_duration);

        if self.occurs_in_step(self.rates.api_outage) {
            self.api_outage_ends_at = self.draw_outage_end(400_000);
            trace!(self, "API outage until {}", self.api_outage_ends_at);
        }
        if self.occurs_in_step(self.rates.kubernetes_outage) {
            self.kubernetes_outage_ends_at = self.draw_outage_end(60_000);
            trace!(self, "Kubernetes outage until {}", self.kubernetes_outage_ends_at);
        }
        if self.occurs_in_step(self.rates.quota_exhaustion) {
            self.quota_exhaustion_ends_at = self.draw_outage_end(120_000);
            trace!(self, "quota exhausted until {}", self.quota_exhaustion_ends_at);
        }
    }

    fn draw_outage_end(&self, max_duration: Millis) -> Millis {
        self.draw_time_after(if draw_bool(0.1) { 1_000..max_duration } else { 1_000..8_000 })
    }

    pub fn draw_time_after(&self, delay_range: Range<Millis>) -> Millis {
        self.now + fastrand::u64(delay_range)
    }

    pub fn is_injecting(&self) -> bool {
        self.now < self.injection_ends_at
    }

    /// Draws whether an event with this probability occurs. None does after `injection_ends_at`.
    pub fn occurs(&self, probability: f64) -> bool {
        self.is_injecting() && draw_bool(probability)
    }

    pub fn occurs_in_step(&self, rate_per_second: f64) -> bool {
        self.occurs(rate_per_second * self.step_duration as f64 / 1000.0)
    }

    pub fn is_api_available(&self) -> bool {
        self.now >= self.api_outage_ends_at
    }

    pub fn is_kubernetes_available(&self) -> bool {
        self.now >= self.kubernetes_outage_ends_at
    }

    pub fn is_quota_exhausted(&self) -> bool {
        self.now < self.quota_exhaustion_ends_at
    }

    /// Executes `request` against the API. The request or its response may be lost.
    pub fn send_api_request<T>(&self, request: impl FnOnce() -> agents_api::Result<T>) -> agents_api::Result<T> {
        let fails = self.occurs(self.rates.failed_request);
        if !self.is_api_available() || (fails && fastrand::bool()) {
            return Err(agents_api::Error::Timeout);
        }
        let response = request();
        if fails { Err(agents_api::Error::Timeout) } else { response }
    }
}
