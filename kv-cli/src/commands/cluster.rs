//! `cluster`.

use anyhow::Result;
use proto::v1;

use super::jobs::JobFlags;
use super::objects::Key;
use super::recover::Recover;
use crate::client::{Client, confirm};
use crate::exit::Failure;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the members, and whatever holds work up
    Status,
    /// Show what each replica holds of a key, repairing nothing
    Inspect(Key),
    /// Show what would move if the nodes that have joined got their share; changes nothing
    #[command(after_help = "Examples:\n  ebb cluster plan\n  ebb cluster plan --leave n4,n5")]
    Plan {
        /// Members that hand their data over and go
        #[arg(long, value_delimiter = ',', value_name = "MEMBER")]
        leave: Vec<String>,
        /// Members that are down for good
        #[arg(long, value_delimiter = ',', value_name = "MEMBER")]
        evict: Vec<String>,
    },
    /// Carry a plan out
    #[command(after_help = "Example:\n  ebb cluster commit PLAN_ID --wait")]
    Commit {
        /// From `ebb cluster plan`
        plan_id: String,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Exit with 0 if these members can be stopped without costing a quorum
    #[command(after_help = "Example:\n  until ebb cluster safe-to-stop n2; do sleep 2; done")]
    SafeToStop {
        /// The members [default: the gateway itself]
        #[arg(value_delimiter = ',')]
        members: Vec<String>,
    },
    /// Print the public key that this cluster's receipts are checked with
    SigningKey,
    /// On a stopped survivor: make it the only voter, after most control members' disks are lost
    #[command(after_help = "Example:\n  ebb cluster recover --data-dir /var/lib/ebb --yes")]
    Recover(Recover),
    /// Set the cluster's time back, after all of its clocks have run ahead and been corrected
    Rewind {
        /// Say what it would do, and change nothing
        #[arg(long, visible_alias = "dry-run")]
        validate_only: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

async fn rewind(client: &Client, validate_only: bool, yes: bool) -> Result<()> {
    let call = async |validate_only| client.call(v1::RewindRequest { validate_only }).await;
    let preview = call(true).await?;
    let what = format!(
        "set the cluster's time back from {} to {}, date everything later at that time, and cancel {}",
        output::time(preview.from),
        output::time(preview.to),
        output::count(preview.cancelled_job_ids.len() as u64, "job")
    );
    if validate_only {
        return client.format.print(&preview, |_| output::line(format_args!("This would {what}.")));
    }
    confirm(&what, yes)?;
    client.format.print(&call(false).await?, |done| {
        output::fields([
            ("time", output::time(done.to)),
            ("cancelled jobs", done.cancelled_job_ids.join(", ")),
        ])
    })
}

fn print_plan(plan: &v1::PlanResponse) -> Result<()> {
    if plan.plan_id.is_empty() {
        return output::line("There is nothing to change.");
    }
    let row = |share: &v1::Share| {
        [share.node.clone(), share.replicas_before.to_string(), share.replicas_after.to_string()]
    };
    output::table(&["NODE", "REPLICAS NOW", "AFTER"], plan.shares.iter().map(row))?;
    output::line("")?;
    let fields = [
        ("joining", plan.joining.join(", ")),
        ("leaving", plan.leaving.join(", ")),
        ("evicting", plan.evicting.join(", ")),
        (
            "moving",
            format!(
                "{} at n_val {}",
                output::count(plan.replicas_moving.into(), "replica"),
                plan.n_val
            ),
        ),
    ];
    output::fields(
        fields.into_iter().chain(plan.warnings.iter().map(|text| ("warning", text.clone()))),
    )?;
    output::line(format_args!("\nTo go ahead: ebb cluster commit {} --wait", plan.plan_id))
}

fn print_status(status: &v1::GetStatusResponse) -> Result<()> {
    let row = |member: &v1::Member| {
        [
            member.name.clone(),
            member.state().to_owned(),
            member.address.clone(),
            member.zone.clone(),
            member.partitions.to_string(),
            member.clock_offset_text(),
            member.version.clone(),
            member.roles.join(","),
        ]
    };
    let header = ["MEMBER", "STATE", "ADDRESS", "ZONE", "PARTITIONS", "CLOCK", "VERSION", "ROLES"];
    output::table(&header, status.members.iter().map(row))?;
    output::line("")?;
    if !status.feeds.is_empty() {
        super::feeds::print(&status.feeds)?;
        output::line("")?;
    }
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
        match self {
            Self::Status => {
                client.format.print(&client.call(v1::GetStatusRequest {}).await?, print_status)
            }
            Self::Plan { leave, evict } => client
                .format
                .print(&client.call(v1::PlanRequest { leave, evict }).await?, print_plan),
            Self::Commit { plan_id, job } => {
                let (rate_limit, reason, request_id) = job.fields();
                let request = v1::CommitRequest { plan_id, rate_limit, reason, request_id };
                let started = client.call(request).await?;
                job.follow.started(client, &started, &started.job_id, 0).await
            }
            Self::SafeToStop { members } => {
                let verdict = client.call(v1::SafeToStopRequest { members }).await?;
                client.format.print(&verdict, |verdict| {
                    output::line(if verdict.safe { "safe" } else { "not safe" })
                })?;
                if verdict.safe {
                    Ok(())
                } else {
                    Err(Failure::Refused(verdict.reasons.join("; ")).into())
                }
            }
            Self::SigningKey => {
                let key = client.call(v1::GetSigningKeyRequest {}).await?;
                client.format.print(&key, |key| output::line(&key.public_key))
            }
            Self::Recover(args) => args.run(),
            Self::Rewind { validate_only, yes } => rewind(client, validate_only, yes).await,
            Self::Inspect(key) => {
                let (bucket_type, bucket, key) = key.address();
                let replicas =
                    client.call(v1::InspectKeyRequest { bucket_type, bucket, key }).await?;
                client.format.print(&replicas, print_replicas)
            }
        }
    }
}
