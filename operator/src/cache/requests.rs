//! Uncached reads and writes. Each stores its response, so the caller reads its own writes at once.

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::Serialize;
use tokio::time::Instant;

use super::{
    decode::Decoded,
    shared::Cache,
    store::Presence,
    view::{CacheKey, View},
};
use crate::{
    crd::label,
    error::{Request, RequestError, Verb},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeleteMode {
    /// With the object's own grace period.
    Graceful,
    /// With this grace period in seconds. With 0, a Pod is removed without confirmation from its kubelet.
    WithGracePeriod(u32),
    /// Only if the object still has the cached resource version.
    IfUnchanged,
}

impl<V: View> Cache<V> {
    /// Reads one object from the API server.
    pub async fn refresh(&self, key: &CacheKey, name: &str) -> Result<(), RequestError> {
        self.read(key, name).await.map(drop)
    }

    /// Like [`Self::refresh`], but returns the object as it is stored, even if it is not the operator's.
    pub async fn read(&self, key: &CacheKey, name: &str) -> Result<Option<V::Object>, RequestError> {
        let requested_at = Instant::now();
        let response = Self::describe_request(Verb::Get, key, name).send(self.decoding_api(key).get_opt(name)).await?;
        let object = response.and_then(|decoded| decoded.0.ok());
        let cached_key = object.as_ref().and_then(|object| self.find_key(object));
        if cached_key.as_ref() != Some(key) {
            self.mark_missing(key, name, requested_at);
        }
        if let Some(object) = &object {
            // An object of the operator's is not cached if it lost its label while no watch was open.
            let has_lost_label =
                !object.labels().contains_key(label::ENVIRONMENT_ID) && !V::derive_labels(object).is_empty();
            self.insert(object.clone(), cached_key.as_ref().or(has_lost_label.then_some(key)), Presence::Present);
        }
        Ok(object)
    }

    /// Reads every object in the key's namespace from the API server.
    pub async fn refresh_namespace(&self, key: &CacheKey) -> Result<(), RequestError> {
        let request = Self::describe_request(Verb::List, key, "");
        for object in request.send(self.decoding_api(key).list(&ListParams::default())).await? {
            self.store_response(key, object);
        }
        Ok(())
    }

    /// Creates the object, and returns it as the API server stored it.
    pub async fn create(&self, key: &CacheKey, object: &V::Object) -> Result<V::Object, RequestError> {
        let request = Self::describe_request(Verb::Create, key, &object.name_any());
        let created = request.send(self.api(key).create(&PostParams::default(), object)).await?;
        self.insert(created.clone(), Some(key), Presence::Present);
        Ok(created)
    }

    /// Returns the object as it would be after admission, without creating it.
    pub async fn dry_run(&self, key: &CacheKey, object: &V::Object) -> Result<V::Object, RequestError> {
        let params = PostParams { dry_run: true, ..Default::default() };
        Self::describe_request(Verb::DryRun, key, &object.name_any()).send(self.api(key).create(&params, object)).await
    }

    pub async fn replace(&self, key: &CacheKey, object: &V::Object) -> Result<(), RequestError> {
        self.send_replace(key, object).await.map(drop)
    }

    /// Creates or overwrites the object, and returns it as the API server stored it.
    pub async fn upsert(&self, key: &CacheKey, object: &V::Object) -> Result<V::Object, RequestError> {
        if self.get(key, &object.name_any()).is_none() {
            match self.create(key, object).await {
                Err(error) if error.is_stale() => {}
                result => return result,
            }
        }
        self.send_replace(key, object).await
    }

    /// Applies a JSON merge patch.
    pub async fn patch(
        &self,
        key: &CacheKey,
        name: &str,
        patch: impl Serialize + std::fmt::Debug,
    ) -> Result<(), RequestError> {
        self.send_patch(key, name, &Patch::Merge(patch)).await
    }

    /// Replaces a status that is not a subresource, if the object still has the resource version of `object`. The
    /// metadata stays as it is stored, including what the cache has dropped.
    pub async fn replace_status(
        &self,
        key: &CacheKey,
        object: &V::Object,
        status: impl Serialize,
    ) -> Result<(), RequestError> {
        let operations = serde_json::json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": object.resource_version()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations).expect("the operations form a JSON patch"));
        self.send_patch(key, &object.name_any(), &patch).await
    }

    /// Applies a JSON merge patch to the status subresource.
    pub async fn patch_status(&self, key: &CacheKey, name: &str, patch: serde_json::Value) -> Result<(), RequestError> {
        let (api, params, patch) = (self.decoding_api(key), PatchParams::default(), Patch::Merge(patch));
        let request = Self::describe_request(Verb::PatchStatus, key, name);
        self.store_response(key, request.send(api.patch_status(name, &params, &patch)).await?);
        Ok(())
    }

    /// Deletes the cached object. A UID precondition protects a later object with the same name.
    pub async fn delete(&self, key: &CacheKey, name: &str, mode: DeleteMode) -> Result<(), RequestError> {
        let Some(version) = self.snapshot(key).get_version(name).cloned() else { return Ok(()) };
        let resource_version = (mode == DeleteMode::IfUnchanged).then(|| version.resource_version.to_string());
        let params = DeleteParams {
            preconditions: Some(Preconditions { uid: Some(version.uid), resource_version }),
            grace_period_seconds: if let DeleteMode::WithGracePeriod(seconds) = mode { Some(seconds) } else { None },
            ..DeleteParams::background()
        };
        let response =
            Self::describe_request(Verb::Delete, key, name).send(self.decoding_api(key).delete(name, &params)).await;
        match response.map(|object_or_status| object_or_status.left()?.0.ok()) {
            Ok(Some(object)) => {
                let is_terminating = object.meta().deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0)
                    || !object.finalizers().is_empty();
                self.insert(object, Some(key), if is_terminating { Presence::Present } else { Presence::Deleted });
            }
            Ok(None) => self.mark_missing(key, name, Instant::now()),
            Err(error) if error.is_stale() => {
                self.refresh(key, name).await?;
                if self.get(key, name).is_some() {
                    return Err(error);
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn send_patch(
        &self,
        key: &CacheKey,
        name: &str,
        patch: &Patch<impl Serialize + std::fmt::Debug>,
    ) -> Result<(), RequestError> {
        let (api, params) = (self.decoding_api(key), PatchParams::default());
        let patched = Self::describe_request(Verb::Patch, key, name).send(api.patch(name, &params, patch)).await?;
        self.store_response(key, patched);
        Ok(())
    }

    async fn send_replace(&self, key: &CacheKey, object: &V::Object) -> Result<V::Object, RequestError> {
        let name = object.name_any();
        let request = Self::describe_request(Verb::Replace, key, &name);
        let stored = request.send(self.api(key).replace(&name, &PostParams::default(), object)).await?;
        self.insert(stored.clone(), Some(key), Presence::Present);
        Ok(stored)
    }

    fn store_response(&self, key: &CacheKey, response: Decoded<V::Object>) {
        if let Ok(object) = response.0 {
            self.insert(object, Some(key), Presence::Present);
        }
    }

    /// For a response that can hold fields which the operator did not write.
    fn decoding_api(&self, key: &CacheKey) -> Api<Decoded<V::Object>> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    fn api(&self, key: &CacheKey) -> Api<V::Object> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    fn describe_request(verb: Verb, key: &CacheKey, name: &str) -> Request {
        Request::new::<V::Object>(verb, &key.namespace, name)
    }
}
