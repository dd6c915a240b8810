//! The checks that need a real Pod. It runs `probe.sh` in the sandbox container, with a volume like a session's and
//! under the environment's NetworkPolicy.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{EphemeralVolumeSource, PersistentVolumeClaimTemplate, Pod};
use kube::api::ObjectMeta;
use reqwest::Url;
use runner_protocol::CANARY_PORT;

use super::{
    finding::Finding,
    network_policy_check::{NETWORK_POLICY_CHECK, check_network_policy, get_check_timeout, get_service_ip},
};
use crate::{
    builders::{Owner, SANDBOX_CONTAINER, Template, escape_variable_references},
    cli::{
        connection::{Connection, Release},
        helper_pod::{build_helper_pod, run_pod_to_completion},
    },
    crd::{EnvironmentSpec, Reason, StatusReason, label},
};

const IMAGE_CHECK: &str = "image";
const EGRESS_CHECK: &str = "egress";
const POD_NAME_PREFIX: &str = "sandbox-doctor-";

pub struct ProbePod<'a> {
    pub connection: &'a Connection,
    pub release: &'a Release,
    pub spec: &'a EnvironmentSpec,
    /// The operator serves the network canary, so without it no NetworkPolicy can be verified.
    pub is_operator_running: bool,
}

/// The findings of these checks when `cause` prevents them.
pub fn skip_probe_checks(cause: &str) -> [Finding; 3] {
    [IMAGE_CHECK, EGRESS_CHECK, NETWORK_POLICY_CHECK]
        .map(|check| Finding::unknown(check, format!("not checked, because {cause}")))
}

impl ProbePod<'_> {
    pub async fn run_checks(&self, template: &Template, owner: Owner<'_>, timeout: Duration) -> Result<[Finding; 3]> {
        let pod = self.build_pod(template, owner, timeout).await?;
        let log = match run_pod_to_completion(self.connection, &pod, timeout).await? {
            Ok(log) => log,
            Err(StatusReason { reason, message }) => {
                let [_, egress, network_policy] = skip_probe_checks("the probe Pod did not run");
                return Ok([Finding::failed(IMAGE_CHECK, message, suggest_fix(&reason)), egress, network_policy]);
            }
        };
        // The script prints lines of the form `key=value`.
        let find_value = |key: &str| log.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        let bash_version = find_value("bash").unwrap_or_default();
        let network_policy_finding = if self.is_operator_running {
            let enforcement = self.spec.network.enforcement;
            check_network_policy(self.connection, self.release, enforcement, template, owner, timeout).await?
        } else {
            Finding::unknown(NETWORK_POLICY_CHECK, "this check needs a running operator")
        };
        Ok([
            Finding::ok(IMAGE_CHECK, format!("a Pod starts, and runs bash {bash_version}")),
            self.check_egress(find_value("api"), find_value("unreachable_name_server")),
            network_policy_finding,
        ])
    }

    async fn build_pod(&self, template: &Template, owner: Owner<'_>, timeout: Duration) -> Result<Pod> {
        let script = escape_variable_references(include_str!("probe.sh"));
        let mut command = ["/bin/bash", "--noprofile", "--norc", "-c", &script, "probe"].map(String::from).to_vec();
        command.push(get_check_timeout(self.spec.network.enforcement).as_secs().to_string());
        command.push(format!("{}/{CANARY_PORT}", get_service_ip(self.connection, self.release).await?));
        command.extend(self.get_api_addresses());
        let session_pod = template.build_pod_named(owner, POD_NAME_PREFIX);
        let mut pod = build_helper_pod(session_pod, SANDBOX_CONTAINER, timeout * 2, |container| {
            container.command = Some(command)
        });

        // The workspace becomes a generic ephemeral volume, whose PVC Kubernetes deletes together with the Pod.
        let pvc = template.build_pvc(owner, POD_NAME_PREFIX);
        let mut labels = pvc.metadata.labels.unwrap_or_default();
        labels.retain(|key, _| ![label::ENVIRONMENT_ID, label::ROLE].contains(&key.as_str()));
        let pvc_template = PersistentVolumeClaimTemplate {
            metadata: Some(ObjectMeta { labels: Some(labels), ..Default::default() }),
            spec: pvc.spec.unwrap_or_default(),
        };
        for volume in pod.spec.iter_mut().flat_map(|spec| spec.volumes.iter_mut().flatten()) {
            if volume.persistent_volume_claim.take_if(|source| source.claim_name == POD_NAME_PREFIX).is_some() {
                volume.ephemeral = Some(EphemeralVolumeSource { volume_claim_template: Some(pvc_template.clone()) });
            }
        }
        Ok(pod)
    }

    /// Returns `HOST/PORT` of the proxy, if there is one, and of the API. The list is empty if the base URL is not
    /// allowed.
    fn get_api_addresses(&self) -> Vec<String> {
        let (config, base_url) = (&self.release.config, self.spec.base_url());
        if !config.allows_base_url(base_url) {
            return Vec::new();
        }
        let proxy_url = if base_url.starts_with("https:") { &config.proxy.https } else { &config.proxy.http };
        let to_address = |url: &str| {
            let url = Url::parse(url).ok()?;
            Some(format!("{}/{}", url.host_str()?.trim_matches(['[', ']']), url.port_or_known_default()?))
        };
        [proxy_url, base_url].into_iter().filter_map(to_address).collect()
    }

    fn check_egress(&self, reached_address: Option<&str>, unreachable_name_server: Option<&str>) -> Finding {
        let tried_addresses = self.get_api_addresses().join(" or ").replace('/', ":");
        match (reached_address, unreachable_name_server) {
            (Some(address), _) => Finding::ok(EGRESS_CHECK, format!("a Pod reaches {}", address.replace('/', ":"))),
            _ if tried_addresses.is_empty() => Finding::unknown(EGRESS_CHECK, "the base URL is not allowed"),
            (None, Some(name_server)) => {
                let fix = "list the cluster's DNS Pods under spec.network.dnsPeers; for gVisor on GKE with NodeLocal \
                           DNSCache, set spec.podTemplate.dnsPolicy and dnsConfig as in docs/platforms.md";
                Finding::failed(EGRESS_CHECK, format!("a Pod cannot reach its name server {name_server}"), fix)
            }
            (None, None) => {
                let fix = "list the API or the proxy under spec.network.allow, and check the cluster's firewall";
                Finding::failed(EGRESS_CHECK, format!("a Pod cannot reach {tried_addresses}"), fix)
            }
        }
    }
}

/// Suggests a fix for a probe Pod that did not succeed.
fn suggest_fix(reason: &Reason) -> &'static str {
    match reason {
        Reason::ImagePullFailed => "correct spec.image, or add a pull Secret to spec.podTemplate.imagePullSecrets",
        Reason::Unschedulable => {
            "check the scheduling rules and resources in spec.podTemplate, and the StorageClass's provisioner"
        }
        Reason::PodNotStarting => {
            "`kubectl events` shows what the Pod waited for; a large image needs a longer --timeout"
        }
        _ => {
            "use an image with /bin/bash for the nodes' architecture, and create the objects that spec.podTemplate \
             refers to"
        }
    }
}
