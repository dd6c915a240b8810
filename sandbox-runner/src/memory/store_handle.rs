//! Shared access to one store: the lock that serializes its syncs, its sync timer, and its retries.
//!
//! A method that takes `&Arc<Self>` moves its file I/O to the blocking pool itself, so that an idle sync changes threads
//! only once. Every other `async` method blocks, and must be polled on the blocking pool.

use std::io::ErrorKind;
use std::sync::{Arc, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use agents_api::{AsRequestError, Backoff, retry_until};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tool_protocol::{FileChange, Root, ThreadId};

use super::activity::{ListingMode, SessionActivity, Shutdown};
use super::error::{MountError, SyncError, WriteError};
use super::mount_config::MountConfig;
use super::mount_lock::MountLock;
use super::mount_state::{MountState, RetryTrigger, UnavailableStore};
use super::options::MemoryOptions;
use super::remote::{Listing, RemoteStore, RetryPolicy, fetch_listing};
use super::seen::{CallOutput, SharedSeenVersions};
use super::store::{MountedStore, SyncTrigger};
use super::takeover::UnmarkedFiles;
use super::unsaved::UnsavedFile;
use crate::fs::poll_on_blocking_pool;

/// The timeout of a `write` or `edit` call, and of the final sync.
const SAVE_TIMEOUT: Duration = Duration::from_secs(30);
/// After this many sync intervals without a tool call, nothing is reading the files, so listings are suspended.
const INACTIVE_INTERVAL_COUNT: u32 = 3;
/// The delay before a failed mount is retried. It grows to the sync interval.
const INITIAL_REMOUNT_DELAY: Duration = Duration::from_secs(2);

enum StoreSlot<R> {
    /// No attempt has opened the directory yet.
    Closed(UnmarkedFiles),
    /// The directory is open. The [`MountState`] says whether its initial download has completed.
    Open(Box<MountedStore<R>>),
    Unmounted,
}

impl<R> StoreSlot<R> {
    fn as_store(&mut self) -> Option<&mut MountedStore<R>> {
        match self {
            Self::Open(store) => Some(store),
            Self::Closed(_) | Self::Unmounted => None,
        }
    }
}

pub struct StoreHandle<R> {
    config: MountConfig,
    remote: R,
    options: MemoryOptions,
    activity: SessionActivity,
    slot: Mutex<StoreSlot<R>>,
    /// Outside `slot`, so that a call never waits for a mount attempt to learn that the store is unavailable.
    mount_state: std::sync::Mutex<MountState>,
    seen_versions: OnceLock<SharedSeenVersions>,
}

impl<R: RemoteStore> StoreHandle<R> {
    pub fn new(config: MountConfig, remote: R, options: MemoryOptions, activity: SessionActivity) -> Self {
        Self {
            config,
            remote,
            options,
            activity,
            slot: Mutex::new(StoreSlot::Closed(UnmarkedFiles::Foreign)),
            mount_state: std::sync::Mutex::new(MountState::Pending),
            seen_versions: OnceLock::new(),
        }
    }

    pub fn root(&self) -> &Root {
        &self.config.root
    }

    fn get_mount_state(&self) -> MountState {
        self.lock_mount_state().clone()
    }

    pub fn get_unavailability(&self) -> Option<UnavailableStore> {
        match self.get_mount_state() {
            MountState::Unavailable(cause) => Some(UnavailableStore { mount_path: self.root().path.clone(), cause }),
            MountState::Pending | MountState::Mounted => None,
        }
    }

    /// Updates the mount state, and tells the agent and the log if the store's availability changed.
    pub fn record_mount_result(&self, result: Result<(), MountError>) {
        let event = self.lock_mount_state().apply_attempt(result);
        if let Some(event) = event {
            self.activity.report_event(&self.config.store_id, self.root().path.clone(), event);
        }
    }

    /// Waits until `deadline` for another session to release the mount path.
    pub async fn lock_mount_path(&self, deadline: Instant) -> Result<MountLock, MountError> {
        let config = &self.config;
        let wrap_io_error = |cause| config.wrap_io_error(cause);
        let mount_point = config.resolve_mount_point(config.mount_path()).map_err(wrap_io_error)?;
        let lock = MountLock::acquire(&mount_point, deadline).await.map_err(wrap_io_error)?;
        lock.ok_or_else(|| MountError::LockTimeout { path: config.mount_path().to_owned() })
    }

    /// Makes the first attempt to mount the store, with the result of [`lock_mount_path`](Self::lock_mount_path).
    pub async fn mount(&self, lock: Result<MountLock, MountError>) {
        let mut slot = self.slot.lock().await;
        let result = match self.open_directory(&mut slot, lock) {
            Ok(()) => self.download_initial_content(&mut slot, RetryPolicy::FirstMount).await,
            Err(error) => Err(error),
        };
        self.record_mount_result(result);
    }

    /// Retries the mount until it succeeds, and then syncs periodically until the future is dropped.
    pub async fn run_background_sync(self: &Arc<Self>) {
        let interval = self.options.sync_interval;
        let mut backoff = Backoff::new(INITIAL_REMOUNT_DELAY.min(interval), interval);
        while let state @ MountState::Unavailable(cause) = &self.get_mount_state() {
            if state.get_retry_trigger() == Some(RetryTrigger::Never) {
                return;
            }
            sleep(match &**cause {
                MountError::Download { cause, .. } => backoff.next_delay_after(cause),
                _ => backoff.next_delay(),
            })
            .await;
            let handle = self.clone();
            poll_on_blocking_pool(async move { handle.retry_mount().await }).await;
        }
        self.sync_periodically(interval).await
    }

    /// Uploads what a command changed. If the store is unavailable, reports those changes as unsaved instead.
    pub async fn sync_after_command(&self) {
        if self.get_mount_state().get_retry_trigger() == Some(RetryTrigger::TimerOrCommand) {
            self.retry_mount().await;
        }
        if self.is_mounted() {
            let _ = self.sync_local_changes(SyncTrigger::AfterCommand).await;
        } else if let Ok(mut slot) = self.slot.try_lock()
            && let Some(store) = slot.as_store()
        {
            store.suspend_directory();
        }
    }

    pub fn is_mounted(&self) -> bool {
        matches!(*self.lock_mount_state(), MountState::Mounted)
    }

    /// Uploads the local changes, and retries the uploads that failed before.
    pub async fn sync_in_background(self: &Arc<Self>) -> Result<(), SyncError> {
        let handle = self.clone();
        poll_on_blocking_pool(async move { handle.sync_local_changes(SyncTrigger::Background).await }).await
    }

    /// Uploads the local changes. Fetches a listing only if a conflict or a delete requires one.
    async fn sync_local_changes(&self, trigger: SyncTrigger) -> Result<(), SyncError> {
        match self.slot.lock().await.as_store() {
            Some(store) => store.sync(trigger, None).await.inspect_err(|error| self.log_sync_error(error)),
            None => Ok(()),
        }
    }

    /// Syncs in both directions. The listing is the slow part, so it is fetched without the lock, and fetched again
    /// only if this session changed the store meanwhile.
    pub async fn sync_with_listing(self: &Arc<Self>) -> Result<(), SyncError> {
        let generation_before = self.slot.lock().await.as_store().map(|store| store.generation());
        let listing = fetch_listing(&self.remote, RetryPolicy::Sync).await;
        let handle = self.clone();
        poll_on_blocking_pool(async move { handle.sync_with_fetched_listing(listing, generation_before).await }).await
    }

    async fn sync_with_fetched_listing(
        &self,
        mut listing: agents_api::Result<Listing>,
        generation_before: Option<u64>,
    ) -> Result<(), SyncError> {
        let mut slot = self.slot.lock().await;
        let Some(store) = slot.as_store() else {
            return Ok(());
        };
        if listing.is_ok() && generation_before != Some(store.generation()) {
            listing = fetch_listing(&self.remote, RetryPolicy::Sync).await;
        }
        let result = match listing {
            Ok(listing) => store.sync(SyncTrigger::Background, Some(listing)).await,
            // Reads and writes have separate rate limits, so uploads may still succeed.
            Err(error) => store.sync(SyncTrigger::Background, None).await.and(Err(error.into())),
        };
        result.inspect_err(|error| self.log_sync_error(error))
    }

    pub async fn write_file(&self, path: &str, change: &FileChange, thread: ThreadId) -> Result<String, WriteError> {
        if let Some(unavailable_store) = self.get_unavailability() {
            return Err(WriteError::StoreUnavailable(unavailable_store.cause));
        }
        let deadline = Instant::now() + SAVE_TIMEOUT;
        let mut slot = timeout_at(deadline, self.slot.lock()).await.map_err(|_| WriteError::LockTimeout)?;
        let store = slot.as_store().ok_or(WriteError::NotMounted)?;
        store.write_file(path, change, thread, deadline).await
    }

    /// Whether [`record_output`](Self::record_output) may have anything to do. Never blocks.
    pub fn may_have_remote_changes(&self) -> bool {
        self.seen_versions.get().is_some_and(SharedSeenVersions::may_have_changes)
    }

    /// Blocks.
    pub fn record_output(&self, output: &CallOutput) {
        if let Some(seen_versions) = self.seen_versions.get() {
            seen_versions.lock().record_output(output, [&self.root().path, &self.root().target]);
        }
    }

    /// Runs the final sync and releases the mount path. Returns the changes that are still not saved.
    pub async fn unmount(&self, shutdown: Shutdown) -> Vec<UnsavedFile> {
        let deadline = Instant::now() + SAVE_TIMEOUT;
        let needs_final_sync = self.slot.lock().await.as_store().is_some_and(|store| store.needs_final_sync(shutdown));
        if needs_final_sync {
            let attempt = || async {
                match self.sync_local_changes(SyncTrigger::Unmount(shutdown)).await {
                    Err(SyncError::Api(error)) => Err(error),
                    Ok(()) | Err(SyncError::Directory(_)) => Ok(()),
                }
            };
            // Each failure has been logged, and `close` returns the changes that it left unsaved.
            let _ = retry_until(deadline, attempt).await;
        }
        let StoreSlot::Open(store) = std::mem::replace(&mut *self.slot.lock().await, StoreSlot::Unmounted) else {
            return Vec::new();
        };
        let unsaved_files = store.close();
        for UnsavedFile { path, reason, .. } in &unsaved_files {
            tracing::error!(?path, reason = reason.to_string(), "a memory change is not saved; keeping its directory");
        }
        unsaved_files
    }

    async fn retry_mount(&self) {
        let mut slot = self.slot.lock().await;
        if self.is_mounted() {
            return;
        }
        let open_result = match *slot {
            StoreSlot::Closed(_) => {
                let lock = self.lock_mount_path(Instant::now()).await;
                self.open_directory(&mut slot, lock)
            }
            StoreSlot::Open(_) => Ok(()),
            StoreSlot::Unmounted => return,
        };
        let result = match open_result {
            Ok(()) => self.download_initial_content(&mut slot, RetryPolicy::Sync).await,
            Err(error) => Err(error),
        };
        self.record_mount_result(result);
    }

    /// Sends no request.
    fn open_directory(&self, slot: &mut StoreSlot<R>, lock: Result<MountLock, MountError>) -> Result<(), MountError> {
        let StoreSlot::Closed(unmarked_files) = *slot else {
            return Ok(());
        };
        let (remote, config, activity) = (self.remote.clone(), self.config.clone(), self.activity.clone());
        match lock.and_then(|lock| MountedStore::open(remote, config, lock, unmarked_files, &self.options, activity)) {
            Ok(store) => {
                self.seen_versions.get_or_init(|| store.seen_versions().clone());
                *slot = StoreSlot::Open(Box::new(store));
                Ok(())
            }
            Err(error) => {
                if self.is_mount_path_vacant() {
                    *slot = StoreSlot::Closed(UnmarkedFiles::WrittenByAgent);
                }
                Err(error)
            }
        }
    }

    fn is_mount_path_vacant(&self) -> bool {
        match std::fs::read_dir(self.config.mount_path()) {
            Ok(mut entries) => entries.next().is_none(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    async fn download_initial_content(&self, slot: &mut StoreSlot<R>, policy: RetryPolicy) -> Result<(), MountError> {
        let Some(store) = slot.as_store() else {
            return Ok(());
        };
        store.download_initial_content(policy).await.map_err(|error| match error {
            SyncError::Api(cause) => MountError::Download { store_id: self.config.store_id.clone(), cause },
            SyncError::Directory(cause) => self.config.wrap_io_error(cause),
        })
    }

    /// Syncs every `interval`, or after the API's `Retry-After` if that is longer.
    async fn sync_periodically(self: &Arc<Self>, interval: Duration) -> ! {
        // Upload what an earlier run left.
        let mut result = self.sync_in_background().await;
        loop {
            let retry_after = result.err().and_then(|error| error.as_request_error()?.retry_after());
            sleep(interval.max(retry_after.unwrap_or_default())).await;
            let is_inactive = {
                let mut activity = self.activity.lock();
                let is_inactive = activity.is_inactive_for(interval.saturating_mul(INACTIVE_INTERVAL_COUNT));
                if is_inactive {
                    activity.listing_mode = ListingMode::Suspended;
                }
                is_inactive
            };
            result = if is_inactive { self.sync_in_background().await } else { self.sync_with_listing().await };
        }
    }

    fn lock_mount_state(&self) -> MutexGuard<'_, MountState> {
        self.mount_state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn log_sync_error(&self, error: &SyncError) {
        tracing::warn!(store_id = self.config.store_id, %error, "memory sync failed");
    }
}
