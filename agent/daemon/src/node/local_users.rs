//! Decides which users of this machine may use a loopback port that has no key. They are the users
//! who may use the agent's socket. Start at `LocalUsers::admit`.

use std::ffi::CString;
use std::net::SocketAddr;
use std::{fs, io};

use nix::unistd::{Gid, Uid, User, getgrouplist};
use tokio::net::TcpStream;
use zwerm_local::tcp_peer::{self, PeerSocket};

/// The agent's own user, root, and the members of `socket.group`.
#[derive(Clone, Copy)]
pub struct LocalUsers {
    pub group: Option<u32>,
}

/// The addresses of an accepted connection, by which its peer is looked up.
#[derive(Clone, Copy)]
pub struct Ends {
    peer: SocketAddr,
    local: SocketAddr,
}

impl Ends {
    pub fn of(connection: &TcpStream) -> io::Result<Self> {
        Ok(Self {
            peer: connection.peer_addr()?,
            local: connection.local_addr()?,
        })
    }

    pub fn peer_socket(self) -> io::Result<Option<PeerSocket>> {
        tcp_peer::find(self.peer, self.local)
    }
}

impl LocalUsers {
    /// Finds the user behind a connection, and checks that it may use the port. The error says why
    /// not.
    pub async fn admit(self, connection: Ends) -> Result<PeerSocket, String> {
        const REMEDY: &str = "--all-users admits every user of this machine";
        let peer = match connection.peer_socket() {
            Ok(Some(peer)) => peer,
            Ok(None) => {
                return Err(format!(
                    "the kernel does not say whose connection this is; {REMEDY}"
                ));
            }
            Err(error) => {
                return Err(format!(
                    "the connection's user cannot be looked up: {error}; {REMEDY}"
                ));
            }
        };
        let is_admitted = match self.group {
            _ if peer.uid == 0 || peer.uid == Uid::effective().as_raw() => true,
            // The user database may be on the network.
            Some(group) => (tokio::task::spawn_blocking(move || is_in_group(peer, group)).await)
                .unwrap_or(false),
            None => false,
        };
        match is_admitted {
            true => Ok(peer),
            false => Err(format!(
                "user {} is neither the agent's nor in socket.group; {REMEDY}",
                peer.uid
            )),
        }
    }
}

/// Whether the peer's user or process is in that group. A container's user may be missing from the
/// user database, so the process's own groups are checked too.
fn is_in_group(peer: PeerSocket, group: u32) -> bool {
    let groups = groups_of_user(peer.uid).unwrap_or_default();
    groups.contains(&Gid::from_raw(group))
        || groups_of_process(peer.inode).is_some_and(|groups| groups.contains(&group))
}

fn groups_of_user(uid: u32) -> Option<Vec<Gid>> {
    let user = User::from_uid(Uid::from_raw(uid)).ok()??;
    getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()
}

fn groups_of_process(socket: u64) -> Option<Vec<u32>> {
    let (_, pid) = tcp_peer::holders([socket].into()).pop_first()?;
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let lists = status
        .lines()
        .filter_map(|line| line.strip_prefix("Gid:").or(line.strip_prefix("Groups:")));
    let ids = lists.flat_map(str::split_whitespace);
    Some(ids.filter_map(|id| id.parse().ok()).collect())
}
