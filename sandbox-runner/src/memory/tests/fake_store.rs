//! An in-process memory store with injectable network faults.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use agents_api::{ApiError, Error, Memory, MemoryView, Page, Result};
use tokio::time::{Instant, sleep};

use crate::memory::remote::RemoteStore;
use crate::memory::version::{ContentHash, MemoryVersion};

const ONE_WAY_LATENCY: Duration = Duration::from_millis(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    List,
    ListFull,
    Get,
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy)]
pub enum InjectedFault {
    /// The request is not applied, and the response has this HTTP status.
    ErrorStatus(u16),
    /// The request is applied, and the client times out.
    ResponseLost,
    /// The client times out, and the request is applied after this delay.
    DelayedRequest(Duration),
    /// The request is not applied, and the response is HTTP 429 with this `Retry-After`.
    RateLimited(Duration),
    /// The request is applied after this delay, and succeeds.
    Latency(Duration),
    /// The request never completes.
    Hang,
}

struct StoreState {
    /// By API path, which has a leading slash.
    memories: BTreeMap<String, Memory>,
    next_id: u64,
    /// Listings end before the first memory with this API path or a later one.
    listing_end: Option<String>,
    requests: Vec<RequestKind>,
    choose_fault: Box<dyn FnMut(RequestKind) -> Option<InjectedFault> + Send>,
}

#[derive(Clone)]
pub struct FakeStore(Arc<Mutex<StoreState>>);

impl FakeStore {
    pub fn with_memories(paths_and_texts: &[(&str, &str)]) -> Self {
        let store = Self(Arc::new(Mutex::new(StoreState {
            memories: BTreeMap::new(),
            next_id: 0,
            listing_end: None,
            requests: Vec::new(),
            choose_fault: Box::new(|_| None),
        })));
        for (path, text) in paths_and_texts {
            store.put_memory(path, text);
        }
        store
    }

    /// Creates memories named `0`, `1` and so on, with the content `text`.
    pub fn with_numbered_memories(memory_count: usize) -> Self {
        let store = Self::with_memories(&[]);
        for index in 0..memory_count {
            store.put_memory(&index.to_string(), "text");
        }
        store
    }

    /// Writes a memory as another session does.
    pub fn put_memory(&self, path: &str, text: &str) {
        self.lock_state().upsert_memory(&format!("/{path}"), text);
    }

    /// Deletes a memory as another session does.
    pub fn remove_memory(&self, path: &str) {
        self.lock_state().memories.remove(&format!("/{path}")).unwrap();
    }

    /// Returns each memory's content by relative path.
    pub fn read_memories(&self) -> BTreeMap<String, String> {
        let memories = self.lock_state().memories.clone();
        memories.into_values().map(|memory| (memory.path[1..].to_owned(), memory.content.unwrap())).collect()
    }

    /// Returns the requests since the previous call.
    pub fn take_requests(&self) -> Vec<RequestKind> {
        std::mem::take(&mut self.lock_state().requests)
    }

    /// `choose_fault` is called once for each later request.
    pub fn inject_faults(&self, choose_fault: impl FnMut(RequestKind) -> Option<InjectedFault> + Send + 'static) {
        self.lock_state().choose_fault = Box::new(choose_fault);
    }

    /// Makes listings omit `first_omitted_path` and all later paths, as a page without `data` does.
    pub fn truncate_listings(&self, first_omitted_path: &str) {
        self.lock_state().listing_end = Some(format!("/{first_omitted_path}"));
    }

    pub fn clear_faults(&self) {
        self.lock_state().listing_end = None;
        self.inject_faults(|_| None);
    }

    /// Responds to every request with HTTP 503 for the next `seconds`.
    pub fn start_outage(&self, seconds: u64) {
        let ends_at = Instant::now() + Duration::from_secs(seconds);
        self.inject_faults(move |_| (Instant::now() < ends_at).then_some(InjectedFault::ErrorStatus(503)));
    }

