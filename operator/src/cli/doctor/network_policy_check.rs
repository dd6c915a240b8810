//! The check that runs the runner's own verification of the NetworkPolicy in a helper Pod.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use runner_protocol::{CANARY_CONTROL_PORT, CANARY_TIMEOUT, CanaryFailure, paths};

use super::finding::Finding;
use crate::{
    builders::{Owner, RUNNER_CONTAINER, Template},
    cli::{
        connection::{Connection, Release},
        helper_pod::{build_helper_pod, run_pod_to_completion},
    },
    crd::Enforcement,
};

pub const NETWORK_POLICY_CHECK: &str = "network policy";
/// With `Unchecked` the check is expected to fail, so it waits only for a policy that is slightly late.
const UNCHECKED_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn check_network_policy(
    connection: &Connection,
    release: &Release,
    enforcement: Enforcement,
    template: &Template,
    owner: Owner<'_>,
    pod_timeout: Duration,
) -> Result<Finding> {
    let check_timeout = get_check_timeout(enforcement);
    let command = vec![
        paths::RUNNER_BINARY.to_owned(),
        "check-network".to_owned(),
        SocketAddr::new(get_service_ip(connection, release).await?, CANARY_CONTROL_PORT).to_string(),
        format!("--timeout={}s", check_timeout.as_secs()),
    ];
    let pod_timeout = pod_timeout + check_timeout;
    let session_pod = template.build_pod_named(owner, "sandbox-doctor-");
    let pod = build_helper_pod(session_pod, RUNNER_CONTAINER, pod_timeout * 2, |container| {
        container.command = Some(command);
        container.env = None;
        container.volume_mounts = None;
    });
    Ok(match run_pod_to_completion(connection, &pod, pod_timeout).await? {
        Ok(log) => {
            let result =
                serde_json::from_str(&log).with_context(|| format!("cannot parse the check's output: {log}"))?;
            build_finding(result, enforcement)
        }
        Err(reason) => Finding::failed(NETWORK_POLICY_CHECK, reason.message, "check the chart's runnerImage"),
    })
}

/// Returns how long a Pod waits for its NetworkPolicy to be applied.
pub fn get_check_timeout(enforcement: Enforcement) -> Duration {
    match enforcement {
        Enforcement::Required => CANARY_TIMEOUT,
        Enforcement::Unchecked => UNCHECKED_TIMEOUT,
    }
}

pub async fn get_service_ip(connection: &Connection, release: &Release) -> Result<IpAddr> {
    let name = &release.name;
    let service = connection.operator_api::<Service>().get(name).await?;
    let cluster_ip = service.spec.and_then(|spec| spec.cluster_ip?.parse().ok());
    cluster_ip.with_context(|| format!("the operator's Service {name} has no cluster IP"))
}

fn build_finding(result: Result<(), CanaryFailure>, enforcement: Enforcement) -> Finding {
    match (result, enforcement) {
        (Ok(()), _) => Finding::ok(NETWORK_POLICY_CHECK, "enforced for each IP family that a Pod can use"),
        (Err(failure), Enforcement::Required) => {
            Finding::failed(NETWORK_POLICY_CHECK, failure.to_string(), failure.suggest_fix())
        }
        (Err(failure), Enforcement::Unchecked) => {
            Finding::warning(NETWORK_POLICY_CHECK, failure.to_string(), failure.suggest_fix())
        }
    }
}
