//! Feeds, as their users define them.
//!
//! A feed's events wait in pages, which are ordinary objects of a type that no client can name. So
//! they are replicated, refilled and moved like any others, and a drop takes those that are done with.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{self, check_name};
use crate::policy::scope::Scope;
use crate::{Address, Result, Stamp, ensure};

/// Random, with its top bit clear, so that a stored key can start with it.
pub type FeedId = u64;

pub const PAGES_TYPE: &str = "\u{1}feeds";
pub const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feed {
    pub id: FeedId,
    pub name: String,
    pub scope: Scope,
    pub metadata_keys: BTreeSet<String>,
    pub retention: Duration,
    pub created_at: Stamp,
    /// Names the bucket of its pages. A later feed uses it again, so deleted ones do not pile up.
    pub slot: u32,
}

impl Feed {
    pub fn validate(&self) -> Result<()> {
        check_name("name", &self.name)?;
        self.scope.bucket.iter().try_for_each(|bucket| check_name("bucket", bucket))?;
        let keys = self.metadata_keys.len();
        limits::at_most("the number of metadata_keys", keys, limits::FEED_METADATA_KEYS)?;
        self.metadata_keys.iter().try_for_each(|key| check_name("one of metadata_keys", key))?;
        let is_in_range = (limits::TTL_MIN..=limits::TTL_MAX).contains(&self.retention);
        ensure!(is_in_range, InvalidArgument, "retention must be from 1s to 100 years");
        Ok(())
    }

    pub fn is_on(&self, address: &Address) -> bool {
        self.scope.bucket_type == address.bucket_type() && self.scope.has(address.bucket())
    }

    pub fn page_address(&self, page: u64) -> Result<Address> {
        Address::new(PAGES_TYPE, &self.slot.to_string(), &format!("{:x}-{page}", self.id))
    }

    pub(super) fn is_repeat_of(&self, other: &Self) -> bool {
        (&self.scope, &self.metadata_keys, self.retention)
            == (&other.scope, &other.metadata_keys, other.retention)
    }
}
