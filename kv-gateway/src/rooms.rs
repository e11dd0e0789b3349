//! The bounds on calls in progress.

use std::sync::Arc;

use kv_core::{Error, Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each can keep a disk thread of every storage node busy.
const FOLDS_MAX: usize = 32;

const JOB_STARTS: [&str; 4] = ["EraseKeys", "ReapTombs", "RepairKeysRange", "ReplKeysRange"];

const OTHER_CALLS_MAX: usize = 1024;

/// Each kind of call has its own room, so that an overloaded gateway can still be operated.
pub struct Rooms {
    key_value: Arc<Semaphore>,
    folds: Arc<Semaphore>,
    /// The folds that can start a job.
    job_starts: Arc<Semaphore>,
    /// A wait can last for days.
    waits: Arc<Semaphore>,
    /// Health and reflection, which need no token.
    open: Arc<Semaphore>,
    others: Arc<Semaphore>,
    /// Denied calls, whose requests are read for the audit trail.
    denied: Arc<Semaphore>,
}

impl Rooms {
    pub fn new(calls_max: usize) -> Self {
        Self {
            key_value: Semaphore::new(calls_max).into(),
            folds: Semaphore::new(FOLDS_MAX).into(),
            job_starts: Semaphore::new(FOLDS_MAX).into(),
            waits: Semaphore::new(OTHER_CALLS_MAX).into(),
            open: Semaphore::new(OTHER_CALLS_MAX).into(),
            others: Semaphore::new(OTHER_CALLS_MAX).into(),
            denied: Semaphore::new(OTHER_CALLS_MAX).into(),
        }
    }

    pub fn are_folds_crowded(&self) -> bool {
        self.folds.available_permits() < FOLDS_MAX / 2
    }

    pub fn enter_fold(&self) -> Result<OwnedSemaphorePermit> {
        let busy =
            |_| Reason::Overloaded.because("this gateway is running all the folds that it can");
        self.folds.clone().try_acquire_owned().map_err(busy)
    }

    pub fn enter_denied(&self) -> Result<OwnedSemaphorePermit> {
        self.denied.clone().try_acquire_owned().map_err(|_| overloaded())
    }

    pub fn enter(&self, service: &str, method: &str) -> Result<OwnedSemaphorePermit> {
        let room = match service {
            proto::v1::key_value_server::SERVICE_NAME => &self.key_value,
            _ if JOB_STARTS.contains(&method) => &self.job_starts,
            proto::v1::aae_fold_server::SERVICE_NAME => &self.folds,
            _ if ["WaitJob", "ReadFeed"].contains(&method) => &self.waits,
            _ if needs_no_token(service) => &self.open,
            _ => &self.others,
        };
        room.clone().try_acquire_owned().map_err(|_| overloaded())
    }
}

/// Health and reflection tell nothing of the data.
pub fn needs_no_token(service: &str) -> bool {
    service.starts_with("grpc.")
}

pub fn overloaded() -> Error {
    Reason::Overloaded
        .because("too many requests are in progress; nothing was done, so retry after a pause")
}
