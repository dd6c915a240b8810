//! Verifies that the Pod's NetworkPolicy is enforced, with the protocol that [`CanaryTargets`] belongs to.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use futures::future::try_join_all;
use runner_protocol::{CANARY_TIMEOUT, CanaryFailure, CanaryTargets, IpFamily};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::ip_families::list_usable_families;
use crate::session::ExitReason;

/// How long the canary must stay unreachable. This is about a hundred round trips within a cluster, and still a small
/// part of a Pod's start time.
const PROBE_TIMEOUT: Duration = Duration::from_millis(200);
/// One probe opens several connections, so that a single lost packet is not mistaken for a policy.
const CONNECTION_COUNT: u32 = 3;
/// The delay between the starts of one probe's connections.
const CONNECTION_INTERVAL: Duration = Duration::from_millis(50);
/// The time that a probe's last connection has left. Every connection gets it, even if CPU throttling delays its start.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// Shorter than TCP's first retransmission, because a new connection may also reach another replica.
const CONTROL_CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const CONTROL_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: u64 = 4096;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Starts to check immediately. `service` is the address of the operator's control port. The returned future succeeds
/// once the policy is verified, and fails if that has not happened within [`CANARY_TIMEOUT`].
pub fn spawn_canary_probe(service: SocketAddr) -> impl Future<Output = Result<(), ExitReason>> {
    let task = tokio::spawn(wait_for_enforcement(service, CANARY_TIMEOUT));
    async move {
        let result = match task.await.expect("the probe neither panics nor is aborted") {
            // A warm Pod awaits the result only when it is assigned, which can be hours after the failure.
            Err(_) => check_enforcement(service).await,
            verified => verified,
        };
        result.map_err(|failure| ExitReason::error(failure.outcome(), format!("{failure}; {}", failure.suggest_fix())))
    }
}

/// `sandbox-runner check-network`: prints a `Result<(), CanaryFailure>` as JSON, for `kubectl sandbox doctor`.
pub fn print_network_check(service: SocketAddr, check_timeout: Duration) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let result = runtime.block_on(wait_for_enforcement(service, check_timeout));
            println!("{}", serde_json::json!(result));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("cannot start the async runtime: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn wait_for_enforcement(service: SocketAddr, check_timeout: Duration) -> Result<(), CanaryFailure> {
    let deadline = Instant::now() + check_timeout;
    let mut has_logged = false;
    loop {
        match check_enforcement(service).await {
            Err(failure) if Instant::now() < deadline => {
                if !std::mem::replace(&mut has_logged, true) {
                    tracing::info!(%failure, "waiting for the NetworkPolicy");
                }
                sleep(RETRY_DELAY).await;
            }
            result => return result,
        }
    }
}

async fn check_enforcement(service: SocketAddr) -> Result<(), CanaryFailure> {
    let targets = fetch_targets(service).await.map_err(|error| build_inconclusive(service, &error))?;
    // The interfaces are read only now, when the network is known to be up.
    let mut families = list_usable_families();
    families.insert(IpFamily::from(service.ip()));
    try_join_all(families.into_iter().map(|family| check_family(&targets, family))).await.map(drop)
}

async fn fetch_targets(service: SocketAddr) -> io::Result<CanaryTargets> {
    let mut stream = connect_to_control_port(service).await?.take(MAX_REPLY_BYTES);
    let mut reply = Vec::new();
    timeout(CONTROL_REPLY_TIMEOUT, stream.read_to_end(&mut reply)).await??;
    Ok(serde_json::from_slice(&reply)?)
}

/// Both ports belong to one process, and no Service balances them. So if the control port accepts a connection before
/// and after the probe, then the canary port was listening during it.
async fn check_family(targets: &CanaryTargets, family: IpFamily) -> Result<(), CanaryFailure> {
    let address = targets.addresses.iter().copied().find(|&address| IpFamily::from(address) == family);
    let address = address.ok_or(CanaryFailure::NoTarget(family))?;
    let [control, canary] = [targets.control_port, targets.canary_port].map(|port| SocketAddr::new(address, port));
    let started_at = Instant::now();
    check_reachable(control).await?;
    // On a slow network, a connection that is allowed needs longer too.
    check_unreachable(canary, started_at.elapsed() * 2).await?;
    check_reachable(control).await
}

async fn check_reachable(control: SocketAddr) -> Result<(), CanaryFailure> {
    connect_to_control_port(control).await.map(drop).map_err(|error| build_inconclusive(control, &error))
}

async fn connect_to_control_port(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(CONTROL_CONNECT_TIMEOUT, TcpStream::connect(address)).await?
}

async fn check_unreachable(canary: SocketAddr, extra_timeout: Duration) -> Result<(), CanaryFailure> {
    let probe_deadline = Instant::now() + PROBE_TIMEOUT;
    let try_connection = |index| async move {
        sleep(CONNECTION_INTERVAL * index).await;
        let deadline = probe_deadline.max(Instant::now() + MIN_CONNECT_TIMEOUT) + extra_timeout;
        match timeout_at(deadline, TcpStream::connect(canary)).await {
            Ok(Ok(_stream)) => Err(CanaryFailure::Reachable(canary)),
            Ok(Err(error)) if is_firewall_rejection(error.kind()) => Ok(()),
            Ok(Err(error)) => Err(build_inconclusive(canary, &error)),
            Err(_elapsed) => Ok(()),
        }
    };
    try_join_all((0..CONNECTION_COUNT).map(try_connection)).await.map(drop)
}

/// Whether a firewall that rejects packets, instead of dropping them, causes this error. A local failure, such as
/// running out of file descriptors, says nothing about the policy. Nor does a reset, which can follow a handshake.
fn is_firewall_rejection(kind: ErrorKind) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, PermissionDenied};
    matches!(kind, ConnectionRefused | HostUnreachable | NetworkUnreachable | PermissionDenied)
}

fn build_inconclusive(address: SocketAddr, error: &io::Error) -> CanaryFailure {
    CanaryFailure::Inconclusive { address, cause: error.to_string() }
}
