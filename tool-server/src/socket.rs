//! Connects a server to the runner.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::sleep;
use tool_protocol::done_file_path;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(1);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Waits until a runner listens at `socket`. Returns `None` once the done file says that none will.
pub async fn connect_to_runner(socket: &Path) -> io::Result<Option<UnixStream>> {
    let mut retry_delay = MIN_RETRY_DELAY;
    while !done_file_path(socket).exists() {
        match UnixStream::connect(socket).await {
            Ok(stream) => return Ok(Some(stream)),
            Err(error) if is_transient(error.kind()) => {}
            Err(error) => return Err(io::Error::other(format!("cannot connect to {}: {error}", socket.display()))),
        }
        sleep(retry_delay).await;
        retry_delay = MAX_RETRY_DELAY.min(retry_delay * 5 / 4);
    }
    Ok(None)
}

fn is_transient(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::WouldBlock
    )
}

/// Returns the connected socket that a runner passes to its child process as standard input.
pub fn open_stdin_socket() -> io::Result<UnixStream> {
    let stream = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream
        .local_addr()
        .map_err(|_| io::Error::other("standard input is not a socket; the runner starts this command itself"))?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
