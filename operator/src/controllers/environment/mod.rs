//! The controller of `SelfHostedEnvironment`.
//!
//! `reconciler::reconcile` takes a [`snapshot`], passes it to [`planner::plan`], and executes the planned actions.
//! Three things do not fit a reconcile loop, and run as tasks: the long poll, the watch on the environment key, and
//! the count of abandoned work items. They report each result as a [`state::StateEvent`]. The poller
//! calls the planner's own [`poll_decision::decide_poll`] before each poll, so the conditions in the status cannot
//! disagree with what the poller does.
//!
//! | Pure module: no I/O, clock or lock | Decides |
//! |---|---|
//! | [`planner`] | the actions of one reconciliation, and when the next is due |
//! | [`status`] | the status and its conditions |
//! | [`poll_decision`] | whether the queue may be polled |
//! | [`readiness`], [`ownership`] | whether the environment can serve sessions at all |
//! | [`warm_pool`], [`circuit_breaker`] | which warm Pods to create, delete or assign, and whether Pods start |
//! | [`quota`], [`usage`] | whether another Pod fits the ResourceQuotas and `maxSessions` |
//! | [`snapshot`], [`state`] | nothing: they are the inputs |
//!
//! | I/O module | Does |
//! |---|---|
//! | `lifecycle` | starts and stops an environment's tasks when the resource appears or is deleted |
//! | `reconciler` | runs the kube-runtime `Controller` |
//! | `validation`, `warm_pod_actions`, `pod_events` | execute the planner's actions |
//! | `poller`, `dispatch`, `idle_eviction` | poll the queue, pass work items to sessions, and free capacity |
//! | `key_watcher`, `abandoned_work` | the other two tasks |
//! | `session_source` | answers the session controller's queries |
//! | `context`, `registry`, `handle` | hold each environment's state between reconciliations |

mod abandoned_work;
pub mod circuit_breaker;
mod context;
mod dispatch;
mod handle;
mod idle_eviction;
mod key_watcher;
mod lifecycle;
pub mod ownership;
pub mod planner;
mod pod_events;
pub mod poll_decision;
mod poller;
pub mod quota;
pub mod readiness;
mod reconciler;
mod registry;
mod session_source;
pub mod snapshot;
pub mod state;
pub mod status;
#[cfg(test)]
mod tests;
pub mod usage;
mod validation;
mod warm_pod_actions;
pub mod warm_pool;

pub(crate) use self::{context::EnvironmentContext, lifecycle::EnvironmentLifecycle, registry::Registry};
