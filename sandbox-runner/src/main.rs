//! The `sandbox-runner` program.

fn main() -> std::process::ExitCode {
    sandbox_runner::run_cli()
}
