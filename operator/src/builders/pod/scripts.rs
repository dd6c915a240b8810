//! Assembles the shell scripts that run in the user's images from the files in `scripts/`.

use k8s_openapi::api::core::v1::EnvVar;

use crate::config::Config;

const USER_VARIABLES: &str = include_str!("scripts/user-variables.sh");
const PACKAGE_DIRECTORIES: &str = include_str!("scripts/package-directories.sh");

/// The entry point of the `sandbox` container.
pub fn build_sandbox_script(user_variables: Option<&[EnvVar]>, config: &Config) -> String {
    build_start_script(include_str!("scripts/start-sandbox.sh"), user_variables, config)
}

/// The entry point of the `hooks` container.
pub fn build_hooks_script(user_variables: Option<&[EnvVar]>, config: &Config) -> String {
    build_start_script(include_str!("scripts/start-hooks.sh"), user_variables, config)
}

/// The script that each of the agent's shells sources.
pub fn build_shell_init_script(user_variables: Option<&[EnvVar]>) -> String {
    join_scripts(user_variables, &[USER_VARIABLES, PACKAGE_DIRECTORIES, include_str!("scripts/shell-init.sh")])
}

/// The entry point of the seed container.
pub fn build_seed_script(user_variables: Option<&[EnvVar]>) -> String {
    join_scripts(user_variables, &[USER_VARIABLES, PACKAGE_DIRECTORIES, include_str!("scripts/seed.sh")])
}

/// Joins with spaces the names of the `variables` that a shell can assign. Those names need no quoting.
pub fn join_variable_names(variables: Option<&[EnvVar]>) -> String {
    let is_identifier = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let names = variables.unwrap_or_default().iter().map(|variable| variable.name.as_str());
    names.filter(is_identifier).collect::<Vec<_>>().join(" ")
}

fn build_start_script(script: &str, user_variables: Option<&[EnvVar]>, config: &Config) -> String {
    match config.extra_ca_pem {
        Some(_) => join_scripts(user_variables, &[USER_VARIABLES, include_str!("scripts/trust-extra-cas.sh"), script]),
        None => join_scripts(None, &[script]),
    }
}

/// Omits comments and indentation, because the result is stored in every Pod.
fn join_scripts(user_variables: Option<&[EnvVar]>, scripts: &[&str]) -> String {
    let assignment = format!("__user_variables='{}'", join_variable_names(user_variables));
    let lines = scripts.iter().flat_map(|script| script.lines()).map(str::trim_start);
    let code_lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    [assignment.as_str()].into_iter().chain(code_lines).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests;
