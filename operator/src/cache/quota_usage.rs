//! How much of a ResourceQuota a Pod and its Secret use.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{PodAffinityTerm, PodSpec, ResourceRequirements, ScopedResourceSelectorRequirement},
    apimachinery::pkg::api::resource::Quantity,
};

use super::views::QuotaView;
use crate::quantity::{Amount, parse_quantity};

/// By quota resource name, such as `requests.cpu`.
type Amounts = BTreeMap<String, Amount>;

/// A Pod's resource totals, and the properties that quota scopes select on.
#[derive(Clone, Debug, Default)]
pub struct PodQuotaUsage {
    amounts: Amounts,
    priority_class: Option<String>,
    has_active_deadline: bool,
    has_cross_namespace_affinity: bool,
}

impl PodQuotaUsage {
    /// `pod` should be the spec after admission, which includes LimitRange defaults, injected containers and overhead.
    pub fn from_spec(pod: &PodSpec) -> Self {
        // Sidecars keep running, so they add up. Other init containers run one at a time, so only the peak counts.
        let (mut running, mut peak) = (Amounts::new(), Amounts::new());
        for container in pod.init_containers.iter().flatten() {
            let mut with_container = running.clone();
            add_resources(&mut with_container, container.resources.as_ref());
            raise_peak(&mut peak, &with_container);
            if container.restart_policy.as_deref() == Some("Always") {
                running = with_container;
            }
        }
        for container in &pod.containers {
            add_resources(&mut running, container.resources.as_ref());
        }
        raise_peak(&mut peak, &running);
        for (resource, overhead) in parse_amounts(pod.overhead.as_ref()) {
            *peak.entry(format!("requests.{resource}")).or_default() += overhead;
            peak.entry(format!("limits.{resource}")).and_modify(|limit| *limit += overhead);
        }
        Self {
            amounts: peak,
            priority_class: pod.priority_class_name.clone(),
            has_active_deadline: pod.active_deadline_seconds.is_some(),
            has_cross_namespace_affinity: list_affinity_terms(pod)
                .any(|term| term.namespaces.is_some() || term.namespace_selector.is_some()),
        }
    }

    /// Returns how much of `resource` the Pod uses in `quota`.
    pub fn get_amount(&self, quota: &QuotaView, resource: &str) -> Amount {
        if !quota.scopes.iter().all(|scope| self.matches_scope(scope)) {
            return Amount::ZERO;
        }
        match resource {
            "pods" | "count/pods" | "secrets" | "count/secrets" => Amount::from_units(1),
            _ => {
                let amount = self.amounts.get(resource).or_else(|| self.amounts.get(&format!("requests.{resource}")));
                amount.copied().unwrap_or_default()
            }
        }
    }

    fn matches_scope(&self, scope: &ScopedResourceSelectorRequirement) -> bool {
        let is_class_listed =
            self.priority_class.as_ref().is_some_and(|class| scope.values.iter().flatten().any(|value| value == class));
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("PriorityClass", "In") => is_class_listed,
            ("PriorityClass", "NotIn") => !is_class_listed,
            ("PriorityClass", "Exists") => self.priority_class.is_some(),
            ("PriorityClass", _) => self.priority_class.is_none(),
            ("Terminating", _) => self.has_active_deadline,
            ("NotTerminating", _) => !self.has_active_deadline,
            ("CrossNamespacePodAffinity", _) => self.has_cross_namespace_affinity,
            // The operator's containers always have requests, so the Pod is never BestEffort.
            (name, _) => name == "NotBestEffort",
        }
    }
}

fn list_affinity_terms(pod: &PodSpec) -> impl Iterator<Item = &PodAffinityTerm> {
    let affinity = pod.affinity.iter().flat_map(|affinity| &affinity.pod_affinity).map(|rules| {
        (
            &rules.required_during_scheduling_ignored_during_execution,
            &rules.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let anti_affinity = pod.affinity.iter().flat_map(|affinity| &affinity.pod_anti_affinity).map(|rules| {
        (
            &rules.required_during_scheduling_ignored_during_execution,
            &rules.preferred_during_scheduling_ignored_during_execution,
        )
    });
    affinity.chain(anti_affinity).flat_map(|(required, preferred)| {
        required.iter().flatten().chain(preferred.iter().flatten().map(|weighted| &weighted.pod_affinity_term))
    })
}

/// Skips a quantity that is too large to represent. Admission then rejects the Pod if a quota covers it.
fn parse_amounts(quantities: Option<&BTreeMap<String, Quantity>>) -> impl Iterator<Item = (&String, Amount)> {
    quantities.into_iter().flatten().filter_map(|(resource, quantity)| Some((resource, parse_quantity(quantity).ok()?)))
}

fn add_resources(total: &mut Amounts, resources: Option<&ResourceRequirements>) {
    let Some(resources) = resources else { return };
    for (prefix, quantities) in [("requests", &resources.requests), ("limits", &resources.limits)] {
        for (resource, amount) in parse_amounts(quantities.as_ref()) {
            *total.entry(format!("{prefix}.{resource}")).or_default() += amount;
        }
    }
}

fn raise_peak(peak: &mut Amounts, amounts: &Amounts) {
    for (resource, amount) in amounts {
        let highest = peak.entry(resource.clone()).or_default();
        *highest = (*highest).max(*amount);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn parse_amount(text: &str) -> Amount {
        parse_quantity(&Quantity(text.into())).unwrap()
    }

    #[test]
    fn sidecars_add_up_and_init_containers_count_only_at_their_peak() {
        let request_cpu = |amount| json!({"requests": {"cpu": amount}, "limits": {"memory": "1Mi"}});
        let pod = from_value(json!({
            "initContainers": [
                {"name": "sidecar", "restartPolicy": "Always", "resources": request_cpu("1")},
                {"name": "setup", "resources": request_cpu("8")},
            ],
            "containers": [{"name": "a", "resources": request_cpu("2")}, {"name": "b", "resources": request_cpu("3")}],
            "overhead": {"cpu": "500m"},
        }));
        let (usage, quota) = (PodQuotaUsage::from_spec(&pod.unwrap()), QuotaView::default());
        assert_eq!(usage.get_amount(&quota, "cpu"), parse_amount("9.5"));
        assert_eq!(usage.get_amount(&quota, "limits.memory"), parse_amount("3Mi"));
        assert_eq!(usage.get_amount(&quota, "limits.cpu"), parse_amount("0"));
        assert_eq!(usage.get_amount(&quota, "requests.storage"), parse_amount("0"));
    }

    #[test]
    fn a_quota_counts_only_pods_in_its_scope() {
        let term = json!({"topologyKey": "zone", "namespaces": ["other"]});
        let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        let pod = from_value(json!({"containers": [], "priorityClassName": "low", "affinity": affinity}));
        let usage = PodQuotaUsage::from_spec(&pod.unwrap());
        for (scope, expected) in [
            (json!({"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}), "1"),
            (json!({"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}), "0"),
            (json!({"scopeName": "BestEffort", "operator": "Exists"}), "0"),
            (json!({"scopeName": "NotTerminating", "operator": "Exists"}), "1"),
            (json!({"scopeName": "CrossNamespacePodAffinity", "operator": "Exists"}), "1"),
        ] {
            let quota = QuotaView { scopes: vec![from_value(scope.clone()).unwrap()], ..Default::default() };
            assert_eq!(usage.get_amount(&quota, "pods"), parse_amount(expected), "{scope}");
        }
    }
}
