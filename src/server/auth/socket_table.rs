//! The owners of all loopback connections, for systems that cannot be asked about one: macOS, and sandboxes.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::{Command, Stdio};

/// The uid of each open socket, by its own address and its peer's.
pub type Owners = HashMap<(SocketAddr, SocketAddr), u32>;

const LSOF: &str = if cfg!(target_os = "macos") {
    "/usr/sbin/lsof"
} else {
    "lsof"
};

/// Blocks. What cannot be read is missing from the result.
pub fn read() -> Owners {
    let mut owners = match std::fs::read_to_string("/proc/net/tcp") {
        Ok(ipv4) => {
            let ipv6 = std::fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
            ipv4.lines().chain(ipv6.lines()).filter_map(parse_proc_line).collect()
        }
        Err(_) => parse_lsof(&run_lsof()),
    };
    owners.retain(|(own, _), _| own.ip().is_loopback());
    owners
}

/// An IPv4 address as such, although a dual-stack socket reports it as IPv6.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn parse_proc_line(line: &str) -> Option<((SocketAddr, SocketAddr), u32)> {
    let columns: Vec<_> = line.split_ascii_whitespace().collect();
    let [_, own, peer, _, _, _, _, uid, _, inode, ..] = columns[..] else {
        return None;
    };
    // A closed socket, whose uid may read as root's.
    if inode == "0" {
        return None;
    }
    Some(((parse_proc_address(own)?, parse_proc_address(peer)?), uid.parse().ok()?))
}

/// Hexadecimal words of 32 bits, each in the machine's byte order.
fn parse_proc_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = hex::decode(words).ok()?;
    if cfg!(target_endian = "little") {
        bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    }
    let address: IpAddr = match <[u8; 4]>::try_from(bytes) {
        Ok(ipv4) => Ipv4Addr::from(ipv4).into(),
        Err(bytes) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).into(),
    };
    Some(canonical(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?)))
}

/// Unless the proxy runs as root, this shows only its own user's sockets.
fn run_lsof() -> String {
    let mut lsof = Command::new(LSOF);
    let output = lsof.args(["-nPw", "-iTCP", "-Fun"]).stdin(Stdio::null()).output();
    output.map_or_else(
        |_| String::new(),
        |output| String::from_utf8_lossy(&output.stdout).into(),
    )
}

/// One field a line: `p` begins a process, `u` is its uid, and `n` names one of its sockets.
fn parse_lsof(output: &str) -> Owners {
    let mut owners = Owners::new();
    let mut uid = None;
    for (field, value) in output.lines().filter_map(|line| line.split_at_checked(1)) {
        match field {
            "p" => uid = None,
            "u" => uid = value.parse().ok(),
            "n" => owners.extend(parse_lsof_name(value).zip(uid)),
            _ => {}
        }
    }
    owners
}

fn parse_lsof_name(name: &str) -> Option<(SocketAddr, SocketAddr)> {
    let (own, peer) = name.split_once("->")?;
    Some((canonical(own.parse().ok()?), canonical(peer.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lsof_names_the_owner_of_each_end() {
        let owners = parse_lsof(
            "p10\nu501\nf5\nn127.0.0.1:9800\nf6\nn127.0.0.1:9800->127.0.0.1:50000\n\
             p11\nu502\nf3\nn127.0.0.1:50000->127.0.0.1:9800\nf4\nn[::1]:50001->[::1]:9800\n",
        );
        let owner = |own: &str, peer: &str| owners[&(own.parse().unwrap(), peer.parse().unwrap())];
        assert_eq!(owner("127.0.0.1:9800", "127.0.0.1:50000"), 501);
        assert_eq!(owner("127.0.0.1:50000", "127.0.0.1:9800"), 502);
        assert_eq!(owner("[::1]:50001", "[::1]:9800"), 502);
        assert_eq!(owners.len(), 3);
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn proc_spells_an_address_in_three_ways() {
        let parsed = |text| parse_proc_address(text).unwrap().to_string();
        assert_eq!(parsed("0100007F:2648"), "127.0.0.1:9800");
        assert_eq!(parsed("0000000000000000FFFF00000100007F:2648"), "127.0.0.1:9800");
        assert_eq!(parsed("00000000000000000000000001000000:2648"), "[::1]:9800");
    }
}
