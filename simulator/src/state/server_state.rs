//! All of the simulator's data, the lock around it, and timers that modify it later.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

use super::credentials::Credentials;
use super::environment::Environment;
use super::faults::{Fault, FaultSpec, Faults};
use super::memory::MemoryStore;
use super::request_log::RequestLog;
use super::session::Session;
use super::table::Table;
use super::work_item::{WorkItem, WorkRef};
use crate::error::{ApiError, Result};
use crate::switches::Switches;

/// A shared handle to the [`ServerState`].
#[derive(Clone)]
pub struct SharedState(Arc<Mutex<ServerState>>);

impl SharedState {
    pub fn new() -> Self {
        Self(Arc::new_cyclic(|weak_state| {
            Mutex::new(ServerState {
                environments: Table::new("Environment"),
                agents: Table::new("Agent"),
                sessions: Table::new("Session"),
                skills: Table::new("Skill"),
                memory_stores: Table::new("Memory store"),
                credentials: Credentials::default(),
                faults: Faults::default(),
                request_log: RequestLog::default(),
                timers: Timers(weak_state.clone()),
            })
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, ServerState> {
        // A panic in one request must not fail every other test that shares this simulator.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ServerState {
    pub environments: Table<Environment>,
    /// Agents in the API's representation.
    pub agents: Table<Value>,
    /// Includes deleted sessions, so that the control API can still return their records.
    pub sessions: Table<Session>,
    /// Each skill's versions, oldest first.
    pub skills: Table<Vec<SkillVersion>>,
    pub memory_stores: Table<MemoryStore>,
    pub credentials: Credentials,
    pub faults: Faults,
    pub request_log: RequestLog,
    pub timers: Timers,
}

pub struct SkillVersion {
    /// The version in the API's representation.
    pub json: Value,
    pub archive: Bytes,
}

impl ServerState {
    /// Returns a session, or a 404 if it does not exist or was deleted.
    pub fn get_session(&mut self, session_id: &str) -> Result<&mut Session> {
        match self.sessions.get_mut(session_id)? {
            session if session.is_deleted => Err(ApiError::not_found("Session", session_id)),
            session => Ok(session),
        }
    }

    /// Returns the switches of the session's environment.
    pub fn get_session_switches(&self, session_id: &str) -> Result<&Switches> {
        let environment_id = &self.sessions.get(session_id)?.environment_id;
        Ok(&self.environments.get(environment_id)?.switches)
    }

    /// Returns the agent that `reference` identifies. `reference` is an id, or an object with an `id` field.
    pub fn resolve_agent(&self, reference: &Value) -> Result<&Value> {
        let agent_id = reference.as_str().or(reference["id"].as_str());
        self.agents.get(agent_id.ok_or_else(|| ApiError::bad_request("an agent needs an id"))?)
    }

    pub fn get_work_item(&mut self, work: &WorkRef) -> Result<&mut WorkItem> {
        Ok(self.get_work_item_and_switches(work)?.0)
    }

    pub fn get_work_item_and_switches(&mut self, work: &WorkRef) -> Result<(&mut WorkItem, &Switches)> {
        let environment = self.environments.get_mut(&work.environment_id)?;
        Ok((environment.work_items.get_mut(&work.id)?, &environment.switches))
    }

    /// Activates a fault, for new requests and for event streams that are already open. Returns the fault's id.
    pub fn install_fault(&mut self, spec: FaultSpec) -> Result<u64> {
        let mut fault = Fault::new(spec)?;
        if fault.effect().affects_open_streams() {
            for session in self.sessions.values() {
                session.inject_stream_fault(&mut fault);
            }
        }
        Ok(self.faults.insert(fault))
    }
}

pub struct Timers(Weak<Mutex<ServerState>>);

impl Timers {
    /// Runs `action` after `delay`. An error from `action` means that its object no longer exists, and is ignored.
    pub fn schedule(&self, delay: Duration, action: impl FnOnce(&mut ServerState) -> Result<()> + Send + 'static) {
        let weak_state = self.0.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            if let Some(state) = weak_state.upgrade() {
                action(&mut SharedState(state).lock()).ok();
            }
        });
    }
}
