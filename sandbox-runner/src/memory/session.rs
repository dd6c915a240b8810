//! All memory stores of one session, and the session events that make them sync.
//!
//! No method here blocks the runtime's thread: all file I/O is polled on the blocking pool.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use agents_api::{Client, MemoryStore, Session};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tool_protocol::{CallStatus, FileChange, Root, ThreadId};

use super::activity::{CallGuard, CallKind, ListingMode, SessionActivity, Shutdown};
use super::api_store::ApiStore;
use super::error::{MountError, WriteError};
use super::indexed_text::IndexedText;
use super::mount_config::MountConfig;
use super::mount_state::UnavailableStore;
use super::notes::{PendingUploads, SyncEvent};
use super::options::MemoryOptions;
use super::remote::RemoteStore;
use super::seen::{CallOutput, OutputSource};
use super::store_handle::StoreHandle;
use super::unsaved::UnsavedFile;
use crate::fs::poll_on_blocking_pool;

/// How long a session waits for other sessions to release its mount paths.
const MOUNT_LOCK_TIMEOUT: Duration = Duration::from_mins(10);
/// The longest that a sync delays a tool call. The sync then continues in the background.
const MAX_CALL_DELAY: Duration = Duration::from_secs(5);

/// Completes when the syncs that follow a period of inactivity have finished, or after [`MAX_CALL_DELAY`].
type CatchUp = Shared<BoxFuture<'static, ()>>;

/// The memory stores of one session. If it has none, every method returns immediately.
pub struct SessionMemory<R = ApiStore> {
    /// Sorted by mount path, so that all sessions lock their mount paths in the same order.
    stores: Vec<Arc<StoreHandle<R>>>,
    /// The stores whose mount paths are invalid, and which therefore have no directory.
    invalid_stores: Vec<UnavailableStore>,
    activity: SessionActivity,
    latest_catch_up: Mutex<Option<CatchUp>>,
    /// Cancels the background tasks.
    cancellation: CancellationToken,
}

impl SessionMemory {
    /// Validates the mount paths, without any I/O. `client` must hold the sessions token.
    pub fn new(client: &Client, session: &Session, options: &MemoryOptions) -> Self {
        let build_remote =
            |store: &MemoryStore| ApiStore { client: client.clone(), store_id: store.memory_store_id.clone() };
        Self::from_stores(session.memory_stores().map(|store| (store, build_remote(store))), options)
    }
}

impl<R: RemoteStore> SessionMemory<R> {
    pub(super) fn from_stores<'a>(
        resources: impl IntoIterator<Item = (&'a MemoryStore, R)>,
        options: &MemoryOptions,
    ) -> Self {
        let activity = SessionActivity::new();
        let (mut stores, mut invalid_stores) = (Vec::new(), Vec::new());
        for (resource, remote) in resources {
            match MountConfig::new(resource, options) {
                Ok(config) => {
                    stores.push(Arc::new(StoreHandle::new(config, remote, options.clone(), activity.clone())))
                }
                Err(error) => {
                    let mount_path = PathBuf::from(resource.mount_path.clone().unwrap_or_default());
                    let event = SyncEvent::NotMounted { cause: error.to_string() };
                    activity.report_event(&resource.memory_store_id, mount_path.clone(), event);
                    invalid_stores.push(UnavailableStore { mount_path, cause: Arc::new(error) });
                }
            }
        }
        stores.sort_by(|left, right| left.root().path.cmp(&right.root().path));
        reject_overlapping_stores(&stores);
        Self { stores, invalid_stores, activity, latest_catch_up: Mutex::default(), cancellation: Default::default() }
    }

    /// The stores' directories, which the file tools may access.
    pub fn roots(&self) -> impl Iterator<Item = &Root> {
        self.stores.iter().map(|store| store.root())
    }

    /// Whether `path`, which must be absolute and normalized, is in a store's directory.
    pub fn contains_path(&self, path: &Path) -> bool {
        self.find_store(path).is_some()
    }

