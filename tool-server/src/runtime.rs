//! Prepares the process of either server: isolates it from the commands that it will run, and starts tokio.
//!
//! A server runs on one thread. It uses more only for searches and for large reads.

use std::process::ExitCode;
use std::{fs, io};

use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};

use crate::output::OverflowFiles;
use crate::process::children::ChildRegistry;
use crate::process::supervisor::fork_supervised_server;

/// Runs `serve` in a process that none of its descendants outlives. An error is printed after `subcommand`.
///
/// Call it before any thread is started, because it may fork.
pub fn run_server(
    subcommand: &str,
    serve: impl AsyncFnOnce(&ChildRegistry, &OverflowFiles) -> io::Result<()>,
) -> ExitCode {
    match try_run_server(serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{subcommand}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn try_run_server(serve: impl AsyncFnOnce(&ChildRegistry, &OverflowFiles) -> io::Result<()>) -> io::Result<()> {
    set_cloexec_on_inherited_descriptors();
    // Commands run with this process's user ID. This denies them access to its memory and file descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let overflow_files = OverflowFiles::default();
    // PID 1 needs no supervisor: commands cannot kill it, and the kernel kills them all when it exits.
    if getpid().is_init() {
        reset_fault_signal_handlers();
    } else {
        fork_supervised_server(|| overflow_files.remove_all())?;
    }
    set_child_subreaper(Some(getpid()))?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async { serve(&ChildRegistry::start()?, &overflow_files).await });
    // A search thread that is blocked in the file system must not delay the exit.
    runtime.shutdown_background();
    result
}

/// Prevents commands from inheriting file descriptors that the runner's parent process left open.
fn set_cloexec_on_inherited_descriptors() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    let descriptors = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for descriptor in descriptors.filter(|&descriptor: &libc::c_int| descriptor > libc::STDERR_FILENO) {
        // SAFETY: setting this flag accesses no memory and closes nothing in this process.
        #[allow(unsafe_code)]
        unsafe {
            libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC)
        };
    }
}

/// Prevents a command from signalling PID 1 with SIGSEGV or SIGBUS. The kernel delivers to PID 1 only the signals that
/// it has handlers for, and Rust's runtime installs handlers for these two.
fn reset_fault_signal_handlers() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs no code in this process. A real fault still terminates it.
        #[allow(unsafe_code)]
        unsafe {
            libc::signal(signal, libc::SIG_DFL)
        };
    }
}
