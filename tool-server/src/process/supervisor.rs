//! A parent process that cleans up after a server.
//!
//! Outside a container, a command or the kernel can kill the server. Its descendants would then be reparented to init
//! and keep running. The supervisor is a subreaper, so it inherits and kills them instead.

use std::fs::File;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{io, process, ptr};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, set_child_subreaper, setsid, wait};

use super::tree;

const TERMINATION_SIGNALS: [libc::c_int; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// Forks, and returns only in the child, which becomes the server. The process must have a single thread.
///
/// The parent becomes the supervisor. When the server exits, it kills the server's descendants, calls `cleanup` and
/// exits with the server's exit code.
pub fn fork_supervised_server(cleanup: impl FnOnce()) -> io::Result<()> {
    set_child_subreaper(Some(getpid()))?;
    // The server can be serving before the supervisor runs again, and a signal must not kill the supervisor then.
    mask_termination_signals(libc::SIG_BLOCK);
    // SAFETY: the process has a single thread, as `serve_tools` and `serve_hooks` require of their callers.
    #[allow(unsafe_code)]
    let fork_result = unsafe { libc::fork() };
    if fork_result < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(server_pid) = Pid::from_raw(fork_result) else {
        // The server gets its own process session, so that no signal to a process group kills both processes.
        setsid()?;
        mask_termination_signals(libc::SIG_UNBLOCK);
        return Ok(());
    };

    // Standard input may be the runner's socket, which must close when the server exits.
    rustix::stdio::dup2_stdin(File::open("/")?)?;
    forward_termination_signals(server_pid);
    mask_termination_signals(libc::SIG_UNBLOCK);
    let exit_code = wait_for_server(server_pid);
    tree::kill_and_reap_own_descendants();
    cleanup();
    process::exit(exit_code)
}

/// `operation` is `SIG_BLOCK` or `SIG_UNBLOCK`.
fn mask_termination_signals(operation: libc::c_int) {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set before the other calls read it.
    #[allow(unsafe_code)]
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        for signal in TERMINATION_SIGNALS {
            libc::sigaddset(signals.as_mut_ptr(), signal);
        }
        libc::sigprocmask(operation, signals.as_ptr(), ptr::null_mut());
    }
}

/// Sends SIGTERM to the server whenever this process receives SIGTERM, SIGINT or SIGHUP.
fn forward_termination_signals(server_pid: Pid) {
    static SERVER_PID: OnceLock<Pid> = OnceLock::new();
    extern "C" fn handle_signal(_: libc::c_int) {
        if let Some(server_pid) = SERVER_PID.get() {
            tree::send_signal(server_pid.as_raw_pid(), Signal::TERM);
        }
    }
    SERVER_PID.get_or_init(|| server_pid);
    for signal in TERMINATION_SIGNALS {
        // SAFETY: the handler is async-signal-safe. It reads an initialized value and calls only `kill`.
        #[allow(unsafe_code)]
        unsafe {
            libc::signal(signal, handle_signal as *const () as libc::sighandler_t)
        };
    }
}

/// Returns the server's exit code, or 1 if it has none. Resumes the server whenever a command stops it.
fn wait_for_server(server_pid: Pid) -> i32 {
    loop {
        match wait(WaitOptions::UNTRACED) {
            Ok(Some((pid, status))) if pid == server_pid && status.stopped() => {
                tree::send_signal(server_pid.as_raw_pid(), Signal::CONT);
            }
            Ok(Some((pid, status))) if pid == server_pid => return status.exit_status().unwrap_or(1),
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return 1,
        }
    }
}
