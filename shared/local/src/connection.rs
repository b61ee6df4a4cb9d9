//! The agent's Unix socket, which carries JSON frames and file descriptors.
//!
//! The agent accepts on a [`Listener`]. A client calls [`Connection::open`], and then
//! [`Connection::ask`] for each request.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use zwerm_proto::frame::Encoding::Json;
use zwerm_proto::local::{MAX_ARENAS, Reply, Request};
use zwerm_proto::{Failure, FailureKind, LOCAL_PROTOCOL};

/// The size of a control message with the most descriptors that one frame may pass.
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ARENAS));
/// The kernel takes socket paths of at most 107 bytes.
const MAX_PATH: usize = 107;
const OWNER_ONLY: u32 = 0o600;
const OWNER_AND_GROUP: u32 = 0o660;

/// Returns a path to the same socket that is short enough for the kernel. A long path goes through
/// `/proc/self/fd`, and is valid only while the returned folder stays open.
fn shorten_path(path: &Path) -> io::Result<(PathBuf, Option<File>)> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > MAX_PATH => {
            let folder = File::open(parent)?;
            Ok((
                Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name),
                Some(folder),
            ))
        }
        _ => Ok((path.to_owned(), None)),
    }
}

/// The agent's side of the socket. Dropping it removes the socket file.
pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// Replaces what is at `path`, so the caller must hold the folder's lock. The socket is for
    /// this user alone, or for `group` as well.
    pub fn bind(path: &Path, group: Option<u32>) -> io::Result<Self> {
        // The socket gets its real name only once it has its permissions.
        let temporary = path.with_extension("new");
        fs::remove_file(&temporary).ok();
        let (short, _folder) = shorten_path(&temporary)?;
        let listener = UnixListener::bind(short)?;
        fs::set_permissions(
            &temporary,
            Permissions::from_mode(group.map_or(OWNER_ONLY, |_| OWNER_AND_GROUP)),
        )?;
        std::os::unix::fs::chown(&temporary, None, group)?;
        fs::rename(&temporary, path)?;
        Ok(Self {
            listener,
            path: path.to_owned(),
        })
    }

    pub async fn accept(&self) -> io::Result<Connection> {
        Ok(Connection {
            stream: self.listener.accept().await?.0,
            descriptors: Vec::new(),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

/// Either end of one connection to the socket. Reading from it also collects the file descriptors
/// that were passed with the bytes.
pub struct Connection {
    stream: UnixStream,
    /// The descriptors that have arrived, until [`Self::take_descriptors`] takes them.
    descriptors: Vec<OwnedFd>,
}

impl Connection {
    /// Connects to an agent, and checks the protocol's version.
    pub async fn open(path: &Path) -> Result<Self, Failure> {
        let connecting = async {
            let (short, _folder) = shorten_path(path)?;
            let stream = UnixStream::connect(short).await?;
            let mut connection = Self {
                stream,
                descriptors: Vec::new(),
            };
            let reply = connection
                .ask(
                    &Request::Hello {
                        protocol: LOCAL_PROTOCOL,
                    },
                    &[],
                )
                .await?;
            Ok::<_, io::Error>((connection, reply))
        };
        match connecting.await {
            Ok((_, Reply::Error(failure))) => Err(failure),
            Ok((connection, _)) => Ok(connection),
            Err(error) => {
                let kind = match error.kind() {
                    io::ErrorKind::PermissionDenied => FailureKind::Denied,
                    _ => FailureKind::Unreachable,
                };
                Err(kind.because(format!("no agent answers at {}: {error}", path.display())))
            }
        }
    }

    /// Sends a request with some descriptors, and reads the reply.
    pub async fn ask(
        &mut self,
        request: &Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<Reply> {
        self.send(request, descriptors).await?;
        Json.read(self).await
    }

    /// Writes one frame, and passes `descriptors` with it.
    pub async fn send(
        &mut self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let mut frame = Vec::with_capacity(512);
        Json.frame(message, &mut frame)?;
        let send = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            Ok(sendmsg(
                &self.stream,
                &[IoSlice::new(&frame)],
                &mut control,
                SendFlags::NOSIGNAL,
            )?)
        };
        let sent = self.stream.async_io(Interest::WRITABLE, send).await?;
        self.stream.write_all(&frame[sent..]).await
    }

    /// Takes the descriptors that came with the bytes read so far. Any beyond `MAX_ARENAS` have
    /// been closed.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.descriptors)
    }

    /// The Unix user on the other side.
    pub fn user(&self) -> io::Result<u32> {
        Ok(self.stream.peer_cred()?.uid())
    }

    /// The pid of the process that connected, unless its pid namespace is hidden from this process.
    pub fn pid(&self) -> Option<i32> {
        self.stream.peer_cred().ok()?.pid().filter(|&pid| pid > 0)
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            stream,
            descriptors,
        } = self.get_mut();
        loop {
            ready!(stream.poll_read_ready(cx))?;
            let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let received = stream.try_io(Interest::READABLE, || {
                let into = &mut [IoSliceMut::new(buffer.initialize_unfilled())];
                Ok(recvmsg(&*stream, into, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes)
            });
            match received {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                received => buffer.advance(received?),
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(passed) = message {
                    descriptors.extend(passed);
                    descriptors.truncate(MAX_ARENAS);
                }
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
