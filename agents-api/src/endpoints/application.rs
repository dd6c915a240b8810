//! The application-side endpoints that a smoke test needs. They require an API key.

use std::collections::BTreeMap;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Client;
use crate::error::Result;
use crate::page::Page;

#[derive(Deserialize)]
struct CreatedObject {
    id: String,
}

impl Client {
    /// Creates an agent that may use the built-in tools without confirmation, and returns its id.
    pub async fn create_agent(&self, name: &str, model: &str) -> Result<String> {
        let agent = json!({"name": name, "model": model, "tools": [{"type": "agent_toolset_20260401"}]});
        self.create_object("agents", &agent).await
    }

    /// Archives an agent.
    pub async fn archive_agent(&self, agent_id: &str) -> Result<()> {
        self.fetch_body(self.build_request(Method::POST, &["agents", agent_id, "archive"])?).await.map(drop)
    }

    /// Creates a session, and returns its id.
    pub async fn create_session(
        &self,
        agent_id: &str,
        environment_id: &str,
        title: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<String> {
        let session =
            json!({"agent": agent_id, "environment_id": environment_id, "title": title, "metadata": metadata});
        self.create_object("sessions", &session).await
    }

    /// Deletes a session. The API rejects the request while the session is running.
    pub async fn delete_session(&self, session_id: &str) -> Result<()> {
        self.fetch_body(self.build_request(Method::DELETE, &["sessions", session_id])?).await.map(drop)
    }

    /// Sends a `user.message` event that contains `text`.
    pub async fn send_message(&self, session_id: &str, text: &str) -> Result<()> {
        self.send_event(session_id, json!({"type": "user.message", "content": [{"type": "text", "text": text}]})).await
    }

    /// Sends a `user.interrupt` event, which ends the current turn.
    pub async fn interrupt_session(&self, session_id: &str) -> Result<()> {
        self.send_event(session_id, json!({"type": "user.interrupt"})).await
    }

    /// Returns the oldest 200 events of a session as raw JSON, including tool output.
    pub async fn list_first_events(&self, session_id: &str) -> Result<Vec<Value>> {
        let request = self.build_request(Method::GET, &["sessions", session_id, "events"])?;
        Ok(self.fetch_json::<Page<Value>>(request.query(&[("order", "asc"), ("limit", "200")])).await?.data)
    }

    async fn create_object(&self, collection: &str, object: &Value) -> Result<String> {
        Ok(self.fetch_json::<CreatedObject>(self.build_request(Method::POST, &[collection])?.json(object)).await?.id)
    }

    async fn send_event(&self, session_id: &str, event: Value) -> Result<()> {
        let request = self.build_request(Method::POST, &["sessions", session_id, "events"])?;
        self.fetch_body(request.json(&json!({"events": [event]}))).await.map(drop)
    }
}
