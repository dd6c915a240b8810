//! The `reconcile` function of `SelfHostedEnvironment`: take a snapshot, plan, execute.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use kube::{
    Resource, ResourceExt,
    runtime::{Controller, controller::Action, reflector::ObjectRef},
};
use serde_json::json;
use tokio::{sync::mpsc, time::Instant};

use super::{
    context::EnvironmentContext,
    handle::EnvironmentHandle,
    planner::{self, PlannedAction},
    pod_events,
    state::StateEvent,
    status::StatusUpdate,
    validation, warm_pod_actions,
};
use crate::{
    cache::CacheKey,
    context::Context,
    controllers::supervisor::{RESTART_DELAY, catch_panic},
    crd::SelfHostedEnvironment,
    error::RequestError,
};

/// Merges the changes of one claim into one reconciliation, and lets that claim's own requests go first. The
/// `Controller`'s debounce does not fit: it restarts on each change, so a burst would postpone the reconciliation.
const COALESCE_DELAY: Duration = Duration::from_millis(50);
const ERROR_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Runs `controller`. It also reconciles the environments in `triggers`, whose objects or state have changed.
pub async fn run(
    controller: Controller<SelfHostedEnvironment>,
    mut triggers: mpsc::UnboundedReceiver<ObjectRef<SelfHostedEnvironment>>,
    context: Arc<EnvironmentContext>,
) {
    controller
        .reconcile_on(stream::poll_fn(move |task| triggers.poll_recv(task)))
        .run(
            // The `Controller` would propagate a panic, and so stop reconciling every other environment.
            async |resource, context| {
                let result = catch_panic("reconcile", reconcile(resource, context)).await;
                result.unwrap_or(Ok(Action::requeue(RESTART_DELAY)))
            },
            error_policy,
            context,
        )
        // `error_policy` logs failures. The only other error is a trigger for a resource that no longer exists.
        .for_each(|_| std::future::ready(()))
        .await;
}

#[tracing::instrument(name = "environment", skip_all, fields(namespace = resource.namespace(), name = resource.name_any()))]
async fn reconcile(
    resource: Arc<SelfHostedEnvironment>,
    context: Arc<EnvironmentContext>,
) -> Result<Action, RequestError> {
    tokio::time::sleep(COALESCE_DELAY).await;
    context.operator.election.wait_until_leader().await;
    let key =
        CacheKey { namespace: resource.namespace().unwrap_or_default(), id: resource.spec.environment_id.clone() };
    let mut handles = context.registry.get_handles(&key).into_iter();
    let Some(handle) = handles.find(|handle| handle.resource().uid() == resource.uid()) else {
        return Ok(Action::await_change());
    };

    let plan = planner::plan(&context.registry.take_snapshot(&handle));
    let resource = handle.resource();
    handle.record(StateEvent::WarmPoolPlanned(plan.warm_pool));
    let executions =
        plan.actions.into_iter().map(|action| execute_action(&context.operator, &handle, &resource, action));
    join_all(executions).await.into_iter().collect::<Result<(), _>>()?;
    Ok(Action::requeue(plan.requeue_at.saturating_duration_since(Instant::now())))
}

fn error_policy(resource: Arc<SelfHostedEnvironment>, error: &RequestError, _: Arc<EnvironmentContext>) -> Action {
    tracing::warn!(namespace = resource.namespace(), name = resource.name_any(), %error, "cannot reconcile the environment");
    Action::requeue(ERROR_RETRY_DELAY)
}

/// `resource` is the version that the action was planned for.
async fn execute_action(
    operator: &Context,
    handle: &EnvironmentHandle,
    resource: &SelfHostedEnvironment,
    action: PlannedAction,
) -> Result<(), RequestError> {
    match action {
        PlannedAction::Validate(inputs) => {
            let validation = validation::validate(operator, &handle.key, resource, *inputs).await;
            handle.record(StateEvent::Validated(Box::new(validation)));
            Ok(())
        }
        PlannedAction::CreateWarmPod(template) => warm_pod_actions::create_warm_pod(operator, handle, &template).await,
        PlannedAction::DeleteWarmPod(name) => warm_pod_actions::delete_warm_pod(operator, handle, &name).await,
        PlannedAction::ExplainStuckPods(pods) => pod_events::explain_stuck_pods(operator, handle, &pods).await,
        PlannedAction::WriteStatus(update) => write_status(operator, handle, resource, *update).await,
    }
}

async fn write_status(
    operator: &Context,
    handle: &EnvironmentHandle,
    resource: &SelfHostedEnvironment,
    StatusUpdate { status, events }: StatusUpdate,
) -> Result<(), RequestError> {
    // The UID keeps the status off a recreated resource with the same name.
    let patch = json!({"metadata": {"uid": resource.uid()}, "status": status});
    let result = operator.caches.environments.patch_status(&handle.key, &resource.name_any(), patch).await;
    handle.record(StateEvent::StatusWritten);
    result?;
    for (event_type, reason) in events {
        tracing::info!(reason = reason.reason.as_str(), detail = reason.message, "environment condition changed");
        operator.publish_event(resource.object_ref(&()), event_type, reason);
    }
    Ok(())
}
