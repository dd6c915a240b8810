//! Signs and delivers an environment's webhooks, following the Standard Webhooks specification.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::Sha256;

use crate::clock::{Seconds, Time};
use crate::error::{ApiError, Result};
use crate::id::generate_id;

const MAX_ATTEMPTS: u32 = 3;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The body of `POST /_sim/environments/{id}/webhook`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    url: String,
    /// Every delivery is signed with each secret, as during a key rotation.
    secrets: Vec<String>,
    retry_seconds: Option<Seconds>,
}

#[derive(Clone, Serialize)]
pub struct DeliveryAttempt {
    id: String,
    #[serde(rename = "type")]
    event_type: &'static str,
    session_id: String,
    /// `None` if no response arrived.
    status: Option<u16>,
}

pub struct WebhookEndpoint {
    http: reqwest::Client,
    url: reqwest::Url,
    signing_keys: Vec<Hmac<Sha256>>,
    retry_delay: Duration,
    attempts: Mutex<Vec<DeliveryAttempt>>,
}

impl WebhookEndpoint {
    pub fn new(WebhookConfig { url, secrets, retry_seconds }: WebhookConfig) -> Result<Self> {
        let parse_key =
            |secret: &String| Hmac::new_from_slice(&STANDARD.decode(secret.strip_prefix("whsec_")?).ok()?).ok();
        let signing_keys = secrets.iter().map(parse_key).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty());
        let http_builder = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(REQUEST_TIMEOUT);
        Ok(Self {
            http: http_builder.redirect(reqwest::redirect::Policy::none()).build().map_err(ApiError::bad_request)?,
            url: url.parse().map_err(ApiError::bad_request)?,
            signing_keys: signing_keys
                .ok_or_else(|| ApiError::bad_request("secrets must be one or more of whsec_ and base64"))?,
            retry_delay: retry_seconds.map_or(DEFAULT_RETRY_DELAY, |delay| delay.0),
            attempts: Mutex::default(),
        })
    }

    pub fn list_attempts(&self) -> Vec<DeliveryAttempt> {
        self.attempts.lock().unwrap().clone()
    }

    /// Delivers the webhook in a new task. Deliveries run concurrently, so they may arrive in any order.
    pub fn spawn_delivery(self: &Arc<Self>, event_type: &'static str, session_id: &str) {
        let mut attempt =
            DeliveryAttempt { id: generate_id("whe"), event_type, session_id: session_id.into(), status: None };
        let data = json!({
            "type": event_type, "id": session_id, "session_id": session_id,
            "organization_id": "00000000-0000-4000-8000-000000000000", "workspace_id": "wrkspc_simulator",
        });
        let body = json!({"type": "event", "id": attempt.id, "created_at": Time::now().to_rfc3339(), "data": data});
        let endpoint = self.clone();
        tokio::spawn(async move {
            for _ in 0..MAX_ATTEMPTS {
                attempt.status = endpoint.send_signed_request(&attempt.id, body.to_string()).await;
                endpoint.attempts.lock().unwrap().push(attempt.clone());
                if matches!(attempt.status, Some(200..300)) {
                    return;
                }
                tokio::time::sleep(endpoint.retry_delay).await;
            }
        });
    }

    /// Returns the status code of the response, if one arrived.
    async fn send_signed_request(&self, webhook_id: &str, body: String) -> Option<u16> {
        let timestamp = jiff::Timestamp::now().as_second();
        let compute_signature = |key: &Hmac<Sha256>| {
            let signature = key.clone().chain_update(format!("{webhook_id}.{timestamp}.{body}")).finalize();
            format!("v1,{}", STANDARD.encode(signature.into_bytes()))
        };
        let request = self
            .http
            .post(self.url.clone())
            .header("content-type", "application/json")
            .header("webhook-id", webhook_id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", self.signing_keys.iter().map(compute_signature).collect::<Vec<_>>().join(" "));
        Some(request.body(body).send().await.ok()?.status().as_u16())
    }
}
