//! Claims work items from an environment's queue, and stops them.

use std::any::Any;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use agents_api::{
    Backoff, Client, Error, NO_HEARTBEAT, PollOptions, StopMode, Work, parse_sessions_token, retry_until,
};
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// The interval between non-blocking polls, and between polls while the API offers the same work item repeatedly.
const THROTTLED_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The timeout of one poll, ack or stop request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an ack is retried.
const ACK_RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stop is retried.
const STOP_RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// How a [`WorkPoller`] polls the queue.
#[derive(Clone, Debug)]
pub struct PollerOptions {
    /// How long the API holds each poll open while the queue is empty. The default and maximum is 999 ms. With zero,
    /// polls are one second apart.
    pub block: Duration,
    /// Also claim work items that another poll received longer ago than this and never acked. Default: the API's, 5 s.
    pub reclaim_older_than: Option<Duration>,
    /// The name with which this poller identifies itself to the API. Default: the hostname and a random suffix.
    pub worker_id: Option<String>,
    /// Stop polling once the queue is empty. Default: `false`.
    pub drain: bool,
    /// The maximum number of work items that [`WorkPoller::for_each`] handles concurrently. Default: 1.
    pub max_sessions: NonZeroUsize,
}

impl Default for PollerOptions {
    fn default() -> Self {
        Self {
            block: PollOptions::MAX_BLOCK,
            reclaim_older_than: None,
            worker_id: None,
            drain: false,
            max_sessions: NonZeroUsize::MIN,
        }
    }
}

/// Whether a poller knows that its own ack removed a work item from the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckState {
    /// The work item belongs to this poller.
    Confirmed,
    /// The API did not confirm the ack, so another worker may have the work item. The first heartbeat decides.
    Unconfirmed,
}

/// An acked work item. The API does not offer it again, so either serve it or [stop](Claim::stop) it.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The work item, as the poll returned it.
    pub work: Work,
    /// Whether the API confirmed the ack.
    pub ack_state: AckState,
    client: Client,
}

impl Claim {
    /// Stops the work item, which lets the session's next message queue a new one.
    ///
    /// This does not return the work to the queue: a session whose work item is stopped in mid-turn hangs.
    pub async fn stop(&self) -> Result<(), Error> {
        let item_client = match self.work.secret.as_ref().and_then(parse_sessions_token) {
            Some(token) => self.client.with_credential(&token)?,
            None => self.client.clone(),
        };
        let Work { environment_id, id: work_id, .. } = &self.work;
        if self.work.session_id().is_none() {
            // A health check passes with one heartbeat. If that is lost, the API at worst sends the check again.
            let _ = item_client.send_heartbeat(environment_id, work_id, NO_HEARTBEAT).await;
        }
        stop_work_item(&item_client, &self.client, environment_id, work_id).await
    }
}

/// Stops a work item with `item_client`, whose token cannot affect the session's next run. Falls back to
/// `environment_client` if that token has expired.
pub(crate) async fn stop_work_item(
    item_client: &Client,
    environment_client: &Client,
    environment_id: &str,
    work_id: &str,
) -> Result<(), Error> {
    let deadline = Instant::now() + STOP_RETRY_TIMEOUT;
    let item_client = item_client.with_timeout(REQUEST_TIMEOUT);
    let mut attempt_count = 0;
    let forced_stop = retry_until(deadline, || {
        attempt_count += 1;
        item_client.stop_work(environment_id, work_id, StopMode::Force)
    });
    match forced_stop.await {
        // A 401 on the first attempt means that the token had expired; on a later one, an earlier attempt may have
        // revoked it by succeeding. The fallback is not forced, because another worker may have the work item by then.
        Err(error) if error.status() == Some(401) && attempt_count == 1 => {
            retry_until(deadline, || environment_client.stop_work(environment_id, work_id, StopMode::Graceful)).await
        }
        result => result,
    }
}

/// Polls an environment's queue and acks each work item.
///
/// It sends no heartbeat, so whatever receives a work item must start to heartbeat immediately.
#[derive(Debug)]
pub struct WorkPoller {
    client: Client,
    environment_id: String,
    poll_options: PollOptions,
    drain: bool,
    max_sessions: NonZeroUsize,
    backoff: Backoff,
    next_poll_at: Instant,
    last_ack: Option<LastAck>,
}

#[derive(Debug)]
struct LastAck {
    work_id: String,
    acked_at: Instant,
}

