//! Backups and erasure ledgers, in a directory or in S3.
//!
//! ```text
//! REPOSITORY/BACKUP/.backup-id               whose it is; written first
//! REPOSITORY/BACKUP/manifest.json            its types and parts; written last
//! REPOSITORY/BACKUP/NODE/part-N_VAL-NUMBER/  the listing of one partition
//! REPOSITORY/BACKUP/NODE/                    in a directory: its packs of records, and its audit trail
//! REPOSITORY/ebb-files/LINEAGE/BACKUP_ID/    in S3: the same, which later backups share
//! REPOSITORY/ebb-ledger/LINEAGE/             a file for each purge
//! ```

mod backup;
mod folder;
mod home;
mod keys;
pub mod ledger;
mod listing;
mod prune;
mod storage;
pub mod survey;
#[cfg(test)]
mod tests;
mod writer;

pub use backup::{Backup, Verified};
pub use folder::{Folder, Offload, Storage};
pub use keys::Keys;
pub use listing::{Listing, Record, Span};
pub use prune::prune;
pub use storage::{Access, S3};
pub use writer::{Base, Writer};
