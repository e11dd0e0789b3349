//! `cluster`.

use anyhow::Result;
use proto::v1;

use super::objects::Key;
use crate::client::Client;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the members, and whatever holds work up
    Status,
    /// Show what each replica holds of a key, repairing nothing
    Inspect(Key),
}

fn print_status(status: &v1::GetStatusResponse) -> Result<()> {
    let row = |member: &v1::Member| {
        let state = match (member.up, member.ready) {
            (_, true) => "ready",
            (true, false) => "not ready",
            (false, false) => "down",
        };
        let offset = member
            .clock_offset
            .map(|by| format!("{:+.3}s", by.seconds as f64 + f64::from(by.nanos) / 1e9));
        [
            member.name.clone(),
            state.to_owned(),
            member.address.clone(),
            member.zone.clone(),
            member.partitions.to_string(),
            offset.unwrap_or_default(),
            member.version.clone(),
            member.roles.join(","),
        ]
    };
    let header = ["MEMBER", "STATE", "ADDRESS", "ZONE", "PARTITIONS", "CLOCK", "VERSION", "ROLES"];
    output::table(&header, status.members.iter().map(row))?;
    output::line("")?;
    if !status.peers.is_empty() {
        super::peers::print(&status.peers)?;
        output::line("")?;
    }
    output::fields([
        ("cluster", status.cluster_id.clone()),
        ("agreed time", output::time(status.agreed_time)),
        ("settled time", output::time(status.settled_time)),
    ])?;
    output::blockers(&status.blockers)
}

fn print_replicas(key: &v1::InspectKeyResponse) -> Result<()> {
    let row = |replica: &v1::Replica| {
        [
            replica.node.clone(),
            if replica.primary { "primary" } else { "fallback" }.to_owned(),
            output::word(replica.state().as_str_name(), "REPLICA_STATE_"),
            replica.sibling_count.to_string(),
            output::time(replica.last_modified),
        ]
    };
    output::table(&["NODE", "ROLE", "STATE", "SIBLINGS", "MODIFIED"], key.replicas.iter().map(row))
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut cluster = client.cluster();
        match self {
            Self::Status => client
                .format
                .print(cluster.get_status(v1::GetStatusRequest {}).await?.get_ref(), print_status),
            Self::Inspect(key) => {
                let (bucket_type, bucket, key) = key.address();
                let replicas =
                    cluster.inspect_key(v1::InspectKeyRequest { bucket_type, bucket, key }).await?;
                client.format.print(replicas.get_ref(), print_replicas)
            }
        }
    }
}
