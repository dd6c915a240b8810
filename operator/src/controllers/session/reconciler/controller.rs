//! Routes messages to session tasks, and starts a task on demand. A sleeping session has no task.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tracing::Instrument;

use super::{environment_source::EnvironmentSource, message::SessionMessage, task::SessionTask};
use crate::{
    cache::CacheKey,
    context::Context,
    controllers::supervisor::{RESTART_DELAY, catch_panic},
};

/// A session's environment, and the name of its `SandboxSession`.
type TaskKey = (CacheKey, String);

pub struct SessionController {
    context: Arc<Context>,
    environments: Arc<dyn EnvironmentSource>,
    inboxes: Mutex<HashMap<TaskKey, UnboundedSender<SessionMessage>>>,
}

impl SessionController {
    pub fn new(context: Arc<Context>, environments: Arc<dyn EnvironmentSource>) -> Arc<Self> {
        Arc::new(Self { context, environments, inboxes: Mutex::default() })
    }

    /// Delivers `message` to the session's task. Starts that task if there is none and the message needs one.
    pub fn send_message(self: &Arc<Self>, key: &CacheKey, session_name: &str, message: SessionMessage) {
        let task_key = (key.clone(), session_name.to_owned());
        let mut inboxes = self.inboxes.lock().unwrap();
        if let Some(sender) = inboxes.get(&task_key) {
            sender.send(message).ok();
            return;
        }
        if matches!(message, SessionMessage::ObjectChanged | SessionMessage::ReleaseRequested)
            && !self.has_run(key, session_name)
        {
            return;
        }
        let (sender, inbox) = mpsc::unbounded_channel();
        sender.send(message).ok();
        inboxes.insert(task_key.clone(), sender);
        let span = tracing::info_span!(parent: None, "session", namespace = key.namespace, name = session_name);
        tokio::spawn(self.clone().run_task(task_key, inbox).instrument(span));
    }

    fn has_run(&self, key: &CacheKey, session_name: &str) -> bool {
        let session = self.context.caches.sessions.get(key, session_name);
        session.is_some_and(|session| session.status.as_ref().is_some_and(|status| status.run.is_some()))
    }

    async fn run_task(self: Arc<Self>, task_key: TaskKey, mut inbox: UnboundedReceiver<SessionMessage>) {
        let (key, session_name) = task_key.clone();
        let create_task =
            || SessionTask::new(self.context.clone(), self.environments.clone(), key.clone(), session_name.clone());
        let mut task = create_task();
        loop {
            if catch_panic("session", task.run(&mut inbox)).await.is_none() {
                // As after a failover, the new task continues from the `SandboxSession` and the lease.
                task = create_task();
                tokio::time::sleep(RESTART_DELAY).await;
                continue;
            }
            // The inbox is checked and removed under one lock, so that no message is sent to a task that has exited.
            let mut inboxes = self.inboxes.lock().unwrap();
            if inbox.is_empty() {
                inboxes.remove(&task_key);
                return;
            }
        }
    }
}
