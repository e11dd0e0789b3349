//! `feed`.

use std::time::Duration;

use anyhow::Result;
use proto::v1;

use crate::client::{Client, confirm};
use crate::output::{self, Format};
use crate::parse::{self, Buckets};

const WAIT: Duration = Duration::from_secs(30);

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
    async fn run(self, client: &Client) -> Result<()> {
        let mut feed =
            if self.follow { client.patient().feed(&self.name) } else { client.feed(&self.name) };
        loop {
            match self.print_next(&mut feed).await {
                Ok(has_news) if !has_news && !self.follow => return Ok(()),
                Ok(_) => {}
                Err(error) => match error.downcast_ref::<ebb_client::Error>() {
                    Some(cause) if self.follow && cause.is_passing() => {
                        eprintln!("Trying again: {}", output::plain(&cause.message))
                    }
                    _ => return Err(error),
                },
            }
        }
    }

    async fn print_next(&self, feed: &mut ebb_client::Feed) -> Result<bool> {
        let read = feed.poll(if self.follow { WAIT } else { Duration::ZERO }).await?;
        read.events.iter().try_for_each(|event| Format::Json.print(event, |_| Ok(())))?;
        if let Some(v1::FeedGap { events, reason }) = &read.gap {
            output::line(serde_json::json!({"gap": {"events": events, "reason": reason}}))?;
        }
        let has_news = read.gap.is_some() || !read.events.is_empty();
        if has_news && self.ack {
            feed.ack().await?;
        }
        Ok(has_news)
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let list = async || client.call(v1::ListFeedsRequest {}).await;
        match self {
            Self::Create { name, buckets, metadata_keys, retention } => {
                let bucket = buckets.resolve()?;
                client.note_if_type(&bucket).await;
                let (bucket_type, bucket) = (bucket.bucket_type, bucket.name);
                let request =
                    v1::CreateFeedRequest { name, bucket_type, bucket, metadata_keys, retention };
                loop {
                    let feed = client.call(request.clone()).await?;
                    if feed.started {
                        return client
                            .format
                            .print(&feed, |feed| print(std::slice::from_ref(feed)));
                    }
                    eprintln!("Waiting for the storage nodes to go through what they hold.");
                }
            }
            Self::List => client.format.print(&list().await?, |listed| print(&listed.feeds)),
            Self::Delete { name, yes } => {
                let feeds = list().await?.feeds;
                let waiting =
                    feeds.iter().find(|feed| feed.name == name && feed.waiting_events > 0);
                if let Some(feed) = waiting {
                    let events = output::count(feed.waiting_events, "unacknowledged event");
                    confirm(&format!("delete the feed {name} with {events}"), yes)?;
                }
                let deleted = client.call(v1::DeleteFeedRequest { name }).await?;
                client.format.print(&deleted, |_| output::line("The feed is deleted."))
            }
            Self::Read(read) => read.run(client).await,
        }
    }
}
