//! Checks that the cluster would provision a workspace's volume. The environment controller and `doctor` share it.

use k8s_openapi::api::{core::v1::PersistentVolumeClaim, storage::v1::StorageClass};
use kube::{Api, ResourceExt, api::PostParams};

use crate::{
    crd::{Reason, StatusReason},
    error::{ErrorKind, Request, Verb},
};

/// Returns the name of the StorageClass that `pvc` would get.
pub async fn check_storage_class(
    kube: &kube::Client,
    namespace: &str,
    pvc: &PersistentVolumeClaim,
) -> Result<String, StatusReason> {
    // Admission fills in the default class, so an install with namespaced roles needs no cluster-wide list.
    let (pvcs, params) = (Api::namespaced(kube.clone(), namespace), PostParams { dry_run: true, ..Default::default() });
    let request = Request::new::<PersistentVolumeClaim>(Verb::DryRun, namespace, &pvc.name_any());
    let admitted = request.send(pvcs.create(&params, pvc)).await.map_err(|error| {
        let reason = match error.kind() {
            ErrorKind::QuotaExceeded => Reason::QuotaExceeded,
            ErrorKind::Denied => Reason::VolumeRefused,
            _ => Reason::KubernetesError,
        };
        StatusReason::new(reason, error.detail())
    })?;
    let Some(class) = admitted.spec.and_then(|spec| spec.storage_class_name) else {
        return Err(explain_missing_class("the cluster has no default StorageClass"));
    };
    let classes = Api::<StorageClass>::all(kube.clone());
    match Request::new::<StorageClass>(Verb::Get, "", &class).send(classes.get_opt(&class)).await {
        Ok(Some(_)) => Ok(class),
        Ok(None) => Err(explain_missing_class(&format!("StorageClass {class} does not exist"))),
        // Namespaced roles cannot read a StorageClass.
        Err(error) if error.kind() == ErrorKind::Denied => Ok(class),
        Err(error) => Err(StatusReason::new(Reason::KubernetesError, error.to_string())),
    }
}

fn explain_missing_class(problem: &str) -> StatusReason {
    let message = format!(
        "{problem}; set spec.workspace.storageClassName to a class that exists, or spec.workspace.type: Ephemeral to \
         lose workspaces between turns"
    );
    StatusReason::new(Reason::NoStorageClass, message)
}
