//! `ebb export`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use proto::v1;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::Client;
use crate::commands::filter::FilterFlags;
use crate::exported::Row;
use crate::output;
use crate::parse::Bucket;

const PAGE_KEYS: u32 = 500;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ebb export crm/people people.jsonl\n  ebb import crm/copy people.jsonl\n  \
    ebb export crm --all-buckets --index customer=c42"
)]
pub struct Args {
    #[command(flatten)]
    filter: FilterFlags,
    /// A new file; standard output if left out
    file: Option<PathBuf>,
}

struct Export<'a, W: Write> {
    client: &'a Client,
    filter: v1::Filter,
    sink: BufWriter<W>,
    bar: ProgressBar,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Some(path) = self.file.as_deref().filter(|path| path.as_os_str() != "-") else {
            return self.write(client, std::io::stdout(), ProgressBar::hidden()).await;
        };
        let cannot = || format!("cannot create {}", path.display());
        ensure!(!path.exists(), "{}: it exists", cannot());
        // It gets its name when it is whole, as half an export looks like a whole one.
        let directory = path.parent().unwrap_or(Path::new("."));
        let file = tempfile::NamedTempFile::new_in(directory).with_context(cannot)?;
        // Dying of a signal would leave the records behind, in a hidden file.
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            written = self.write(client, file.as_file(), ProgressBar::no_length()) => written?,
            _ = async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} } } => bail!("the export was interrupted"),
        }
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map(drop).with_context(cannot)
    }

    async fn write(&self, client: &Client, sink: impl Write, bar: ProgressBar) -> Result<()> {
        let bar = bar.with_style(ProgressStyle::with_template("{spinner} {human_pos} objects")?);
        let mut export =
            Export { client, filter: self.filter.to_filter()?, sink: BufWriter::new(sink), bar };
        let v1::Filter { bucket_type, bucket, .. } = export.filter.clone();
        client
            .note_if_type(&Bucket { bucket_type: bucket_type.clone(), name: bucket.clone() })
            .await;
        match export.filter == (v1::Filter { bucket_type, bucket, ..Default::default() }) {
            true => export.in_key_order().await?,
            false => export.as_found().await?,
        }
        export.sink.flush()?;
        export.bar.finish_and_clear();
        eprintln!("Exported {}.", output::count(export.bar.position(), "object"));
        Ok(())
    }
}

impl<W: Write> Export<'_, W> {
    async fn in_key_order(&mut self) -> Result<()> {
        let v1::Filter { bucket_type, bucket, .. } = self.filter.clone();
        let index = kv_core::records::index::KEY_INDEX.to_owned();
        let query = v1::QueryRequest {
            bucket_type,
            bucket,
            index,
            page_size: PAGE_KEYS,
            ..Default::default()
        };
        let mut pages = self.client.pages(query.clone());
        while let Some(page) = pages.next().await? {
            self.add(page.matches.into_iter().map(|found| (query.bucket.clone(), found.key)))
                .await?;
        }
        Ok(())
    }

    async fn as_found(&mut self) -> Result<()> {
        let request = v1::FindKeysRequest {
            filter: Some(self.filter.clone()),
            page_size: PAGE_KEYS,
            ..Default::default()
        };
        let mut pages = self.client.pages(request);
        while let Some(page) = pages.next().await? {
            self.add(page.keys.into_iter().map(|found| (found.bucket, found.key))).await?;
        }
        Ok(())
    }

    /// Takes buckets and keys.
    async fn add(&mut self, keys: impl Iterator<Item = (String, String)>) -> Result<()> {
        let get = |(bucket, key)| v1::GetRequest {
            bucket_type: self.filter.bucket_type.clone(),
            bucket,
            key,
            ..Default::default()
        };
        let requests: Vec<_> = keys.map(get).collect();
        for (request, result) in requests.iter().zip(self.client.batch(&requests).await?) {
            let object = result?;
            self.bar.inc(object.found.into());
            let bucket = if self.filter.all_buckets { &*request.bucket } else { "" };
            for sibling in object.siblings {
                writeln!(
                    self.sink,
                    "{}",
                    serde_json::to_string(&Row::of(bucket, &request.key, sibling))?
                )?;
            }
        }
        Ok(())
    }
}