    fn lock_state(&self) -> MutexGuard<'_, StoreState> {
        self.0.lock().unwrap()
    }

    async fn serve_request<T>(
        &self,
        kind: RequestKind,
        handler: impl FnOnce(&mut StoreState) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.lock_state().requests.push(kind);
        let fault = (self.lock_state().choose_fault)(kind);
        sleep(ONE_WAY_LATENCY).await;
        let result = match fault {
            None => handler(&mut self.lock_state()),
            Some(InjectedFault::ErrorStatus(status)) => Err(build_error(status, "api_error")),
            Some(InjectedFault::ResponseLost) => handler(&mut self.lock_state()).and(Err(Error::Timeout)),
            Some(InjectedFault::DelayedRequest(delay)) => {
                let store = self.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    let _ = handler(&mut store.lock_state());
                });
                Err(Error::Timeout)
            }
            Some(InjectedFault::RateLimited(delay)) => {
                Err(ApiError { status: 429, retry_after: Some(delay), ..ApiError::default() }.into())
            }
            Some(InjectedFault::Latency(delay)) => {
                sleep(delay).await;
                handler(&mut self.lock_state())
            }
            Some(InjectedFault::Hang) => std::future::pending().await,
        };
        sleep(ONE_WAY_LATENCY).await;
        result
    }
}

impl StoreState {
    fn upsert_memory(&mut self, api_path: &str, text: &str) -> Memory {
        self.next_id += 1;
        let existing_id = self.memories.get(api_path).map(|memory| memory.id.clone());
        let memory = Memory {
            id: existing_id.unwrap_or(format!("mem_{}", self.next_id)),
            path: api_path.to_owned(),
            content: Some(text.to_owned()),
            content_sha256: ContentHash::from_content(text).0,
        };
        self.memories.insert(api_path.to_owned(), memory.clone());
        memory
    }

    fn find_memory(&self, memory_id: &str) -> Result<Memory> {
        let memory = self.memories.values().find(|memory| memory.id == memory_id);
        memory.cloned().ok_or(build_error(404, "not_found_error"))
    }
}

fn build_error(status: u16, error_type: &str) -> Error {
    let body = serde_json::json!({"error": {"type": error_type, "message": error_type}});
    Error::from_body(status, &body.to_string())
}

/// Whether the paths are equal, or one is an ancestor of the other.
pub fn do_paths_overlap(left: &str, right: &str) -> bool {
    Path::new(left).starts_with(right) || Path::new(right).starts_with(left)
}

impl RemoteStore for FakeStore {
    async fn list_page(&self, view: MemoryView, cursor: Option<&str>) -> Result<Page<Memory>> {
        let (kind, page_size) = match view {
            MemoryView::Basic => (RequestKind::List, 100),
            MemoryView::Full => (RequestKind::ListFull, 20),
        };
        let first_path = cursor.unwrap_or_default().to_owned();
        self.serve_request(kind, move |state| {
            let is_listed = |path: &String| state.listing_end.as_ref().is_none_or(|end| path < end);
            let mut memories =
                state.memories.range(first_path..).filter(|(path, _)| is_listed(path)).map(|(_, memory)| Memory {
                    content: memory.content.clone().filter(|_| view == MemoryView::Full),
                    ..memory.clone()
                });
            let data = memories.by_ref().take(page_size).collect();
            Ok(Page { data, next_page: memories.next().map(|memory| memory.path) })
        })
        .await
    }

    async fn get_memory(&self, memory_id: &str) -> Result<Memory> {
        let memory_id = memory_id.to_owned();
        self.serve_request(RequestKind::Get, move |state| state.find_memory(&memory_id)).await
    }

    async fn create_memory(&self, api_path: &str, text: &str) -> Result<Memory> {
        let (api_path, text) = (api_path.to_owned(), text.to_owned());
        self.serve_request(RequestKind::Create, move |state| {
            if api_path.contains(char::is_control) {
                return Err(build_error(400, "invalid_request_error"));
            }
            if state.memories.keys().any(|other_path| do_paths_overlap(other_path, &api_path)) {
                return Err(build_error(409, "memory_path_conflict_error"));
            }
            Ok(state.upsert_memory(&api_path, &text))
        })
        .await
    }

    async fn update_memory(&self, base: &MemoryVersion, text: &str) -> Result<Memory> {
        let (base, text) = (base.clone(), text.to_owned());
        self.serve_request(RequestKind::Update, move |state| {
            let memory = state.find_memory(&base.memory_id)?;
            if memory.content_sha256 != base.hash.0 && memory.content.as_ref() != Some(&text) {
                return Err(build_error(409, "memory_precondition_failed_error"));
            }
            Ok(state.upsert_memory(&memory.path, &text))
        })
        .await
    }

    async fn delete_memory(&self, base: &MemoryVersion) -> Result<()> {
        let base = base.clone();
        self.serve_request(RequestKind::Delete, move |state| {
            let memory = state.find_memory(&base.memory_id)?;
            if memory.content_sha256 != base.hash.0 {
                return Err(build_error(409, "memory_precondition_failed_error"));
            }
            state.memories.remove(&memory.path);
            Ok(())
        })
        .await
    }
}
