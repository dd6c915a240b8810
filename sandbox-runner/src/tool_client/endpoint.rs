//! The source of connections to a tool server: a child process, or a listening socket.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use futures::StreamExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::codec::FramedRead;
use tool_protocol::framing::FrameDecoder;
use tool_protocol::{Reply, done_file_path, list_public_variables};

/// How long a new server has to send [`Reply::Ready`].
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a child process has to kill its descendants and exit after its socket is closed.
const CHILD_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to a server that has sent [`Reply::Ready`].
pub struct Connection {
    pub replies: FramedRead<OwnedReadHalf, FrameDecoder<Reply>>,
    pub writer: OwnedWriteHalf,
}

pub enum Endpoint {
    ChildProcess {
        program: PathBuf,
        child: Option<Child>,
        /// The socket of the first server, until [`Self::connect`] takes it.
        first_socket: Option<io::Result<UnixStream>>,
    },
    Listener {
        listener: UnixListener,
        socket: PathBuf,
    },
}

impl Endpoint {
    /// Starts the first server immediately, because its start takes longer than everything else before the first call.
    pub fn spawn_child_process(program: PathBuf) -> Self {
        let mut child = None;
        let first_socket = Some(spawn_server(&program, &mut child));
        Self::ChildProcess { program, child, first_socket }
    }

    pub fn listen(socket: &Path) -> io::Result<Self> {
        // An earlier runner may have left both files. If the socket cannot be removed, `bind` reports the error.
        let _ = fs::remove_file(done_file_path(socket));
        let _ = fs::remove_file(socket);
        Ok(Self::Listener { listener: UnixListener::bind(socket)?, socket: socket.to_owned() })
    }

    /// Waits for a server that is ready.
    ///
    /// Connections are accepted only here, so an agent's command that connects to the socket cannot replace the
    /// server that runs it.
    pub async fn connect(&mut self) -> io::Result<Connection> {
        match self {
            Self::ChildProcess { program, child, first_socket } => {
                let socket = match first_socket.take() {
                    Some(socket) => socket,
                    None => {
                        reap_child(child).await;
                        spawn_server(program, child)
                    }
                };
                async { wait_for_ready(socket?).await }.await.map_err(|error| {
                    io::Error::other(format!("`{} serve-tools` did not start: {error}", program.display()))
                })
            }
            Self::Listener { listener, .. } => loop {
                let (stream, _) = listener.accept().await?;
                if let Ok(connection) = wait_for_ready(stream).await {
                    return Ok(connection);
                }
            },
        }
    }

    /// Ensures that no server outlives the runner. Drop the connection first.
    pub async fn close(self) {
        match self {
            Self::ChildProcess { mut child, first_socket, .. } => {
                drop(first_socket);
                reap_child(&mut child).await;
            }
            Self::Listener { socket, .. } => {
                let path = done_file_path(&socket);
                if let Err(error) = fs::write(&path, "") {
                    tracing::warn!(%error, ?path, "cannot create the done file that makes the tool server exit");
                }
            }
        }
    }
}

/// Waits for the child process to exit, and kills it with its descendants if it does not.
async fn reap_child(child: &mut Option<Child>) {
    // The child stays in place while this waits, so that `close` still reaps it if this future is dropped.
    if let Some(child) = child
        && timeout(CHILD_EXIT_TIMEOUT, child.wait()).await.is_err()
    {
        if let Some(pid) = child.id() {
            tool_server::kill_descendants(pid.cast_signed());
        }
        let _ = child.kill().await;
    }
    *child = None;
}

/// Stores the new process in `child`, and returns the socket that is connected to it.
fn spawn_server(program: &Path, child: &mut Option<Child>) -> io::Result<UnixStream> {
    let (runner_end, server_end) = std::os::unix::net::UnixStream::pair()?;
    let process = Command::new(program)
        .arg("serve-tools")
        .env_clear()
        .envs(list_public_variables())
        .stdin(OwnedFd::from(server_end))
        .stdout(Stdio::null())
        // A separate process group does not receive a terminal's Ctrl-C. The runner decides when the tools stop.
        .process_group(0)
        .spawn()?;
    *child = Some(process);
    runner_end.set_nonblocking(true)?;
    UnixStream::from_std(runner_end)
}

async fn wait_for_ready(stream: UnixStream) -> io::Result<Connection> {
    let (reader, writer) = stream.into_split();
    let mut replies = FramedRead::new(reader, FrameDecoder::default());
    match timeout(HANDSHAKE_TIMEOUT, replies.next()).await?.transpose()? {
        Some(Reply::Ready) => Ok(Connection { replies, writer }),
        _ => Err(io::Error::other("the server exited before it was ready")),
    }
}
