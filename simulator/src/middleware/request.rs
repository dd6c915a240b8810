//! A request as the middleware passes it to a handler.

use std::collections::HashMap;
use std::str::FromStr;

use axum::http::HeaderMap;
use bytes::Bytes;

use crate::error::{ApiError, Result};
use crate::state::credentials::Caller;
use crate::state::faults::Effect;

/// Larger than any value that a test would give the `max_send_bytes` switch, so that the switch sets the limit.
pub const MAX_BODY_BYTES: usize = 1 << 30;

/// A fully read request. A handler receives only requests that passed the access checks.
pub struct ApiRequest {
    pub caller: Caller,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The fault to inject into the event stream that this request opens.
    pub stream_fault: Option<Effect>,
    /// Whether the `omit_optional_fields` switch applies to the response.
    pub omits_optional_fields: bool,
    pub(super) path: String,
    pub(super) path_params: HashMap<String, String>,
    pub(super) query_params: Vec<(String, String)>,
}

impl ApiRequest {
    /// Returns the path parameter `name`. Panics if the route has no such parameter.
    pub fn path_param(&self, name: &str) -> &str {
        &self.path_params[name]
    }

    pub fn optional_path_param(&self, name: &str) -> Option<&str> {
        self.path_params.get(name).map(String::as_str)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns every value of the query parameter `name`.
    pub fn query_values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.query_params.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Returns the first value of the query parameter `name`.
    pub fn query_param(&self, name: &str) -> Option<&str> {
        self.query_values(name).next()
    }

    pub fn parse_query_param<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let value = self.query_param(name).map(str::parse).transpose();
        value.map_err(|_| ApiError::bad_request(format!("malformed query parameter {name}")))
    }

    /// Parses a query parameter that must be in `1..=max`.
    pub fn parse_bounded_query_param(&self, name: &str, max: usize) -> Result<Option<usize>> {
        match self.parse_query_param(name)? {
            Some(value) if !(1..=max).contains(&value) => {
                Err(ApiError::bad_request(format!("{name} must be from 1 to {max}")))
            }
            value => Ok(value),
        }
    }
}
