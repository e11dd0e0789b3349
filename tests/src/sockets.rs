//! Finds the process that has made a connection on loopback.

use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use nix::libc::{AF_INET, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG, NLM_F_REQUEST};
use socket2::{Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;
const INODE_OFFSET: usize = 84;

/// Asks as sock_diag(7) describes. Reading all of `/proc/net/tcp` would hold every link up.
fn inode(from: SocketAddr, to: SocketAddr) -> io::Result<Option<u32>> {
    let host = [&Ipv4Addr::LOCALHOST.octets()[..], &[0; 12]].concat();
    let (any_state, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let request = [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[AF_INET as u8, IPPROTO_TCP as u8, 0, 0],
        &any_state,
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &host,
        &host,
        &any_interface,
        &no_cookie,
    ];
    let mut kernel = Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into()))?;
    kernel.send(&request.concat())?;
    let mut reply = [0; 256];
    let is_found =
        kernel.read(&mut reply)? > INODE_OFFSET && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    Ok(reply[INODE_OFFSET..].first_chunk().copied().map(u32::from_ne_bytes).filter(|_| is_found))
}

/// `None` if it is none of these, or the connection has ended.
pub fn owner(from: SocketAddr, to: SocketAddr, mut pids: impl Iterator<Item = u32>) -> Option<u32> {
    let socket = PathBuf::from(format!("socket:[{}]", inode(from, to).unwrap()?));
    pids.find(|pid| {
        let mut files =
            std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| file.path().read_link().is_ok_and(|target| target == socket))
    })
}
