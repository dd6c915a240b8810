//! Starts the operator, and shuts it down.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, bail};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

pub use crate::server::ServerOptions;
use crate::{
    cache::Caches,
    config::Config,
    context::{Context, Replica},
    controllers::Controllers,
    server,
};

/// How long work items that are between their poll and their ack get to finish at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(700);

/// Runs until SIGTERM or SIGINT, or until another replica takes over as leader.
pub async fn run_operator(config: Config, replica: Replica, server_options: ServerOptions) -> anyhow::Result<()> {
    let config = Config { has_ipv6: server_options.pod_ips.iter().any(IpAddr::is_ipv6), ..config };
    let shutdown = cancel_on_signal()?;
    // These tasks must run for as long as the process does.
    let mut tasks = JoinSet::new();
    let server_state = server::start_servers(server_options, &mut tasks).await?;
    let kube = connect_to_kubernetes().await?;
    let (change_sender, mut changes) = mpsc::unbounded_channel();
    let caches = Caches::start(&kube, &config.watch_namespaces, &change_sender, &mut tasks);
    let Some(caches) = shutdown.run_until_cancelled(caches).await else { return Ok(()) };
    let context = Arc::new(Context::new(config, replica, kube, caches, shutdown, &mut tasks));
    let controllers = server_state.get_or_init(|| Arc::new(Controllers::new(context.clone())));

    let run_as_leader = async {
        // A standby keeps its caches current, and acts on no change.
        let discard_changes = async { while changes.recv().await.is_some() {} };
        tokio::select! {
            () = discard_changes => {}
            () = context.election.wait_until_leader() => {}
        }
        tracing::info!("leading");
        controllers.run(changes).await;
    };
    let finish_claims_on_shutdown = async {
        context.shutdown.cancelled().await;
        tokio::time::timeout(SHUTDOWN_TIMEOUT, controllers.registry().wait_for_claims_to_finish()).await.ok();
    };
    tokio::select! {
        () = run_as_leader => bail!("a controller stopped unexpectedly"),
        _ = tasks.join_next() => bail!("a background task stopped unexpectedly"),
        successor = context.election.run() => bail!("{successor} has taken the lead"),
        () = finish_claims_on_shutdown => context.election.resign().await,
    }
    Ok(())
}

fn cancel_on_signal() -> anyhow::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let token = CancellationToken::new();
    let task_token = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        task_token.cancel();
    });
    Ok(token)
}

async fn connect_to_kubernetes() -> anyhow::Result<kube::Client> {
    let mut config = kube::Config::infer().await.context("cannot find the Kubernetes API")?;
    // The proxy variables are for traffic that leaves the cluster.
    config.proxy_url = None;
    Ok(kube::Client::try_from(config)?)
}
