//! One persistent `/bin/bash` process, which reads its commands as a script from standard input.
//!
//! The server does not fork for a command. A command's stdout and stderr share one pipe, which preserves their order.

use std::env;
use std::fs::File;
use std::future::pending;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, timeout};

use super::status::StatusDecoder;
use crate::context::ExecutionContext;
use crate::output::OutputReader;
use crate::process::children::{Child, PipedChild};
use crate::process::environment::build_tool_environment;
use crate::process::exit_status::ExitStatus;
use crate::process::tree::{StartOrder, has_children, kill_subtrees};

const MAX_OUTPUT_UTF16_UNITS: usize = 30_000;
/// How long the shell has for each step of aborting a command before it is killed.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the shell has to write its state file. That normally takes less than a millisecond.
const STATE_FILE_TIMEOUT: Duration = Duration::from_secs(10);
/// Equals the usual limit of a program's arguments and environment together.
const MAX_STATE_FILE_BYTES: u64 = 2 << 20;
const INTERRUPT_RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// Between commands, the output pipe is emptied once per interval. That throttles a background job such as `yes &`.
const BACKGROUND_READ_INTERVAL: Duration = Duration::from_millis(100);

/// Describes the protocol with the shell. It is passed in a variable, because bash reads a pipe one byte at a time.
const INIT_SCRIPT: &str = include_str!("init.bash");
/// The programs that [`INIT_SCRIPT`] keeps from waiting for keys.
const EDITOR_NAMES: [&str; 4] = ["vi", "vim", "view", "vimdiff"];

/// Prints the messages about killed jobs, and verifies that the shell has left the handler of SIGURG: `BASH_COMMAND`
/// is not updated inside a trap handler. If the check fails, the shell is not used again.
const RECOVERY_SCRIPT: &str = "\\builtin jobs\n[[ $BASH_COMMAND == *__recovered* ]]";

/// How a command completed.
pub enum Completion {
    CommandExited(ExitStatus),
    /// The shell itself exited, for example because of `exec` or SIGKILL.
    ShellExited(ExitStatus),
}

/// The shell could not be returned to a usable state after an interrupt.
pub struct RecoveryFailed;

pub struct Shell {
    process: ShellProcess,
    output: OutputReader,
}

/// The shell without its output pipe, so that both can be borrowed mutably at the same time.
struct ShellProcess {
    child: Child,
    script_pipe: pipe::Sender,
    status_pipe: BufReader<pipe::Receiver>,
    status_decoder: StatusDecoder,
    /// A file in memory whose offset the shell shares. Bash writes line by line, which through a pipe would wake this
    /// process for each variable.
    state_file: File,
    /// The even number of the latest command's status line. The next odd number announces its state file.
    command_number: u64,
    /// When the latest command started, or `None` while its text is only partly written to the shell.
    command_start: Option<StartOrder>,
}

impl Shell {
    /// Starts a shell. Call [`Self::read_state_file`] next.
    pub async fn start(context: &ExecutionContext) -> io::Result<Self> {
        let state_file = File::from(memfd_create("shell-state", MemfdFlags::CLOEXEC)?);
        let PipedChild { child, mut stdin, stdout, stderr } = spawn_bash(context, &state_file)?;
        stdin.write_all(build_bootstrap_script().as_bytes()).await?;
        Ok(Self {
            output: context.capture_output(stdout, MAX_OUTPUT_UTF16_UNITS),
            process: ShellProcess {
                child,
                script_pipe: stdin,
                status_pipe: BufReader::new(stderr),
                status_decoder: StatusDecoder::default(),
                state_file,
                command_number: 0,
                command_start: None,
            },
        })
    }

    pub fn has_exited(&self) -> bool {
        self.process.child.has_exited()
    }

    pub fn has_background_processes(&self) -> bool {
        has_children(self.process.child.pid)
    }

    /// Waits for the state that the shell writes after each command. Call it once before the next command. `None` means
    /// that the shell has exited or is unresponsive.
    pub async fn read_state_file(&mut self) -> Option<Vec<u8>> {
        self.output.read_during(self.process.read_state_file()).await
    }

    /// Runs `command`. If the future is dropped, call [`Self::interrupt_command`] next.
    pub async fn run_command(&mut self, command: &str) -> Completion {
        self.output.read_during(self.process.run_command(command)).await
    }

    /// Returns the output since the previous call of this method.
    pub fn take_output(&mut self) -> String {
        self.output.take_text()
    }

    /// Reads the output of background jobs, so that they do not block. It becomes part of the next result.
    pub async fn read_background_output(&mut self) {
        self.output.read_chunk().await;
        self.output.read_available();
        sleep(BACKGROUND_READ_INTERVAL).await;
    }