impl WorkPoller {
    /// Creates a poller. `client` must hold the environment key.
    pub fn new(client: Client, environment_id: impl Into<String>, options: PollerOptions) -> Self {
        Self {
            client: client.with_timeout(REQUEST_TIMEOUT),
            environment_id: environment_id.into(),
            poll_options: PollOptions {
                block: options.block.min(PollOptions::MAX_BLOCK),
                reclaim_older_than: options.reclaim_older_than,
                worker_id: Some(options.worker_id.unwrap_or_else(generate_worker_id)),
            },
            drain: options.drain,
            max_sessions: options.max_sessions,
            backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(15)),
            next_poll_at: Instant::now(),
            last_ack: None,
        }
    }

    /// Claims the next work item. Returns `None` once `cancel` is cancelled or, with [`PollerOptions::drain`], once the
    /// queue is empty. Transient failures are retried, so an error means that the API permanently rejects the polls.
    ///
    /// Cancel with the token: dropping the future can lose a work item that is already acked.
    pub async fn next(&mut self, cancel: &CancellationToken) -> Result<Option<Claim>, Error> {
        loop {
            let Some(poll_result) = cancel.run_until_cancelled(self.poll_queue()).await else {
                return Ok(None);
            };
            let error = match poll_result {
                Ok(None) if self.drain => return Ok(None),
                Ok(None) => continue,
                Ok(Some(work)) => match self.claim_work(work).await {
                    Ok(claim) => return Ok(Some(claim)),
                    Err(error) => error,
                },
                Err(error) if error.is_transient() || error.status() == Some(409) => error,
                Err(error) => return Err(error),
            };
            tracing::warn!(%error, "cannot claim work; retrying");
            self.next_poll_at = Instant::now() + self.backoff.next_delay_after(&error);
        }
    }

    /// Spawns `handler` for each work item, and polls only while fewer than [`PollerOptions::max_sessions`] handlers
    /// are running. It stops polling when [`Self::next`] would, and then waits for the running handlers.
    ///
    /// If a handler panics, the panic is logged and its work item is stopped. The other handlers are not affected.
    pub async fn for_each<F>(
        mut self,
        cancel: &CancellationToken,
        mut handler: impl FnMut(Claim) -> F,
    ) -> Result<(), Error>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut handler_tasks = JoinSet::new();
        let result = loop {
            while handler_tasks.try_join_next().is_some() {}
            if handler_tasks.len() >= self.max_sessions.get() {
                handler_tasks.join_next().await;
            }
            match self.next(cancel).await {
                Ok(Some(claim)) => {
                    let future = catch_unwind(AssertUnwindSafe(|| handler(claim.clone())));
                    handler_tasks.spawn(async move {
                        if let Err(payload) = async { AssertUnwindSafe(future?).catch_unwind().await }.await {
                            stop_after_panic(&claim, payload).await;
                        }
                    })
                }
                Ok(None) => break Ok(()),
                Err(error) => break Err(error),
            };
        };
        while handler_tasks.join_next().await.is_some() {}
        result
    }

    pub(crate) fn max_sessions(&self) -> NonZeroUsize {
        self.max_sessions
    }

    async fn poll_queue(&mut self) -> Result<Option<Work>, Error> {
        // Even an elapsed `sleep_until` can wait for the timer's next tick.
        if self.next_poll_at > Instant::now() {
            sleep_until(self.next_poll_at).await;
        }
        let started_at = Instant::now();
        let work = self.client.poll_work(&self.environment_id, &self.poll_options).await?;
        if work.is_none() {
            self.backoff.reset();
            // If the API held the poll for the whole of `block`, this time has passed and the next poll is immediate.
            let block = self.poll_options.block;
            self.next_poll_at = started_at + if block.is_zero() { THROTTLED_POLL_INTERVAL } else { block / 2 };
        }
        Ok(work)
    }

    async fn claim_work(&mut self, mut work: Work) -> Result<Claim, Error> {
        work.environment_id.clone_from(&self.environment_id);
        let ack_state = self.ack_work(&work.id).await?;
        self.backoff.reset();
        let now = Instant::now();
        let previous_ack = self.last_ack.replace(LastAck { work_id: work.id.clone(), acked_at: now });
        if previous_ack.is_some_and(|ack| ack.work_id == work.id && now < ack.acked_at + THROTTLED_POLL_INTERVAL) {
            self.next_poll_at = now + THROTTLED_POLL_INTERVAL;
        }
        tracing::info!(work_id = work.id, session_id = work.session_id(), "claimed work");
        Ok(Claim { work, ack_state, client: self.client.clone() })
    }

    /// Fails only if the API certainly processed no attempt, in which case it offers the work item again.
    async fn ack_work(&mut self, work_id: &str) -> Result<AckState, Error> {
        let deadline = Instant::now() + ACK_RETRY_TIMEOUT;
        let mut may_have_acked = false;
        loop {
            let Err(error) = self.client.ack_work(&self.environment_id, work_id).await else {
                return Ok(AckState::Confirmed);
            };
            // A 409 means that the work item is already acked: by an earlier attempt if one lost its response, and
            // otherwise possibly by another worker.
            if error.status() == Some(409) {
                return Ok(if may_have_acked { AckState::Confirmed } else { AckState::Unconfirmed });
            }
            may_have_acked |= error.may_have_been_processed();
            let retry_at = Instant::now() + self.backoff.next_delay_after(&error);
            if !error.is_transient() || retry_at >= deadline {
                return if may_have_acked { Ok(AckState::Unconfirmed) } else { Err(error) };
            }
            sleep_until(retry_at).await;
        }
    }
}

/// The API never offers an acked work item again, so until it is stopped not even an interrupt queues its session.
async fn stop_after_panic(claim: &Claim, payload: Box<dyn Any + Send>) {
    let (work_id, session_id) = (&claim.work.id, claim.work.session_id());
    let panic = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    tracing::error!(work_id, session_id, panic, "the handler panicked; send user.interrupt to queue the session again");
    // After an unconfirmed ack, another worker may have the work item.
    if claim.ack_state == AckState::Confirmed
        && let Err(error) = claim.stop().await
    {
        tracing::error!(work_id, %error, "cannot stop the work item");
    }
}

fn generate_worker_id() -> String {
    let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname");
    let hostname = hostname.as_deref().map_or("sandbox-runner", str::trim);
    format!("{}-{:012x}", hostname.escape_default(), fastrand::u64(..1 << 48))
}
