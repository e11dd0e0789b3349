//! Members, peers and jobs, and the view that holds them.

pub mod audit;
pub mod backup;
pub mod blocker;
pub mod clock_guard;
pub mod errand;
mod hold_jobs;
pub mod job;
pub mod links;
pub mod member;
pub mod old_copies;
pub mod peer;
pub mod peer_calls;
pub mod peer_rights;
pub mod place;
pub mod plan;
pub mod purges;
pub mod receipt;
pub mod report;
pub mod rewind;
pub mod topology;
pub mod transfer;
pub mod view;
pub mod windows;
