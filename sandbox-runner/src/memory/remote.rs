//! The server side of one store, and the operations that the sync builds from its requests.

use std::collections::BTreeMap;
use std::time::Duration;

use agents_api::{Error, Memory, MemoryView, Page, Result, retry_until};
use tokio::time::Instant;

use super::validation::{InvalidMemoryFile, validate_path};
use super::version::{ContentHash, MemoryVersion};
use crate::retry::RetryBudget;

/// How long one read request is retried, for each [`RetryPolicy`].
const FIRST_MOUNT_RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const SYNC_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Listing {
    /// The version of every memory that can be a file, by path.
    pub versions: BTreeMap<String, MemoryVersion>,
    pub skipped_memories: Vec<SkippedMemory>,
}

/// A memory whose path cannot be a file's.
pub struct SkippedMemory {
    pub path: String,
    pub reason: InvalidMemoryFile,
}

/// How the read requests of a sync are retried. Each is retried by itself, so a failure never restarts a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryPolicy {
    /// The first tool call is waiting, so even a request that is in progress is dropped at the timeout.
    FirstMount,
    /// The first request is not retried: no progress is lost if the next sync repeats it, and during an outage it would
    /// only hold the store's lock.
    Sync,
}

impl RetryPolicy {
    /// Sends a request that follows a successful one.
    pub async fn retry<T, F: Future<Output = Result<T>>>(self, send_request: impl FnMut() -> F) -> Result<T> {
        match self {
            Self::FirstMount => retry_until(Instant::now() + FIRST_MOUNT_RETRY_TIMEOUT, send_request).await,
            Self::Sync => RetryBudget::new(SYNC_RETRY_TIMEOUT).retry(send_request).await,
        }
    }

    pub async fn fetch_first_page(self, remote: &impl RemoteStore, view: MemoryView) -> Result<Page<Memory>> {
        match self {
            Self::FirstMount => self.retry(|| remote.list_page(view, None)).await,
            Self::Sync => remote.list_page(view, None).await,
        }
    }
}

/// The requests to one store. It is a trait so that tests can run the sync against a store that loses requests and
/// responses at chosen moments.
pub trait RemoteStore: Clone + Send + Sync + 'static {
    fn list_page(&self, view: MemoryView, cursor: Option<&str>) -> impl Future<Output = Result<Page<Memory>>> + Send;

    fn get_memory(&self, memory_id: &str) -> impl Future<Output = Result<Memory>> + Send;

    /// `api_path` has a leading slash.
    fn create_memory(&self, api_path: &str, text: &str) -> impl Future<Output = Result<Memory>> + Send;

    /// Fails with a conflict if the memory has changed since `base`.
    fn update_memory(&self, base: &MemoryVersion, text: &str) -> impl Future<Output = Result<Memory>> + Send;

    /// Fails with a conflict if the memory has changed since `base`.
    fn delete_memory(&self, base: &MemoryVersion) -> impl Future<Output = Result<()>> + Send;
}

/// A memory whose path can be a file's.
pub struct RemoteFile {
    pub path: String,
    pub version: MemoryVersion,
    /// `None` in a listing with [`MemoryView::Basic`].
    pub content: Option<String>,
}

impl RemoteFile {
    pub fn from_memory(memory: Memory) -> Result<Self, SkippedMemory> {
        let path = memory.path.trim_prefix('/').to_owned();
        if let Err(reason) = validate_path(&path) {
            return Err(SkippedMemory { path, reason });
        }
        let version = MemoryVersion { memory_id: memory.id, hash: ContentHash(memory.content_sha256) };
        Ok(Self { path, version, content: memory.content })
    }
}

/// Fetches every page of the store's listing, without content.
pub async fn fetch_listing(remote: &impl RemoteStore, policy: RetryPolicy) -> Result<Listing> {
    let mut listing = Listing::default();
    let mut page = policy.fetch_first_page(remote, MemoryView::Basic).await?;
    loop {
        for memory in page.data {
            match RemoteFile::from_memory(memory) {
                Ok(file) => drop(listing.versions.insert(file.path, file.version)),
                Err(skipped_memory) => listing.skipped_memories.push(skipped_memory),
            }
        }
        let Some(cursor) = page.next_page else {
            return Ok(listing);
        };
        page = policy.retry(|| remote.list_page(MemoryView::Basic, Some(&cursor))).await?;
    }
}

/// Makes `text` the content of the memory at `path`, unless another session has changed that since `base`. Creates
/// the memory if `base` is `None` or was deleted.
pub async fn save_memory(
    remote: &impl RemoteStore,
    path: &str,
    text: &str,
    base: Option<&MemoryVersion>,
) -> Result<MemoryVersion> {
    let updated_memory = match base {
        Some(base) => none_if_deleted(remote.update_memory(base, text).await)?,
        None => None,
    };
    let memory = match updated_memory {
        Some(memory) => memory,
        None => remote.create_memory(&format!("/{path}"), text).await?,
    };
    Ok(MemoryVersion { memory_id: memory.id, hash: ContentHash(memory.content_sha256) })
}

/// Maps HTTP 404 to `Ok(None)`.
pub fn none_if_deleted<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.status() == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// Whether `error` says that the store differs from the baseline.
pub fn is_conflict(error: &Error) -> bool {
    matches!(error.status(), Some(409 | 412))
}

/// Whether `error` is a conflict whose `error.type` is not one of the memory conflicts, which a listing resolves.
pub fn is_unrecognized_conflict(error: &Error) -> bool {
    is_conflict(error) && error.as_api_error().is_some_and(|response| !response.kind.starts_with("memory_"))
}

/// Whether the API would reject the same content at the same path again.
pub fn is_permanent_rejection(error: &Error) -> bool {
    matches!(error.status(), Some(400 | 413))
}
