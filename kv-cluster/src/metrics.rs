//! Every metric, registered from the start whichever services run.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::latencies::Latencies;

type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;
type Seconds = Gauge<f64, AtomicU64>;

fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.000_25, 2.0, 16))
}

macro_rules! metrics {
    ($($name:ident: $type:ty $(= $new:expr)?, $help:literal;)*) => {
        pub struct Metrics {
            registry: Registry,
            pub latencies: Latencies,
            $(#[doc = $help] pub $name: $type,)*
        }

        impl Default for Metrics {
            fn default() -> Self {
                let mut registry = Registry::with_prefix("ebb");
                $(
                    let $name: $type = metrics!(@new $($new)?);
                    registry.register(stringify!($name), $help, $name.clone());
                )*
                Self { registry, latencies: Latencies::default(), $($name,)* }
            }
        }
    };
    (@new) => { Default::default() };
    (@new $new:expr) => { $new };
}

metrics! {
    request_seconds: Labelled<Histogram> = Family::new_with_constructor(latency),
        "Time taken by KeyValue calls, by call";
    request_errors: Labelled<Counter>, "KeyValue requests that failed, by reason";
    member_calls: Counter, "Calls that this process has made to members, itself included";
    repairs: Counter, "Objects that this store lacked and got by repair";
    handoffs: Counter, "Hints that this store has handed to their primary";
    notes_settled: Counter, "Notes of missed writes that this store has seen through";
    refilled: Counter, "Records that this store got while it was refilled";
    transferred: Counter, "Records that this store got as a partition's new owner";
    stale_copies: Counter, "Copies that this store refused as too old";
    erased: Counter, "Keys that this sweeper has erased";
    reaped: Counter, "Tombstones that this sweeper has reaped";
    sweeps: Counter, "Scheduled sweeps that this sweeper has run";
    sweep_seconds: Counter<f64, AtomicU64>, "Time that sweeps took to find out what is due";
    sweep_examined: Counter, "Entries that sweeps read to find out what is due";
    fold_examined: Counter, "Entries that folds have read on this node";
    exchanges: Counter, "Tree exchanges that this node has completed";
    exchange_differences: Counter, "Keys that differed in this node's exchanges";
    aae_rebuilds: Counter, "Rebuilds that this AAE store has completed";
    janitor_compactions: Counter, "Compactions that the janitors have run";
    scrubs: Counter, "Scrubs that this node's stores have completed";
    scrubbed_bytes: Counter, "Size of the table files in which scrubs found garbage";
    oldest_garbage_seconds: Seconds, "Age of the oldest dead data that this node's files may hold";
    erase_within_seconds: Seconds, "The setting storage.erase_within";
    backup_age_seconds: Seconds, "Age of the latest whole backup; with none, this node's uptime";
    backup_every_seconds: Seconds, "The setting backup.every; 0 without a schedule";
    replicated: Counter, "Objects that this member has sent to peers";
    full_syncs: Counter, "Full-syncs that this member has completed";
    full_sync_repairs: Counter, "Objects that this member's full-syncs have changed at peers";
    peer_lag_seconds: Seconds, "How far the furthest peer is behind";
    peer_backlog_bytes: Gauge, "Change log that peers have not acknowledged";
    feed_lag_seconds: Seconds, "How long the oldest unacknowledged event of any feed has waited";
    feed_waiting_events: Gauge, "Events of all feeds that wait to be acknowledged";
    settled_lag_seconds: Seconds, "How far the settled time is behind the clock";
    expiry_overdue_seconds: Seconds, "How far this sweeper's slowest expiry sweep is overdue";
    agreed_lag_seconds: Seconds, "How far the agreed time is behind the clock";
    clock_offset_seconds: Seconds, "This clock minus the median of the members' clocks";
    members_down: Gauge, "Members that do not answer this node";
    jobs_blocked: Gauge, "Jobs that wait for a blocker";
    hinted_members: Gauge, "Members that this store holds hints for";
    owed_members: Gauge, "Members that this store holds notes of missed writes for";
    log_bytes: Gauge, "Size of the change log";
    disk_free_bytes: Gauge, "Free space on the store's disk";
    disk_reserve_bytes: Gauge, "Free space below which the store refuses new values";
}

impl Metrics {
    /// The OpenMetrics text.
    pub fn encode(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)?;
        Ok(text)
    }
}
