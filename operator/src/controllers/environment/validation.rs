//! Executes [`PlannedAction::Validate`](super::planner::PlannedAction::Validate): everything that must succeed before
//! an environment's first Pod.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::{net::TcpStream, time::timeout};

use super::state::{Admission, ValidatedProfile, Validation, ValidationInputs};
use crate::{
    builders::{self, Dependency, DependencyKind, Owner, Template},
    cache::{CacheKey, PodQuotaUsage},
    context::Context,
    crd::{DEFAULT_PROFILE, Enforcement, Reason, SelfHostedEnvironment, StatusReason},
    error::{ErrorKind, Request, Verb},
    preflight,
};

const CANARY_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A validation starts without a permit after this time, so that one tenant's slow admission cannot block the others.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn validate(
    operator: &Context,
    key: &CacheKey,
    resource: &SelfHostedEnvironment,
    mut inputs: ValidationInputs,
) -> Validation {
    let _permit = timeout(PERMIT_TIMEOUT, operator.validation_permits.acquire()).await;
    let validator = Validator { operator, key, resource };
    let templates = match validator.prepare_templates(&mut inputs).await {
        Ok(templates) => templates,
        Err(problem) => return Validation { inputs, problem: Some(problem), profiles: BTreeMap::new() },
    };
    let dry_runs = templates.iter().map(async |(name, template)| (name.clone(), validator.dry_run_pod(template).await));
    let (profiles, storage_problem, secret_problem) = tokio::join!(
        join_all(dry_runs),
        validator.find_storage_problem(&templates[DEFAULT_PROFILE]),
        // A profile cannot add a reference to a Secret.
        validator.find_missing_secret(&templates[DEFAULT_PROFILE]),
    );
    Validation { inputs, problem: storage_problem.or(secret_problem), profiles: profiles.into_iter().collect() }
}

struct Validator<'a> {
    operator: &'a Context,
    key: &'a CacheKey,
    resource: &'a SelfHostedEnvironment,
}

impl Validator<'_> {
    /// Returns each profile's template, once it is safe to create Pods from it.
    async fn prepare_templates(
        &self,
        inputs: &mut ValidationInputs,
    ) -> Result<BTreeMap<String, Arc<Template>>, StatusReason> {
        if let Some(conflict) = &inputs.conflict {
            return Err(conflict.clone());
        }
        self.apply_network_policy(inputs).await?;
        let (spec, config) = (&self.resource.spec, &self.operator.config);
        let canary = match spec.network.enforcement {
            Enforcement::Required => Some(connect_to_canary(&config.network_canary).await?),
            Enforcement::Unchecked => None,
        };
        let profile_specs = spec.profiles.iter().map(|profile| (profile.name.clone(), spec.with_profile(profile)));
        (profile_specs.chain([(DEFAULT_PROFILE.into(), spec.clone())]))
            .map(|(name, spec)| match Template::new(&spec, config, canary) {
                Ok(template) => Ok((name, Arc::new(template))),
                Err(error) => Err(StatusReason::new(Reason::InvalidSpec, error.to_string())),
            })
            .collect()
    }

    async fn apply_network_policy(&self, inputs: &mut ValidationInputs) -> Result<(), StatusReason> {
        let (config, policies) = (&self.operator.config, &self.operator.caches.network_policies);
        let desired = builders::build_network_policy(&self.resource.spec, config, &read_name_servers());
        if inputs.network_policy != desired.spec {
            let stored = policies.upsert(self.key, &desired).await;
            let stored = stored.map_err(|error| StatusReason::new(Reason::NetworkPolicyFailed, error.to_string()))?;
            // Use the response and not the cache: a change by someone else since the write must trigger a new validation.
            inputs.network_policy = stored.spec;
        }
        Ok(())
    }

    /// Finds out whether a Pod would be admitted, and how much quota it would use.
    async fn dry_run_pod(&self, template: &Arc<Template>) -> ValidatedProfile {
        let pods = &self.operator.caches.pods;
        let pod =
            template.build_trial_pod(Owner::Environment(self.resource), &builders::generate_warm_name(&self.key.id));
        let (spec, mut admission) = match pods.dry_run(self.key, &pod).await {
            Ok(admitted) => (admitted.spec, Admission::Admitted),
            Err(error) => {
                let detail = error.detail();
                let admission = match error.kind() {
                    ErrorKind::QuotaExceeded => Admission::OverQuota(StatusReason::new(Reason::QuotaExceeded, detail)),
                    ErrorKind::Denied => Admission::Failed(StatusReason::new(Reason::PodRefused, detail)),
                    _ => Admission::Failed(StatusReason::new(Reason::KubernetesError, detail)),
                };
                (pod.spec, admission)
            }
        };
        let mut quota_usage = Arc::new(PodQuotaUsage::from_spec(&spec.unwrap_or_default()));
        // An existing Pod of this template shows both that it is admitted and how much quota it uses.
        if let Admission::OverQuota(_) = admission
            && let Some(existing) = pods.snapshot(self.key).iter().find(|pod| pod.template_hash == template.hash)
        {
            (admission, quota_usage) = (Admission::Admitted, existing.quota_usage.clone());
        }
        ValidatedProfile { template: template.clone(), quota_usage, admission }
    }

    /// Reads only metadata. A missing entry or ConfigMap shows when the kubelet fails to start a Pod.
    async fn find_missing_secret(&self, template: &Template) -> Option<StatusReason> {
        let namespace = &self.key.namespace;
        let secrets = Api::<Secret>::namespaced(self.operator.kube.clone(), namespace);
        let dependencies = template.list_dependencies().into_iter();
        let required = dependencies.filter(|secret| secret.kind == DependencyKind::Secret && !secret.is_optional);
        let checks = required.map(async |Dependency { name, consumer, .. }| {
            match Request::new::<Secret>(Verb::Get, namespace, &name).send(secrets.get_metadata_opt(&name)).await {
                Ok(Some(_)) => None,
                Ok(None) => {
                    let message = format!("{consumer} needs Secret {name}, which does not exist in this namespace");
                    Some(StatusReason::new(Reason::PodSecretMissing, message))
                }
                Err(error) => Some(StatusReason::new(Reason::KubernetesError, error.to_string())),
            }
        });
        join_all(checks).await.into_iter().flatten().next()
    }

    async fn find_storage_problem(&self, template: &Template) -> Option<StatusReason> {
        if !template.is_persistent() {
            return None;
        }
        let pvc = template.build_pvc(Owner::Environment(self.resource), &builders::generate_warm_name(&self.key.id));
        let problem = preflight::check_storage_class(&self.operator.kube, &self.key.namespace, &pvc).await.err();
        // A full storage quota must not block returning sessions, which need no new PVC.
        problem.filter(|problem| problem.reason != Reason::QuotaExceeded)
    }
}

/// Returns the IP address and port of the canary's control port. If nothing could connect to it, no Pod could serve.
async fn connect_to_canary(address: &str) -> Result<SocketAddr, StatusReason> {
    let connection = timeout(CANARY_CONNECT_TIMEOUT, TcpStream::connect(address))
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    connection.and_then(|stream| stream.peer_addr()).map_err(|error| {
        let message = format!(
            "the operator cannot reach its own canary at {address:?} ({error}), so no Pod can prove that its NetworkPolicy \
             is enforced; let the operator reach it, or opt out with spec.network.enforcement: Unchecked"
        );
        StatusReason::new(Reason::CanaryUnreachable, message)
    })
}

/// Reads the operator's own name servers. The kubelet gives session Pods the same ones.
fn read_name_servers() -> Vec<IpAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    text.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok()).collect()
}
