//! The two ports with which a Pod verifies its NetworkPolicy. [`CanaryTargets`] belongs to their protocol.

use std::{io::Write, time::Duration};

use runner_protocol::CanaryTargets;
use tokio::net::{TcpListener, TcpStream};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Accepts connections and closes them. A client only tests whether it can connect.
pub async fn serve_canary_port(listener: TcpListener) {
    loop {
        drop(accept_connection(&listener).await);
    }
}

/// Sends `targets` to each client. A sandbox can reach this port, so it reads nothing and keeps no connection open.
pub async fn serve_control_port(listener: TcpListener, targets: CanaryTargets) {
    let reply = serde_json::to_vec(&targets).expect("addresses and ports serialize to JSON");
    loop {
        // The reply fits a new socket's buffer, so the non-blocking write fails only if the client is gone.
        let stream = accept_connection(&listener).await.into_std();
        stream.and_then(|mut stream| stream.write_all(&reply)).ok();
    }
}

async fn accept_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn the_control_port_sends_the_targets_to_each_client_and_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let targets = CanaryTargets { addresses: vec![address.ip()], control_port: address.port(), canary_port: 1 };
        tokio::spawn(serve_control_port(listener, targets.clone()));
        for _ in 0..2 {
            let mut reply = Vec::new();
            TcpStream::connect(address).await.unwrap().read_to_end(&mut reply).await.unwrap();
            assert_eq!(serde_json::from_slice::<CanaryTargets>(&reply).unwrap(), targets);
        }
    }
}
