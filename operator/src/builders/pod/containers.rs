//! The containers of a session's Pod.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{Capabilities, Container, EnvVar, ExecAction, Probe, SecurityContext};
use runner_protocol::{
    Hook, HooksConfig, RunnerConfig, RunnerPaths, SHELL_INIT_VARIABLE, ToolsConfig, USER_VARIABLES_VARIABLE,
    ValidationError, paths,
};
use serde::Serialize;

use super::{
    resources::{build_hooks_resources, build_runner_resources, build_sandbox_resources, get_sandbox_limits},
    scripts::{
        build_hooks_script, build_sandbox_script, build_seed_script, build_shell_init_script, join_variable_names,
    },
    variables::{
        build_cpu_limit_variable, build_json_variable, build_proxy_variables, build_variable,
        escape_variable_references, merge_user_variables, validate_variable, validate_variables,
    },
    volumes::{
        SEED_MOUNT_DIRECTORY, build_hooks_mounts, build_runner_mounts, build_sandbox_mounts, build_seed_mounts,
        build_user_database_mounts,
    },
};
use crate::{
    config::Config,
    crd::{EnvironmentSpec, Hooks, PodTemplate},
};

pub const RUNNER_CONTAINER: &str = "runner";
pub const SANDBOX_CONTAINER: &str = "sandbox";
pub const HOOKS_CONTAINER: &str = "hooks";
pub const SEED_CONTAINER: &str = "sandbox-seed";

/// Where the start script writes the shell init script. The dot keeps `rm /tmp/*` from deleting it.
const SHELL_INIT_FILE: &str = "/tmp/.shell-init.sh";

/// The capabilities that a package manager needs when it runs as root.
const ROOT_CAPABILITIES: [&str; 7] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];

pub fn build_runner_container(
    spec: &EnvironmentSpec,
    template: &PodTemplate,
    config: &Config,
    canary: Option<SocketAddr>,
) -> Result<Container, ValidationError> {
    let base_url = build_variable("ANTHROPIC_BASE_URL", spec.base_url());
    validate_variable(&base_url, "baseUrl")?;
    let runner_config = build_runner_config(spec, template, canary)?;
    let is_mostly_roots = get_json_length(&runner_config.tools) > get_json_length(&runner_config.custom_tools);
    let largest_field = if is_mostly_roots { "tools" } else { "customTools" };
    let mut variables = vec![base_url, build_json_variable(RunnerConfig::VARIABLE, &runner_config, largest_field)?];
    variables.extend(build_proxy_variables(&config.proxy));
    if config.extra_ca_pem.is_some() {
        variables.push(build_variable(agents_api::EXTRA_CA_VARIABLE, paths::EXTRA_CA_FILE));
    }
    Ok(Container {
        image: Some(config.runner_image.clone()),
        image_pull_policy: config.image_pull_policy.clone(),
        command: Some(to_strings([paths::RUNNER_BINARY])),
        args: Some(to_strings(["run", "--supervised", "--log-format=json"])),
        env: Some(variables),
        volume_mounts: Some(build_runner_mounts(RUNNER_CONTAINER, spec, config)),
        resources: Some(build_runner_resources(template)?),
        liveness_probe: Some(Probe {
            exec: Some(ExecAction { command: Some(to_strings([paths::RUNNER_BINARY, "alive", paths::LIVENESS_FILE])) }),
            initial_delay_seconds: Some(15),
            period_seconds: Some(15),
            timeout_seconds: Some(10),
            failure_threshold: Some(2),
            termination_grace_period_seconds: Some(5),
            ..Default::default()
        }),
        ..build_base_container(RUNNER_CONTAINER)
    })
}

