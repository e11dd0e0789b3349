//! The one mapping between Ebb's errors and gRPC's.

use std::collections::HashMap;

use kv_core::{Error, Reason, Result};
use tonic::{Code, Response, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1;

const DOMAIN: &str = "ebb";

pub fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidArgument | InvalidProperty | InvalidContext | LimitExceeded | ShortTtl => {
            Code::InvalidArgument
        }
        UnknownType | UnknownFeed | UnknownHold | UnknownJob | UnknownPeer | UnknownMember => {
            Code::NotFound
        }
        Unauthenticated => Code::Unauthenticated,
        PermissionDenied => Code::PermissionDenied,
        TypeExists | FeedExists | HoldExists | KeyExists | PeerExists => Code::AlreadyExists,
        Modified | Conflict | StaleCopy | MissingValue | TooLate => Code::Aborted,
        ExpiryNotConfirmed | UnknownIndex | ReadOnlyType | AaeOff | JobEnded | WrongCluster
        | NoReceipt | NoUndo | Held | TypeNotEmpty | OtherRelease | PeerConflict | PeerRemoved
        | NoLedger | OldCopy => Code::FailedPrecondition,
        ObjectTooLarge | DiskFull | Overloaded => Code::ResourceExhausted,
        QuorumNotMet
        | CoverageIncomplete
        | ClockSkew
        | NotReady
        | NoLeader
        | Unreachable
        | NoAnswer
        | PeerUnreachable
        | RepositoryUnavailable
        | Moved => Code::Unavailable,
        DeadlineExceeded => Code::DeadlineExceeded,
        Corrupt => Code::DataLoss,
        Internal => Code::Internal,
    }
}

pub fn to_status(error: Error) -> Status {
    let details = ErrorDetails::with_error_info(error.reason.name(), DOMAIN, HashMap::new());
    Status::with_error_details(code(error.reason), error.message, details)
}

pub fn respond<T>(result: Result<T>) -> Result<Response<T>, Status> {
    result.map(Response::new).map_err(to_status)
}

/// The error that a server sent or, failing that, what the transport can prove.
pub fn from_status(status: &Status) -> Error {
    let info = status.get_details_error_info();
    if let Some(reason) = info.and_then(|info| Reason::from_name(&info.reason)) {
        return reason.because(status.message());
    }
    let causes =
        || std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    let never_sent = causes().any(|cause| cause.is::<tonic::ConnectError>());
    let reason = match status.code() {
        _ if never_sent => Reason::Unreachable,
        Code::Unimplemented => Reason::NotReady,
        _ => Reason::NoAnswer,
    };
    reason.because(causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string))
}

impl From<Error> for v1::Error {
    fn from(error: Error) -> Self {
        let (code, reason) = (code(error.reason).into(), error.reason.name().to_owned());
        Self { code, reason, message: error.message }
    }
}

impl From<v1::Error> for Error {
    fn from(error: v1::Error) -> Self {
        Reason::from_name(&error.reason).unwrap_or(Reason::Internal).because(error.message)
    }
}