    /// Aborts the running command and kills the processes that it started. The shell keeps its state and its earlier
    /// background jobs, unless recovery fails: then it is killed with them.
    pub async fn interrupt_command(&mut self) -> Result<(), RecoveryFailed> {
        let result = self.output.read_during(self.process.interrupt_command()).await;
        match result {
            // This output consists of the shell's messages about the killed processes.
            Ok(()) => drop(self.take_output()),
            Err(RecoveryFailed) => self.kill().await,
        }
        result
    }

    /// Kills the shell and every process that it started.
    pub async fn kill(&mut self) {
        self.process.child.send_signal(Signal::KILL);
        let _ = timeout(RECOVERY_TIMEOUT, self.process.child.wait()).await;
    }
}

fn spawn_bash(context: &ExecutionContext, state_file: &File) -> io::Result<PipedChild> {
    let variables = build_tool_environment().chain([("__init".into(), INIT_SCRIPT.into())]);
    let command = ["/bin/bash", "--noprofile", "--norc"];
    context.children.spawn(&command, &context.workdir, variables, Some(state_file.as_fd()))
}

/// Runs [`INIT_SCRIPT`] as command number 0. The editors are looked up here, while bash is still loading.
fn build_bootstrap_script() -> String {
    let directories = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let is_installed = |name: &&str| directories.iter().any(|directory| directory.join(name).is_file());
    let editors = Vec::from_iter(EDITOR_NAMES.into_iter().filter(is_installed)).join(" ");
    format!("eval \"$__init\";unset __init;__wrap_editors {editors}\n__end 0\n")
}

/// Quotes `text` as one word for bash.
pub fn quote_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl ShellProcess {
    async fn run_command(&mut self, command: &str) -> Completion {
        self.command_number += 2;
        let script = format!(
            "__rc=;\\builtin eval -- {} <&60 >&61 2>&61&&:\n__rc=$?\n__end {}\n",
            quote_word(command),
            self.command_number,
        );
        self.command_start = None;
        let command_start = StartOrder::now();
        // A write error means that the shell has exited, which `wait_for_status` reports.
        let _ = self.script_pipe.write_all(script.as_bytes()).await;
        self.command_start = Some(command_start);
        self.wait_for_status(self.command_number).await
    }

    async fn read_state_file(&mut self) -> Option<Vec<u8>> {
        let completion = timeout(STATE_FILE_TIMEOUT, self.wait_for_status(self.command_number + 1)).await;
        let Ok(Completion::CommandExited(_)) = completion else { return None };
        let length = self.state_file.stream_position().ok()?.min(MAX_STATE_FILE_BYTES);
        let mut content = vec![0; length as usize];
        self.state_file.read_exact_at(&mut content, 0).ok()?;
        self.state_file.rewind().ok()?;
        Some(content)
    }

    /// Waits for the status line with `line_number`, and leaves later lines unread. It is cancel safe.
    async fn wait_for_status(&mut self, line_number: u64) -> Completion {
        let read_exit_code = async {
            while let Ok(buffer @ [_, ..]) = self.status_pipe.fill_buf().await {
                let length = memchr::memchr(b'\n', buffer).map_or(buffer.len(), |offset| offset + 1);
                let exit_code = self.status_decoder.push(&buffer[..length], line_number);
                self.status_pipe.consume(length);
                if let Some(exit_code) = exit_code {
                    return exit_code;
                }
            }
            pending().await
        };
        tokio::select! {
            biased;
            exit_code = read_exit_code => Completion::CommandExited(ExitStatus::Code(exit_code.into())),
            status = self.child.wait() => Completion::ShellExited(status),
        }
    }

    async fn interrupt_command(&mut self) -> Result<(), RecoveryFailed> {
        let command_start = self.command_start.ok_or(RecoveryFailed)?;
        let shell_pid = self.child.pid;
        let kill_command_processes = || kill_subtrees(shell_pid, |child| child > command_start);
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        // This repeats because the shell may start another process before it runs the trap handler.
        loop {
            self.child.send_signal(Signal::URG);
            self.child.send_signal(Signal::CONT);
            kill_command_processes();
            match timeout(INTERRUPT_RETRY_INTERVAL, self.wait_for_status(self.command_number)).await {
                Ok(Completion::CommandExited(_)) => break,
                Err(_) if Instant::now() < deadline => {}
                Ok(Completion::ShellExited(_)) | Err(_) => return Err(RecoveryFailed),
            }
        }
        self.read_state_file().await.ok_or(RecoveryFailed)?;
        kill_command_processes();
        match timeout(RECOVERY_TIMEOUT, self.run_command(RECOVERY_SCRIPT)).await {
            Ok(Completion::CommandExited(ExitStatus::SUCCESS)) => Ok(()),
            _ => Err(RecoveryFailed),
        }
    }
}
