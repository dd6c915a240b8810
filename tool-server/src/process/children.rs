//! Spawns the server's child processes, and reaps them. Nothing else in a running server may wait for a child.
//!
//! Each child is a subreaper, so every process that it starts remains its descendant. When the child exits, those
//! processes are reparented to the server, which kills them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use rustix::process::{Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, setsid, wait};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::exit_status::ExitStatus;
use super::tree;

/// The number under which a child inherits the `extra_descriptor` of [`ChildRegistry::spawn`].
const EXTRA_DESCRIPTOR: libc::c_int = 3;

/// Maps the PID of each running child to the channel that publishes its exit status.
type ExitSenders = HashMap<i32, watch::Sender<Option<ExitStatus>>>;

/// The server's running child processes. Clones share them.
#[derive(Clone)]
pub struct ChildRegistry(Arc<Mutex<ExitSenders>>);

/// A child process with a pipe on each standard stream.
pub struct PipedChild {
    pub child: Child,
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
}

/// A child process. Dropping it kills the process and all of its descendants.
pub struct Child {
    pub pid: i32,
    exit_status: watch::Receiver<Option<ExitStatus>>,
}

impl ChildRegistry {
    /// Creates the registry, and starts the task that reaps children on SIGCHLD.
    pub fn start() -> io::Result<Self> {
        let registry = Self(Arc::default());
        let mut sigchld = signal(SignalKind::child())?;
        let reaper = registry.clone();
        tokio::spawn(async move {
            while sigchld.recv().await.is_some() {
                reaper.reap_exited_children();
            }
        });
        Ok(registry)
    }

    /// Starts `command`, a program and its arguments, in `directory` and in a new process session.
    ///
    /// The child's environment consists of `variables` and `PWD`. It inherits `extra_descriptor` as descriptor 3.
    pub fn spawn(
        &self,
        command: &[impl AsRef<OsStr>],
        directory: &Path,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        extra_descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<PipedChild> {
        let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut builder = Command::new(program);
        builder.args(arguments).current_dir(directory);
        builder.env_clear().envs(variables).env("PWD", directory);
        builder.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The runtime has held descriptor 3 since before any child, so neither this one nor a pipe has that number.
        let extra_descriptor = extra_descriptor.map(|descriptor| descriptor.as_raw_fd());
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        #[allow(unsafe_code)]
        unsafe {
            builder.pre_exec(move || {
                if let Some(descriptor) = extra_descriptor
                    && libc::dup2(descriptor, EXTRA_DESCRIPTOR) < 0
                {
                    return Err(io::Error::last_os_error());
                }
                setsid()?;
                Ok(set_child_subreaper(Some(getpid()))?)
            })
        };
        let mut process = builder.spawn().map_err(|error| {
            // A missing directory and a missing program give the same error code.
            let failed_path = if directory.is_dir() { Path::new(program) } else { directory };
            io::Error::new(error.kind(), format!("{}: {error}", failed_path.display()))
        })?;

        let pid = process.id().cast_signed();
        let (exit_sender, exit_status) = watch::channel(None);
        self.lock().insert(pid, exit_sender);
        // When memory runs out, the kernel must kill a command rather than the server.
        let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        Ok(PipedChild {
            child: Child { pid, exit_status },
            stdin: pipe::Sender::from_owned_fd(expect_pipe(process.stdin.take()))?,
            stdout: pipe::Receiver::from_owned_fd(expect_pipe(process.stdout.take()))?,
            stderr: pipe::Receiver::from_owned_fd(expect_pipe(process.stderr.take()))?,
        })
    }

    /// Kills every descendant of the server, and blocks until they have exited.
    pub fn kill_all(&self) {
        for (_, exit_sender) in self.lock().drain() {
            exit_sender.send_replace(Some(ExitStatus::KILLED));
        }
        tree::kill_and_reap_own_descendants();
    }

    fn reap_exited_children(&self) {
        let mut exit_senders = self.lock();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let Some(exit_sender) = exit_senders.remove(&pid.as_raw_pid()) else {
                continue;
            };
            let _ = kill_process_group(pid, Signal::KILL);
            // A child of the server that is not registered is an orphan of the process that has just exited.
            tree::kill_subtrees(getpid().as_raw_pid(), |child| !exit_senders.contains_key(&child.pid));
            exit_sender.send_replace(Some(match status.terminating_signal() {
                Some(signal) => ExitStatus::Signal(signal),
                None => ExitStatus::Code(status.exit_status().unwrap_or_default()),
            }));
        }
    }

    fn lock(&self) -> MutexGuard<'_, ExitSenders> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Child {
    pub fn has_exited(&self) -> bool {
        self.exit_status.borrow().is_some()
    }

    /// Resolves when the process has exited and its remaining descendants have been killed.
    pub fn wait(&self) -> impl Future<Output = ExitStatus> + use<> {
        let mut exit_status = self.exit_status.clone();
        async move {
            let _ = exit_status.wait_for(Option::is_some).await;
            exit_status.borrow().unwrap_or(ExitStatus::KILLED)
        }
    }

    /// Does nothing once the process has been reaped, because its PID may have been reused.
    pub fn send_signal(&self, signal: Signal) {
        if !self.has_exited() {
            tree::send_signal(self.pid, signal);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.send_signal(Signal::KILL);
    }
}

fn expect_pipe(stream: Option<impl Into<OwnedFd>>) -> OwnedFd {
    stream.expect("every standard stream is piped").into()
}