    /// Returns the store that contains `path`, if that store is not mounted.
    pub fn find_unavailable_store(&self, path: &Path) -> Option<UnavailableStore> {
        self.find_store(path)?.0.get_unavailability()
    }

    pub fn list_unavailable_stores(&self) -> Vec<UnavailableStore> {
        let failed_stores = self.stores.iter().filter_map(|store| store.get_unavailability());
        self.invalid_stores.iter().cloned().chain(failed_stores).collect()
    }

    /// Makes every store unavailable for the whole run, because the client has no sessions token.
    pub fn disable_stores(&self) {
        for store in &self.stores {
            store.record_mount_result(Err(MountError::MissingSessionsToken));
        }
    }

    /// Attempts once to mount each store, and starts the background tasks that retry and sync them. No tool may run
    /// before this returns.
    ///
    /// Call [`unmount_stores`](Self::unmount_stores) afterwards, even if this future is dropped.
    pub async fn mount_stores(&self) {
        let lock_deadline = Instant::now() + MOUNT_LOCK_TIMEOUT;
        let mut mounts = Vec::new();
        for store in &self.stores {
            if store.get_unavailability().is_some() {
                continue;
            }
            let (locked_store, store) = (store.clone(), store.clone());
            let lock = poll_on_blocking_pool(async move { locked_store.lock_mount_path(lock_deadline).await }).await;
            mounts.push(poll_on_blocking_pool(async move { store.mount(lock).await }));
        }
        join_all(mounts).await;

        self.activity.lock().mark_active();
        drop(self.spawn_for_each_store(|store| async move { store.run_background_sync().await }));
    }

    /// Signals that a tool call may follow soon. An inactive session stops listing its stores, and this lets it catch
    /// up while the model is still generating.
    pub fn on_session_active(&self) {
        let mut latest_catch_up = self.latest_catch_up.lock().unwrap_or_else(PoisonError::into_inner);
        let mut activity = self.activity.lock();
        activity.mark_active();
        if std::mem::replace(&mut activity.listing_mode, ListingMode::Periodic) == ListingMode::Suspended {
            let syncs = self.spawn_for_each_store(|store| async move {
                if store.is_mounted() {
                    let _ = store.sync_with_listing().await;
                }
            });
            *latest_catch_up = Some(timeout(MAX_CALL_DELAY, syncs).map(drop).boxed().shared());
        }
    }

    /// Starts uploading the local changes, because the turn has ended.
    pub fn on_session_idle(&self) {
        drop(self.spawn_for_each_store(|store| async move {
            if store.is_mounted() {
                let _ = store.sync_in_background().await;
            }
        }));
    }

    /// Waits up to 5 s for the stores to catch up after a period of inactivity. Pass the guard to
    /// [`after_call`](Self::after_call).
    pub async fn before_call(&self, kind: CallKind, thread: ThreadId) -> CallGuard {
        self.on_session_active();
        let catch_up = self.latest_catch_up.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(catch_up) = catch_up {
            catch_up.await;
        }
        self.activity.start_call(kind, thread)
    }

    /// Records which changes of other sessions the output of `call` shows to the agent. `describe_output` returns the
    /// output's source and text, and is called only if there are such changes.
    pub async fn record_output(&self, call: &CallGuard, describe_output: impl FnOnce() -> (OutputSource, String)) {
        let stores: Vec<_> = self.stores.iter().filter(|store| store.may_have_remote_changes()).cloned().collect();
        if stores.is_empty() {
            return;
        }
        let (source, text) = describe_output();
        let output = CallOutput {
            thread: call.thread.clone(),
            started_at: call.started_at,
            source,
            text: IndexedText::new(text),
        };
        poll_on_blocking_pool(async move { stores.iter().for_each(|store| store.record_output(&output)) }).await;
    }

