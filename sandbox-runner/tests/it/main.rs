//! Tests the tools as the runner calls them: through the tool client and the real `sandbox-runner serve-tools`.

// The library does not export its tool client, and Cargo gives the binary's path only to integration tests. This
// crate therefore compiles the client's source as one of its own modules.
#[path = "../../src/tool_client/mod.rs"]
mod tool_client;

mod bash;
mod custom_tools;
mod faulty_server;
mod files;
mod fixture;
mod large_results;
mod media;
mod poller;
mod search;
mod server_process;
