//! Listening sockets.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

/// Enough for a herd that connects all at once. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;
/// What the kernel holds of an answer that it cannot send yet. With its default of megabytes, the bytes leave the CPU's
/// cache before the client reads them, and one large read starves the others.
#[cfg(target_os = "linux")]
const MAX_UNSENT: u32 = 128 << 10;
/// macOS reports an infinite hard limit, but refuses more than `kern.maxfilesperproc`, and older versions `OPEN_MAX`.
const DESCRIPTOR_LIMITS: [u64; 4] = [u64::MAX, 1 << 20, 24_576, 10_240];

/// `[::]` takes both address families, or IPv4 alone on a machine without IPv6.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match listen_exactly(address) {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && lacks_ipv6(&error) => {
            listen_exactly((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        result => result,
    }
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL)
    )
}

fn listen_exactly(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    if address.is_ipv6() {
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    // Connections inherit it. Some sandboxes lack the option, which costs only speed.
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT);
    // Loopback has no congestion, and where BBR is the default, its pacing costs a large hit a tenth of its CPU.
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        let _ = SockRef::from(&socket).set_tcp_congestion(b"reno");
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The usual soft limit of 256 or 1,024 would end far short of the limit on connections.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    for current in higher_limits(&limit) {
        let raised = Rlimit {
            current: Some(current),
            maximum: limit.maximum,
        };
        if setrlimit(Resource::Nofile, raised).is_ok() {
            return;
        }
    }
}

/// The soft limits to try, highest first.
fn higher_limits(limit: &Rlimit) -> impl Iterator<Item = u64> {
    let current = limit.current.unwrap_or(u64::MAX);
    let maximum = limit.maximum.unwrap_or(u64::MAX);
    let allowed = DESCRIPTOR_LIMITS.into_iter().map(move |each| each.min(maximum));
    allowed.filter(move |each| *each > current && *each < u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_descriptor_limit_is_finite_and_never_lowered() {
        let tried = |current, maximum| Vec::from_iter(higher_limits(&Rlimit { current, maximum }));
        assert_eq!(tried(Some(256), None), [1 << 20, 24_576, 10_240]);
        assert_eq!(tried(Some(1024), Some(1 << 30))[0], 1 << 30);
        assert_eq!(tried(Some(65_536), Some(65_536)), [0; 0]);
    }
}
