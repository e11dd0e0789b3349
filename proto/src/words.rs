//! How the command line and the status page name what a message says.

use crate::v1;

/// An enum value as words: `JOB_KIND_ERASE_KEYS` as `erase keys`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', " ")
}

/// An empty bucket stands for all of the type's.
pub fn scope(bucket_type: &str, bucket: &str) -> String {
    format!("{bucket_type}/{}", if bucket.is_empty() { "*" } else { bucket })
}

impl v1::JobState {
    pub fn word(self) -> String {
        word(self.as_str_name(), "JOB_STATE_")
    }
}

impl v1::JobKind {
    pub fn word(self) -> String {
        word(self.as_str_name(), "JOB_KIND_")
    }
}

impl v1::Job {
    pub fn kind_text(&self) -> String {
        if self.purge { "purge".to_owned() } else { self.kind().word() }
    }

    pub fn scope(&self) -> String {
        let of = |filter: &v1::Filter| scope(filter.only_type().unwrap_or("*"), &filter.bucket);
        self.filter.as_ref().map(of).unwrap_or_default()
    }
}

impl v1::Member {
    pub fn state(&self) -> &'static str {
        match (self.up, self.ready) {
            (_, true) if self.leaving => "leaving",
            (_, true) => "ready",
            (true, false) => "not ready",
            (false, false) => "down",
        }
    }

    pub fn clock_offset_text(&self) -> String {
        let seconds = self.clock_offset.map(|by| by.seconds as f64 + f64::from(by.nanos) / 1e9);
        seconds.map(|seconds| format!("{seconds:+.3}s")).unwrap_or_default()
    }
}

impl v1::Peer {
    pub fn state(&self) -> &'static str {
        match self {
            Self { paused: true, .. } => "paused",
            Self { up: false, .. } => "unreachable",
            Self { resending: true, .. } => "resending",
            _ => "up",
        }
    }

    pub fn direction(&self) -> &'static str {
        match (self.sending, self.receiving) {
            (true, true) => "both",
            (true, false) => "to it",
            (false, _) => "from it",
        }
    }

    pub fn types(&self) -> String {
        if self.bucket_types.is_empty() && self.sending {
            "all".to_owned()
        } else {
            self.bucket_types.join(",")
        }
    }
}
