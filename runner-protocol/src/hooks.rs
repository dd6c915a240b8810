//! The user's commands that run before a workspace's first tool call and after each run.

use serde::{Deserialize, Serialize};

use crate::{
    duration::GoDuration,
    validation::{ConfigError, ValidationError, parse_json_strictly, validate_command},
};

/// The hook server's configuration.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HooksConfig {
    /// Runs before a workspace's first tool call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Hook>,
    /// Runs at the end of each run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_run: Option<Hook>,
}

impl HooksConfig {
    /// The hook server's environment variable that holds this configuration as JSON.
    pub const VARIABLE: &str = "SANDBOX_RUNNER_HOOKS";

    /// Parses and validates the value of [`Self::VARIABLE`].
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        let config: Self = parse_json_strictly(json)?;
        config.validate()?;
        Ok(config)
    }

    /// Checks that each hook names a program.
    pub fn validate(&self) -> Result<(), ValidationError> {
        for (field, hook) in [("setup", &self.setup), ("afterRun", &self.after_run)] {
            if let Some(hook) = hook {
                validate_command(&hook.command).map_err(|error| error.nested_in(field))?;
            }
        }
        Ok(())
    }
}

/// One hook's command and timeout.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Hook {
    /// The program and its arguments. They are not interpreted by a shell.
    pub command: Vec<String>,

    /// The hook is killed and counts as failed when it has run for this long.
    #[serde(default = "default_timeout")]
    pub timeout: GoDuration,
}

impl Hook {
    /// The timeout of a hook that declares none.
    pub const DEFAULT_TIMEOUT: GoDuration = GoDuration::from_secs(5 * 60);
}

fn default_timeout() -> GoDuration {
    Hook::DEFAULT_TIMEOUT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_without_a_timeout_gets_five_minutes() {
        let config = HooksConfig::parse(r#"{"afterRun": {"command": ["true"]}}"#).unwrap();
        assert_eq!(config.setup, None);
        assert_eq!(config.after_run.unwrap().timeout, GoDuration::from_secs(300));
    }

    #[test]
    fn an_error_names_the_field() {
        for (json, expected) in [
            (r#"{"afterRun": {"command": [""]}}"#, "afterRun.command: command must name a program"),
            (r#"{"setup": {"command": ["true"], "timeuot": "1s"}}"#, "unknown field `setup.timeuot`"),
        ] {
            assert_eq!(HooksConfig::parse(json).unwrap_err().to_string(), expected);
        }
    }
}
