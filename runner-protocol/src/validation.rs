//! The errors and checks that all configuration types share.

use schemars::Schema;
use serde::{Deserialize, Deserializer};
use serde_json::json;

const NO_PROGRAM_MESSAGE: &str = "command must name a program";

/// A field has the right type but a value that the runner cannot use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct ValidationError {
    /// The field's path in the serialized document, such as `customTools.tools[0].timeout`.
    pub field: String,
    /// The rule that the value breaks.
    pub message: String,
}

impl ValidationError {
    /// Creates an error for the field at the path `field`.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }

    /// Prefixes the field's path with the path of the object that contains it.
    #[must_use]
    pub fn nested_in(self, parent: &str) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

/// Why a configuration document was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// The text has a syntax error, a missing field, or a value of the wrong type.
    #[error("{0}")]
    Malformed(String),
    /// The document has an unknown field at this path.
    #[error("unknown field `{0}`")]
    UnknownField(String),
    /// A value is not allowed.
    #[error(transparent)]
    Invalid(#[from] ValidationError),
}

/// Deserializes a document and rejects unknown fields, which are most often typing errors.
///
/// The types do not use `deny_unknown_fields`, because the operator also reads them from custom resources, and those
/// can have the fields of a newer CRD during an upgrade.
pub(crate) fn deserialize_strictly<'de, T: Deserialize<'de>>(
    deserializer: impl Deserializer<'de>,
) -> Result<T, ConfigError> {
    let mut unknown_field = None;
    let result = serde_ignored::deserialize(deserializer, |path| {
        // `serde_ignored` writes a `?` segment for each `Option` on the path.
        unknown_field.get_or_insert_with(|| path.to_string().replace("?.", ""));
    });
    match unknown_field {
        Some(path) => Err(ConfigError::UnknownField(path)),
        None => result.map_err(|error| ConfigError::Malformed(error.to_string())),
    }
}

/// Parses JSON text with [`deserialize_strictly`].
pub(crate) fn parse_json_strictly<'de, T: Deserialize<'de>>(json: &'de str) -> Result<T, ConfigError> {
    let mut deserializer = serde_json::Deserializer::from_str(json);
    // Unlike the errors of `serde_yaml`, those of `serde_json` do not name the field.
    let mut track = serde_path_to_error::Track::new();
    let result = deserialize_strictly(serde_path_to_error::Deserializer::new(&mut deserializer, &mut track));
    let path = track.path();
    let value = result.map_err(|error| match error {
        ConfigError::Malformed(message) if path.iter().next().is_some() => {
            ConfigError::Malformed(format!("{path}: {message}"))
        }
        other => other,
    })?;
    deserializer.end().map_err(|error| ConfigError::Malformed(error.to_string()))?;
    Ok(value)
}

/// Checks the `command` field of a tool, an MCP server or a hook.
pub(crate) fn validate_command(command: &[String]) -> Result<(), ValidationError> {
    if command.first().is_none_or(String::is_empty) {
        return Err(ValidationError::new("command", NO_PROGRAM_MESSAGE));
    }
    if command.iter().any(|argument| argument.contains('\0')) {
        return Err(ValidationError::new("command", "command must not contain a NUL character"));
    }
    Ok(())
}

/// A `schemars` transform for a `command` field, which must name a program.
pub fn add_command_rules(schema: &mut Schema) {
    let rules = json!([{"rule": "size(self) == 0 || size(self[0]) > 0", "message": NO_PROGRAM_MESSAGE}]);
    schema.insert("minItems".into(), 1.into());
    schema.insert("x-kubernetes-validations".into(), rules);
}
