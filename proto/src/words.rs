//! How the command line and the console name what a message says.

use std::collections::BTreeMap;
use std::time::Duration;

use kv_core::base::stamp::span_text;

use crate::v1;

/// An enum value as words: `JOB_KIND_ERASE_KEYS` as `erase keys`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', " ")
}

/// An empty bucket stands for all of the type's.
pub fn scope(bucket_type: &str, bucket: &str) -> String {
    format!("{bucket_type}/{}", if bucket.is_empty() { "*" } else { bucket })
}

pub fn span(span: Option<prost_types::Duration>) -> String {
    span.and_then(|span| Duration::try_from(span).ok()).map(span_text).unwrap_or_default()
}

pub fn term(term: Option<&v1::Term>) -> String {
    match term.and_then(|term| term.kind.as_ref()) {
        Some(v1::term::Kind::Text(text)) => text.clone(),
        Some(v1::term::Kind::Number(number)) => number.to_string(),
        None => String::new(),
    }
}

/// The value of an enum whose words are these, or alone begin with them.
fn named<E: TryFrom<i32> + Copy>(text: &str, word: fn(E) -> String) -> Result<E, String> {
    let (text, all) =
        (text.to_lowercase().replace(['-', '_'], " "), (1..).map_while(|it| E::try_from(it).ok()));
    let mut matching =
        all.clone().filter(|it| format!("{} ", word(*it)).starts_with(&format!("{text} ")));
    let choices = || {
        format!(
            "choose from {}",
            Vec::from_iter(all.clone().map(|it| word(it).replace(' ', "-"))).join(", ")
        )
    };
    matching.next().filter(|_| matching.next().is_none()).ok_or_else(choices)
}

impl v1::JobState {
    pub fn named(text: &str) -> Result<Self, String> {
        named(text, Self::word)
    }

    pub fn word(self) -> String {
        word(self.as_str_name(), "JOB_STATE_")
    }
}

impl v1::JobKind {
    /// Also says whether only purges are meant.
    pub fn named(text: &str) -> Result<(Self, bool), String> {
        match text.eq_ignore_ascii_case("purge") {
            true => Ok((Self::EraseKeys, true)),
            false => named(text, Self::word).map(|kind| (kind, false)).map_err(|it| it + ", purge"),
        }
    }

    pub fn word(self) -> String {
        word(self.as_str_name(), "JOB_KIND_")
    }
}

impl v1::Job {
    pub fn kind_text(&self) -> String {
        if self.purge { "purge".to_owned() } else { self.kind().word() }
    }

    /// Who started it.
    pub fn author(&self) -> String {
        match (&*self.origin_cluster, &*self.origin_job_id) {
            ("", _) if self.automatic => "the schedule".to_owned(),
            ("", _) => self.started_by.clone(),
            (cluster, "") if self.started_by.is_empty() => format!("a hold of {cluster}"),
            (_, "") => self.started_by.clone(),
            (cluster, job) => format!("job {job} of {cluster}"),
        }
    }

    /// Of an update, one for each property.
    pub fn changes(&self) -> Vec<String> {
        let (before, after) = (&self.props_before, &self.props_after);
        let names = std::collections::BTreeSet::from_iter(before.keys().chain(after.keys()));
        let change = |name: &String| {
            let [old, new] = [before, after].map(|texts| texts.get(name).map_or("unset", |it| it));
            let word = |text| if name.ends_with("_ttl") && text == "0s" { "off" } else { text };
            format!("{name} from {} to {}", word(old), word(new))
        };
        names.into_iter().map(change).collect()
    }

