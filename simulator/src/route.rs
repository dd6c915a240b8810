//! The API's endpoints. Faults and the request log identify a route by its serialized name.

use axum::http::Method;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Poll,
    Ack,
    Heartbeat,
    Stop,
    Stats,
    WorkList,
    WorkRetrieve,
    WorkUpdate,
    Session,
    Stream,
    History,
    Send,
    SkillVersion,
    SkillContent,
    MemoryList,
    MemoryRetrieve,
    MemoryCreate,
    MemoryUpdate,
    MemoryDelete,
    EnvironmentCreate,
    EnvironmentRetrieve,
    AgentCreate,
    AgentArchive,
    SessionCreate,
    SessionArchive,
    SessionDelete,
    StoreCreate,
    StoreArchive,
}

impl Route {
    pub fn method_and_path(self) -> (Method, String) {
        const ENVIRONMENT: &str = "/v1/environments/{environment}";
        const SESSION: &str = "/v1/sessions/{session}";
        const SKILL: &str = "/v1/skills/{skill}/versions/{version}";
        const STORE: &str = "/v1/memory_stores/{store}";
        let (method, prefix, suffix) = match self {
            Self::Poll => (Method::GET, ENVIRONMENT, "/work/poll"),
            Self::Ack => (Method::POST, ENVIRONMENT, "/work/{work}/ack"),
            Self::Heartbeat => (Method::POST, ENVIRONMENT, "/work/{work}/heartbeat"),
            Self::Stop => (Method::POST, ENVIRONMENT, "/work/{work}/stop"),
            Self::Stats => (Method::GET, ENVIRONMENT, "/work/stats"),
            Self::WorkList => (Method::GET, ENVIRONMENT, "/work"),
            Self::WorkRetrieve => (Method::GET, ENVIRONMENT, "/work/{work}"),
            Self::WorkUpdate => (Method::POST, ENVIRONMENT, "/work/{work}"),
            Self::Session => (Method::GET, SESSION, ""),
            Self::Stream => (Method::GET, SESSION, "/events/stream"),
            Self::History => (Method::GET, SESSION, "/events"),
            Self::Send => (Method::POST, SESSION, "/events"),
            Self::SkillVersion => (Method::GET, SKILL, ""),
            Self::SkillContent => (Method::GET, SKILL, "/content"),
            Self::MemoryList => (Method::GET, STORE, "/memories"),
            Self::MemoryRetrieve => (Method::GET, STORE, "/memories/{memory}"),
            Self::MemoryCreate => (Method::POST, STORE, "/memories"),
            Self::MemoryUpdate => (Method::POST, STORE, "/memories/{memory}"),
            Self::MemoryDelete => (Method::DELETE, STORE, "/memories/{memory}"),
            Self::EnvironmentCreate => (Method::POST, "/v1/environments", ""),
            Self::EnvironmentRetrieve => (Method::GET, ENVIRONMENT, ""),
            Self::AgentCreate => (Method::POST, "/v1/agents", ""),
            Self::AgentArchive => (Method::POST, "/v1/agents/{agent}", "/archive"),
            Self::SessionCreate => (Method::POST, "/v1/sessions", ""),
            Self::SessionArchive => (Method::POST, SESSION, "/archive"),
            Self::SessionDelete => (Method::DELETE, SESSION, ""),
            Self::StoreCreate => (Method::POST, "/v1/memory_stores", ""),
            Self::StoreArchive => (Method::POST, STORE, "/archive"),
        };
        (method, format!("{prefix}{suffix}"))
    }
}
