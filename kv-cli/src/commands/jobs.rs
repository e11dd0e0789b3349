//! `job`, and following a job that another command has started.

use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use proto::v1::{self, JobState};

use super::{job_lists, undo};
use crate::client::Client;
use crate::output;

#[derive(clap::Args)]
pub struct Follow {
    /// Wait for the job, showing its progress and whatever blocks it
    #[arg(long)]
    wait: bool,
    /// Makes repeating the command harmless: the same id gives the same job
    #[arg(long)]
    pub request_id: Option<String>,
}

impl Follow {
    pub fn new(wait: bool) -> Self {
        Self { wait, request_id: None }
    }

    /// `expected` is the number of keys, or zero if that is unknown.
    pub async fn wait_if_asked(&self, client: &Client, job_id: &str, expected: u64) -> Result<()> {
        if self.wait && !job_id.is_empty() { wait(client, job_id, expected).await } else { Ok(()) }
    }

    pub async fn started(
        &self,
        client: &Client,
        response: &impl prost::Name,
        job_id: &str,
        expected: u64,
    ) -> Result<()> {
        if self.wait {
            eprintln!("Started job {job_id}; it goes on if this command is interrupted.");
            return wait(client, job_id, expected).await;
        }
        client.format.print(response, |_| {
            output::line(format_args!(
                "Started job {job_id}; follow it with `ebb job wait {job_id}`."
            ))
        })
    }
}

#[derive(clap::Args)]
pub struct JobFlags {
    /// At most this many keys a second
    #[arg(long, value_name = "KEYS")]
    rate_limit: Option<u32>,
    /// Kept in the job's record and in the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    pub follow: Follow,
}

impl JobFlags {
    pub fn fields(&self) -> (Option<u32>, String, Option<String>) {
        (self.rate_limit, self.reason.clone(), self.follow.request_id.clone())
    }
}

/// Shows a job's progress and blockers until it ends.
pub async fn await_end(client: &Client, job_id: &str, expected: u64) -> Result<v1::Job> {
    let template = match expected {
        0 => "{spinner} {human_pos} keys, {rate}/s {wide_msg}",
        _ => "{bar:30} {human_pos}/{human_len} keys, {rate}/s {wide_msg}",
    };
    let rate = |state: &indicatif::ProgressState, out: &mut dyn std::fmt::Write| {
        // A bar that cannot be drawn is no reason to stop waiting.
        write!(out, "{:.0}", state.per_sec()).unwrap_or_default();
    };
    let bar = ProgressBar::new(expected)
        .with_style(ProgressStyle::with_template(template)?.with_key("rate", rate));
    let (followed, mut told) = (client.patient().job(job_id), Vec::new());
    // What fails from the start is not waited for.
    client.job(job_id).status().await?;
    let job = loop {
        let job = followed.poll(Duration::from_millis(500)).await?;
        if job.state().has_ended() {
            break job;
        }
        bar.set_position(job.matched);
        let holders: Vec<_> =
            job.blockers.iter().map(|blocker| output::plain(&blocker.holder)).collect();
        bar.set_message(if holders.is_empty() {
            job.state().word()
        } else {
            format!("blocked by {}", holders.join(", "))
        });
        for new in job.blockers.iter().filter(|blocker| !told.contains(*blocker)) {
            let text = output::plain(&format!(
                "Blocked by {}: {}. Remedy: {}.",
                new.holder, new.reason, new.remedy
            ));
            bar.suspend(|| eprintln!("{text}"));
        }
        told = job.blockers;
    };
    bar.finish_and_clear();
    Ok(job)
}

async fn wait(client: &Client, job_id: &str, expected: u64) -> Result<()> {
    let job = await_end(client, job_id, expected).await?;
    client.format.print(&job, print)?;
    if job.state() != JobState::Done {
        bail!("job {job_id} ended as {}", job.state().word());
    }
    Ok(())
}

