//! `peer`.

use anyhow::Result;
use proto::v1;

use crate::client::{Client, confirm};
use crate::output;

#[derive(clap::Args)]
pub struct Named {
    /// The peer's name
    name: String,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start sending to another cluster; add this one there for the other direction
    #[command(
        after_help = "Example:\n  ebb peer add west ebb-0.west:7701,ebb-1.west:7701 --bucket-type records"
    )]
    Add {
        /// What to call it here
        name: String,
        /// Its members' cluster addresses
        #[arg(required = true, value_delimiter = ',', value_name = "HOST:PORT")]
        addresses: Vec<String>,
        /// Send only this type; may be repeated
        #[arg(long, value_delimiter = ',', value_name = "TYPE")]
        bucket_type: Vec<String>,
    },
    /// List the peers, with their lag and backlog
    List,
    /// Stop sending to a peer for now
    Pause(Named),
    /// Send to a paused peer again
    Resume(Named),
    /// Shut a peer out for good, after saying what that means and asking
    Remove {
        #[command(flatten)]
        peer: Named,
        /// Say what it would mean, and change nothing
        #[arg(long, visible_alias = "dry-run")]
        validate_only: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Compare with a peer, and send it what it lacks
    #[command(visible_alias = "full-sync")]
    Sync(Named),
}

pub fn print(peers: &[v1::Peer]) -> Result<()> {
    let row = |peer: &v1::Peer| {
        [
            peer.label.clone(),
            peer.state().to_owned(),
            peer.direction().to_owned(),
            peer.types(),
            peer.lag_text(),
            if peer.sending {
                bytesize::ByteSize(peer.backlog_bytes).to_string()
            } else {
                String::new()
            },
            peer.addresses.join(","),
        ]
    };
    output::table(
        &["PEER", "STATE", "DIRECTION", "TYPES", "LAG", "BACKLOG", "ADDRESSES"],
        peers.iter().map(row),
    )
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let peer = match self {
            Self::Add { name, addresses, bucket_type } => {
                client
                    .call(v1::AddPeerRequest { name, addresses, bucket_types: bucket_type })
                    .await?
            }
            Self::Pause(Named { name }) => client.call(v1::PausePeerRequest { name }).await?,
            Self::Resume(Named { name }) => client.call(v1::ResumePeerRequest { name }).await?,
            Self::List => {
                return client.format.print(
                    &client.call(v1::ListPeersRequest::default()).await?,
                    |list| {
                        print(&list.peers)?;
                        list.peers.iter().try_for_each(|peer| output::blockers(&peer.blockers))
                    },
                );
            }
            Self::Remove { peer: Named { name }, validate_only, yes } => {
                let request =
                    |validate_only| v1::RemovePeerRequest { name: name.clone(), validate_only };
                let mut removal = client.call(request(true)).await?;
                if !validate_only {
                    confirm(&format!("remove {name}: {}", removal.consequence), yes)?;
                    removal = client.call(request(false)).await?;
                }
                let told = if validate_only {
                    format!("If removed, {}.", removal.consequence)
                } else {
                    format!("Removed {name}.")
                };
                return client.format.print(&removal, |_| output::line(output::plain(&told)));
            }
            Self::Sync(Named { name }) => {
                return client.format.print(
                    &client.call(v1::FullSyncRequest { name }).await?,
                    |synced| {
                        output::fields([
                            ("differences", synced.differences.to_string()),
                            ("repaired", synced.repaired.to_string()),
                        ])
                    },
                );
            }
        };
        client.format.print(&peer, |peer| print(std::slice::from_ref(peer)))
    }
}
