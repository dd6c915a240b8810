//! Extracts the session token from the run's Secret.

use agents_api::ExtraHeaders;
use secrecy::{ExposeSecret, SecretString};

use super::snapshot::Snapshot;

/// Holds an API client for the current run's session token.
///
/// The client outlives the Secret, so that a run whose Secret is deleted can still be shut down with its own token.
pub struct TokenCache<Client> {
    entry: Option<Entry<Client>>,
}

struct Entry<Client> {
    secret_name: String,
    resource_version: Option<String>,
    client: Client,
}

impl<Client> Default for TokenCache<Client> {
    fn default() -> Self {
        Self { entry: None }
    }
}

impl<Client> TokenCache<Client> {
    /// Drops the client if `status.secret` has changed, and creates one for each version of the Secret that has a token.
    ///
    /// `create_client` receives the base URL of the API that issued the token, the token, and its extra headers.
    pub fn update(
        &mut self,
        snapshot: &Snapshot,
        create_client: impl FnOnce(&str, &SecretString, ExtraHeaders) -> Option<Client>,
    ) {
        let secret_name = snapshot.get_status().and_then(|status| status.secret.as_ref());
        self.entry.take_if(|entry| Some(&entry.secret_name) != secret_name);
        if let Some(secret) = &snapshot.secret
            && self.entry.as_ref().is_none_or(|entry| entry.resource_version != secret.resource_version)
            && let Some((assignment, base_url)) = secret.assignment.as_ref().zip(secret.base_url.as_ref())
            && let Some(token) = agents_api::parse_sessions_token(&assignment.work_secret)
            && let custom_headers = assignment.custom_headers.as_ref().map_or("", ExposeSecret::expose_secret)
            && let Ok(extra_headers) = ExtraHeaders::parse(custom_headers, "")
            && let Some(client) = create_client(base_url, &token, extra_headers)
        {
            let resource_version = secret.resource_version.clone();
            self.entry = Some(Entry { secret_name: secret.name.clone(), resource_version, client });
        }
    }

    pub fn get_client(&self) -> Option<&Client> {
        self.entry.as_ref().map(|entry| &entry.client)
    }
}
