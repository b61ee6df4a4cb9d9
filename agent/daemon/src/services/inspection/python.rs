//! Takes the stacks of Python processes that have offered them. That needs no right to trace.
//!
//! A thread of the package is asked first. It writes the stacks while it holds the interpreter's
//! lock, so that none changes meanwhile. If it cannot get the lock, a native call is holding it,
//! and no stack changes either. A signal then has `faulthandler` write them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::libc;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::time::timeout;
use zwerm_core::inspection::{Frame, Thread};
use zwerm_local::procfs;
use zwerm_proto::local::Inspectable;

/// Further processes are refused.
const MAX_PROCESSES: usize = 1_024;
/// A dump is cut off beyond this. `faulthandler` writes at most 100 threads of 100 frames.
const MAX_DUMP_BYTES: u64 = 4 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_millis(700);
/// A dump on a signal has no end mark, and is taken to be whole after this much silence.
const SILENCE: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct PythonProcesses {
    by_pid: Mutex<BTreeMap<i32, Arc<PythonProcess>>>,
}

impl PythonProcesses {
    pub fn add(&self, pid: i32, offer: Inspectable, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let [socket, pipe] = <[_; 2]>::try_from(descriptors)
            .map_err(|_| io::Error::other("a socket and a pipe must come with that request"))?;
        let socket = std::os::unix::net::UnixStream::from(socket);
        socket.set_nonblocking(true)?;
        let channel = Channel {
            socket: UnixStream::from_std(socket)?,
            dumps: Receiver::from_owned_fd(pipe)?,
            is_asked: false,
        };
        let by_pid = &mut *self.by_pid.lock();
        if by_pid.len() >= MAX_PROCESSES {
            return Err(io::Error::other(format!(
                "the agent watches {MAX_PROCESSES} processes already"
            )));
        }
        let channel = channel.into();
        by_pid.insert(
            pid,
            Arc::new(PythonProcess {
                pid,
                offer,
                channel,
            }),
        );
        Ok(())
    }

    /// The trainer with that pid, and then its other ranks.
    pub fn of_member(&self, pid: i32) -> Vec<Arc<PythonProcess>> {
        let by_pid = self.by_pid.lock();
        let ranks = by_pid
            .values()
            .filter(|it| it.offer.leader == Some(pid) && it.pid != pid);
        by_pid.get(&pid).into_iter().chain(ranks).cloned().collect()
    }

    /// The process that has attached the member of which `pid` is a rank.
    pub fn leader_of(&self, pid: i32) -> i32 {
        let leader = self.by_pid.lock().get(&pid).and_then(|it| it.offer.leader);
        leader.unwrap_or(pid)
    }

    pub fn remove_ended(&self) {
        let is_open = |process: &PythonProcess| {
            let channel = process.channel.try_lock();
            channel.map_or(true, |mut channel| channel.take_late_answer().is_ok())
        };
        self.by_pid.lock().retain(|_, process| is_open(process));
    }
}

pub struct PythonProcess {
    pub pid: i32,
    offer: Inspectable,
    channel: tokio::sync::Mutex<Channel>,
}

struct Channel {
    socket: UnixStream,
    dumps: Receiver,
    /// The last request has not been answered.
    is_asked: bool,
}

impl PythonProcess {
    /// The stacks of all threads, with the one that trains first. Empty if there is no answer.
    pub async fn threads(&self) -> Vec<Thread> {
        let dump = self.dump().await.unwrap_or_default();
        let mut threads = Thread::parse_dump(&String::from_utf8_lossy(&dump));
        let is_package_thread = |thread: &Thread| {
            let mut files = thread.frames.iter().map(|frame| frame.file.as_str());
            files.any(|file| {
                file.ends_with("/zwerm/_inspection.py") || file.ends_with("/zwerm/_reattach.py")
            })
        };
        threads.retain(|thread| !is_package_thread(thread));
        threads.sort_by_key(|thread| thread.id != self.offer.training_thread);
        threads
    }

    pub async fn training_stack(&self) -> Option<Vec<Frame>> {
        Some(self.threads().await.into_iter().next()?.frames)
    }

    async fn dump(&self) -> io::Result<Vec<u8>> {
        let channel = &mut *self.channel.lock().await;
        channel.take_late_answer()?;
        channel.read_waiting(&mut Vec::new());
        let mut dump = Vec::new();
        if !channel.is_asked
            && timeout(ANSWER_TIMEOUT, channel.ask(&mut dump))
                .await
                .is_ok()
        {
            return Ok(dump);
        }
        // Anything that it has written shows that the thread has the lock, and is merely slow. A
        // stopped process would get the signal when it runs again, while its stacks change.
        if dump.is_empty() && !procfs::is_stopped(self.pid) {
            self.signal()?;
        }
        let mut limited = (&mut channel.dumps).take(MAX_DUMP_BYTES);
        let mut patience = ANSWER_TIMEOUT;
        while matches!(
            timeout(patience, limited.read_buf(&mut dump)).await,
            Ok(Ok(1..))
        ) {
            patience = SILENCE;
        }
        Ok(dump)
    }

    /// Signals the package's own thread, so that no system call of the script is interrupted.
    /// SIGURG does nothing to a process that has no handler for it.
    #[expect(
        unsafe_code,
        reason = "no safe wrapper signals a thread of another process"
    )]
    fn signal(&self) -> io::Result<()> {
        let thread = self.offer.signal_thread.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: tgkill takes three integers, and touches no memory.
        match unsafe { libc::syscall(libc::SYS_tgkill, self.pid, thread, libc::SIGURG) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Channel {
    /// Asks the package's thread for a dump, and reads it until the thread answers or ends.
    async fn ask(&mut self, dump: &mut Vec<u8>) {
        self.is_asked = true;
        self.socket.write_u8(0).await.ok();
        let mut limited = (&mut self.dumps).take(MAX_DUMP_BYTES);
        loop {
            tokio::select! {
                _ = self.socket.read_u8() => break,
                Ok(1..) = limited.read_buf(dump) => {}
            }
        }
        self.is_asked = false;
        self.read_waiting(dump);
    }

    /// Fails if the process has closed the socket.
    fn take_late_answer(&mut self) -> io::Result<()> {
        match self.socket.try_read(&mut [0]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => self.is_asked = false,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Reads what is in the pipe now, whether or not tokio has noticed it yet.
    fn read_waiting(&self, dump: &mut Vec<u8>) {
        let mut buffer = vec![0; 64 << 10];
        if let Ok(length) = rustix::io::read(&self.dumps, &mut buffer[..]) {
            dump.extend_from_slice(&buffer[..length]);
        }
    }
}
