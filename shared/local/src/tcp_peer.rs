//! Finds the user and the process at the other end of a TCP connection within this machine.
//!
//! TCP has no `SO_PEERCRED`, so this asks the kernel for the peer's socket with sock_diag(7). That
//! takes microseconds, whereas `/proc/net/tcp` lists every socket of the machine.
//!
//! [`find`] gives the socket and its user, and [`holders`] the process.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
const MAX_ERRNO: i32 = 4_095;
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`, and the offsets of fields in `inet_diag_msg`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 56;
const STATE_OFFSET: usize = 1;
const UID_OFFSET: usize = 64;
const INODE_OFFSET: usize = 68;

/// The socket at the other end: the user that owns it, and its inode for [`holders`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PeerSocket {
    pub uid: u32,
    pub inode: u64,
}

/// Looks up the peer's socket. Returns `None` if the peer is on another machine, or has closed it.
pub fn find(peer: SocketAddr, local: SocketAddr) -> io::Result<Option<PeerSocket>> {
    let family = AddressFamily::NETLINK;
    let flags = SocketFlags::CLOEXEC;
    let kernel = socket_with(family, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?;
    send(&kernel, &request(peer, local), SendFlags::empty())?;
    let mut reply = [0; 512];
    recv(&kernel, &mut reply[..], RecvFlags::DONTWAIT)?;
    let (header, message) = reply.split_at(HEADER_BYTES);
    let u32_at = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| message[at + byte]));
    // Any other type of reply is an error message, which starts with a negative errno.
    if header[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return match Errno::from_raw_os_error(
            (u32_at(0) as i32).saturating_abs().clamp(1, MAX_ERRNO),
        ) {
            Errno::NOENT => Ok(None),
            error => Err(error.into()),
        };
    }
    // A closed socket is reported with inode 0 and uid 0, which must not be mistaken for root.
    let uid = u32_at(UID_OFFSET);
    let inode = u32_at(INODE_OFFSET).into();
    Ok((inode != 0 && message[STATE_OFFSET] != TCP_LISTEN).then_some(PeerSocket { uid, inode }))
}

/// Builds the netlink request for the socket whose own address is `peer`.
fn request(peer: SocketAddr, local: SocketAddr) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = match peer.ip().to_canonical() {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let any_state = [0xff; 4];
    let any_interface = [0; 4];
    let no_cookie = [0xff; 8];
    let fields: [&[u8]; 12] = [
        &((HEADER_BYTES + REQUEST_BYTES) as u32).to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &any_state,
        &peer.port().to_be_bytes(),
        &local.port().to_be_bytes(),
        &octets(peer),
        &octets(local),
        &any_interface,
        &no_cookie,
    ];
    fields.concat()
}

/// Maps each socket inode to the pid that holds it, as far as this user may see. A forked child has
/// its parent's sockets too, but the parent is found first.
pub fn holders(mut inodes: BTreeSet<u64>) -> BTreeMap<u64, u32> {
    let entries = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten();
    let inode_of = |descriptor: fs::DirEntry| {
        let target = fs::read_link(descriptor.path()).ok()?;
        let number = target.to_str()?.strip_prefix("socket:[")?;
        number.strip_suffix(']')?.parse().ok()
    };
    let mut found = BTreeMap::new();
    for pid in entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if inodes.is_empty() {
            break;
        }
        let held = entries(&format!("/proc/{pid}/fd")).filter_map(inode_of);
        for inode in held {
            if inodes.remove(&inode) {
                found.insert(inode, pid);
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_peer_is_found_for_as_long_as_it_holds_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        let found = find(peer, local).unwrap().unwrap();
        assert_eq!(found.uid, rustix::process::geteuid().as_raw());
        let holder = holders([found.inode].into());
        assert_eq!(holder[&found.inode], std::process::id());
        drop(client);
        assert_eq!(find(peer, local).unwrap(), None);
    }
}
