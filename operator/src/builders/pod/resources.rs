//! The default resource requests and limits of the Pod's containers.

use k8s_openapi::{api::core::v1::ResourceRequirements, apimachinery::pkg::api::resource::Quantity};
use runner_protocol::{ResourceLimits, ValidationError};

use crate::{
    crd::{Hooks, PodTemplate, Workspace},
    quantity::{Amount, parse_quantity},
};

const SANDBOX_STORAGE_LIMIT: &str = "4Gi";

struct ResourceDefault<'a> {
    name: &'a str,
    request: &'a str,
    limit: &'a str,
}

pub fn build_runner_resources(template: &PodTemplate) -> Result<ResourceRequirements, ValidationError> {
    let defaults = [
        ResourceDefault { name: "cpu", request: "10m", limit: "1" },
        ResourceDefault { name: "memory", request: "32Mi", limit: "256Mi" },
        ResourceDefault { name: "ephemeral-storage", request: "32Mi", limit: "1Gi" },
    ];
    apply_defaults(template.runner_resources.clone(), defaults)
        .map_err(|error| error.nested_in("podTemplate.runnerResources"))
}

pub fn build_sandbox_resources(
    template: &PodTemplate,
    workspace: &Workspace,
) -> Result<ResourceRequirements, ValidationError> {
    let storage_limit = get_sandbox_storage_limit(workspace)?;
    let defaults = [
        ResourceDefault { name: "cpu", request: "100m", limit: "2" },
        ResourceDefault { name: "memory", request: "256Mi", limit: "2Gi" },
        ResourceDefault { name: "ephemeral-storage", request: "256Mi", limit: &storage_limit },
    ];
    apply_defaults(template.resources.clone(), defaults).map_err(|error| error.nested_in("podTemplate.resources"))
}

/// Returns the limits that the agent can reach.
pub fn get_sandbox_limits(template: &PodTemplate, workspace: &Workspace) -> Result<ResourceLimits, ValidationError> {
    let limits = build_sandbox_resources(template, workspace)?.limits.unwrap_or_default();
    let get_limit = |name: &str| parse_field(&limits[name], &format!("podTemplate.resources.limits.{name}"));
    let workspace_size = parse_field(&workspace.size(), "workspace.size")?;
    let ephemeral_workspace_size = if workspace.is_persistent() { Amount::ZERO } else { workspace_size };
    // For Kubernetes, a limit of zero is no limit.
    let to_bytes = |amount: Amount| Some(amount.ceil_units()).filter(|&byte_count| byte_count > 0);
    Ok(ResourceLimits {
        memory_bytes: to_bytes(get_limit("memory")?),
        tmp_bytes: to_bytes(get_limit("ephemeral-storage")? - ephemeral_workspace_size),
        workspace_bytes: to_bytes(workspace_size),
    })
}

pub fn build_hooks_resources(hooks: &Hooks) -> Result<ResourceRequirements, ValidationError> {
    let defaults = [
        ResourceDefault { name: "cpu", request: "10m", limit: "1" },
        ResourceDefault { name: "memory", request: "32Mi", limit: "512Mi" },
        ResourceDefault { name: "ephemeral-storage", request: "32Mi", limit: "1Gi" },
    ];
    apply_defaults(hooks.resources.clone(), defaults).map_err(|error| error.nested_in("resources"))
}

/// An ephemeral workspace is an `emptyDir` volume, so it counts against the limit on ephemeral storage.
fn get_sandbox_storage_limit(workspace: &Workspace) -> Result<String, ValidationError> {
    let size = parse_field(&workspace.size(), "workspace.size")?;
    if size <= parse_default("1Mi") {
        return Err(ValidationError::new("workspace.size", "size must be more than 1Mi, with a unit, such as 10Gi"));
    }
    if workspace.is_persistent() {
        return Ok(SANDBOX_STORAGE_LIMIT.into());
    }
    Ok((size + parse_default(SANDBOX_STORAGE_LIMIT)).ceil_units().to_string())
}

/// Fills in the requests and limits that the user omitted, such that no default makes a request exceed its limit.
fn apply_defaults(
    resources: Option<ResourceRequirements>,
    defaults: [ResourceDefault; 3],
) -> Result<ResourceRequirements, ValidationError> {
    let mut resources = resources.unwrap_or_default();
    let (requests, limits) = (resources.requests.get_or_insert_default(), resources.limits.get_or_insert_default());
    for ResourceDefault { name, request: default_request, limit: default_limit } in defaults {
        let request = match (requests.get(name), limits.get(name)) {
            (Some(request), _) => request.clone(),
            (None, Some(limit)) if parse_field(limit, &format!("limits.{name}"))? < parse_default(default_request) => {
                limit.clone()
            }
            (None, _) => Quantity(default_request.into()),
        };
        let limit = match limits.get(name) {
            Some(limit) => limit.clone(),
            None if parse_field(&request, &format!("requests.{name}"))? >= parse_default(default_limit) => {
                request.clone()
            }
            None => Quantity(default_limit.into()),
        };
        requests.insert(name.into(), request);
        limits.insert(name.into(), limit);
    }
    Ok(resources)
}

fn parse_field(quantity: &Quantity, field: &str) -> Result<Amount, ValidationError> {
    parse_quantity(quantity).map_err(|error| ValidationError::new(field, error.to_string()))
}

fn parse_default(text: &str) -> Amount {
    parse_quantity(&Quantity(text.into())).expect("the defaults in this file are valid quantities")
}
