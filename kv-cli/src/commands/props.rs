//! Properties as flags, and as a table.

use std::collections::BTreeMap;

use anyhow::Result;
use prost_types::Duration;
use proto::v1;

use crate::{output, parse};

const WHICH_TTL: &str =
    "choose --backend-object-ttl for short-lived data, or --sweeper-object-ttl for long-lived";

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeleteMode {
    Keep,
    Immediate,
    Delayed,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum TtlFrom {
    #[value(alias = "last-write")]
    LastWrite,
    #[value(alias = "first-write")]
    FirstWrite,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Properties")]
pub struct PropFlags {
    /// The TTL of long-lived records, such as 30d; a bare number is days, and 0 is off
    #[arg(long, value_name = "TTL", value_parser = parse::ttl_in_days)]
    sweeper_object_ttl: Option<Duration>,
    /// The TTL of short-lived records, such as 15m; a bare number is seconds, and 0 is off
    #[arg(long, value_name = "TTL", value_parser = parse::ttl_in_seconds)]
    backend_object_ttl: Option<Duration>,
    #[arg(long = "ttl", hide = true, value_parser = |_: &str| Err::<bool, _>(WHICH_TTL))]
    _ttl: Option<bool>,
    /// Allow a sweeper TTL under a day
    #[arg(long)]
    pub allow_short_ttl: bool,
    /// Replicas of each key; fixed when the type is created
    #[arg(long)]
    n_val: Option<u32>,
    /// Replicas that a read needs: one, quorum, all or a number
    #[arg(long)]
    r: Option<String>,
    /// Replicas that a write needs
    #[arg(long)]
    w: Option<String>,
    /// Primaries that a read needs
    #[arg(long)]
    pr: Option<String>,
    /// Primaries that a write needs
    #[arg(long)]
    pw: Option<String>,
    /// Whether a replica that has nothing counts towards r
    #[arg(long, value_name = "BOOL")]
    notfound_ok: Option<bool>,
    /// Whether fallbacks stand in for primaries that are down
    #[arg(long, value_name = "BOOL")]
    sloppy_quorum: Option<bool>,
    /// Whether writes fsync before they are acknowledged
    #[arg(long, value_name = "BOOL")]
    sync: Option<bool>,
    /// Whether concurrent writes are kept as siblings
    #[arg(long, value_name = "BOOL")]
    allow_mult: Option<bool>,
    /// Whether clients' contexts are ignored; needs --allow-mult false
    #[arg(long, value_name = "BOOL")]
    last_write_wins: Option<bool>,
    /// Whether the bucket is kept out of anti-entropy
    #[arg(long, value_name = "BOOL")]
    aae_tree_exclude: Option<bool>,
    /// How long tombstones stay
    #[arg(long, value_enum)]
    delete_mode: Option<DeleteMode>,
    /// The least age of a tombstone when delayed
    #[arg(long, value_name = "DURATION", value_parser = parse::span)]
    delete_delay: Option<Duration>,
    /// The least age of a tombstone under keep; a bare number is days, and 0 keeps it for good
    #[arg(long, value_name = "TTL", value_parser = parse::ttl_in_days)]
    sweeper_tomb_ttl: Option<Duration>,
    /// How long a drop or a shorter TTL can be undone, such as 24h; 0s is off
    #[arg(long, value_name = "DURATION", value_parser = parse::span_or_off)]
    undo_window: Option<Duration>,
    /// Which write of a key its TTL counts from
    #[arg(long, value_enum)]
    ttl_from: Option<TtlFrom>,
}

impl PropFlags {
    /// Also says how each TTL was understood, since a slip of the unit destroys data.
    pub fn into_props(self) -> v1::Props {
        let mode = |mode| match mode {
            DeleteMode::Keep => v1::DeleteMode::Keep,
            DeleteMode::Immediate => v1::DeleteMode::Immediate,
            DeleteMode::Delayed => v1::DeleteMode::Delayed,
        };
        let props = v1::Props {
            n_val: self.n_val,
            r: self.r,
            w: self.w,
            pr: self.pr,
            pw: self.pw,
            notfound_ok: self.notfound_ok,
            sloppy_quorum: self.sloppy_quorum,
            sync: self.sync,
            allow_mult: self.allow_mult,
            last_write_wins: self.last_write_wins,
            sweeper_object_ttl: self.sweeper_object_ttl,
            backend_object_ttl: self.backend_object_ttl,
            aae_tree_exclude: self.aae_tree_exclude,
            delete_mode: self.delete_mode.map(|chosen| mode(chosen).into()),
            delete_delay: self.delete_delay,
            sweeper_tomb_ttl: self.sweeper_tomb_ttl,
            undo_window: self.undo_window,
            ttl_from: self.ttl_from.map(|from| match from {
                TtlFrom::LastWrite => v1::TtlFrom::LastWrite.into(),
                TtlFrom::FirstWrite => v1::TtlFrom::FirstWrite.into(),
            }),
        };
        for (name, value) in props
            .values()
            .into_iter()
            .filter(|(name, value)| name.ends_with("_ttl") && !value.is_empty())
        {
            eprintln!("Understood {name} as {value}.");
        }
        props
    }
}

fn source(sources: &BTreeMap<String, i32>, name: &str) -> v1::PropSource {
    sources.get(name).and_then(|&source| source.try_into().ok()).unwrap_or_default()
}

pub fn print(props: &Option<v1::Props>, sources: &BTreeMap<String, i32>) -> Result<()> {
    let row = |(name, value): (&str, String)| {
        [name.to_owned(), value, output::word(source(sources, name).as_str_name(), "PROP_SOURCE_")]
    };
    output::table(
        &["PROPERTY", "VALUE", "SOURCE"],
        props.iter().flat_map(v1::Props::values).map(row),
    )
}

/// Only the properties whose value or source has changed.
pub fn print_changes(
    before: &v1::GetBucketResponse,
    after: &v1::UpdateBucketResponse,
) -> Result<()> {
    let both = before.props.iter().zip(&after.props);
    let both = both.flat_map(|(old, new)| old.values().into_iter().zip(new.values()));
    let rows = Vec::from_iter(both.filter_map(|((name, old), (_, new))| {
        let from = source(&after.sources, name);
        let has_changed = old != new || from != source(&before.sources, name);
        has_changed
            .then(|| [name.to_owned(), new, output::word(from.as_str_name(), "PROP_SOURCE_"), old])
    }));
    match rows.is_empty() {
        true => output::line("No property changes."),
        false => output::table(&["PROPERTY", "VALUE", "SOURCE", "WAS"], rows),
    }
}

/// What differs from the built-in values, on one line.
pub fn summary(props: &Option<v1::Props>, sources: &BTreeMap<String, i32>) -> String {
    let set = props
        .iter()
        .flat_map(v1::Props::values)
        .filter(|(name, _)| source(sources, name) == v1::PropSource::Type);
    set.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
}
