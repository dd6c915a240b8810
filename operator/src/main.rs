//! The `sandbox-operator` command. Under the name `kubectl-sandbox` it is the plugin `kubectl sandbox`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::Parser;
use sandbox_operator::{
    cli,
    config::Config,
    context::Replica,
    crd,
    run::{ServerOptions, run_operator},
    telemetry::{LogFormat, Telemetry},
};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: cli::ClusterOptions,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Admin(cli::Command),
    /// Run the controller
    Run {
        /// The operator's settings, as the chart writes them
        #[arg(long)]
        config: PathBuf,
        #[arg(long, value_enum, default_value = "json")]
        log_format: LogFormat,
        #[command(flatten)]
        replica: Replica,
        #[command(flatten)]
        servers: ServerOptions,
    },
    /// Print the CustomResourceDefinitions
    Crds,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()).await else { return ExitCode::SUCCESS };
    // A closed pipe, as in `| head`, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {}", cli::format_error(&error));
    }
    ExitCode::FAILURE
}

async fn run(Arguments { command, cluster }: Arguments) -> anyhow::Result<()> {
    match command {
        Command::Admin(command) => command.run(cluster).await,
        Command::Run { config, log_format, replica, servers } => {
            let telemetry = Telemetry::start(log_format)?;
            let result = run_operator(Config::load(&config)?, replica, servers).await;
            telemetry.flush().await;
            result
        }
        Command::Crds => Ok(io::stdout().write_all(crd::render_crds_yaml()?.as_bytes())?),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_conflict() {
        super::Arguments::command().debug_assert();
    }
}
