//! How a failure is told: one sentence, and an exit code that a script can act on.

use std::io::ErrorKind;
use std::process::ExitCode;

use kv_core::Reason;
use tonic::Code;

/// A failure that the command itself finds.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
}

pub fn bad_input(message: impl Into<String>) -> anyhow::Error {
    Failure::BadInput(message.into()).into()
}

fn exit_code(code: Code) -> u8 {
    match code {
        Code::InvalidArgument | Code::OutOfRange => 2,
        Code::NotFound => 3,
        Code::Unavailable | Code::DeadlineExceeded | Code::ResourceExhausted => 4,
        Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => 5,
        Code::Unauthenticated | Code::PermissionDenied => 6,
        _ => 1,
    }
}

fn advice(error: &ebb_client::Error) -> &'static str {
    match error.reason {
        Reason::Unreachable if !error.is_answer => {
            "; start a node with `ebb serve` or `ebb dev`, or name one with --endpoint"
        }
        Reason::NoAnswer if !error.is_answer && error.may_have_applied => {
            "; a change may have applied. If the port has TLS, give --tls or --ca-cert"
        }
        Reason::NoAnswer if !error.is_answer => ". If the port has TLS, give --tls or --ca-cert",
        Reason::Unauthenticated => " (here: --token-file, or EBB_TOKEN)",
        Reason::UnknownIndex => " (here: --allow-unknown-index)",
        Reason::ShortTtl => " (here: --allow-short-ttl)",
        Reason::ExpiryNotConfirmed => " (here: --confirm-expiry)",
        _ => "",
    }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    let mut code = Code::Unknown;
    let mut clauses = Vec::new();
    for cause in error.chain() {
        if cause
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        if let Some(error) = cause.downcast_ref::<ebb_client::Error>() {
            let is_no_gateway = error.reason == Reason::OtherRelease && !error.is_answer;
            code = if is_no_gateway { Code::Unimplemented } else { error.code() };
            clauses.push(format!("{error}{}", advice(error)));
            break;
        }
        clauses.push(cause.to_string());
        code = match (cause.downcast_ref::<Failure>(), cause.downcast_ref::<kv_core::Error>()) {
            (Some(Failure::BadInput(_)), _) => Code::InvalidArgument,
            (Some(Failure::NotFound(_)), _) => Code::NotFound,
            (Some(Failure::Refused(_)), _) => Code::FailedPrecondition,
            (None, Some(error)) => proto::code(error.reason),
            (None, None) => code,
        };
    }
    eprintln!("error: {}", crate::output::plain(&clauses.join(": ")));
    ExitCode::from(exit_code(code))
}
