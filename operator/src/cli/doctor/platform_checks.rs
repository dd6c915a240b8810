//! Recognises what the admission controllers of managed platforms do to a session's Pod.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::finding::Finding;
use crate::quantity::{Amount, parse_quantity};

/// Exceeding one of these limits ends a process or the Pod. A lower CPU limit only slows it.
const HARD_LIMITS: [&str; 2] = ["ephemeral-storage", "memory"];

/// Returns the fix for a refused Pod, if `message` comes from a known admission controller.
pub fn find_admission_fix(message: &str) -> Option<&'static str> {
    message.contains("security context constraint").then_some(
        "on OpenShift, set spec.podTemplate.runAsPlatformUser: true, or install with deploy/platforms/openshift.yaml",
    )
}

/// Compares the Pod that was submitted with the one that the API server admitted. It reports only problems.
pub fn check_admitted_pod(submitted: &PodSpec, admitted: &PodSpec) -> Vec<Finding> {
    [check_limits(submitted, admitted), check_volume_group(admitted)].into_iter().flatten().collect()
}

fn check_limits(submitted: &PodSpec, admitted: &PodSpec) -> Option<Finding> {
    let mut changes = Vec::new();
    for container in &submitted.containers {
        let admitted_container = admitted.containers.iter().find(|other| other.name == container.name);
        for resource in HARD_LIMITS {
            if let Some((expected_text, expected)) = find_limit(container, resource)
                && let Some((text, limit)) = admitted_container.and_then(|other| find_limit(other, resource))
                && limit < expected
            {
                changes.push(format!("{resource} of {} from {expected_text} to {text}", container.name));
            }
        }
    }
    let fix = "GKE Autopilot lowers limits to requests: raise the requests in spec.podTemplate.resources, \
               runnerResources and spec.hooks.resources, or install with deploy/platforms/gke-autopilot.yaml";
    (!changes.is_empty())
        .then(|| Finding::failed("limits", format!("admission lowers the limit on {}", changes.join(", ")), fix))
}

fn find_limit<'a>(container: &'a Container, resource: &str) -> Option<(&'a str, Amount)> {
    let quantity = container.resources.as_ref()?.limits.as_ref()?.get(resource)?;
    Some((quantity.0.as_str(), parse_quantity(quantity).ok()?))
}

fn check_volume_group(admitted: &PodSpec) -> Option<Finding> {
    let detail = "the Pod has no fsGroup, so the runner cannot read its work secret";
    let fix = "remove spec.podTemplate.runAsPlatformUser, which needs a platform that assigns the user and the group";
    let fs_group = admitted.security_context.as_ref().and_then(|context| context.fs_group);
    fs_group.is_none().then(|| Finding::failed("user", detail, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn build_spec(limits: Value) -> PodSpec {
        let container = json!({"name": "sandbox", "resources": {"limits": limits}});
        serde_json::from_value(json!({"containers": [container], "securityContext": {"fsGroup": 1000}})).unwrap()
    }

    #[test]
    fn only_a_lower_memory_or_storage_limit_is_reported() {
        let submitted = build_spec(json!({"cpu": "2", "memory": "2048Mi", "ephemeral-storage": "4Gi"}));
        let harmless = build_spec(json!({"cpu": "100m", "memory": "2Gi", "ephemeral-storage": "5Gi"}));
        assert!(check_admitted_pod(&submitted, &harmless).is_empty());
        let lowered = build_spec(json!({"cpu": "2", "memory": "2Gi", "ephemeral-storage": "256Mi"}));
        assert_eq!(
            json!(check_admitted_pod(&submitted, &lowered))[0]["detail"],
            "admission lowers the limit on ephemeral-storage of sandbox from 4Gi to 256Mi"
        );
    }

    #[test]
    fn a_pod_that_no_platform_gave_a_group_is_reported() {
        let spec = PodSpec { security_context: None, ..build_spec(json!({})) };
        assert_eq!(json!(check_admitted_pod(&spec, &spec))[0]["check"], "user");
    }
}
