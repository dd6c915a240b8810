//! The three kinds of credential, and the registry of those that were issued.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::error::{ApiError, Result};
use crate::id::generate_id;

/// The organisation's API key, which is the only credential that exists at startup.
pub const API_KEY: &str = "sk-ant-api03-simulator";

/// The only part of a credential that the request log and the records contain.
#[derive(Clone, Copy, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    ApiKey,
    EnvironmentKey,
    SessionsToken,
    /// The credential is missing or was never issued.
    Unknown,
}

/// The identity behind a request's credential.
#[derive(Clone)]
pub enum Caller {
    ApiKey,
    EnvironmentKey { environment_id: String, key: String },
    SessionsToken(SessionsToken),
    Unknown,
}

#[derive(Clone)]
pub struct SessionsToken {
    pub environment_id: String,
    pub work_id: String,
    /// The index in the work item's runs.
    pub run_index: usize,
    pub issued_at: Time,
    /// The environment key of the poll that returned this token.
    pub issuer_key: Option<String>,
}

impl Caller {
    pub fn kind(&self) -> CredentialKind {
        match self {
            Self::ApiKey => CredentialKind::ApiKey,
            Self::EnvironmentKey { .. } => CredentialKind::EnvironmentKey,
            Self::SessionsToken(_) => CredentialKind::SessionsToken,
            Self::Unknown => CredentialKind::Unknown,
        }
    }

    /// The environment that an environment key or a sessions token is scoped to.
    pub fn environment_id(&self) -> Option<&str> {
        match self {
            Self::EnvironmentKey { environment_id, .. } => Some(environment_id),
            Self::SessionsToken(token) => Some(&token.environment_id),
            Self::ApiKey | Self::Unknown => None,
        }
    }

    /// The session that a sessions token is scoped to. A session and its work item have the same id.
    pub fn session_id(&self) -> Option<&str> {
        match self {
            Self::SessionsToken(token) => Some(&token.work_id),
            _ => None,
        }
    }
}

/// Revoked and expired credentials stay registered, so that the request log can attribute a rejected request.
#[derive(Default)]
pub struct Credentials {
    callers_by_credential: HashMap<String, Caller>,
    revoked_keys: HashSet<String>,
}

impl Credentials {
    pub fn identify_caller(&self, credential: &str) -> Caller {
        match self.callers_by_credential.get(credential) {
            Some(caller) => caller.clone(),
            None if credential == API_KEY => Caller::ApiKey,
            None => Caller::Unknown,
        }
    }

    pub fn issue_environment_key(&mut self, environment_id: &str) -> String {
        let key = generate_id("sk-ant-oat01-sim");
        let caller = Caller::EnvironmentKey { environment_id: environment_id.to_owned(), key: key.clone() };
        self.callers_by_credential.insert(key.clone(), caller);
        key
    }

    /// Registers `token`, and returns the credential that authenticates as it.
    pub fn issue_sessions_token(&mut self, token: SessionsToken) -> String {
        let credential = generate_id("sk-ant-req-sim");
        self.callers_by_credential.insert(credential.clone(), Caller::SessionsToken(token));
        credential
    }

    pub fn revoke_environment_key(&mut self, key: String) -> Result<()> {
        if self.identify_caller(&key).kind() != CredentialKind::EnvironmentKey {
            return Err(ApiError::bad_request("not an environment key"));
        }
        self.revoked_keys.insert(key);
        Ok(())
    }

    pub fn is_key_revoked(&self, key: &str) -> bool {
        self.revoked_keys.contains(key)
    }
}
