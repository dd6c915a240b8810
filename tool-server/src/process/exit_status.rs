//! How a process or a shell command exited.

use std::fmt;

/// Unlike `std::process::ExitStatus`, it can be built from the status that a shell reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
}

impl ExitStatus {
    pub const SUCCESS: Self = Self::Code(0);
    pub const KILLED: Self = Self::Signal(libc::SIGKILL);
    /// How a shell reports a command that was killed with SIGKILL.
    const KILLED_IN_SHELL: Self = Self::Code(128 + libc::SIGKILL);

    pub fn is_killed(self) -> bool {
        matches!(self, Self::KILLED | Self::KILLED_IN_SHELL)
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exit code {code}")?,
            Self::Signal(signal) => write!(f, "signal {signal}")?,
        }
        if self.is_killed() {
            f.write_str(": killed, which most often means that the sandbox ran out of memory")?;
        }
        Ok(())
    }
}
