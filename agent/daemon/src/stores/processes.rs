//! Which process of this machine is at the other end of a connection, as far as `/proc` shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use tokio::net::TcpStream;
use zwerm_core::store::Process;

/// The client's, and the endpoint's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports(u16, u16);

impl Ports {
    /// `None` if the client is on another machine.
    pub fn of(socket: &TcpStream) -> Option<Self> {
        let (theirs, ours) = (socket.peer_addr().ok()?, socket.local_addr().ok()?);
        (theirs.ip().is_loopback() || theirs.ip() == ours.ip())
            .then_some(Self(theirs.port(), ours.port()))
    }
}

pub fn find(wanted: &BTreeSet<Ports>) -> BTreeMap<Ports, Process> {
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .filter_map(socket_of);
    let mut sockets: BTreeMap<_, _> = rows.filter(|(_, ports)| wanted.contains(ports)).collect();
    let mut found = BTreeMap::new();
    // A forked child has its parent's sockets too, and the parent comes first.
    for pid in entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
    {
        if sockets.is_empty() {
            break;
        }
        let targets = entries(&format!("/proc/{pid}/fd"))
            .filter_map(|entry| fs::read_link(entry.path()).ok());
        let held: Vec<_> = targets
            .filter_map(|target| sockets.remove(target.to_str()?))
            .collect();
        if !held.is_empty() {
            let process = Process {
                pid: Some(pid),
                rank: rank(pid),
            };
            found.extend(held.into_iter().map(|ports| (ports, process)));
        }
    }
    found
}

fn entries(folder: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// A row's socket as a descriptor names it, and its ports.
fn socket_of(row: &str) -> Option<(String, Ports)> {
    let port = |address: &str| u16::from_str_radix(address.rsplit(':').next()?, 16).ok();
    let mut fields = row.split_whitespace();
    let ports = Ports(port(fields.nth(1)?)?, port(fields.next()?)?);
    Some((format!("socket:[{}]", fields.nth(6)?), ports))
}

fn rank(pid: u32) -> Option<u32> {
    let variables = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let value = variables
        .split(|byte| *byte == 0)
        .find_map(|variable| variable.strip_prefix(b"RANK="))?;
    std::str::from_utf8(value).ok()?.parse().ok()
}
