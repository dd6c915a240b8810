//! Executes the actions that send a request to Kubernetes.

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{OptionFuture, try_join_all},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ObjectMeta};

use super::{
    error::{ActionError, require_value},
    task::{SessionTask, StepInput},
};
use crate::{
    builders::{self, Owner, PodNames, RunInstructions, WorkSecretParams},
    cache::{DeleteMode, PvcView},
    controllers::session::state_machine::{
        ActionResult, PodDeleteMode, SessionObject, StatusUpdate, Transition, list_secrets_to_refresh,
    },
    crd::{Phase, Run, SandboxSession, SessionSpec, SessionStatus, label},
    error::RequestError,
    kubelet_events::find_eviction_message,
};

/// The grace period of a Pod whose runner has exited. It is short because the session's next Pod waits for it.
const SIDECAR_GRACE_PERIOD_SECONDS: u32 = 10;

impl SessionTask {
    /// Reads the `SandboxSession`, and then concurrently the objects that its status names and the session's PVCs.
    pub(super) async fn refresh_cache(&self) -> Result<(), ActionError> {
        let (caches, key) = (&self.context.caches, &self.key);
        caches.sessions.refresh(key, &self.session_name).await?;
        let stored_session = caches.sessions.get(key, &self.session_name);
        let session = stored_session.as_deref().or(self.last_session.as_resource());
        let status = session.and_then(|session| session.status.as_ref());
        let pod = status.and_then(|status| status.pod.as_ref());
        let retiring_pod =
            status.and_then(|status| Some(&status.retiring.as_ref()?.pod)).filter(|name| Some(*name) != pod);
        let secrets = list_secrets_to_refresh(&caches.snapshot(key), &self.session_name, status);
        let linked_pvc = status.and_then(|status| status.volume_claim.as_ref());
        let other_pvcs: Vec<_> = (caches.pvcs.snapshot(key).iter_by_session(&self.session_name))
            .map(|pvc| pvc.name.clone())
            .filter(|name| Some(name) != linked_pvc)
            .collect();
        let results = tokio::join!(
            OptionFuture::from(pod.map(|name| caches.pods.refresh(key, name))),
            OptionFuture::from(retiring_pod.map(|name| caches.pods.refresh(key, name))),
            try_join_all(secrets.iter().map(|name| caches.secrets.refresh(key, name)))
                .map(|result| Some(result.map(drop))),
            OptionFuture::from(session.zip(linked_pvc).map(|(session, name)| self.refresh_linked_pvc(session, name))),
            try_join_all(other_pvcs.iter().map(|name| caches.pvcs.refresh(key, name)))
                .map(|result| Some(result.map(drop))),
        );
        Ok(<[_; 5]>::from(results).into_iter().flatten().collect::<Result<(), _>>()?)
    }

    /// Reads the PVC in `status.volumeClaim`, and labels it if it was recreated without its labels.
    async fn refresh_linked_pvc(&self, session: &SandboxSession, name: &str) -> Result<(), RequestError> {
        let pvcs = &self.context.caches.pvcs;
        let Some(pvc) = pvcs.read(&self.key, name).await? else { return Ok(()) };
        if pvcs.get(&self.key, name).is_none()
            && builders::is_pvc_name_of_session(name, &self.key.id, &self.session_name)
            && pvc.labels().get(label::SESSION).is_none_or(|session_name| *session_name == self.session_name)
        {
            let mut patch = builders::build_pvc_adoption_patch(session, name, &pvc.uid().unwrap_or_default());
            // Without its annotations, the PVC counts as restored.
            patch.metadata.annotations = None;
            pvcs.patch(&self.key, name, &patch).await?;
        }
        Ok(())
    }

