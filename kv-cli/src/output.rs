//! Tables for people and JSON for programs.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use base64::Engine;
use comfy_table::Table;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use proto::v1;

pub use proto::words::{span, term, word};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(proto::PUBLIC_DESCRIPTOR).expect("the build compiled it")
});

impl Format {
    /// Prints a message as JSON, or else lets `for_people` print it.
    pub fn print<M: prost::Name>(
        self,
        message: &M,
        for_people: impl FnOnce(&M) -> Result<()>,
    ) -> Result<()> {
        if self == Self::Table {
            return for_people(message);
        }
        let descriptor =
            API.get_message_by_name(&M::full_name()).context("not a public message")?;
        let dynamic = DynamicMessage::decode(descriptor, message.encode_to_vec().as_slice())?;
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false)
            .stringify_64_bit_integers(false);
        line(dynamic.serialize_with_options(serde_json::value::Serializer, &options)?)
    }
}

pub fn bytes(bytes: &[u8]) -> Result<()> {
    Ok(std::io::stdout().write_all(bytes)?)
}

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Users' text with its control characters spelled out, so that a terminal shows and never obeys it.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Prints aligned columns. An empty header is left out.
pub fn table<const N: usize>(
    header: &[&str],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if header.is_empty() && table.is_empty() { Ok(()) } else { line(table.trim_fmt()) }
}

/// Prints names and values, leaving out those with no value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
    table(
        &[],
        fields
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| [name.to_owned(), value]),
    )
}

pub fn time(time: Option<prost_types::Timestamp>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok());
    time.map(|time| time.to_string()).unwrap_or_default()
}

/// A number with its noun, such as `1 key` or `2 keys`.
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The other clusters that a change reaches, as the end of a sentence.
pub fn reach(clusters: &[String]) -> String {
    match clusters {
        [] => String::new(),
        [one] => plain(&format!(", here and in the cluster {one}")),
        all => plain(&format!(", here and in the clusters {}", all.join(", "))),
    }
}

pub fn base64(bytes: &[u8]) -> String {
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

pub fn blockers(blockers: &[v1::Blocker]) -> Result<()> {
    blockers.iter().try_for_each(|blocker| {
        let v1::Blocker { holder, reason, since, remedy } = blocker;
        line(format_args!(
            "\nBlocked by {} since {}: {}.",
            plain(holder),
            time(*since),
            plain(reason)
        ))?;
        line(format_args!("  Remedy: {}.", plain(remedy)))
    })
}
