//! The server side of the Managed Agents worker protocol, with scripts in place of a model.
//!
//! The simulator checks that the other crates conform to the protocol, so it shares no wire type with them.
//!
//! From the top layer down:
//!
//! - `handlers` implements the real API's endpoints, and `control` the test-only endpoints under `/_sim`.
//! - `middleware` logs each API request, injects faults, and checks headers and credentials.
//! - `state` has the data and its rules: queues, leases, sessions, scripted agents and memory stores.
//!
//! `docs/simulator.md` is the manual.

#![deny(missing_docs)]

mod clock;
mod control;
mod error;
mod handlers;
mod id;
mod middleware;
mod optional_fields;
mod route;
mod state;
mod switches;

use axum::serve::ListenerExt;
use tokio::net::TcpListener;

pub use state::credentials::API_KEY;
use state::server_state::SharedState;

/// Serves a simulator with empty state on `listener`, until the future is dropped.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let app = handlers::build_router().nest("/_sim", control::build_router()).with_state(SharedState::new());
    let listener = listener.tap_io(|socket| {
        // This fails only for a socket that is already closed.
        socket.set_nodelay(true).ok();
    });
    axum::serve(listener, app).await
}
