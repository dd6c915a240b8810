//! The memories in a store. These endpoints accept only a sessions token or an API key.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::json;

use crate::client::Client;
use crate::error::{Error, Result};
use crate::page::Page;

/// One file in a memory store.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct Memory {
    /// The id of the memory.
    pub id: String,
    /// The path within the store, which starts with `/`. Not validated.
    pub path: String,
    /// The content. Present only in [`MemoryView::Full`].
    pub content: Option<String>,
    /// The SHA-256 of the content, in lowercase hex.
    pub content_sha256: String,
}

/// Whether a list response includes the content of each memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryView {
    /// Without content, 100 memories per page.
    Basic,
    /// With content, 20 memories per page.
    Full,
}

/// An item of a list response. It is a flat struct because serde buffers every field of an internally tagged enum.
#[derive(Deserialize)]
struct ListItem {
    #[serde(rename = "type")]
    kind: String,
    id: Option<String>,
    path: Option<String>,
    content: Option<String>,
    content_sha256: Option<String>,
}

impl ListItem {
    fn into_memory(self) -> Option<Memory> {
        Some(Memory { id: self.id?, path: self.path?, content: self.content, content_sha256: self.content_sha256? })
    }
}

impl Client {
    /// Returns one page of memories, as large as `view` allows. `path_prefix` must end in `/`, and `page` is the
    /// previous [`Page::next_page`].
    pub async fn list_memories(
        &self,
        store_id: &str,
        view: MemoryView,
        path_prefix: Option<&str>,
        page: Option<&str>,
    ) -> Result<Page<Memory>> {
        let (view, limit) = match view {
            MemoryView::Basic => ("basic", "100"),
            MemoryView::Full => ("full", "20"),
        };
        let request = self
            .build_memory_request(Method::GET, store_id, None)?
            .query(&[("view", view), ("limit", limit)])
            .query(&[("path_prefix", path_prefix), ("page", page)]);
        let page: Page<ListItem> = self.fetch_json(request).await?;
        // An incomplete item fails the whole page, because the caller would treat a skipped memory as deleted.
        let memories = page.data.into_iter().filter(|item| item.kind == "memory");
        let data = memories.map(ListItem::into_memory).collect::<Option<_>>();
        let data =
            data.ok_or_else(|| Error::MalformedResponse("a listed memory has no id, path or content_sha256".into()))?;
        Ok(Page { data, next_page: page.next_page })
    }

    /// Retrieves a memory with its content.
    pub async fn get_memory(&self, store_id: &str, memory_id: &str) -> Result<Memory> {
        let request = self.build_memory_request(Method::GET, store_id, Some(memory_id))?;
        self.fetch_json(request.query(&[("view", "full")])).await
    }

    /// Creates a memory. A 409 means that `path` exists, or is an ancestor or a descendant of another memory's path.
    pub async fn create_memory(&self, store_id: &str, path: &str, content: &str) -> Result<Memory> {
        let request = self.build_memory_request(Method::POST, store_id, None)?;
        self.fetch_json(request.json(&json!({ "path": path, "content": content }))).await
    }

    /// Replaces the content of a memory. A 409 means that its hash is no longer `expected_sha256`.
    pub async fn update_memory(
        &self,
        store_id: &str,
        memory_id: &str,
        content: &str,
        expected_sha256: &str,
    ) -> Result<Memory> {
        let body = json!({
            "content": content,
            "precondition": { "type": "content_sha256", "content_sha256": expected_sha256 },
        });
        let request = self.build_memory_request(Method::POST, store_id, Some(memory_id))?;
        self.fetch_json(request.json(&body)).await
    }

    /// Deletes a memory. A 409 or 412 means that its hash is no longer `expected_sha256`.
    pub async fn delete_memory(&self, store_id: &str, memory_id: &str, expected_sha256: &str) -> Result<()> {
        let request = self
            .build_memory_request(Method::DELETE, store_id, Some(memory_id))?
            .query(&[("expected_content_sha256", expected_sha256)]);
        self.fetch_json::<serde::de::IgnoredAny>(request).await.map(drop)
    }

    fn build_memory_request(&self, method: Method, store_id: &str, memory_id: Option<&str>) -> Result<RequestBuilder> {
        let mut path = vec!["memory_stores", store_id, "memories"];
        path.extend(memory_id);
        self.build_request(method, &path)
    }
}
