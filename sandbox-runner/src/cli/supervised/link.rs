//! The runner's connections to its supervisor and to the Pod's other containers.
//!
//! The kubelet may restart the runner's container while the Pod keeps running. A run marker file beside the tool
//! server's socket lets the restarted runner detect that: the file is empty once a runner has started to serve, and
//! contains the report once a runner has finished.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use futures::FutureExt;
use runner_protocol::Report;
use tool_protocol::done_file_path;

use super::canary::spawn_canary_probe;
use super::liveness::spawn_liveness_updater;
use crate::cli::options::SupervisorOptions;
use crate::cli::process::get_current_executable;
use crate::fs::atomic_file::replace_file;
use crate::hooks::HookClient;
use crate::session::ExitReason;
use crate::tool_client::ToolClient;
use crate::worker::{Finished, Supervision};

#[derive(Clone, Copy, PartialEq, Eq)]
enum StartKind {
    First,
    /// An earlier runner in this Pod had started to serve.
    Restart,
}

pub struct SupervisorLink<'a> {
    options: &'a SupervisorOptions,
    run_marker: Option<PathBuf>,
    start_kind: StartKind,
    tool_client: Option<ToolClient>,
}

impl<'a> SupervisorLink<'a> {
    pub fn new(options: &'a SupervisorOptions) -> Self {
        let run_marker = options.sandbox_socket.as_ref().map(|socket| socket.with_added_extension("report"));
        let start_kind = match &run_marker {
            Some(path) if path.exists() => StartKind::Restart,
            _ => StartKind::First,
        };
        Self { options, run_marker, start_kind, tool_client: None }
    }

    /// Returns the run's report if an earlier runner in this Pod finished the run, or had already told the tool server
    /// to exit.
    pub fn read_previous_report(&self) -> Option<Report> {
        let content = fs::read(self.run_marker.as_ref()?).ok()?;
        if let Ok(report) = serde_json::from_slice(&content) {
            return Some(report);
        }
        let was_shutting_down = done_file_path(self.options.sandbox_socket.as_ref()?).exists();
        was_shutting_down
            .then(|| Finished::unserved(ExitReason::failed("the runner was killed during its shutdown")).into_report())
    }

    /// Starts everything that needs no assignment, so that a warm Pod has done it before its session arrives.
    pub fn start_services(&mut self) -> anyhow::Result<Supervision> {
        let options = self.options;
        if let Some(path) = &options.liveness_file {
            spawn_liveness_updater(path).with_context(|| format!("cannot create --liveness-file {path:?}"))?;
        }
        // The sockets are bound before the binary is published, so that each server's first connection succeeds.
        if let Some(path) = &options.sandbox_socket {
            let client = ToolClient::listen(path).with_context(|| format!("cannot bind --sandbox-socket {path:?}"))?;
            self.tool_client = Some(client);
        }
        let hook_client = match &options.hooks_socket {
            Some(path) => Some(
                HookClient::listen(path, options.start_deadline)
                    .with_context(|| format!("cannot bind --hooks-socket {path:?}"))?,
            ),
            None => None,
        };
        if let Some(path) = &options.publish_binary {
            publish_binary(path).with_context(|| format!("cannot write --publish-binary {path:?}"))?;
        }
        Ok(Supervision {
            mode: options.mode,
            external_tool_client: self.tool_client.clone(),
            hook_client,
            precondition: options.network_canary.map(|address| spawn_canary_probe(address).boxed()),
            ..Supervision::default()
        })
    }

    pub fn mark_as_serving(&self) -> anyhow::Result<()> {
        self.write_run_marker(b"")
    }

    /// Tells the other containers to exit, and writes the report.
    pub async fn finish_run(self, mut report: Report) -> anyhow::Result<()> {
        if let Some(tool_client) = &self.tool_client {
            tool_client.shutdown().await;
        }
        if let Some(socket) = &self.options.hooks_socket
            && let Err(error) = fs::write(done_file_path(socket), "")
        {
            tracing::warn!(%error, ?socket, "cannot tell the hook server to exit");
        }
        // The supervisor may delete a workspace in which no tool has run, and the earlier runner may have run one.
        report.ran_tools |= self.start_kind == StartKind::Restart;
        let report_json = serde_json::to_vec(&report)?;
        if let Err(error) = self.write_run_marker(&report_json) {
            tracing::warn!("{error:#}");
        }
        if let Some(path) = &self.options.report_file {
            // Written in place and not by a rename, because the kubelet bind-mounts the file itself.
            fs::write(path, &report_json).with_context(|| format!("cannot write --report-file {path:?}"))?;
        }
        Ok(())
    }

    fn write_run_marker(&self, content: &[u8]) -> anyhow::Result<()> {
        let Some(path) = &self.run_marker else { return Ok(()) };
        fs::write(path, content).with_context(|| format!("cannot write the run marker {path:?}"))
    }
}

/// Copies this program to `path` atomically, because the other containers execute the file as soon as it exists.
fn publish_binary(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    replace_file(path, File::open(get_current_executable())?, 0o755)
}