fn build_runner_config(
    spec: &EnvironmentSpec,
    template: &PodTemplate,
    canary: Option<SocketAddr>,
) -> Result<RunnerConfig, ValidationError> {
    let hooks_socket = spec.hooks.is_some().then(|| paths::HOOKS_SOCKET.into());
    let mut tools = ToolsConfig::from(spec.tools.clone().unwrap_or_default());
    // In a Pod the container is the boundary, so the file tools reach whatever bash can reach.
    tools.allowed_roots.push("/".into());
    let runner_config = RunnerConfig {
        paths: RunnerPaths { hooks_socket, ..RunnerPaths::default() },
        max_idle: Some(spec.max_idle().into()),
        max_wait: spec.max_wait,
        start_deadline: Some(spec.start_deadline().into()),
        network_canary: canary,
        memory: spec.memory.clone().unwrap_or_default(),
        tools,
        custom_tools: spec.custom_tools.clone().unwrap_or_default().into(),
        limits: get_sandbox_limits(template, &spec.workspace)?,
    };
    runner_config.validate()?;
    Ok(runner_config)
}

pub fn build_sandbox_container(
    spec: &EnvironmentSpec,
    template: &PodTemplate,
    config: &Config,
) -> Result<Container, ValidationError> {
    let user_variables = template.env.as_deref();
    let shell_init = build_variable("__sandbox_shell_init", &build_shell_init_script(user_variables));
    validate_variable(&shell_init, "podTemplate.env")?;
    let mut variables = vec![
        build_home_variable(),
        build_variable("USER", if template.runs_as_root() { "root" } else { "agent" }),
        // The kubelet creates /workspace as root, and Git rejects a repository that another user owns.
        build_variable("GIT_CONFIG_COUNT", "1"),
        build_variable("GIT_CONFIG_KEY_0", "safe.directory"),
        build_variable("GIT_CONFIG_VALUE_0", "*"),
        build_variable(SHELL_INIT_VARIABLE, SHELL_INIT_FILE),
        build_variable(USER_VARIABLES_VARIABLE, &join_variable_names(user_variables)),
        build_cpu_limit_variable("__sandbox_cpu_limit"),
        shell_init,
    ];
    variables.extend(build_proxy_variables(&config.proxy));
    let mut mounts = build_sandbox_mounts(SANDBOX_CONTAINER, template, config);
    if needs_seed_container(spec, template, config) && !template.runs_as_root() {
        mounts.extend(build_user_database_mounts(template));
    }
    let mut container = Container {
        command: Some(build_bash_command(&build_sandbox_script(user_variables, config))),
        working_dir: Some(paths::WORKSPACE_DIRECTORY.into()),
        env: Some(merge_user_variables(variables, user_variables)),
        env_from: template.env_from.clone(),
        volume_mounts: Some(mounts),
        resources: Some(build_sandbox_resources(template, &spec.workspace)?),
        ..build_user_image_container(SANDBOX_CONTAINER, spec.image.as_deref(), config)
    };
    if template.runs_as_root() {
        relax_for_root(&mut container);
    }
    Ok(container)
}

/// Builds the init container that prepares the session volume for the sandbox's image, if that image needs one.
pub fn build_seed_container(
    spec: &EnvironmentSpec,
    template: &PodTemplate,
    config: &Config,
) -> Result<Option<Container>, ValidationError> {
    if !needs_seed_container(spec, template, config) {
        return Ok(None);
    }
    // The script finds the image's home directory through HOME, so it gets the sandbox's under another name.
    let user_home = template.env.iter().flatten().rfind(|variable| variable.name == "HOME").cloned();
    let sandbox_home = EnvVar { name: "__sandbox_home".into(), ..user_home.unwrap_or_else(build_home_variable) };
    let mode = if spec.workspace.copies_from_image() { "copy" } else { "skip" };
    let arguments = ["seed", SEED_MOUNT_DIRECTORY, paths::WORKSPACE_DIRECTORY, paths::HOME_DIRECTORY, mode];
    let mut container = Container {
        command: Some(build_bash_command(&build_seed_script(template.env.as_deref()))),
        args: Some(to_strings(arguments)),
        // The user may have no access to the image's own working directory.
        working_dir: Some("/".into()),
        env: Some(vec![sandbox_home]),
        volume_mounts: Some(build_seed_mounts()),
        // It runs alone, so with the sandbox's resources it adds nothing to those of the Pod.
        resources: Some(build_sandbox_resources(template, &spec.workspace)?),
        ..build_user_image_container(SEED_CONTAINER, spec.image.as_deref(), config)
    };
    if template.runs_as_root() {
        relax_for_root(&mut container);
    }
    Ok(Some(container))
}

