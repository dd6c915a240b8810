//! Reads the fields of a tool's JSON input, with errors that name the field.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::paths::PathError;

/// Why a tool's input is invalid. The model reads the message.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("invalid input: {0}")]
    InvalidJson(serde_json::Error),
    #[error("the input must be an object")]
    NotAnObject,
    #[error("{0} is required")]
    MissingField(&'static str),
    #[error("{0} must not be empty")]
    EmptyField(&'static str),
    #[error("{name}: {error}")]
    InvalidField { name: &'static str, error: serde_json::Error },
    #[error("{error}: {path:?}")]
    InvalidPath { path: String, error: PathError },
}

/// The input of one call. Unknown fields are ignored, and a field that is `null` counts as absent.
pub struct ToolInput(Value);

impl ToolInput {
    pub fn parse(json: &RawValue) -> Result<Self, InputError> {
        serde_json::from_str(json.get()).map(Self).map_err(InputError::InvalidJson)
    }

    pub fn get_optional<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<Option<T>, InputError> {
        let fields = self.0.as_object().ok_or(InputError::NotAnObject)?;
        let value = fields.get(name).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|error| InputError::InvalidField { name, error })
    }

    pub fn get_required<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<T, InputError> {
        self.get_optional(name)?.ok_or(InputError::MissingField(name))
    }
}
