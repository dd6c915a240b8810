//! Only the leader polls, so a standby forwards each delivery to it with the original signature.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Mutex,
    time::Duration,
};

use anyhow::Context as _;
use axum::{
    body::Bytes,
    http::{HeaderMap, StatusCode},
};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::signature::SIGNATURE_HEADERS;
use crate::{
    context::Context,
    error::{Request, Verb},
};

pub const WEBHOOK_PATH: &str = "/webhook";

/// Marks a forwarded delivery, so that two replicas that each take the other for the leader do not loop.
pub const RELAYED_HEADER: &str = "sandbox-operator-relayed";
const FORWARD_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Relay {
    http: reqwest::Client,
    /// Every replica listens on this port.
    port: u16,
    /// The leader's Pod name and IP address from the last lookup.
    cached_leader: Mutex<Option<(String, IpAddr)>>,
}

impl Relay {
    pub fn new(port: u16) -> anyhow::Result<Self> {
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(FORWARD_TIMEOUT).build()?;
        Ok(Self { http, port, cached_leader: Mutex::default() })
    }

    /// Returns the status code of the leader's response.
    pub async fn forward_delivery(
        &self,
        context: &Context,
        headers: &HeaderMap,
        body: Bytes,
    ) -> anyhow::Result<StatusCode> {
        let leader = SocketAddr::new(self.resolve_leader(context).await?, self.port);
        let mut delivery =
            self.http.post(format!("http://{leader}{WEBHOOK_PATH}")).header(RELAYED_HEADER, "1").body(body);
        for (name, value) in headers.iter().filter(|(name, _)| SIGNATURE_HEADERS.contains(&name.as_str())) {
            delivery = delivery.header(name, value);
        }
        // A Pod whose network sandbox is recreated keeps its name and gets another IP address.
        Ok(delivery.send().await.inspect_err(|_| *self.cached_leader.lock().unwrap() = None)?.status())
    }

    async fn resolve_leader(&self, context: &Context) -> anyhow::Result<IpAddr> {
        let name = context.election.get_observed_leader().context("no leader is known yet")?.identity;
        if let Some((_, address)) =
            self.cached_leader.lock().unwrap().as_ref().filter(|(cached_name, _)| *cached_name == name)
        {
            return Ok(*address);
        }
        let namespace = &context.replica.namespace;
        let pods = Api::<Pod>::namespaced(context.kube.clone(), namespace);
        let pod = Request::new::<Pod>(Verb::Get, namespace, &name).send(pods.get(&name)).await?;
        let address =
            pod.status.and_then(|status| status.pod_ip).context("the leader's Pod has no IP address")?.parse()?;
        *self.cached_leader.lock().unwrap() = Some((name, address));
        Ok(address)
    }
}