/// This project's own sandbox image has a user with the default ID, and no file that a mount would hide.
fn needs_seed_container(spec: &EnvironmentSpec, template: &PodTemplate, config: &Config) -> bool {
    template.runs_as_platform_user()
        || !config.is_own_sandbox_image(spec.image.as_deref().unwrap_or(&config.sandbox_image))
}

fn relax_for_root(container: &mut Container) {
    let security_context = container.security_context.get_or_insert_default();
    security_context.read_only_root_filesystem = Some(false);
    security_context.capabilities.get_or_insert_default().add = Some(to_strings(ROOT_CAPABILITIES));
}

/// The path in an error is relative to `hooks`.
pub fn build_hooks_container(hooks: &Hooks, config: &Config) -> Result<Container, ValidationError> {
    let hooks_config = HooksConfig {
        setup: hooks.setup.as_ref().map(Hook::from),
        after_run: hooks.after_run.as_ref().map(Hook::from),
    };
    hooks_config.validate()?;
    validate_variables(hooks.env.as_deref())?;
    if let Some(index) = hooks.env.iter().flatten().position(|variable| variable.name == HooksConfig::VARIABLE) {
        let message = format!("{} is the operator's, and holds the hooks' commands", HooksConfig::VARIABLE);
        return Err(ValidationError::new(format!("env[{index}].name"), message));
    }
    let is_mostly_setup = get_json_length(&hooks_config.setup) > get_json_length(&hooks_config.after_run);
    let largest_field = if is_mostly_setup { "setup.command" } else { "afterRun.command" };
    // Programs load settings and code from the home directory and the working directory, so both are /tmp, which the
    // agent cannot write to.
    let mut variables =
        vec![build_variable("HOME", "/tmp"), build_json_variable(HooksConfig::VARIABLE, &hooks_config, largest_field)?];
    variables.extend(build_proxy_variables(&config.proxy));
    let script = escape_variable_references(&build_hooks_script(hooks.env.as_deref(), config));
    Ok(Container {
        command: Some(to_strings(["/bin/sh", "-c", &script])),
        working_dir: Some("/tmp".into()),
        env: Some(merge_user_variables(variables, hooks.env.as_deref())),
        env_from: hooks.env_from.clone(),
        volume_mounts: Some(build_hooks_mounts(HOOKS_CONTAINER, hooks, config)),
        resources: Some(build_hooks_resources(hooks)?),
        ..build_user_image_container(HOOKS_CONTAINER, hooks.image.as_deref(), config)
    })
}

/// Turns one of `podTemplate.sidecars` into a native sidecar: an init container that keeps running. It starts before
/// the tools, and does not prevent the Pod from completing.
pub fn build_sidecar(mut container: Container) -> Container {
    container.restart_policy = Some("Always".into());
    let security_context = container.security_context.get_or_insert_default();
    security_context.allow_privilege_escalation.get_or_insert(false);
    security_context.capabilities.get_or_insert_with(drop_all_capabilities);
    container
}

/// The settings that the operator's containers have in common.
fn build_base_container(name: &str) -> Container {
    Container {
        name: name.into(),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(drop_all_capabilities()),
            ..Default::default()
        }),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Default::default()
    }
}

/// The operator's `imagePullPolicy` applies only to its own default image, and not to a user's `image`.
fn build_user_image_container(name: &str, image: Option<&str>, config: &Config) -> Container {
    Container {
        image: Some(image.unwrap_or(&config.sandbox_image).into()),
        image_pull_policy: config.image_pull_policy.clone().filter(|_| image.is_none()),
        ..build_base_container(name)
    }
}

fn build_bash_command(script: &str) -> Vec<String> {
    to_strings(["/bin/bash", "--noprofile", "--norc", "-c", &escape_variable_references(script)])
}

fn build_home_variable() -> EnvVar {
    build_variable("HOME", paths::HOME_DIRECTORY)
}

fn get_json_length(value: &impl Serialize) -> usize {
    serde_json::json!(value).to_string().len()
}

fn drop_all_capabilities() -> Capabilities {
    Capabilities { drop: Some(to_strings(["ALL"])), add: None }
}

fn to_strings<const N: usize>(items: [&str; N]) -> Vec<String> {
    items.map(String::from).into()
}
