//! The connection to a gateway, and the options that all client commands share.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use proto::v1::aae_fold_client::AaeFoldClient;
use proto::v1::buckets_client::BucketsClient;
use proto::v1::cluster_client::ClusterClient;
use proto::v1::jobs_client::JobsClient;
use proto::v1::key_value_client::KeyValueClient;
use proto::v1::peers_client::PeersClient;
use tonic::transport::Channel;

use crate::exit::Failure;
use crate::output::Format;

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// The gateway to talk to
    #[arg(
        long,
        global = true,
        env = "EBB_ENDPOINT",
        default_value = "127.0.0.1:7700",
        value_name = "HOST:PORT"
    )]
    pub endpoint: String,
    /// How to print results; json is one message of the API a line
    #[arg(long, global = true, value_enum, default_value_t)]
    pub output: Format,
}

pub struct Client {
    channel: Channel,
    pub format: Format,
}

impl Client {
    pub fn new(args: &ClientArgs) -> Result<Self> {
        Ok(Self { channel: kv_rpc::endpoint(&args.endpoint)?.connect_lazy(), format: args.output })
    }

    pub fn key_value(&self) -> KeyValueClient<Channel> {
        kv_rpc::unlimited!(KeyValueClient::new(self.channel.clone()))
    }

    pub fn buckets(&self) -> BucketsClient<Channel> {
        BucketsClient::new(self.channel.clone())
    }

    pub fn folds(&self) -> AaeFoldClient<Channel> {
        AaeFoldClient::new(self.channel.clone())
    }

    pub fn jobs(&self) -> JobsClient<Channel> {
        JobsClient::new(self.channel.clone())
    }

    pub fn peers(&self) -> PeersClient<Channel> {
        PeersClient::new(self.channel.clone())
    }

    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }
}

/// Says what is about to be removed and, unless `yes`, asks. With nobody to ask, it refuses.
pub fn confirm(what: &str, yes: bool) -> Result<()> {
    let what = crate::output::plain(what);
    if yes {
        eprintln!("This will {what}.");
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Refused(format!("this would {what}; add --yes to go ahead")).into());
    }
    eprint!("This will {what}. Go ahead? [y/N] ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Refused("nothing was changed".to_owned()).into()),
    }
}
