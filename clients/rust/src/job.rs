//! Following a job.

use std::time::Duration;

use kv_core::Reason;
use proto::v1;

use crate::client::Client;
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Job {
    client: Client,
    pub id: String,
}

impl Client {
    pub fn job(&self, id: impl Into<String>) -> Job {
        Job { client: self.clone(), id: id.into() }
    }
}

impl Job {
    pub async fn status(&self) -> Result<v1::Job> {
        self.client.call(v1::GetJobRequest { job_id: self.id.clone() }).await
    }

    pub async fn cancel(&self) -> Result<v1::Job> {
        self.client.call(v1::CancelJobRequest { job_id: self.id.clone() }).await
    }

    /// Gives the job once it has ended, or as it is after `wait`.
    pub async fn poll(&self, wait: Duration) -> Result<v1::Job> {
        let (job_id, timeout) = (self.id.clone(), Some(proto::time::from_duration(wait)));
        self.client.longer_by(wait).call(v1::WaitJobRequest { job_id, timeout }).await
    }

    /// Gives the job once it is done. One that fails or is cancelled gives `JobEnded`.
    pub async fn wait(&self) -> Result<v1::Job> {
        loop {
            let job = self.poll(POLL).await?;
            match job.state() {
                v1::JobState::Done => return Ok(job),
                state if state.has_ended() => {
                    let told = format!("job {} ended as {} {}", self.id, state.word(), job.error);
                    return Err(Error::own(Reason::JobEnded, told.trim_end()));
                }
                _ => {}
            }
        }
    }
}

impl IntoFuture for Job {
    type Output = Result<v1::Job>;
    type IntoFuture = futures::future::BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.wait().await })
    }
}
