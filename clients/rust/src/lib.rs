//! The client of Ebb. It fails over between gateways, and repeats only what is safe to repeat.

mod batch;
mod bucket;
mod call;
mod client;
mod error;
mod feed;
mod gateways;
mod job;
mod marks;
mod pages;
mod request;
mod value;

pub use kv_core::Reason;
pub use proto::v1;

pub use crate::batch::Batched;
pub use crate::bucket::Bucket;
pub use crate::client::{Client, Options};
pub use crate::error::{Error, Result};
pub use crate::feed::Feed;
pub use crate::gateways::Channel;
pub use crate::job::Job;
pub use crate::pages::Pages;
pub use crate::request::{Paged, Request};
pub use crate::value::{Object, Term, Value};