    pub(super) async fn update_status(&mut self, update: &StatusUpdate, input: &StepInput) -> Result<(), ActionError> {
        let with_new_status = |session: &SandboxSession| SandboxSession {
            metadata: session.metadata.clone(),
            spec: session.spec.clone(),
            status: Some(update.status.clone()),
        };
        let session = match &input.snapshot.session {
            SessionObject::Stored(session) => {
                self.context.caches.sessions.replace_status(&self.key, session, &update.status).await?;
                with_new_status(session)
            }
            // A deleted `SandboxSession` is only recreated for a new run. The old run is shut down in memory.
            SessionObject::DeletedDuringRun(session) if update.transition != Transition::StartRun => {
                let session = with_new_status(session);
                self.last_session = SessionObject::DeletedDuringRun(Arc::new(session.clone()));
                session
            }
            SessionObject::DeletedDuringRun(_) | SessionObject::Absent => {
                self.create_session(&update.status, input).await?
            }
        };
        self.report_status_change(&session, input.snapshot.get_status(), &update.status);
        if update.status.phase != Phase::Running {
            self.release_requested = false;
        }
        Ok(())
    }

    /// Returns the stored object, whose UID an Event needs.
    async fn create_session(&self, status: &SessionStatus, input: &StepInput) -> Result<SandboxSession, ActionError> {
        let session_id = (self.work_item.as_ref().map(|work_item| &work_item.session_id))
            .or_else(|| input.snapshot.unlinked_pvc.as_ref()?.session_id.as_ref());
        let session_id = require_value(session_id.cloned(), "the session's ID")?;
        let session = SandboxSession {
            metadata: ObjectMeta {
                name: Some(self.session_name.clone()),
                labels: Some(builders::build_environment_labels(&self.key.id)),
                ..Default::default()
            },
            spec: SessionSpec { environment_id: self.key.id.clone(), session_id },
            status: Some(status.clone()),
        };
        Ok(self.context.caches.sessions.create(&self.key, &session).await?)
    }

    pub(super) async fn delete_session(&self) -> Result<(), ActionError> {
        Ok(self.context.caches.sessions.delete(&self.key, &self.session_name, DeleteMode::IfUnchanged).await?)
    }

    pub(super) async fn write_secret(
        &self,
        instructions: RunInstructions,
        input: &StepInput,
    ) -> Result<(), ActionError> {
        let status = input.require_status()?;
        let (existing_secret, work_item) = (input.snapshot.secret.as_deref(), self.work_item.as_deref());
        // A restore can set `status.run.baseUrl`, so the URL that a work secret is sent to comes with that secret.
        let polled = work_item.and_then(|item| {
            Some((item.work_secret.clone()?, item.custom_headers.clone(), item.offer.base_url.clone()))
        });
        let stored = || {
            let secret = existing_secret?;
            let assignment = secret.assignment.clone()?;
            Some((assignment.work_secret, assignment.custom_headers, secret.base_url.clone().unwrap_or_default()))
        };
        let (work_secret, custom_headers, base_url) = require_value(polled.or_else(stored), "the work secret")?;
        let secret = builders::build_work_secret(WorkSecretParams {
            session: input.require_session()?,
            run: &Run { base_url, ..require_value(status.run.clone(), "status.run")? },
            name: require_value(status.secret.as_deref(), "status.secret")?,
            work_secret,
            custom_headers,
            instructions,
            resource_version: existing_secret.and_then(|secret| secret.resource_version.as_deref()),
            warm_pod_uid: existing_secret.and_then(|secret| secret.pod_uid.as_deref()),
        });
        let secrets = &self.context.caches.secrets;
        match existing_secret {
            Some(_) => secrets.replace(&self.key, &secret).await?,
            None => drop(secrets.create(&self.key, &secret).await?),
        }
        // Without a patch, a running Pod only sees the new instructions at the kubelet's next periodic sync.
        if instructions.release_when_idle {
            self.patch_pod(input).await?;
        }
        Ok(())
    }

    /// Leaves the Secret alone unless it is this session's. It may be a warm Pod's Secret that was never filled.
    pub(super) async fn delete_secret(&self, name: &str) -> Result<(), ActionError> {
        let secrets = &self.context.caches.secrets;
        if secrets.get(&self.key, name).is_some_and(|secret| secret.session.as_ref() == Some(&self.session_name)) {
            secrets.delete(&self.key, name, DeleteMode::Graceful).await?;
        }
        Ok(())
    }

