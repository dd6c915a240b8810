//! Error responses in the API's format.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::id::generate_id;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    /// The body's `error` object.
    error: Value,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        let error_type = match status.as_u16() {
            401 => "authentication_error",
            402 => "billing_error",
            403 => "permission_error",
            404 => "not_found_error",
            409 => "conflict_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            504 => "timeout_error",
            529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = json!({"type": error_type, "message": message.to_string()});
        Self { status, error }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthenticated(message: impl ToString) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(type_name: &str, id: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("{type_name} not found: {id}"))
    }

    pub fn conflict(message: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    /// Sets a field of the `error` object.
    pub fn with_field(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.error[field] = value.into();
        self
    }

    /// Returns the response body.
    pub fn to_json(&self, request_id: &str) -> Value {
        json!({"type": "error", "error": self.error, "request_id": request_id})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let request_id = generate_id("req");
        let body = Json(self.to_json(&request_id));
        (self.status, [("request-id", request_id)], body).into_response()
    }
}

/// Deserializes a request body, or fails with a 400. An empty body is treated as `{}`.
pub fn parse_json_body<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(ApiError::bad_request)
}
