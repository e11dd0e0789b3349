//! How a failure is told: one sentence, and an exit code that a script can act on.

use std::io::ErrorKind;
use std::process::ExitCode;

use kv_core::Reason;
use tonic::{Code, Status};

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

fn explain(status: &Status, endpoint: &str) -> (Code, String) {
    let error = proto::from_status(status);
    let advice = match error.reason {
        Reason::Unreachable => {
            let start = "start a node with `ebb serve` or `ebb dev`, or name one with --endpoint";
            return (Code::Unavailable, format!("cannot reach {endpoint}: {error}; {start}"));
        }
        // With details, it is the gateway that says so of another member.
        Reason::NoAnswer if status.code() != Code::OutOfRange && status.details().is_empty() => {
            return (
                Code::Unavailable,
                format!(
                    "{endpoint} did not answer: {error}; a change may have applied. If the port has TLS, give --tls or --ca-cert"
                ),
            );
        }
        _ if status.code() == Code::Unimplemented => {
            let advice =
                "name a gateway's public port (7700 by default), of a release with this call";
            return (Code::Unimplemented, format!("{endpoint} does not serve this call; {advice}"));
        }
        Reason::Unauthenticated => " (here: --token-file, or EBB_TOKEN)",
        Reason::UnknownIndex => " (here: --allow-unknown-index)",
        Reason::ShortTtl => " (here: --allow-short-ttl)",
        Reason::ExpiryNotConfirmed => " (here: --confirm-expiry)",
        _ => "",
    };
    (status.code(), format!("{error}{advice}"))
}

pub fn report(error: &anyhow::Error, endpoint: &str) -> ExitCode {
    let mut code = Code::Unknown;
    let mut clauses = Vec::new();
    for cause in error.chain() {
        if cause
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        if let Some(status) = cause.downcast_ref::<Status>() {
            let explanation;
            (code, explanation) = explain(status, endpoint);
            clauses.push(explanation);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_is_not_blamed_for_a_member_that_does_not_answer() {
        let relayed = proto::to_status(Reason::NoAnswer.because("n2 did not answer"));
        assert_eq!(explain(&relayed, "gateway:7700").1, "n2 did not answer");
        let (_, own) = explain(&Status::cancelled("Timeout expired"), "gateway:7700");
        assert!(own.starts_with("gateway:7700 did not answer"), "{own}");
    }
}
