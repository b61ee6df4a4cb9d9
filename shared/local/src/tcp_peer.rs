//! Who is at the other end of a TCP connection within this machine.
//!
//! TCP has no `SO_PEERCRED`, so the kernel is asked for the peer's own socket, by sock_diag(7).
//! That takes microseconds, where `/proc/net/tcp` lists every socket of the machine.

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
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`, and the offsets of fields in `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const STATE: usize = 1;
const UID: usize = 64;
const INODE: usize = 68;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PeerSocket {
    pub uid: u32,
    pub inode: u64,
}

/// `None` if the peer is on another machine, or has closed its socket.
pub fn find(peer: SocketAddr, own: SocketAddr) -> io::Result<Option<PeerSocket>> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let kernel = socket_with(family, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?;
    send(&kernel, &request(peer, own), SendFlags::empty())?;
    let mut reply = [0; 512];
    recv(&kernel, &mut reply[..], RecvFlags::DONTWAIT)?;
    let (header, message) = reply.split_at(HEADER);
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| message[at + byte]));
    if header[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return match Errno::from_raw_os_error((word(0) as i32).saturating_abs().clamp(1, 4_095)) {
            Errno::NOENT => Ok(None),
            error => Err(error.into()),
        };
    }
    // A socket that nobody holds any more is shown with no inode, and as root's.
    let (uid, inode) = (word(UID), word(INODE).into());
    Ok((inode != 0 && message[STATE] != TCP_LISTEN).then_some(PeerSocket { uid, inode }))
}

fn request(peer: SocketAddr, own: SocketAddr) -> Vec<u8> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = match peer.ip().to_canonical() {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let (any_state, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let fields: [&[u8]; 12] = [
        &((HEADER + REQUEST) as u32).to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &any_state,
        &peer.port().to_be_bytes(),
        &own.port().to_be_bytes(),
        &octets(peer),
        &octets(own),
        &any_interface,
        &no_cookie,
    ];
    fields.concat()
}

/// The pid that holds each of those sockets, as far as this user may see it. A forked child has its
/// parent's sockets too, and the parent is found first.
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
        found.extend(
            held.filter(|inode| inodes.remove(inode))
                .map(|inode| (inode, pid)),
        );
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
        let own = listener.local_addr().unwrap();
        let client = TcpStream::connect(own).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        let found = find(peer, own).unwrap().unwrap();
        assert_eq!(found.uid, rustix::process::geteuid().as_raw());
        let holder = holders([found.inode].into());
        assert_eq!(holder[&found.inode], std::process::id());
        drop(client);
        assert_eq!(find(peer, own).unwrap(), None);
    }
}
