//! `ebb import`: a file is read on one thread and sent in batches, with a bounded queue between.
//!
//! Running it again makes no siblings. A dated row is one that the cluster recognises; before an
//! undated row is written, its key is read, and it is skipped or replaces what is there.

mod batch;
mod csv;
pub mod dates;
mod destination;
mod fields;
pub mod layout;
mod lines;
pub mod list;
mod preview;
mod quoting;
pub mod records;
pub mod rows;
mod send;
mod source;

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::stream::{self, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use proto::v1::PutRequest;
use tokio::sync::{Semaphore, mpsc};

use self::batch::{AT_ONCE, Batch, Recent, Totals};
use self::dates::{CONTRADICTS_ORDER, DateOrder, Dates, EpochUnit};
use self::destination::Destination;
use self::layout::{FileFormat, Layout, SavedAs};
use self::records::{FieldFlags, Mapping};
use self::source::Source;
use crate::client::Client;
use crate::exit::bad_input;
use crate::output::{self, Format};
use crate::parse::Buckets;

/// The rest are counted, so that a wrong flag does not scroll the first one away.
const BAD_ROWS_SHOWN: u64 = 20;

#[derive(clap::Args)]
#[command(after_help = "\
A FIELD may be a dotted path, such as buyer.id. An interrupted import can simply be run again: rows
that are there already are skipped.

Example:
  ebb import flights flights.csv --key-field id --time-field time_hour --index-field carrier")]
pub struct Args {
    #[command(flatten)]
    buckets: Buckets,
    /// A CSV or JSON Lines file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    fields: FieldFlags,
    /// How to read a date such as 01/02/2024
    #[arg(long, value_enum)]
    date_order: Option<DateOrder>,
    /// The zone of times that name none, such as Europe/Paris
    #[arg(long, default_value = "UTC", value_parser = jiff::tz::TimeZone::get)]
    time_zone: jiff::tz::TimeZone,
    /// What a time that is a number counts since 1970 [default: by its length, from 2001 to 2065]
    #[arg(long, value_enum)]
    epoch_unit: Option<EpochUnit>,
    /// The file's format [default: by its first line]
    #[arg(long, value_enum)]
    format: Option<FileFormat>,
    #[command(flatten)]
    saved: SavedAs,
    /// Skip the rows above this line, to resume sooner
    #[arg(long, default_value_t = 1, value_name = "LINE")]
    from_line: u64,
    /// Also store the rows of an export that a purge of this bucket covers
    #[arg(long)]
    with_purged: bool,
    /// Show how the first rows would be stored, check the rest, and store nothing
    #[arg(long, visible_alias = "validate-only")]
    dry_run: bool,
}

impl Args {
    fn read(
        &self,
        mut destination: Destination,
        bar: &ProgressBar,
        queue: &mpsc::Sender<Batch>,
    ) -> Result<()> {
        let (key_fields, other_fields) = (self.fields.key_fields(), self.fields.other_fields());
        let layout =
            Layout { format: self.format, key_fields, other_fields, ..self.saved.layout() };
        let Source { input, bytes } =
            Source::open(&self.file, &layout, &self.fields.optional_fields())?;
        if let Some(bytes) = bytes {
            bar.set_length(bytes);
            bar.set_style(ProgressStyle::with_template(
                "{bar:30} {bytes}/{total_bytes}, {msg}, {eta} left",
            )?);
        }
        let dates =
            Dates { unit: self.epoch_unit, order: self.date_order, zone: self.time_zone.clone() };
        let mapping = Mapping { fields: self.fields.clone(), dates };

        let (mut batch, mut recent, mut stopped, mut has_noted) =
            (Batch::default(), Recent::default(), Ok(()), false);
        let mut admit = |line, row: layout::Row| match row.and_then(|json| mapping.request(&json)) {
            // The flag is likely wrong, and then so are the dates of the rows that are not sent yet.
            Err(problem) if problem.ends_with(CONTRADICTS_ORDER) => Err(bad_input(format!(
                "line {line}: {problem}, so the import stopped; check the flag, and the dates of any rows it imported"
            ))),
            Err(problem) => Ok(Err(problem)),
            Ok(put) => destination.admit(
                line,
                PutRequest { unless_purged: put.unless_purged && !self.with_purged, ..put },
            ),
        };
        let outcome = rows::read(bar.wrap_read(input), &layout, |line, row| {
            if line < self.from_line {
                return true;
            }
            let Ok(item) = admit(line, row).map_err(|error| stopped = Err(error)) else {
                return false;
            };
            let wants_date = item
                .as_ref()
                .is_ok_and(|item| item.terms.has_sweeper_ttl && item.put.last_modified.is_none());
            if wants_date && !std::mem::replace(&mut has_noted, true) {
                bar.suspend(|| {
                    eprintln!("Note: without --time-field, a new key's TTL counts from now.")
                });
            }
            batch.push(line, item);
            !batch.is_full()
                || queue.blocking_send(std::mem::take(&mut batch).ordered(&mut recent)).is_ok()
        });
        stopped?;
        // If the queue has closed, the sender has an error of its own to report.
        if !batch.is_empty() && queue.blocking_send(batch.ordered(&mut recent)).is_err() {
            return Ok(());
        }
        outcome
    }

    pub async fn run(self, client: &Client) -> Result<()> {
        let (bucket, from_line, dry_run) = (self.buckets.resolve()?, self.from_line, self.dry_run);
        client.note_if_type(&bucket).await;
        let destination = Destination::new(client, bucket).await?;
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{spinner} {bytes}, {msg}")?);
        let ((queue, mut batches), reading) = (mpsc::channel(2), bar.clone());
        let reader = tokio::task::spawn_blocking(move || self.read(destination, &reading, &queue));

        let (turns, mut to_show) = (&Semaphore::new(AT_ONCE), preview::ROWS_SHOWN);
        let take_turn = async |batch: Batch| {
            (
                turns.acquire_many(if batch.follows_earlier { AT_ONCE as u32 } else { 1 }).await,
                batch,
            )
        };
        let sent = stream::poll_fn(|cx| batches.poll_recv(cx))
            .then(take_turn)
            .map(|(turn, batch)| {
                let batch = if dry_run {
                    bar.suspend(|| batch.preview(&mut to_show, client.format))
                } else {
                    Ok(batch)
                };
                async move {
                    let _turn = turn?;
                    batch?.send(&client.patient()).await
                }
            })
            .buffered(AT_ONCE);
        let (mut sent, mut totals, mut next_line) =
            (std::pin::pin!(sent), Totals::default(), from_line);
        while let Some(outcome) = sent.next().await {
            let done = outcome.with_context(|| {
                format!("the import stopped (resume it with --from-line {next_line})")
            })?;
            for (line, problem) in &done.bad_rows {
                totals.bad += 1;
                if totals.bad <= BAD_ROWS_SHOWN {
                    bar.suspend(|| eprintln!("line {line}: {}", output::plain(problem)));
                }
            }
            totals.add(done.totals);
            next_line = done.last_line + 1;
            bar.set_message(format!(
                "{} rows",
                totals.stored + totals.expired + totals.present + totals.purged
            ));
        }
        bar.finish_and_clear();
        let read = reader.await?;
        if read.is_ok() || next_line > from_line {
            print_totals(totals, dry_run, client.format)?;
        }
        read.and_then(|()| judge(totals))
    }
}

fn judge(totals: Totals) -> Result<()> {
    if totals.bad > 0 {
        let rows = output::count(totals.bad, "bad row");
        return Err(bad_input(format!(
            "{rows} left out; correct the file or the flags, and import it again"
        )));
    }
    if totals.expired > 0 && totals.stored + totals.present == totals.replaced {
        return Err(bad_input(
            "every row is past its TTL, so nothing is stored; check the rows' times with --dry-run, and the bucket's TTL",
        ));
    }
    Ok(())
}

fn print_totals(totals: Totals, dry_run: bool, format: Format) -> Result<()> {
    if totals.siblings > 0 {
        eprintln!(
            "Note: {} became siblings of other values. With allow_mult off they would replace them.",
            output::count(totals.siblings, "row")
        );
    }
    if format == Format::Json {
        return output::line(serde_json::to_string(&totals)?);
    }
    let others = [
        (totals.present - totals.replaced, "there already or newer"),
        (totals.replaced, "replaced by a row with the same key"),
        (totals.expired, "past the TTL already"),
        (totals.purged, "left out as purged"),
        (totals.bad, "bad"),
    ];
    let others: String = others
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"))
        .collect();
    let verb = if dry_run { "Would import" } else { "Imported" };
    output::line(format_args!("{verb} {}{others}.", output::count(totals.stored, "row")))
}
