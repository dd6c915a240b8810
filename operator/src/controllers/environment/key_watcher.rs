//! Watches the Secret that holds the environment key. The operator watches no other Secret of the user's.

use std::pin::pin;

use agents_api::ExtraHeaders;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    runtime::{
        WatchStreamExt,
        watcher::{Event, watcher},
    },
};
use secrecy::SecretString;
use sha2::{Digest, Sha256};

use super::{context::EnvironmentContext, handle::EnvironmentHandle};
use crate::{
    cache::{build_watch_backoff, build_watch_config},
    crd::{Reason, SecretKeyRef, StatusReason},
};

/// The optional entries of the key's Secret, with the values of `ANTHROPIC_CUSTOM_HEADERS` and `ANTHROPIC_WORKSPACE_ID`.
const CUSTOM_HEADERS_ENTRY: &str = "anthropic-custom-headers";
const WORKSPACE_ID_ENTRY: &str = "anthropic-workspace-id";

/// Keeps the handle's API client current, and restarts the watch when the Secret's name or the base URL changes.
pub async fn run(context: &EnvironmentContext, handle: &EnvironmentHandle) {
    let mut changes = handle.subscribe();
    loop {
        let resource = handle.resource();
        let (key_ref, base_url) = (&resource.spec.environment_key_secret_ref, resource.spec.base_url());
        let spec_changed = changes.wait_for(|current| {
            current.resource.spec.environment_key_secret_ref != *key_ref || current.resource.spec.base_url() != base_url
        });
        tokio::select! {
            () = watch_secret(context, handle, key_ref, base_url) => {}
            _ = spec_changed => {}
        }
        handle.clear_client();
    }
}

async fn watch_secret(
    context: &EnvironmentContext,
    handle: &EnvironmentHandle,
    key_ref: &SecretKeyRef,
    base_url: &str,
) {
    let secrets = Api::<Secret>::namespaced(context.operator.kube.clone(), &handle.key.namespace);
    // kube's `watch_object` would do the same, but it cannot set the watch timeout.
    let config = build_watch_config().fields(&format!("metadata.name={}", key_ref.name));
    let mut events = pin!(watcher(secrets, config).backoff(build_watch_backoff()));
    let (mut listed_secret, mut last_digest) = (None, None);
    while let Some(event) = events.next().await {
        let secret = match event {
            Ok(Event::Init) => continue,
            Ok(Event::InitApply(secret)) => {
                listed_secret = Some(secret);
                continue;
            }
            Ok(Event::InitDone) => listed_secret.take(),
            Ok(Event::Apply(secret)) => Some(secret),
            Ok(Event::Delete(_)) => None,
            Err(error) => {
                tracing::warn!(%error, secret = key_ref.name, "cannot watch the Secret that holds the environment key");
                continue;
            }
        };
        let entries = read_entries(secret.as_ref(), key_ref);
        let digest = Some(entries.clone().map(|entries| entries.map(Sha256::digest)));
        if digest != last_digest {
            last_digest = digest;
            handle.set_client(entries.and_then(|[key, custom_headers, workspace_id]| {
                let extra_headers = ExtraHeaders::parse(custom_headers, workspace_id).map_err(|error| {
                    let entries = format!("{CUSTOM_HEADERS_ENTRY} or {WORKSPACE_ID_ENTRY} of Secret {}", key_ref.name);
                    StatusReason::new(Reason::KeyInvalid, format!("entry {entries} is not valid: {error}"))
                })?;
                context.operator.create_api_client(base_url, &SecretString::from(key), extra_headers)
            }));
            context.registry.notify_duplicates(&handle.key);
        }
    }
}

/// Returns the environment key, the custom headers and the workspace ID. The last two are empty if they are absent.
fn read_entries<'a>(secret: Option<&'a Secret>, key_ref: &SecretKeyRef) -> Result<[&'a str; 3], StatusReason> {
    let (name, key_entry) = (&key_ref.name, key_ref.key());
    let explain_missing = |message| StatusReason::new(Reason::SecretMissing, message);
    let secret = secret.ok_or_else(|| explain_missing(format!("Secret {name} does not exist in this namespace")))?;
    let read_entry = |entry: &str| {
        let value = secret.data.as_ref().and_then(|data| data.get(entry));
        value.map(|value| str::from_utf8(&value.0)).transpose().map_err(|_| {
            let message = format!("entry {entry} of Secret {name} is not UTF-8 text; was it saved as UTF-16?");
            StatusReason::new(Reason::KeyInvalid, message)
        })
    };
    let key =
        read_entry(key_entry)?.ok_or_else(|| explain_missing(format!("Secret {name} has no entry {key_entry}")))?;
    Ok([
        key,
        read_entry(CUSTOM_HEADERS_ENTRY)?.unwrap_or_default(),
        read_entry(WORKSPACE_ID_ENTRY)?.unwrap_or_default(),
    ])
}
