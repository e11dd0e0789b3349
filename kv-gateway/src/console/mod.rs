//! The console. It only reads, needs no quorum, and loads nothing from elsewhere.
//!
//! Every page is rendered here, by maud, which escapes whatever is not a literal. Its script only
//! fetches the page again.

mod ages;
mod buckets;
mod census;
mod charts;
mod frame;
mod history;
mod jobs;
mod members;
mod memo;
mod overview;
mod page;
mod peers;
mod records;
mod serve;
mod text;

pub use serve::Console;
