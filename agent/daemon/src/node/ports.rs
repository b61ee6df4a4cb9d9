//! Listening on TCP ports, with errors that name the setting to change.

use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;

use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket};
use zwerm_proto::{DEFAULT_PORT, Failure, FailureKind};

const BACKLOG: u32 = 1_024;

/// Opens a port. `setting` is what the error tells the user to change.
pub async fn listen(address: &str, setting: &str) -> Result<TcpListener, Failure> {
    let listener = TcpListener::bind(address).await;
    listener.map_err(|error| cannot_listen(address, setting, &error))
}

fn cannot_listen(address: &str, setting: &str, error: &io::Error) -> Failure {
    match error.kind() {
        ErrorKind::AddrInUse => FailureKind::Failed
            .because(format!(
                "cannot listen on {address}: that port is already in use"
            ))
            .hint(format!(
                "stop the program that has it, or choose another with {setting}"
            )),
        _ => FailureKind::Failed.because(format!("cannot listen on {address}: {error}")),
    }
}

/// Opens the agent's main port. With no address, it listens on all of the machine's IPv4 addresses,
/// and on IPv6 if that is available.
pub async fn listen_for_agents(address: Option<&str>) -> Result<TcpListener, Failure> {
    let setting = "--listen HOST:PORT";
    match address {
        Some(address) => listen(address, setting).await,
        None => match dual_stack() {
            Ok(listener) => Ok(listener),
            // With IPv4 alone, peers that dial over IPv6 would reach the other program.
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(cannot_listen(
                &format!("[::]:{DEFAULT_PORT}"),
                setting,
                &error,
            )),
            Err(_) => listen(&format!("0.0.0.0:{DEFAULT_PORT}"), setting).await,
        },
    }
}

fn dual_stack() -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())?;
    socket.listen(BACKLOG)
}
