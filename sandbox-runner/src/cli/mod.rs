//! The `sandbox-runner` command line: a replacement for `ant beta:worker`, and the runner of a session Pod.
//!
//! Input has two stages. `args` declares the flags and variables, and `options` checks them and merges in the
//! operator's configuration. `run` and `poll` implement the two public commands.

mod args;
mod logging;
mod on_work;
mod options;
mod poll;
mod process;
mod run;
mod supervised;

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;

use self::args::{Command, CommonArgs, parse_command};
use self::logging::init_logging;

/// The `main` function of the `sandbox-runner` program. It forks and rewrites the process's environment, so it must be
/// called before any thread is started.
pub fn run_cli() -> ExitCode {
    process::disable_nss_modules();
    let command = match parse_command(std::env::args_os()) {
        Ok(command) => command,
        Err(help_or_version) if !help_or_version.use_stderr() => help_or_version.exit(),
        Err(error) => {
            eprint!("{}", redact_api_keys(&error.to_string()));
            // `ant` exits with 1 on a usage error, where clap would exit with 2.
            return ExitCode::FAILURE;
        }
    };
    match command {
        Command::Run(args) => {
            process::hide_credentials();
            run_async_command(&args.common, async |cancel| run::execute_run(&args, &cancel).await)
        }
        Command::Poll(args) => {
            let hidden_variables = process::hide_credentials();
            run_async_command(&args.common, async |cancel| poll::execute_poll(&args, hidden_variables, &cancel).await)
        }
        Command::ServeTools { socket } => {
            tool_server::serve_tools(socket.as_deref(), |url, builder| Ok(agents_api::build_http_client(url, builder)?))
        }
        Command::ServeHooks { socket } => tool_server::serve_hooks(&socket),
        Command::Alive { file } => supervised::check_liveness(&file),
        Command::CheckNetwork { address, timeout } => supervised::print_network_check(address, timeout),
    }
}

/// clap quotes an unexpected argument in its error, and a typo such as `--environment-key= KEY` makes the key one.
fn redact_api_keys(message: &str) -> String {
    let is_key_character = |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_');
    let mut segments = message.split("sk-ant-");
    let prefix = segments.next().unwrap_or_default().to_owned();
    segments.fold(prefix, |text, segment| text + "[redacted]" + segment.trim_start_matches(is_key_character))
}

/// Runs `command` on a single-threaded runtime, with a token that SIGINT and SIGTERM cancel.
fn run_async_command(
    args: &CommonArgs,
    command: impl AsyncFnOnce(CancellationToken) -> anyhow::Result<ExitCode>,
) -> ExitCode {
    init_logging(args.log_format, if args.debug { Level::DEBUG } else { Level::INFO });
    let run_to_completion = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async { command(cancel_on_signal()?).await });
        // Dropping the runtime would wait for blocking tasks, and a DNS lookup can hang.
        runtime.shutdown_background();
        result
    };
    run_to_completion().unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn cancel_on_signal() -> std::io::Result<CancellationToken> {
    let cancel = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signal, cancel) = (signal(kind)?, cancel.clone());
        tokio::spawn(async move {
            signal.recv().await;
            cancel.cancel();
        });
    }
    Ok(cancel)
}
