//! What a tool needs to run a program.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use runner_protocol::ResourceLimits;
use tokio::net::unix::pipe;

use crate::output::{Capture, OutputReader, OverflowFiles};
use crate::process::children::{ChildRegistry, PipedChild};
use crate::process::environment::build_tool_environment;

/// Shared by the shells and the custom tools of one session.
#[derive(Clone)]
pub struct ExecutionContext {
    pub workdir: Arc<Path>,
    pub children: ChildRegistry,
    pub overflow_files: OverflowFiles,
    pub limits: ResourceLimits,
}

impl ExecutionContext {
    /// Starts `command`, a program and its arguments, in the workdir and with the tools' environment variables.
    pub fn spawn(&self, command: &[impl AsRef<OsStr>]) -> io::Result<PipedChild> {
        self.children.spawn(command, &self.workdir, build_tool_environment(), None)
    }

    /// Wraps `pipe` in a reader that truncates its text to `max_utf16_units`.
    pub fn capture_output(&self, pipe: pipe::Receiver, max_utf16_units: usize) -> OutputReader {
        OutputReader::new(pipe, Capture::new(max_utf16_units, self.overflow_files.clone()))
    }
}
