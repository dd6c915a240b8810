//! A session's status, and the skills and memory stores that a worker must set up for it.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use reqwest::Method;
use serde::Deserialize;

use crate::client::Client;
use crate::error::Result;
use crate::serde_helpers::{empty_as_none, invalid_as_default, null_as_default};
use crate::session_state::ToolConcurrency;

/// A session, with the fields that a worker needs.
#[derive(Clone, Debug, Deserialize)]
pub struct Session {
    /// The id of the session.
    pub id: String,
    /// The status at the time of the response.
    pub status: SessionStatus,
    /// The application's key-value metadata.
    #[serde(default, deserialize_with = "invalid_as_default")]
    pub metadata: BTreeMap<String, String>,
    /// When the session last changed.
    #[serde(default, deserialize_with = "invalid_as_default")]
    pub updated_at: Option<Timestamp>,
    #[serde(default, deserialize_with = "null_as_default")]
    async_tools: Feature,
    #[serde(default, deserialize_with = "null_as_default")]
    agent: Agent,
    #[serde(default, deserialize_with = "null_as_default")]
    resources: Vec<Resource>,
}

/// The status of a session.
#[derive(Clone, Copy, Debug, Deserialize, Hash, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum SessionStatus {
    /// Between turns, before the first turn, or waiting for a tool result or a confirmation.
    Idle,
    /// The agent is processing a turn.
    Running,
    /// The server is about to retry the turn after a transient error.
    Rescheduling,
    /// Ended or archived.
    Terminated,
    /// An unrecognized status.
    #[serde(other)]
    Unknown,
}

/// An agent's reference to a version of a skill.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct SkillRef {
    /// The id of the skill.
    pub skill_id: String,
    /// A version id or `latest`. `None` also means the latest version.
    #[serde(default, deserialize_with = "empty_as_none")]
    pub version: Option<String>,
}

/// A memory store that is attached to a session.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct MemoryStore {
    /// The id of the store.
    pub memory_store_id: String,
    /// Whether the session may write to the store.
    #[serde(default, deserialize_with = "null_as_default")]
    pub access: Access,
    /// The directory in which the agent expects the store. Not validated.
    #[serde(default, deserialize_with = "empty_as_none")]
    pub mount_path: Option<String>,
    /// The display name of the store.
    #[serde(default, deserialize_with = "empty_as_none")]
    pub name: Option<String>,
}

/// A session's access level to a memory store.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// The session may read and write memories.
    #[default]
    ReadWrite,
    /// The session may only read memories. An unrecognized level is treated as read-only.
    #[serde(other)]
    ReadOnly,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Resource {
    MemoryStore(MemoryStore),
    #[serde(untagged)]
    Unsupported(UnsupportedResource),
}

/// A resource of a session that is not a valid [`MemoryStore`], so a worker cannot provide it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default)]
pub struct UnsupportedResource {
    /// The type of the resource, such as `github_repository`. Not validated.
    #[serde(rename = "type", deserialize_with = "invalid_as_default")]
    pub kind: String,
    /// The path at which the agent expects the resource. Not validated.
    #[serde(deserialize_with = "invalid_as_default")]
    pub mount_path: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Agent {
    #[serde(deserialize_with = "invalid_as_default")]
    id: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    skills: Vec<SkillRef>,
    #[serde(deserialize_with = "invalid_as_default")]
    multiagent: Option<Multiagent>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Multiagent {
    #[serde(deserialize_with = "null_as_default")]
    agents: Vec<Agent>,
    #[serde(deserialize_with = "null_as_default")]
    subagents: Feature,
    #[serde(deserialize_with = "null_as_default")]
    workflows: Feature,
}

/// An optional feature of a session or an agent, with the agents that it adds when its type is `enabled`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Feature {
    #[serde(rename = "type")]
    kind: String,
    #[serde(deserialize_with = "null_as_default")]
    predefined_agents: Vec<Agent>,
}

impl Feature {
    fn is_enabled(&self) -> bool {
        self.kind == "enabled"
    }
}

impl Session {
    /// The id of the session's agent.
    pub fn agent_id(&self) -> Option<&str> {
        self.agent.id.as_deref()
    }

    /// Whether one thread may run several tool calls concurrently.
    pub fn tool_concurrency(&self) -> ToolConcurrency {
        if self.async_tools.is_enabled() { ToolConcurrency::Async } else { ToolConcurrency::Sequential }
    }

    /// The skills of the agent, followed by those of its subagents. Only the first reference to each skill is included.
    pub fn skills(&self) -> Vec<&SkillRef> {
        let subagents = self.agent.multiagent.iter().flat_map(|multiagent| {
            let features = [&multiagent.subagents, &multiagent.workflows].into_iter();
            let enabled = features.filter(|feature| feature.is_enabled());
            multiagent.agents.iter().chain(enabled.flat_map(|feature| &feature.predefined_agents))
        });
        let mut skill_ids = HashSet::new();
        std::iter::once(&self.agent)
            .chain(subagents)
            .flat_map(|agent| &agent.skills)
            .filter(|skill| skill_ids.insert(&skill.skill_id))
            .collect()
    }

    /// The memory stores that are attached to the session.
    pub fn memory_stores(&self) -> impl Iterator<Item = &MemoryStore> {
        self.resources.iter().filter_map(|resource| match resource {
            Resource::MemoryStore(store) => Some(store),
            Resource::Unsupported(_) => None,
        })
    }

    /// The resources that are attached to the session and are not among its [memory stores](Self::memory_stores).
    pub fn unsupported_resources(&self) -> impl Iterator<Item = &UnsupportedResource> {
        self.resources.iter().filter_map(|resource| match resource {
            Resource::MemoryStore(_) => None,
            Resource::Unsupported(resource) => Some(resource),
        })
    }
}

impl Client {
    /// Retrieves a session.
    pub async fn session(&self, session_id: &str) -> Result<Session> {
        self.fetch_json(self.build_request(Method::GET, &["sessions", session_id])?).await
    }
}
