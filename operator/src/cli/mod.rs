//! `kubectl sandbox`: the commands that an administrator runs with a kubeconfig.
//!
//! Each command has its own module. The commands share `connection` (finding objects in the cluster), `helper_pod`
//! (short-lived Pods), `wait` and `output`.

mod archive;
mod connection;
mod cp;
mod doctor;
mod helper_pod;
mod output;
mod purge;
mod smoke;
mod status;
mod stop;
mod wait;

use std::path::PathBuf;

use anyhow::Result;
pub use connection::ClusterOptions;
use connection::Connection;
pub use output::format_error;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show environments and their sessions
    Status(status::Options),
    /// Check that an environment can serve sessions, and suggest a fix for each failed check
    Doctor(doctor::Options),
    /// Copy files out of a session's workspace, whether or not its Pod is running
    Cp(cp::Options),
    /// End a session's current run with an error that the agent sees, and keep its workspace
    Stop(stop::Options),
    /// Delete one session's workspace, or those that are old or orphaned
    Purge(purge::Options),
    /// Run one real session end to end with your API key, then delete it
    Smoke(smoke::Options),
    /// Write a tar archive of PATH, which is relative to ROOT, to stdout. `cp` runs this in a Pod
    #[command(hide = true)]
    Pack { root: PathBuf, path: PathBuf },
    /// Wait for a signal. This is the main process of the helper Pod of `cp`
    #[command(hide = true)]
    Hold,
}

impl Command {
    pub async fn run(self, cluster_options: ClusterOptions) -> Result<()> {
        // The future is lazy, so the commands that run in a Pod need no kubeconfig.
        let connection = Connection::open(cluster_options);
        match self {
            Self::Status(options) => status::run(&connection.await?, options).await,
            Self::Doctor(options) => doctor::run(&connection.await?, options).await,
            Self::Cp(options) => cp::run(&connection.await?, options).await,
            Self::Stop(options) => stop::run(&connection.await?, options).await,
            Self::Purge(options) => purge::run(&connection.await?, options).await,
            Self::Smoke(options) => smoke::run(&connection.await?, options).await,
            Self::Pack { root, path } => archive::pack_archive(&root, &path, std::io::stdout().lock()),
            Self::Hold => wait::run_until_signal(std::future::pending()).await,
        }
    }
}
