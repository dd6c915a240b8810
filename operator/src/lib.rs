//! Runs self-hosted Managed Agents sessions on Kubernetes, one Pod each.
//!
//! Start reading at `controllers::environment::reconciler`, which has the `reconcile` function. Modules import only
//! from the layers below them:
//!
//! | Layer | Modules |
//! |---|---|
//! | Entry points | [`run`] starts the operator; [`cli`] is `kubectl sandbox` |
//! | HTTP servers | `server` |
//! | Controllers, each with pure decision code and an I/O shell | [`controllers`] |
//! | Runtime | [`context`], [`leader_election`], [`rate_limiter`], [`metrics`], [`telemetry`], `preflight` |
//! | Kubernetes access | [`cache`], `request`, [`error`] |
//! | Object builders | [`builders`], [`config`] |
//! | Types | [`crd`], [`quantity`], [`clock`] |

pub mod builders;
pub mod cache;
pub mod cli;
pub mod clock;
pub mod config;
pub mod context;
pub mod controllers;
pub mod crd;
pub mod error;
mod kubelet_events;
pub mod leader_election;
pub mod metrics;
mod preflight;
pub mod quantity;
pub mod rate_limiter;
mod request;
pub mod run;
mod server;
pub mod telemetry;