    pub(super) async fn create_pvc(&self, input: &StepInput) -> Result<(), ActionError> {
        let name = require_value(input.require_status()?.volume_claim.as_deref(), "status.volumeClaim")?;
        let pvc = input.require_template()?.build_pvc(Owner::Session(input.require_session()?), name);
        self.context.caches.pvcs.create(&self.key, &pvc).await?;
        Ok(())
    }

    pub(super) async fn adopt_pvc(&self, input: &StepInput) -> Result<(), ActionError> {
        let name = require_value(input.require_status()?.volume_claim.as_deref(), "status.volumeClaim")?;
        let (pvcs, session) = (&self.context.caches.pvcs, input.require_session()?);
        let uid = require_value(pvcs.snapshot(&self.key).get_version(name).map(|pvc| pvc.uid.clone()), "the PVC")?;
        pvcs.patch(&self.key, name, &builders::build_pvc_adoption_patch(session, name, &uid)).await?;
        // If an admission webhook undoes the patch, the next attempt must wait for the backoff.
        let is_adopted =
            |pvc: &Arc<PvcView>| !pvc.has_owner && pvc.session_id.is_some() && pvc.session_uid == session.uid();
        require_value(pvcs.get(&self.key, name).filter(is_adopted), "the effect of the PVC's patch").map(drop)
    }

    pub(super) async fn delete_discarded_pvc(&self, input: &StepInput) -> Result<(), ActionError> {
        let name = require_value(input.require_status()?.discarded_claim.as_deref(), "status.discardedClaim")?;
        Ok(self.context.caches.pvcs.delete(&self.key, name, DeleteMode::Graceful).await?)
    }

    pub(super) async fn dry_run_pod(&self, input: &StepInput) -> Result<(), ActionError> {
        self.context.caches.pods.dry_run(&self.key, &build_pod(input)?).await?;
        Ok(())
    }

    pub(super) async fn create_pod(&self, input: &StepInput) -> Result<(), ActionError> {
        self.context.caches.pods.create(&self.key, &build_pod(input)?).await?;
        Ok(())
    }

    pub(super) async fn patch_pod(&self, input: &StepInput) -> Result<(), ActionError> {
        let pod = require_value(input.snapshot.pod.as_deref(), "the run's Pod")?;
        let (session, template) = (input.require_session()?, input.get_template());
        let patch = builders::build_pod_adoption_patch(session, &pod.name, &pod.uid, template, Timestamp::now());
        Ok(self.context.caches.pods.patch(&self.key, &pod.name, &patch).await?)
    }

    pub(super) async fn get_eviction(&self, pod_uid: &str) -> Result<ActionResult, ActionError> {
        let message = find_eviction_message(&self.context.kube, &self.key.namespace, pod_uid).await?;
        Ok(message.map_or(ActionResult::Succeeded, ActionResult::Evicted))
    }

    pub(super) async fn delete_retiring_pod(&self, mode: PodDeleteMode, input: &StepInput) -> Result<(), ActionError> {
        let retiring = require_value(input.require_status()?.retiring.as_ref(), "status.retiring")?;
        let delete_mode = match mode {
            PodDeleteMode::Graceful => DeleteMode::Graceful,
            PodDeleteMode::SidecarsOnly => DeleteMode::WithGracePeriod(SIDECAR_GRACE_PERIOD_SECONDS),
            PodDeleteMode::Forced => DeleteMode::WithGracePeriod(0),
        };
        Ok(self.context.caches.pods.delete(&self.key, &retiring.pod, delete_mode).await?)
    }
}

fn build_pod(input: &StepInput) -> Result<Pod, ActionError> {
    let status = input.require_status()?;
    let names = PodNames {
        pod: require_value(status.pod.as_deref(), "status.pod")?,
        secret: require_value(status.secret.as_deref(), "status.secret")?,
        pvc: status.volume_claim.as_deref(),
    };
    Ok(input.require_template()?.build_pod(Owner::Session(input.require_session()?), names))
}
