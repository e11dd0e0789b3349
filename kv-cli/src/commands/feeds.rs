//! `feed`.

use std::time::Duration;

use anyhow::Result;
use proto::time::from_duration;
use proto::v1;
use tonic::Code;

use crate::client::{Client, confirm};
use crate::output::{self, Format};
use crate::parse::{self, Buckets};

const WAIT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a feed, and wait until it has started
    #[command(after_help = "Example:\n  ebb feed create uploads files/eu --metadata-key path")]
    Create {
        /// The feed's name
        #[arg(id = "feed", value_name = "NAME")]
        name: String,
        #[command(flatten)]
        buckets: Buckets,
        /// Have each event carry this metadata; may be repeated
        #[arg(long = "metadata-key", value_name = "KEY")]
        metadata_keys: Vec<String>,
        /// How long an event waits to be acknowledged [default: 7d]
        #[arg(long, value_parser = parse::span, value_name = "DURATION")]
        retention: Option<prost_types::Duration>,
    },
    /// List the feeds, with how far their readers are behind
    List,
    /// Delete a feed, with the events that wait in it
    Delete {
        /// The feed's name
        name: String,
        /// Do not ask first, even if events are waiting
        #[arg(long, short)]
        yes: bool,
    },
    /// Print the events after the last acknowledgement, and any gap, as JSON Lines
    Read(Read),
}

#[derive(clap::Args)]
pub struct Read {
    /// The feed's name
    name: String,
    /// Go on printing new events, also through outages
    #[arg(long, short)]
    follow: bool,
    /// Acknowledge what has been printed
    #[arg(long)]
    ack: bool,
}

pub fn print(feeds: &[v1::Feed]) -> Result<()> {
    let row = |feed: &v1::Feed| {
        let lag = feed.lag.map(|lag| prost_types::Duration { nanos: 0, ..lag });
        [
            feed.name.clone(),
            proto::words::scope(&feed.bucket_type, &feed.bucket),
            if feed.started { "started" } else { "starting" }.to_owned(),
            feed.waiting_events.to_string(),
            output::span(lag),
            output::span(feed.retention),
            feed.metadata_keys.join(","),
        ]
    };
    let header = ["FEED", "BUCKET", "STATE", "WAITING", "LAG", "RETENTION", "METADATA"];
    output::table(&header, feeds.iter().map(row))
}

impl Read {
    async fn insist<T>(
        &self,
        call: impl AsyncFn() -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T> {
        loop {
            match call().await {
                Err(status) if self.follow && is_passing(&status) => {
                    eprintln!(
                        "Trying again: {}",
                        output::plain(&proto::from_status(&status).message)
                    );
                    tokio::time::sleep(RETRY).await;
                }
                answer => return Ok(answer?.into_inner()),
            }
        }
    }

    async fn run(self, client: &Client) -> Result<()> {
        let (name, wait) = (self.name.clone(), self.follow.then(|| from_duration(WAIT)));
        let mut request = v1::ReadFeedRequest { name, cursor: String::new(), wait };
        loop {
            let read =
                self.insist(async || client.feeds().read_feed(request.clone()).await).await?;
            read.events.iter().try_for_each(|event| Format::Json.print(event, |_| Ok(())))?;
            if let Some(v1::FeedGap { events, reason }) = &read.gap {
                output::line(serde_json::json!({"gap": {"events": events, "reason": reason}}))?;
            }
            let has_news = read.gap.is_some() || !read.events.is_empty();
            if has_news && self.ack {
                let ack =
                    v1::AckFeedRequest { name: self.name.clone(), cursor: read.cursor.clone() };
                self.insist(async || client.feeds().ack_feed(ack.clone()).await).await?;
            }
            if !has_news && !self.follow {
                return Ok(());
            }
            request.cursor = read.cursor;
        }
    }
}

fn is_passing(status: &tonic::Status) -> bool {
    matches!(
        proto::code(proto::from_status(status).reason),
        Code::Unavailable | Code::ResourceExhausted
    )
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let list = async || client.feeds().list_feeds(v1::ListFeedsRequest {}).await;
        match self {
            Self::Create { name, buckets, metadata_keys, retention } => {
                let bucket = buckets.resolve()?;
                client.note_if_type(&bucket).await;
                let (bucket_type, bucket) = (bucket.bucket_type, bucket.name);
                let request =
                    v1::CreateFeedRequest { name, bucket_type, bucket, metadata_keys, retention };
                loop {
                    let feed = client.feeds().create_feed(request.clone()).await?.into_inner();
                    if feed.started {
                        return client
                            .format
                            .print(&feed, |feed| print(std::slice::from_ref(feed)));
                    }
                    eprintln!("Waiting for the storage nodes to go through what they hold.");
                }
            }
            Self::List => {
                client.format.print(list().await?.get_ref(), |listed| print(&listed.feeds))
            }
            Self::Delete { name, yes } => {
                let feeds = list().await?.into_inner().feeds;
                let waiting =
                    feeds.iter().find(|feed| feed.name == name && feed.waiting_events > 0);
                if let Some(feed) = waiting {
                    let events = output::count(feed.waiting_events, "unacknowledged event");
                    confirm(&format!("delete the feed {name} with {events}"), yes)?;
                }
                let deleted = client.feeds().delete_feed(v1::DeleteFeedRequest { name }).await?;
                client.format.print(deleted.get_ref(), |_| output::line("The feed is deleted."))
            }
            Self::Read(read) => read.run(client).await,
        }
    }
}