    /// What a restore reads in its backup.
    pub fn source(&self) -> String {
        let is_restore = !self.from_bucket_type.is_empty();
        if is_restore { scope(&self.from_bucket_type, &self.from_bucket) } else { String::new() }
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
        // By way of an integer, which has no minus zero.
        let millis = |by: prost_types::Duration| {
            (by.seconds as f64 * 1e3 + f64::from(by.nanos) / 1e6).round() as i64
        };
        self.clock_offset.map(|by| format!("{:+.3}s", millis(by) as f64 / 1e3)).unwrap_or_default()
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

    pub fn lag_text(&self) -> String {
        match self.lag {
            Some(lag) => span(Some(prost_types::Duration { nanos: 0, ..lag })),
            None if self.sending => "not known".to_owned(),
            None => "not known here".to_owned(),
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

impl v1::Filter {
    /// Its limits on keys and terms, each with its label.
    pub fn names(&self) -> [(&'static str, String); 5] {
        let v1::Filter { index, key_list, key_prefix, start_key, end_key, .. } = self.clone();
        let index = index.map(|index| match index.any_of.len() {
            0 => format!("{}={}", index.name, term(index.equals.as_ref())),
            count => format!("{}, any of {count} terms", index.name),
        });
        let keys = key_list.map(|keys| format!("any of {}", keys.any_of.len()));
        let limits = [
            ("index", index),
            ("keys", keys),
            ("key prefix", key_prefix),
            ("start key", start_key),
            ("end key", end_key),
        ];
        limits.map(|(label, text)| (label, text.unwrap_or_default()))
    }
}

fn ttl(ttl: Option<prost_types::Duration>) -> String {
    if ttl == Some(prost_types::Duration::default()) { "off".to_owned() } else { span(ttl) }
}

impl v1::Props {
    pub fn values(&self) -> [(&'static str, String); 18] {
        fn text(value: &Option<impl ToString>) -> String {
            value.as_ref().map(ToString::to_string).unwrap_or_default()
        }
        [
            ("n_val", text(&self.n_val)),
            ("r", text(&self.r)),
            ("w", text(&self.w)),
            ("pr", text(&self.pr)),
            ("pw", text(&self.pw)),
            ("notfound_ok", text(&self.notfound_ok)),
            ("sloppy_quorum", text(&self.sloppy_quorum)),
            ("sync", text(&self.sync)),
            ("allow_mult", text(&self.allow_mult)),
            ("last_write_wins", text(&self.last_write_wins)),
            ("sweeper_object_ttl", ttl(self.sweeper_object_ttl)),
            ("backend_object_ttl", ttl(self.backend_object_ttl)),
            ("aae_tree_exclude", text(&self.aae_tree_exclude)),
            ("delete_mode", word(self.delete_mode().as_str_name(), "DELETE_MODE_")),
            ("delete_delay", span(self.delete_delay)),
            ("sweeper_tomb_ttl", ttl(self.sweeper_tomb_ttl)),
            ("undo_window", ttl(self.undo_window)),
            ("ttl_from", word(self.ttl_from().as_str_name(), "TTL_FROM_").replace(' ', "_")),
        ]
    }
}

impl v1::AuditEvent {
    pub fn particulars(&self) -> String {
        let value = |of: &BTreeMap<String, String>, name: &str| of.get(name).cloned();
        let names = self.before.keys().filter(|name| !self.after.contains_key(*name));
        let changes = names.chain(self.after.keys()).map(|name| {
            match (value(&self.before, name), value(&self.after, name)) {
                (Some(old), new) => format!("{name}={old}->{}", new.unwrap_or_default()),
                (None, new) => format!("{name}={}", new.unwrap_or_default()),
            }
        });
        let counts = self.counts.iter().map(|(name, count)| format!("{name}={count}"));
        // Hashes are for programs.
        let details =
            self.details.iter().filter(|(name, _)| *name != "salt").map(|(name, text)| {
                format!("{name}={}", if text.starts_with("sha256:") { "(hashed)" } else { text })
            });
        let reason = Some(format!("reason={:?}", self.reason)).filter(|_| !self.reason.is_empty());
        Vec::from_iter(changes.chain(counts).chain(details).chain(reason)).join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_offset_is_rounded_to_milliseconds_and_zero_has_no_minus() {
        let text = |seconds, nanos| {
            let clock_offset = Some(prost_types::Duration { seconds, nanos });
            v1::Member { clock_offset, ..v1::Member::default() }.clock_offset_text()
        };
        assert_eq!(text(0, -400_000), "+0.000s");
        assert_eq!(text(-1, -999_600_000), "-2.000s");
        assert_eq!(text(0, 1_600_000), "+0.002s");
    }
}