fn print(job: &v1::Job) -> Result<()> {
    let filter = job.filter.clone().unwrap_or_default();
    let clean = job
        .purged
        .iter()
        .map(|purged| ("clean", format!("{} at {}", purged.holder, output::time(purged.clean_at))));
    let has_peers = job.purged.iter().any(|purged| purged.holder.contains('/'));
    let counts = has_peers.then_some("are this cluster's; each peer lists its part as a job");
    let written_since =
        (job.purge && job.state() == JobState::Done).then(|| job.written_since.to_string());
    let size = |bytes| {
        if job.kind() == v1::JobKind::Backup {
            bytesize::ByteSize(bytes).to_string()
        } else {
            String::new()
        }
    };
    let fields = [
        ("job", job.job_id.clone()),
        ("kind", job.kind_text()),
        ("of job", job.of_job_id.clone()),
        ("state", job.state().word()),
        ("undone by job", job.undone_by_job_id.clone()),
        ("error", job.error.clone()),
        ("bucket", job.scope()),
        ("restored from", job.source()),
        ("changes", job.changes().join(", ")),
        ("expired at once", if job.expired > 0 { job.expired.to_string() } else { String::new() }),
        ("holds", job.holds.join(", ")),
        ("limited to", if job.left_by_holds { "what holds had kept" } else { "" }.to_owned()),
    ];
    let later = [
        ("salt", job.salt.clone()),
        ("modified from", output::time(filter.modified_from)),
        ("modified before", output::time(filter.modified_before)),
        ("directory", job.directory.clone()),
        ("started by", job.author()),
        ("reason", job.reason.clone()),
        ("rate limit", job.rate_limit.map(|rate| format!("{rate}/s")).unwrap_or_default()),
        ("started", output::time(job.started_at)),
        ("finished", output::time(job.finished_at)),
        ("undo until", output::time(job.undo_until)),
        ("matched", job.matched.to_string()),
        ("changed", job.changed.to_string()),
        ("skipped", job.skipped.to_string()),
        ("held", if job.held > 0 { job.held.to_string() } else { String::new() }),
        (
            "purged",
            if job.kind() == v1::JobKind::Restore {
                job.purged_keys.to_string()
            } else {
                String::new()
            },
        ),
        ("size", size(job.bytes)),
        ("sent", size(job.bytes_sent)),
        ("examined", job.examined.to_string()),
        ("written since", written_since.unwrap_or_default()),
        ("counts", counts.unwrap_or_default().to_owned()),
    ];
    output::fields(fields.into_iter().chain(filter.names()).chain(later).chain(clean))?;
    output::blockers(&job.blockers)
}

#[derive(clap::Args)]
pub struct Id {
    /// The job's id
    job_id: String,
}

#[derive(clap::Args)]
pub struct Change {
    /// The job of the drop or the update
    job_id: String,
    /// Kept in the new job's record and in the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    /// Wait until every member and linked cluster has it
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a job
    Get(Id),
    /// Wait for a job, showing its progress and whatever blocks it
    Wait(Id),
    /// Stop a job where it is
    Pause(Id),
    /// Carry a paused job on
    Resume(Id),
    /// End a job; a transfer is taken back, and what any other has done stays done
    Cancel(Id),
    /// Bring back what a drop or a shorter TTL hid, and the old TTL
    Undo(Change),
    /// End the undo window of a drop or a shorter TTL, so that what it hid goes for good
    Finalize(Change),
    /// Print the signed receipt of a purge that is done, as one JSON document
    #[command(after_help = "Example:\n  ebb job receipt 42 > receipt.json")]
    Receipt(Id),
    /// List jobs, newest first
    #[command(after_help = "Example:\n  ebb job list --kind purge --state done --from 2030-01-01")]
    List(job_lists::Selection),
    /// List the schedule of automatic sweeps
    ///
    /// BLOCKED counts the tombstones that are due and held up; `ebb cluster status` says by what.
    Sweeps,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let job = match self {
            Self::Get(Id { job_id }) => client.call(v1::GetJobRequest { job_id }).await?,
            Self::Pause(Id { job_id }) => client.call(v1::PauseJobRequest { job_id }).await?,
            Self::Resume(Id { job_id }) => client.call(v1::ResumeJobRequest { job_id }).await?,
            Self::Cancel(Id { job_id }) => client.call(v1::CancelJobRequest { job_id }).await?,
            Self::Wait(Id { job_id }) => return wait(client, &job_id, 0).await,
            Self::Undo(Change { job_id, reason, wait }) => {
                let undone =
                    client.call(v1::UndoJobRequest { job_id: job_id.clone(), reason }).await?;
                client.format.print(&undone, |undone| undo::print_undone(&job_id, undone))?;
                return Follow::new(wait).wait_if_asked(client, &undone.job_id, 0).await;
            }
            Self::Finalize(Change { job_id, reason, wait }) => {
                let request = v1::FinalizeJobRequest { job_id: job_id.clone(), reason };
                let finalized = client.call(request).await?;
                client.format.print(&finalized, |it| undo::print_final(&job_id, it))?;
                return Follow::new(wait).wait_if_asked(client, &finalized.job_id, 0).await;
            }
            Self::Receipt(Id { job_id }) => {
                let receipt = client.call(v1::GetReceiptRequest { job_id }).await?;
                return output::line(receipt.document);
            }
            Self::List(selection) => return selection.run(client).await,
            Self::Sweeps => return job_lists::sweeps(client).await,
        };
        client.format.print(&job, print)
    }
}
