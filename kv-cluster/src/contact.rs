//! What this node knows of one other member.

use std::sync::Arc;
use std::time::Duration;

use kv_core::Stamp;
use kv_core::cluster::clock_guard::Reading;
use kv_core::cluster::report::Report;
use kv_rpc::{Channel, Dialer};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A member's clock, pinned to our monotonic one so that it can be compared at any later time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockSample {
    pub at: Instant,
    pub clock: Stamp,
    pub uncertainty: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Contact {
    pub up: bool,
    /// When it last went up or down, or this node first heard of it.
    pub since: Stamp,

    /// Its last report, which outlives it.
    pub report: Option<Arc<Report>>,
    /// Whether it has reached this process, by whatever it knows as its address.
    pub has_called: bool,
    pub(crate) sample: Option<ClockSample>,
}

impl Contact {
    /// Its report, if it is up.
    pub fn current(&self) -> Option<&Report> {
        self.report.as_deref().filter(|_| self.up)
    }

    /// Its clock against `wall`, which is ours.
    pub fn reading(&self, wall: Stamp) -> Option<Reading> {
        let (sample, report) = (self.sample?, self.report.as_ref()?);
        let offset = sample.clock.plus(sample.at.elapsed()).0.saturating_sub(wall.0);
        Some(Reading { offset, uncertainty: sample.uncertainty, verdict: report.clock_verdict })
    }
}

/// Pings have a connection to themselves, so that bulk data never makes a member look dead.
pub(crate) struct Channels {
    pub address: String,
    pub id: u64,
    pub dialer: Dialer,
    pub pings: Channel,
    pub data: Channel,
}

#[derive(Default)]
pub(crate) struct Remote {
    pub contact: Mutex<Contact>,
    pub ping_now: Notify,
    pub went_down: Notify,
    pub channels: Mutex<Option<Channels>>,
}

impl Remote {
    pub fn heard(&self, report: Report, sample: Option<ClockSample>, now: Stamp) {
        let mut contact = self.contact.lock();
        if !contact.up {
            tracing::info!(member = &*report.name, "member is up");

            (contact.up, contact.since) = (true, now);
        }
        contact.sample = sample.or(contact.sample);
        contact.report = Some(Arc::new(report));
    }

    /// Returns whether it was up until now.
    pub fn lost(&self, now: Stamp) -> bool {
        let mut contact = self.contact.lock();
        let was_up = std::mem::take(&mut contact.up);
        if was_up {
            contact.since = now;
            self.went_down.notify_waiters();
        }
        *self.channels.lock() = None;
        was_up
    }
}
