//! What the commands say of a change that can be undone.

use anyhow::Result;
use prost_types::Timestamp;
use proto::v1;

use crate::output;

/// For a question or a preview.
pub fn finality(undo_until: Option<Timestamp>) -> &'static str {
    if undo_until.is_some() { "" } else { ", for good" }
}

/// A preview has no job.
pub fn offer(job_id: &str, undo_until: Option<Timestamp>, not_kept: &[String]) -> Result<()> {
    if undo_until.is_some() && !job_id.is_empty() {
        output::line(format_args!(
            "Until {}, `ebb job undo {job_id}` takes this back. `ebb job finalize {job_id}` frees \
             the space sooner.",
            output::time(undo_until)
        ))?;
    }
    not_kept.iter().try_for_each(|bucket| {
        output::line(output::plain(&format!(
            "In {bucket} it is for good, as undo_window is off there."
        )))
    })
}

pub fn print_windows(windows: &[v1::UndoWindow]) -> Result<()> {
    windows.iter().try_for_each(|window| {
        let (job, until) = (&window.job_id, output::time(window.until));
        output::line(output::plain(&match window.decided_by.as_str() {
            "" => format!("Job {job} can be undone until {until}."),
            cluster => {
                format!("Job {job} of the cluster {cluster} can be undone there until {until}.")
            }
        }))
    })
}

pub fn print_undone(of_job: &str, undone: &v1::UndoJobResponse) -> Result<()> {
    let (reach, job) = (output::reach(&undone.reaches), &undone.job_id);
    output::line(output::plain(&format!("Undid job {of_job}{reach}; job {job} sees it through.")))?;
    let ttl = undone.ttl.map_or("off".to_owned(), |ttl| output::span(Some(ttl)));
    output::line(format_args!("The TTL there is {ttl}."))?;
    undone.other_job_ids.iter().try_for_each(|other| {
        output::line(format_args!("Job {other} hides data there too, and can be undone."))
    })
}

pub fn print_final(of_job: &str, finalized: &v1::FinalizeJobResponse) -> Result<()> {
    output::line(output::plain(&match finalized.job_id.as_str() {
        "" => format!("Job {of_job} is final already."),
        job => format!("Job {of_job} is final; job {job} sees that through."),
    }))
}
