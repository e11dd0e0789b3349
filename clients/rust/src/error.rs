//! Why a call has failed, and what that says about trying again.

use kv_core::Reason;
use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// Whether the call's change may have been made all the same.
    pub may_have_applied: bool,
    /// False if it comes from the connection, or from the client itself.
    pub is_answer: bool,
}

impl Error {
    pub(crate) fn own(reason: Reason, message: impl Into<String>) -> Self {
        Self { is_answer: false, ..reason.because(message).into() }
    }

    pub(crate) fn at(address: &str, status: &Status) -> Self {
        let error = proto::from_status(status);
        match (error.reason, status.code()) {
            _ if !status.details().is_empty() => error.into(),
            (Reason::Unreachable, _) => {
                Self::own(error.reason, format!("cannot reach {address}: {error}"))
            }
            (_, Code::Unimplemented) => {
                let advice =
                    "name a gateway's public port (7700 by default), of a release with this call";
                Self::own(
                    Reason::OtherRelease,
                    format!("{address} does not serve this call; {advice}"),
                )
            }
            _ => Self::own(error.reason, format!("{address} did not answer: {error}")),
        }
    }

    pub fn code(&self) -> Code {
        proto::code(self.reason)
    }

    /// Whether the same request may succeed later.
    pub fn is_passing(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Aborted)
            && self.reason != Reason::Modified
            || self.reason == Reason::Overloaded
    }

    /// Whether a change that failed this way may have been made.
    pub(crate) fn is_unsure(&self) -> bool {
        let was_refused =
            self.reason == Reason::Unreachable || self.message.ends_with("nothing was written");
        let is_lost =
            matches!(self.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Internal);
        self.message.ends_with("may have applied") || (is_lost && !was_refused)
    }

    pub(crate) fn is_of_the_gateway(&self) -> bool {
        !self.is_answer || matches!(self.reason, Reason::ClockSkew | Reason::NotReady)
    }
}

impl From<kv_core::Error> for Error {
    fn from(kv_core::Error { reason, message }: kv_core::Error) -> Self {
        Self { reason, message, may_have_applied: false, is_answer: true }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_is_not_blamed_for_a_member_that_does_not_answer() {
        let relayed =
            Error::at("g:7700", &proto::to_status(Reason::NoAnswer.because("n2 did not answer")));
        assert_eq!((&*relayed.message, relayed.is_of_the_gateway()), ("n2 did not answer", false));
        let own = Error::at("g:7700", &Status::cancelled("Timeout expired"));
        assert!(own.message.starts_with("g:7700 did not answer") && own.is_of_the_gateway());
    }
}
