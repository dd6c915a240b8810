//! The environment variables of the Pod's containers.

use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ResourceFieldSelector};
use runner_protocol::ValidationError;
use serde::Serialize;

use crate::config::ProxyConfig;

/// Linux starts no program that has a longer `NAME=value`: `MAX_ARG_STRLEN`, less the terminating NUL.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 1;

/// Builds a variable whose value reaches the container unchanged.
pub fn build_variable(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.into(), value: Some(escape_variable_references(value)), value_from: None }
}

/// Builds a variable that holds the container's CPU limit after admission, rounded up to whole CPUs.
pub fn build_cpu_limit_variable(name: &str) -> EnvVar {
    let selector = ResourceFieldSelector { resource: "limits.cpu".into(), ..Default::default() };
    let source = EnvVarSource { resource_field_ref: Some(selector), ..Default::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

/// Builds a variable that holds `value` as JSON. If it is too long, the error names `field`.
pub fn build_json_variable(name: &str, value: &impl Serialize, field: &str) -> Result<EnvVar, ValidationError> {
    let json = serde_json::to_string(value).expect("the configuration types serialize to JSON");
    let variable = build_variable(name, &json);
    validate_variable(&variable, field)?;
    Ok(variable)
}

/// Checks that a container can start with the user's `variables`. The path in an error starts with `env`.
pub fn validate_variables(variables: Option<&[EnvVar]>) -> Result<(), ValidationError> {
    let mut variables = variables.unwrap_or_default().iter().enumerate();
    variables.try_for_each(|(index, variable)| validate_variable(variable, &format!("env[{index}]")))
}

/// The errors do not quote the value, which may be a credential.
pub fn validate_variable(variable: &EnvVar, field: &str) -> Result<(), ValidationError> {
    let (name, value) = (&variable.name, variable.value.as_deref().unwrap_or_default());
    // The kubelet replaces each `$$` with `$`.
    let byte_count = name.len() + "=".len() + value.len() - value.matches("$$").count();
    let problem = if byte_count > MAX_VARIABLE_BYTES {
        format!("would take {byte_count} bytes, and Linux allows at most {MAX_VARIABLE_BYTES} for one variable")
    } else if name.contains('\0') || value.contains('\0') {
        "must not contain a NUL character".into()
    } else {
        return Ok(());
    };
    Err(ValidationError::new(field, format!("the environment variable {name:?} {problem}")))
}

/// Prevents the kubelet from expanding `$(NAME)` in a command or in a variable's value.
pub fn escape_variable_references(text: &str) -> String {
    text.replace('$', "$$")
}

pub fn build_proxy_variables(proxy: &ProxyConfig) -> Vec<EnvVar> {
    if proxy.http.is_empty() && proxy.https.is_empty() {
        return Vec::new();
    }
    let no_proxy = format!("localhost,127.0.0.1,::1,{}", proxy.no_proxy);
    [("http_proxy", &*proxy.http), ("https_proxy", &*proxy.https), ("no_proxy", no_proxy.trim_end_matches(','))]
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        // Some programs read only the lowercase name, and others only the uppercase one.
        .flat_map(|(name, value)| [build_variable(name, value), build_variable(&name.to_uppercase(), value)])
        .collect()
}

/// Appends the user's variables, and removes each of the operator's `variables` that the user also sets.
pub fn merge_user_variables(mut variables: Vec<EnvVar>, user_variables: Option<&[EnvVar]>) -> Vec<EnvVar> {
    let user_variables = user_variables.unwrap_or_default();
    variables.retain(|variable| !user_variables.iter().any(|user_variable| user_variable.name == variable.name));
    variables.extend_from_slice(user_variables);
    variables
}
