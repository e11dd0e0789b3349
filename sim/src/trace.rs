//! The record of a run. Its hash covers every log event, every message that is sent and every
//! batch that a store commits, each with its time.

use std::fmt::{Arguments, Write};
use std::sync::LazyLock;

use kv_core::Stamp;
use kv_core::base::stamp::micros;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3Default;

/// The time of the machine that is running, with no error.
pub fn now() -> Stamp {
    Stamp(micros(turmoil::since_epoch().unwrap_or_default()))
}

#[derive(Default)]
pub struct Trace {
    hasher: Xxh3Default,
    pub text: String,
    /// What the simulator itself has seen go wrong.
    pub violations: Vec<String>,
}

/// A process runs one simulation.
pub static TRACE: LazyLock<Mutex<Trace>> = LazyLock::new(Mutex::default);

impl Trace {
    pub fn hash(&self) -> String {
        format!("{:032x}", self.hasher.digest128())
    }

    pub fn absorb<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) {
        self.hasher.update(&now().0.to_be_bytes());
        parts.into_iter().for_each(|bytes| self.hasher.update(bytes));
    }

    pub fn say(&mut self, who: &str, what: Arguments) {
        let (from, millis) = (self.text.len(), now().0 / 1000);
        let (hours, minutes, seconds) =
            (millis / 3_600_000 % 24, millis / 60_000 % 60, millis / 1000 % 60);
        writeln!(
            self.text,
            "{hours:02}:{minutes:02}:{seconds:02}.{:03} {who} {what}",
            millis % 1000
        )
        .unwrap();
        self.hasher.update(&self.text.as_bytes()[from..]);
    }
}
