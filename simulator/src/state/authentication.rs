//! Checks whether a credential is still valid, and issues the work secret that carries a sessions token.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;

use super::credentials::{Caller, SessionsToken};
use super::records::Actor;
use super::server_state::ServerState;
use super::work_item::WorkRef;
use crate::clock::Time;
use crate::error::{ApiError, Result};
use crate::switches::RedeliveredSecret;

impl ServerState {
    /// Fails with a 401 if the caller's credential is unknown, revoked or expired.
    pub fn authenticate_caller(&self, caller: &Caller) -> Result<()> {
        match caller {
            Caller::Unknown => Err(ApiError::unauthenticated("invalid or missing credential")),
            Caller::EnvironmentKey { key, .. } if self.credentials.is_key_revoked(key) => {
                Err(ApiError::unauthenticated("the environment key was revoked"))
            }
            Caller::SessionsToken(token) => self.authenticate_token(token),
            Caller::ApiKey | Caller::EnvironmentKey { .. } => Ok(()),
        }
    }

    fn authenticate_token(&self, token: &SessionsToken) -> Result<()> {
        let environment = self.environments.get(&token.environment_id)?;
        let switches = &environment.switches;
        let run = &environment.work_items.get(&token.work_id)?.runs[token.run_index];
        let is_issuer_revoked = token.issuer_key.as_ref().is_some_and(|key| self.credentials.is_key_revoked(key));
        let grace_period = switches.token_outlives_run_seconds.0;
        let message = if is_issuer_revoked && switches.revoking_key_ends_tokens {
            "the sessions token's environment key was revoked"
        } else if run.tokens_revoked_at.is_some_and(|revoked_at| token.issued_at < revoked_at) {
            "the sessions token was revoked"
        } else if switches.token_lifetime_seconds.is_some_and(|lifetime| token.issued_at.elapsed() >= lifetime.0) {
            "the sessions token has expired"
        } else if run.stopped_at.is_some_and(|stopped_at| stopped_at.elapsed() >= grace_period) {
            "the sessions token's run is over"
        } else {
            return Ok(());
        };
        Err(ApiError::unauthenticated(message))
    }

    /// Returns the `secret` for a delivery of `work` to `poller`, or `None` if the `issue_secret` switch is off.
    pub fn issue_work_secret(&mut self, work: &WorkRef, poller: &Caller) -> Result<Option<String>> {
        let environment = self.environments.get_mut(&work.environment_id)?;
        let item = environment.work_items.get_mut(&work.id)?;
        let switches = &environment.switches;
        if !switches.issue_secret {
            return Ok(None);
        }
        let run_index = item.runs.len() - 1;
        let run = item.current_run_mut();
        match (&run.secret, switches.redelivered_secret) {
            (Some(secret), RedeliveredSecret::Same) => return Ok(Some(secret.clone())),
            (Some(_), RedeliveredSecret::Replaces) => run.tokens_revoked_at = Some(Time::now()),
            (Some(_), RedeliveredSecret::Adds) | (None, _) => {}
        }
        let token = self.credentials.issue_sessions_token(SessionsToken {
            environment_id: work.environment_id.clone(),
            work_id: work.id.clone(),
            run_index,
            issued_at: Time::now(),
            issuer_key: match poller {
                Caller::EnvironmentKey { key, .. } => Some(key.clone()),
                _ => None,
            },
        });
        let secret = BASE64_URL_SAFE_NO_PAD.encode(json!({"sessions_token": token}).to_string());
        run.secret = Some(secret.clone());

        if let Some(lifetime) = switches.token_lifetime_seconds
            && switches.token_expiry_stops_work
        {
            let (work, expiring_secret) = (work.clone(), Some(secret.clone()));
            self.timers.schedule(lifetime.0, move |state| {
                let run = state.get_work_item(&work)?.current_run();
                if run.secret == expiring_secret && run.acked_at.is_some() {
                    state.end_run(&work, Actor::TokenExpiry)?;
                }
                Ok(())
            });
        }
        Ok(Some(secret))
    }
}