    /// Uploads what a command changed, and returns a note to append to the call's result.
    pub async fn after_call(&self, call: CallGuard, status: CallStatus) -> Option<String> {
        let kind = call.kind;
        call.finish(status);
        let spawn_syncs = || {
            self.spawn_for_each_store(|store| poll_on_blocking_pool(async move { store.sync_after_command().await }))
        };
        let pending_uploads = match (kind, status) {
            (CallKind::FileTool, _) => PendingUploads::Omit,
            (CallKind::Command, CallStatus::Completed) => {
                let _ = timeout(MAX_CALL_DELAY, spawn_syncs()).await;
                PendingUploads::Include
            }
            (CallKind::Command, CallStatus::TimedOut | CallStatus::Interrupted) => {
                // Do not delay whoever stopped the call, and keep the note: this result may never be posted.
                drop(spawn_syncs());
                return None;
            }
        };
        self.activity.lock().notes.take_note(pending_uploads)
    }

    /// Applies a `write` or `edit` call to the memory at `path`, and then to its file. Returns the tool's message.
    pub async fn write_file(&self, call: &CallGuard, path: &Path, change: FileChange) -> Result<String, WriteError> {
        let (store, relative_path) = self.find_store(path).ok_or(WriteError::NotMounted)?;
        let (store, path, thread) = (store.clone(), relative_path.to_string_lossy().into_owned(), call.thread.clone());
        poll_on_blocking_pool(async move { store.write_file(&path, &change, thread).await }).await
    }

    /// Runs the final sync and releases the mount paths, within about 30 s. Call it when no tool can write any more.
    ///
    /// Returns the changes that could not be saved. They have been logged, and are still on disk.
    pub async fn unmount_stores(&self, shutdown: Shutdown) -> Vec<UnsavedFile> {
        self.cancellation.cancel();
        let unmount = |store: Arc<StoreHandle<R>>| poll_on_blocking_pool(async move { store.unmount(shutdown).await });
        let unmounts: Vec<_> = self.stores.iter().cloned().map(unmount).collect();
        join_all(unmounts).await.concat()
    }

    /// Returns the store that contains `path`, and `path` relative to that store's directory.
    fn find_store<'a>(&self, path: &'a Path) -> Option<(&Arc<StoreHandle<R>>, &'a Path)> {
        self.stores.iter().find_map(|store| {
            let root = store.root();
            let relative_path = path.strip_prefix(&root.path).or_else(|_| path.strip_prefix(&root.target)).ok()?;
            Some((store, relative_path))
        })
    }

    /// Starts a task for each store. The returned future waits for them all, and dropping it does not stop them.
    fn spawn_for_each_store<B, F>(&self, build_task: B) -> impl Future<Output = ()> + use<R, B, F>
    where
        B: Fn(Arc<StoreHandle<R>>) -> F,
        F: Future<Output = ()> + Send + 'static,
    {
        let spawn_task =
            |store| tokio::spawn(self.cancellation.clone().run_until_cancelled_owned(build_task(store).boxed()));
        let tasks: Vec<JoinHandle<_>> = self.stores.iter().cloned().map(spawn_task).collect();
        join_all(tasks).map(drop)
    }
}

impl<R> Drop for SessionMemory<R> {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}

/// Rejects both stores of each pair, because a file that is meant for one would be uploaded to the other.
fn reject_overlapping_stores<R: RemoteStore>(sorted_stores: &[Arc<StoreHandle<R>>]) {
    for (index, outer_store) in sorted_stores.iter().enumerate() {
        let other_path = &outer_store.root().path;
        for inner_store in sorted_stores[index + 1..].iter().filter(|store| store.root().path.starts_with(other_path)) {
            for store in [outer_store, inner_store] {
                let (path, other_path) = (inner_store.root().path.clone(), other_path.clone());
                store.record_mount_result(Err(MountError::OverlappingMountPaths { path, other_path }));
            }
        }
    }
}
