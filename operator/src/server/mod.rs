//! The operator's ports: health and metrics, the network canary's two, and the API's webhooks. Only the last is meant
//! to be exposed outside the cluster.

mod api_webhook;
mod canary;
mod health;
mod state;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::Context;
use axum::Router;
use runner_protocol::{CANARY_CONTROL_PORT, CANARY_PORT, CanaryTargets};
use tokio::{net::TcpListener, task::JoinSet};

pub use self::state::ServerState;

const HEALTH_PORT: u16 = 8080;
const WEBHOOK_PORT: u16 = 8082;

#[derive(clap::Args, Clone, Debug)]
pub struct ServerOptions {
    /// Where to serve /healthz, /readyz and /metrics [default: port 8080 on every address]
    #[arg(long)]
    listen: Option<SocketAddr>,
    /// Where to accept the connections that a NetworkPolicy must block [default: port 8081 on every address]
    #[arg(long)]
    canary_listen: Option<SocketAddr>,
    /// Where to accept the connections that a NetworkPolicy must allow [default: port 8083 on every address]
    #[arg(long)]
    canary_control_listen: Option<SocketAddr>,
    /// This Pod's IP addresses, at which session Pods verify their NetworkPolicy
    #[arg(long, env = "POD_IPS", value_delimiter = ',')]
    pub(crate) pod_ips: Vec<IpAddr>,
    /// Accept webhooks that are signed with one of the keys in this file
    #[arg(long)]
    webhook_key_file: Option<PathBuf>,
    /// Where to accept webhooks [default: port 8082 on every address]
    #[arg(long, requires = "webhook_key_file")]
    webhook_listen: Option<SocketAddr>,
}

/// Binds the ports and spawns their servers in `tasks`. The caller fills the returned state once the caches are ready.
pub async fn start_servers(options: ServerOptions, tasks: &mut JoinSet<()>) -> anyhow::Result<ServerState> {
    let state = ServerState::default();
    tasks.spawn(serve_http(bind_listener(options.listen, HEALTH_PORT).await?, health::build_router(state.clone())));
    if let Some(key_file) = options.webhook_key_file {
        let listener = bind_listener(options.webhook_listen, WEBHOOK_PORT).await?;
        let router = api_webhook::build_router(state.clone(), key_file, listener.local_addr()?.port())?;
        tasks.spawn(serve_http(listener, router));
    }
    // The canary port is bound first, because an answer from the control port must imply that it is listening.
    let canary_listener = bind_listener(options.canary_listen, CANARY_PORT).await?;
    let control_listener = bind_listener(options.canary_control_listen, CANARY_CONTROL_PORT).await?;
    let targets = CanaryTargets {
        addresses: options.pod_ips,
        control_port: control_listener.local_addr()?.port(),
        canary_port: canary_listener.local_addr()?.port(),
    };
    tasks.spawn(canary::serve_canary_port(canary_listener));
    tasks.spawn(canary::serve_control_port(control_listener, targets));
    Ok(state)
}

async fn serve_http(listener: TcpListener, router: Router) {
    axum::serve(listener, router).await.expect("axum retries a failed accept");
}

async fn bind_listener(address: Option<SocketAddr>, default_port: u16) -> anyhow::Result<TcpListener> {
    // The IPv6 wildcard accepts both families. The IPv4 wildcard is for a kernel without IPv6.
    let wildcards = vec![(Ipv6Addr::UNSPECIFIED, default_port).into(), (Ipv4Addr::UNSPECIFIED, default_port).into()];
    let addresses = address.map_or(wildcards, |address| vec![address]);
    TcpListener::bind(&*addresses).await.with_context(|| format!("cannot listen on {}", addresses[0]))
}
