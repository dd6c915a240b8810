//! The file through which a supervisor hands a work item to a runner.

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

/// One claimed work item, as a supervisor hands it to a runner.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    /// The environment whose queue holds the work item.
    pub environment_id: String,
    /// The work item's ID.
    pub work_id: String,
    /// The session to serve.
    pub session_id: String,
    /// The work item's `secret`, as the poll returned it.
    #[serde(serialize_with = "serialize_secret")]
    pub secret: SecretString,
    /// Headers for every API request, in the format of `ANTHROPIC_CUSTOM_HEADERS`. They replace the runner's own.
    #[serde(default, serialize_with = "serialize_optional_secret", skip_serializing_if = "Option::is_none")]
    pub custom_headers: Option<SecretString>,
    /// The number of this run within the session, counted from 1.
    #[serde(default)]
    pub run: u32,
    /// An earlier runner did not exit cleanly, so tool calls that are already open must not be executed.
    #[serde(default)]
    pub open_calls_may_have_started: bool,
    /// The supervisor needs the capacity: exit as soon as the turn ends, without waiting for the idle timeout.
    #[serde(default)]
    pub release_when_idle: bool,
    /// A message for the agent, which the runner appends to the first tool result.
    #[serde(default)]
    pub notice: Option<String>,
}

fn serialize_secret<S: Serializer>(secret: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(secret.expose_secret())
}

fn serialize_optional_secret<S: Serializer>(secret: &Option<SecretString>, serializer: S) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(ExposeSecret::expose_secret).serialize(serializer)
}
