//! Reads the kubelet's warnings. It reports a volume that does not mount, or a Pod sandbox that it cannot create, only
//! in Events. The same holds for an eviction after which every container exits with 0.

use std::collections::HashMap;

use k8s_openapi::api::events::v1::Event;
use kube::{Api, api::ListParams};

use crate::error::{Request, RequestError, Verb};

/// The scheduler's warnings are left out, because the Pod's status has them.
const KUBELET_WARNINGS: &str = "type=Warning,regarding.kind=Pod,reason!=FailedScheduling";
const MAX_EVENTS: u32 = 500;

/// Returns the latest warning about each Pod in `namespace`, as `REASON: NOTE`, by the Pod's UID.
pub async fn list_pod_warnings(kube: &kube::Client, namespace: &str) -> Result<HashMap<String, String>, RequestError> {
    let api = Api::<Event>::namespaced(kube.clone(), namespace);
    let params = ListParams::default().fields(KUBELET_WARNINGS).limit(MAX_EVENTS);
    let mut events = Request::new::<Event>(Verb::List, namespace, "").send(api.list(&params)).await?.items;
    events.sort_by_key(|event| event.deprecated_last_timestamp.clone());
    let to_warning = |event: Event| Some((event.regarding?.uid?, format!("{}: {}", event.reason?, event.note?)));
    Ok(events.into_iter().filter_map(to_warning).collect())
}

/// Returns the message with which the kubelet evicted the Pod that has `pod_uid`, if it did.
pub async fn find_eviction_message(
    kube: &kube::Client,
    namespace: &str,
    pod_uid: &str,
) -> Result<Option<String>, RequestError> {
    let api = Api::<Event>::namespaced(kube.clone(), namespace);
    let params = ListParams::default().fields(&format!("reason=Evicted,type=Warning,regarding.uid={pod_uid}"));
    let events = Request::new::<Event>(Verb::List, namespace, "").send(api.list(&params)).await?.items;
    Ok(events.into_iter().find_map(|event| event.note))
}
