//! The response of a paginated list endpoint.

use serde::Deserialize;

use crate::serde_helpers::{empty_as_none, null_as_default};

/// One page of a list.
#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub struct Page<T> {
    /// The items on this page, or none if the response omits them. An empty page is not necessarily the last one.
    #[serde(default = "Vec::new", deserialize_with = "null_as_default")]
    pub data: Vec<T>,
    /// The cursor of the next page, or `None` on the last page.
    #[serde(default, deserialize_with = "empty_as_none")]
    pub next_page: Option<String>,
}
