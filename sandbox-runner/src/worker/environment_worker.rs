//! The entry point for serving an environment.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use agents_api::{Client, Error, ExtraHeaders};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::finished::Finished;
use super::item_run::{ItemRun, SessionLock, WorkerConfig};
use super::options::WorkerOptions;
use super::supervision::Supervision;
use super::work_item::WorkItem;
use crate::fs::paths::file_name_for_id;
use crate::poller::{Claim, WorkPoller};
use crate::session::ExitReason;
use crate::toolset::{Directories, SetupError, ToolContext, Toolset};

/// Serves an environment's work items: holds each lease, executes the session's tool calls, and stops the work item.
///
/// A worker and its clones never serve the same session concurrently.
#[derive(Clone)]
pub struct EnvironmentWorker {
    config: WorkerConfig,
    session_locks: Arc<Mutex<HashMap<String, Weak<SessionLock>>>>,
}

impl EnvironmentWorker {
    /// Creates a worker. `client` holds the environment key; a sessions token is enough for [`Self::handle_item`].
    ///
    /// It creates the workdir and the state directory, so an unusable path fails before any work is claimed.
    pub fn new(client: Client, options: WorkerOptions) -> Result<Self, SetupError> {
        Directories::create(&options.tools)?;
        let config = WorkerConfig { client, options, toolset_factory: Arc::new(Toolset::standard) };
        Ok(Self { config, session_locks: Arc::default() })
    }

    /// Sets the function that builds each run's tools. The default is [`Toolset::standard`].
    pub fn with_tools(mut self, factory: impl Fn(Arc<ToolContext>) -> Toolset + Send + Sync + 'static) -> Self {
        self.config.toolset_factory = Arc::new(factory);
        self
    }

    pub(crate) fn set_extra_headers(&mut self, extra_headers: ExtraHeaders) {
        self.config.client = self.config.client.with_extra_headers(extra_headers);
    }

    /// Serves the work items that `poller` claims, until `cancel` is cancelled or the queue is drained. It fails only
    /// if the API permanently rejects the polls.
    ///
    /// If the poller's `max_sessions` is above 1, each session works in `<workdir>/<session id>`.
    pub async fn run(&self, poller: WorkPoller, cancel: &CancellationToken) -> Result<(), Error> {
        let needs_session_workdirs = poller.max_sessions().get() > 1;
        let handler = |claim: Claim| {
            let (mut worker, cancel) = (self.clone(), cancel.clone());
            if needs_session_workdirs && let Some(session_id) = claim.work.session_id() {
                worker.config.options.tools.workdir.push(file_name_for_id(session_id));
            }
            async move {
                worker.handle_item(claim.work.into(), &cancel).await;
            }
        };
        poller.for_each(cancel, handler).await
    }

    /// Serves one work item and then stops it, unless its lease was lost. When `cancel` is cancelled, running calls are
    /// cancelled and answered, and memory is uploaded, before this returns.
    pub async fn handle_item(&self, item: WorkItem, cancel: &CancellationToken) -> Finished {
        self.handle_item_with(item, Supervision::default(), cancel).await
    }

    /// Like [`Self::handle_item`], with a supervisor's inputs.
    pub(crate) async fn handle_item_with(
        &self,
        item: WorkItem,
        supervision: Supervision,
        cancel: &CancellationToken,
    ) -> Finished {
        let span = tracing::info_span!("item", work_id = item.work_id, session_id = item.session_id);
        let handle_item = async {
            let session_id = item.session_id.clone();
            let finished = match (ItemRun::start(&self.config, item, supervision.mode, cancel), session_id) {
                (Ok(run), Some(session_id)) => {
                    run.serve_and_stop(&session_id, &self.get_session_lock(&session_id), supervision).await
                }
                (Ok(run), None) => run.stop_without_serving().await,
                (Err(exit_reason), _) => Finished::unserved(exit_reason),
            };
            log_result(&finished);
            finished
        };
        handle_item.instrument(span).await
    }

    /// A session whose lease expired can be claimed again before its earlier run in this process has detected that. The
    /// lock makes the later run wait.
    fn get_session_lock(&self, session_id: &str) -> Arc<SessionLock> {
        let mut locks = self.session_locks.lock().expect("no code panics while it holds the lock");
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(session_id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(session_id.to_owned(), Arc::downgrade(&lock));
        lock
    }
}

fn log_result(finished: &Finished) {
    let Finished { ending: ExitReason { outcome, message, is_error }, stopped, .. } = finished;
    if *is_error {
        tracing::error!(?outcome, stopped, "{message}");
    } else {
        tracing::info!(?outcome, stopped, "{message}");
    }
}
