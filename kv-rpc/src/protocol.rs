//! Keeps the protocols of different releases apart. The internal package is named for its protocol,
//! so neither side can take a call of the other's for one of its own.

use kv_core::{Error, Name, Reason, Result, ensure};
use tonic::{Code, Status};

/// Every answer of a cluster port carries it.
pub const PROTOCOL_HEADER: &str = "ebb-protocol";

pub const REMEDY: &str = "stop every member, and then start them all on the new release";

/// Refuses a call of another protocol, with a reason that every release shows in its status.
pub fn check_package(path: &str, name: &Name) -> Result<()> {
    let package = path.strip_prefix("/ebb.internal.v").and_then(|rest| rest.split_once('.'));
    ensure!(
        package
            .is_none_or(|(version, _)| version == kv_core::cluster::member::PROTOCOL.to_string()),
        WrongCluster,
        "{name} runs another release of Ebb. Among members, {REMEDY}; a link to a peer goes on \
         when both clusters are upgraded"
    );
    Ok(())
}

/// Every other method of a cluster port is for members.
pub fn check_open_to_peers(path: &str) -> Result<()> {
    ensure!(
        path == format!("/ebb.internal.v{}.Repl/Ask", kv_core::cluster::member::PROTOCOL),
        PermissionDenied,
        "only a member may make this call, and the certificate is a peer's"
    );
    Ok(())
}

/// The error of a call to a cluster port.
pub fn error_of(status: &Status) -> Error {
    if status.code() == Code::Unimplemented && !status.metadata().contains_key(PROTOCOL_HEADER) {
        return Reason::OtherRelease
            .because("it runs an earlier release of Ebb, or that is not its cluster port");
    }
    proto::from_status(status)
}
