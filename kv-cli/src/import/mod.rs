//! `ebb import`: a file is read on one thread and sent in batches, with a bounded queue between.
//!
//! Running it again makes no siblings. A dated row is one that the cluster recognises; before an
//! undated row is written, its key is read, and it is skipped or replaces what is there.

pub mod dates;
pub mod records;
pub mod rows;
mod send;

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::stream::{self, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use proto::v1;
use tokio::sync::mpsc;

use self::dates::{CONTRADICTS_ORDER, DateOrder, Dates};
use self::records::Mapping;
use self::rows::{FileFormat, Layout};
use self::send::{Batch, Totals};
use crate::client::Client;
use crate::exit::bad_input;
use crate::output::{self, Format};
use crate::parse::{Bucket, Index};

/// The rest are counted, so that a wrong flag does not scroll the first one away.
const BAD_ROWS_SHOWN: u64 = 20;

#[derive(clap::Args)]
#[command(after_help = "\
An interrupted import can simply be run again: rows that are there already are skipped.

Example:
  ebb import flights flights.csv --key-field id --time-field time_hour --index-field carrier")]
pub struct Args {
    /// TYPE/BUCKET or BUCKET
    bucket: Bucket,
    /// A CSV or JSON Lines file, or - for standard input
    file: PathBuf,
    /// The field that holds the key [default: key, or else id]
    #[arg(long, value_name = "FIELD")]
    key_field: Option<String>,
    /// The field that holds the time that the TTL counts from [default: the time of the import]
    #[arg(long, value_name = "FIELD")]
    time_field: Option<String>,
    /// A field to index, as FIELD or FIELD:number; may be repeated
    #[arg(long, value_name = "FIELD", value_parser = |text: &str| Ok::<_, String>(Index::from(text)))]
    index_field: Vec<Index>,
    /// How to read a date such as 01/02/2024
    #[arg(long, value_enum)]
    date_order: Option<DateOrder>,
    /// The zone of times that name none, such as Europe/Paris
    #[arg(long, default_value = "UTC", value_parser = jiff::tz::TimeZone::get)]
    time_zone: jiff::tz::TimeZone,
    /// The file's format [default: by its first line]
    #[arg(long, value_enum)]
    format: Option<FileFormat>,
    /// The file's encoding, such as windows-1252 [default: UTF-8, or what its byte-order mark says]
    #[arg(long, value_parser = |label: &str| encoding_rs::Encoding::for_label(label.as_bytes()).ok_or("unknown encoding"))]
    encoding: Option<&'static encoding_rs::Encoding>,
    /// Skip the rows above this line, to resume sooner
    #[arg(long, default_value_t = 1, value_name = "LINE")]
    from_line: u64,
}

impl Args {
    fn open(&self) -> Result<(Box<dyn Read + Send>, ProgressBar)> {
        let (input, bar, template): (Box<dyn Read + Send>, _, _) = if self.file.as_os_str() == "-" {
            (Box::new(std::io::stdin()), ProgressBar::no_length(), "{spinner} {bytes}, {msg}")
        } else {
            let file = File::open(&self.file).map_err(|error| {
                bad_input(format!("cannot open {}: {error}", self.file.display()))
            })?;
            let bar = ProgressBar::new(file.metadata()?.len());
            (Box::new(file), bar, "{bar:30} {bytes}/{total_bytes}, {msg}, {eta} left")
        };
        let bar = bar.with_style(ProgressStyle::with_template(template)?);
        let mut decoding = encoding_rs_io::DecodeReaderBytesBuilder::new();
        let text = decoding
            .encoding(self.encoding)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bar.wrap_read(input));
        Ok((Box::new(text), bar))
    }

    pub async fn run(self, client: &Client) -> Result<()> {
        let (input, bar) = self.open()?;
        let Bucket { bucket_type, name } = self.bucket.clone();
        let request = v1::GetBucketRequest { bucket_type, bucket: name };
        let props = client.buckets().get_bucket(request).await?.into_inner().props;
        let retention = props.and_then(|props| props.sweeper_object_ttl);
        let mut wants_dates = retention.is_some_and(|ttl| ttl.seconds > 0);
        client.note_if_type(&self.bucket).await;
        let mapping = Mapping {
            bucket: self.bucket,
            key_field: self.key_field,
            time_field: self.time_field,
            indexes: self.index_field,
            dates: Dates { order: self.date_order, zone: self.time_zone },
        };
        // Undated rows go one batch at a time, so that a later row of a key replaces an earlier.
        let at_once = if mapping.time_field.is_some() { 3 } else { 1 };
        let (queue, mut batches) = mpsc::channel(2);
        let (format, from_line) = (self.format, self.from_line);
        let reader =
            tokio::task::spawn_blocking(move || read(input, format, &mapping, from_line, &queue));

        let (mut totals, mut next_line) = (Totals::default(), from_line);
        let mut sent = stream::poll_fn(|cx| batches.poll_recv(cx))
            .map(|batch: Batch| batch.send(client))
            .buffered(at_once);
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
            if done.has_undated_rows && std::mem::take(&mut wants_dates) {
                bar.suspend(|| eprintln!("Note: without --time-field, the TTL counts from now."));
            }
            totals.add(done.totals);
            next_line = done.last_line + 1;
            bar.set_message(format!("{} rows", totals.stored + totals.expired + totals.present));
        }
        bar.finish_and_clear();
        let read = reader.await?;
        if read.is_ok() || next_line > from_line {
            print_totals(totals, client.format)?;
        }
        read?;
        match totals.bad {
            0 => Ok(()),
            bad => Err(bad_input(format!(
                "{} left out; correct the file or the flags, and import it again",
                output::count(bad, "bad row")
            ))),
        }
    }
}

fn read(
    input: impl Read,
    format: Option<FileFormat>,
    mapping: &Mapping,
    from_line: u64,
    queue: &mpsc::Sender<Batch>,
) -> Result<()> {
    let layout =
        Layout { format, key_fields: mapping.key_fields(), other_fields: mapping.other_fields() };
    let (mut batch, mut contradiction) = (Batch::default(), None);
    let outcome = rows::read(input, &layout, |line, row| {
        if line >= from_line {
            match row.and_then(|row| mapping.request(&row)) {
                Err(problem) if problem.ends_with(CONTRADICTS_ORDER) => {
                    contradiction = Some(format!("line {line}: {problem}"));
                    return false;
                }
                put => batch.push(line, put),
            }
        }
        !batch.is_full() || queue.blocking_send(std::mem::take(&mut batch)).is_ok()
    });
    // The flag is likely wrong, and then so are the dates of the rows that are not sent yet.
    if let Some(found) = contradiction {
        return Err(bad_input(format!(
            "{found}, so the import stopped; check the flag, and the dates of any rows it imported"
        )));
    }
    // If the queue has closed, the sender has an error of its own to report.
    if !batch.is_empty() && queue.blocking_send(batch).is_err() {
        return Ok(());
    }
    outcome
}

fn print_totals(totals: Totals, format: Format) -> Result<()> {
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
        (totals.present, "there already or newer"),
        (totals.expired, "past the TTL already"),
        (totals.bad, "bad"),
    ];
    let others: String = others
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"))
        .collect();
    output::line(format_args!("Imported {}{others}.", output::count(totals.stored, "row")))
}
