//! The error that crosses the wire: a reason to act on, and a sentence for people.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a call failed. The names are public: they are the `ErrorInfo` reasons.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

reasons! {
    InvalidArgument = "INVALID_ARGUMENT",
    InvalidProperty = "INVALID_PROPERTY",
    InvalidContext = "INVALID_CONTEXT",
    LimitExceeded = "LIMIT_EXCEEDED",
    UnknownType = "UNKNOWN_TYPE",
    UnknownJob = "UNKNOWN_JOB",
    UnknownHold = "UNKNOWN_HOLD",
    UnknownFeed = "UNKNOWN_FEED",
    UnknownPeer = "UNKNOWN_PEER",
    UnknownMember = "UNKNOWN_MEMBER",
    Unauthenticated = "UNAUTHENTICATED",
    PermissionDenied = "PERMISSION_DENIED",
    PeerExists = "PEER_EXISTS",
    PeerConflict = "PEER_CONFLICT",
    PeerRemoved = "PEER_REMOVED",
    PeerUnreachable = "PEER_UNREACHABLE",
    TypeExists = "TYPE_EXISTS",
    TypeNotEmpty = "TYPE_NOT_EMPTY",
    HoldExists = "HOLD_EXISTS",
    FeedExists = "FEED_EXISTS",
    KeyExists = "KEY_EXISTS",
    Modified = "MODIFIED",
    ShortTtl = "SHORT_TTL",
    ExpiryNotConfirmed = "EXPIRY_NOT_CONFIRMED",
    UnknownIndex = "UNKNOWN_INDEX",
    ReadOnlyType = "READ_ONLY_TYPE",
    AaeOff = "AAE_OFF",
    JobEnded = "JOB_ENDED",
    NoReceipt = "NO_RECEIPT",
    NoUndo = "NO_UNDO",
    Held = "HELD",
    NoLedger = "NO_LEDGER",
    OldCopy = "OLD_COPY",
    RepositoryUnavailable = "REPOSITORY_UNAVAILABLE",
    /// Something changed while the call ran; it did nothing and can be repeated.
    Conflict = "CONFLICT",
    /// A copy is too old to be sure that it was not deleted since; it must be read again.
    StaleCopy = "STALE_COPY",
    /// A head was sent to a store that lacks one of its values.
    MissingValue = "MISSING_VALUE",
    /// A write has missed its time, or a fallback has promised to take no value as old as this one.
    TooLate = "TOO_LATE",
    /// The partition has changed hands.
    Moved = "MOVED",
    ObjectTooLarge = "OBJECT_TOO_LARGE",
    DiskFull = "DISK_FULL",
    Overloaded = "OVERLOADED",
    QuorumNotMet = "QUORUM_NOT_MET",
    CoverageIncomplete = "COVERAGE_INCOMPLETE",
    ClockSkew = "CLOCK_SKEW",
    NotReady = "NOT_READY",
    NoLeader = "NO_LEADER",
    WrongCluster = "WRONG_CLUSTER",
    OtherRelease = "OTHER_RELEASE",
    /// The request never left.
    Unreachable = "UNREACHABLE",
    /// The request left, and no answer came.
    NoAnswer = "NO_ANSWER",
    DeadlineExceeded = "DEADLINE_EXCEEDED",
    Corrupt = "CORRUPT",
    Internal = "INTERNAL",
}

impl Reason {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error { reason: self, message: message.into() }
    }

    /// Whether the node declined for a cause of its own, doing nothing, so another may be asked.
    pub fn is_declined(self) -> bool {
        use Reason::*;
        matches!(
            self,
            Unreachable
                | NotReady
                | ClockSkew
                | Overloaded
                | DiskFull
                | WrongCluster
                | OtherRelease
                | Moved
                | Corrupt
        )
    }

    /// Whether a store that refused a copy this way may take the whole record, read afresh.
    pub fn wants_a_fresh_copy(self) -> bool {
        matches!(self, Self::StaleCopy | Self::MissingValue)
    }

    /// Whether a write that failed this way may have been stored all the same.
    pub fn is_ambiguous(self) -> bool {
        matches!(self, Self::NoAnswer | Self::Internal)
    }
}

impl Error {
    /// Adds a closing clause, such as whether a write may have applied.
    pub fn and(self, clause: &str) -> Self {
        self.reason.because(format!("{}; {clause}", self.message))
    }
}

/// Returns an error with the given reason and formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $reason:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Reason::$reason.because(format!($($message)+)).into());
        }
    };
}
