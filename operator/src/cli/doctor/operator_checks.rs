//! The checks that rely on what the operator reports.
//!
//! The key and the base URL are checked through the environment's `Ready` condition, because only a request from the
//! operator's own network proves anything about them. `doctor` therefore never reads an environment key.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::apis::meta::v1::Condition};
use kube::ResourceExt;

use super::{finding::Finding, platform_checks::find_admission_fix};
use crate::{
    cli::{
        connection::{Connection, Release},
        wait::wait_for_object,
    },
    crd::{EnvironmentSpec, ProfileStatus, Reason, SelfHostedEnvironment},
};

/// Longer than the operator takes to report an API that does not respond.
const READY_CONDITION_TIMEOUT: Duration = Duration::from_secs(40);

pub async fn check_operator(connection: &Connection, release: &Release) -> Result<Finding> {
    const CHECK: &str = "operator";
    let (watched, namespace) = (&release.config.watch_namespaces, &connection.namespace);
    if !watched.is_empty() && !watched.contains(namespace) {
        let fix = format!("add {namespace} to the chart's watchNamespaces");
        return Ok(Finding::failed(CHECK, format!("the operator watches only {}", watched.join(", ")), fix));
    }
    let deployment = connection.operator_api::<Deployment>().get(&release.name).await?;
    Ok(match deployment.status.and_then(|status| status.ready_replicas).unwrap_or(0) {
        0 => {
            let fix =
                format!("see `kubectl --namespace {} logs deployment/{}`", connection.operator_namespace, release.name);
            Finding::failed(CHECK, "no replica is ready", fix)
        }
        replica_count => Finding::ok(CHECK, format!("replicas ready: {replica_count}")),
    })
}

/// Waits until the operator has finished validating the current spec. Returns `None` after a timeout.
pub async fn wait_for_ready_condition(
    connection: &Connection,
    environment: &SelfHostedEnvironment,
) -> Result<Option<Condition>> {
    fn get_final_condition(environment: &SelfHostedEnvironment) -> Option<&Condition> {
        environment.get_current_ready_condition().filter(|ready| get_reason(ready) != Reason::Checking)
    }
    let name = environment.name_any();
    let is_done = |environment: &SelfHostedEnvironment| get_final_condition(environment).is_some();
    let environment = wait_for_object(&connection.api(), &name, READY_CONDITION_TIMEOUT, is_done)
        .await?
        .with_context(|| format!("SelfHostedEnvironment {name} was deleted"))?;
    Ok(get_final_condition(&environment).cloned())
}

pub fn check_base_url(spec: &EnvironmentSpec, release: &Release, ready: Option<&Condition>) -> Finding {
    const CHECK: &str = "base URL";
    let url = spec.base_url();
    if !release.config.allows_base_url(url) {
        let fix = "correct spec.baseUrl, or add it to the chart's allowedBaseUrls";
        return Finding::failed(CHECK, format!("the operator is not allowed to send keys to {url}"), fix);
    }
    match ready.map(|ready| (get_reason(ready), &ready.message)) {
        Some((Reason::ApiUnreachable, message)) => {
            let fix = "allow the operator's Pods to connect to it; see the chart's proxy and extraCaCertificates";
            Finding::failed(CHECK, message, fix)
        }
        None | Some((Reason::SecretMissing | Reason::KeyInvalid, _)) => {
            Finding::unknown(CHECK, format!("the operator has not sent a request to {url}"))
        }
        Some(_) => Finding::ok(CHECK, format!("{url} is allowed, and the operator reports no error for it")),
    }
}

pub fn check_key(spec: &EnvironmentSpec, ready: Option<&Condition>) -> Finding {
    const CHECK: &str = "key";
    let (secret_name, entry) = (&spec.environment_key_secret_ref.name, spec.environment_key_secret_ref.key());
    let Some(ready) = ready else { return Finding::unknown(CHECK, "the operator has not validated the key") };
    let fix = match get_reason(ready) {
        Reason::SecretMissing => format!("kubectl create secret generic {secret_name} --from-file={entry}=FILE"),
        Reason::KeyInvalid => format!("put only the key, as plain text, in entry {entry} of Secret {secret_name}"),
        Reason::KeyRefused => {
            format!("create a key for {} in the Console, and put it in Secret {secret_name}", spec.environment_id)
        }
        Reason::EnvironmentNotFound => "recreate the resource with the environmentId that the Console shows".into(),
        Reason::BaseUrlNotAllowed | Reason::ApiUnreachable => {
            return Finding::unknown(CHECK, "the key has not reached the API");
        }
        _ => return Finding::ok(CHECK, format!("the operator reports no error for the key in Secret {secret_name}")),
    };
    Finding::failed(CHECK, &ready.message, fix)
}

/// Reports the `Ready` condition itself, which also covers the failures that no other check looks for.
pub fn check_ready_condition(ready: Option<&Condition>) -> Finding {
    const CHECK: &str = "environment";
    match ready {
        Some(ready) if ready.status == "True" => Finding::ok(CHECK, &ready.message),
        Some(Condition { reason, message, .. }) => {
            // An administrator's dry run can be admitted where the operator's is refused.
            let fix = find_admission_fix(message).map_or_else(
                || format!("see the failures above, or {reason} in docs/troubleshooting.md"),
                String::from,
            );
            Finding::failed(CHECK, format!("{reason}: {message}"), fix)
        }
        None => Finding::failed(CHECK, "no operator has validated this spec", "read the operator's log"),
    }
}

/// Reports each profile's readiness. `Ready` stays true while any one of them can serve.
pub fn check_profiles(profiles: &[ProfileStatus]) -> impl Iterator<Item = Finding> {
    const CHECK: &str = "profile";
    profiles.iter().map(|profile| match profile.reason.as_ref().zip(profile.message.as_ref()) {
        Some((reason, message)) => {
            let fix = format!("see {reason} in docs/troubleshooting.md");
            Finding::failed(CHECK, format!("{} is not ready: {reason}: {message}", profile.describe()), fix)
        }
        None => Finding::ok(CHECK, format!("{} is ready", profile.describe())),
    })
}

fn get_reason(condition: &Condition) -> Reason {
    condition.reason.as_str().into()
}
