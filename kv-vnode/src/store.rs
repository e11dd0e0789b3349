//! One node's store, as all of its threads share it. Only its owner writes to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use kv_cluster::Node;
use kv_core::policy::space::Space;
use kv_core::records::encoding::{decode_head, decode_record};
use kv_core::replication::claims::{Claim, Claims};
use kv_core::{Address, Name, Object, Result, Stamp, View};
use kv_store::{Db, Reach};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::rewrites::Rewrites;
use crate::settings::Settings;
use crate::slot::{Record, Slot};
use crate::stripes::Stripes;

/// A write has this long, beyond the clocks' offset, to reach a fallback.
pub const IN_FLIGHT: Duration = Duration::from_millis(1000);
/// Where the last rewind that the records follow is kept.
pub const FOLLOWED: &str = "rewind_version";

pub struct Store {
    pub node: Arc<Node>,
    pub settings: Settings,
    pub db: Arc<Db>,
    pub id: u64,
    pub epoch: u64,
    pub stripes: Stripes,
    pub log_grew: Notify,
    /// How many batches have changed a record.
    pub commits: AtomicU64,
    pub rewrites: Rewrites,
    /// Held while timers are read.
    pub offering: tokio::sync::Mutex<()>,
    pub scrubs: Arc<kv_scrub::Requests>,
    pub space: Mutex<Space>,
    /// What may be written before the free space is measured again.
    pub until_measured: AtomicI64,
    /// About what finalizing every change would free. It is known only while the disk is low.
    pub kept_bytes: AtomicU64,
    pub rewind_version: AtomicU64,
    claims: Mutex<Claims>,
    opened_at: Instant,
}

impl Store {
    pub fn new(
        node: &Arc<Node>,
        settings: &Settings,
        db: Db,
        id: u64,
        epoch: u64,
        has_restarted: bool,
    ) -> Result<Self> {
        Ok(Self {
            node: node.clone(),
            settings: settings.clone(),
            rewind_version: AtomicU64::new(db.meta(FOLLOWED)?.unwrap_or_default()),
            claims: Mutex::new(Claims::new(has_restarted)),
            opened_at: Instant::now(),
            db: Arc::new(db),
            id,
            epoch,
            stripes: Stripes::default(),
            log_grew: Notify::new(),
            commits: AtomicU64::new(0),
            rewrites: Rewrites::default(),
            offering: Default::default(),
            scrubs: Arc::default(),
            space: Mutex::default(),
            until_measured: AtomicI64::new(0),
            kept_bytes: AtomicU64::new(0),
        })
    }

    pub fn note_client_call(&self, waited: Option<Duration>) {
        self.node.background.note_client_call(waited);
        self.db.disk().note_client_call();
    }

    pub fn grant(&self, address: &Address, claim: Claim) -> Result<()> {
        let offset = self.node.max_clock_offset();
        self.claims.lock().grant(address, claim, self.opened_at.elapsed(), offset)
    }

    /// How far the marks stay behind the clock.
    pub fn trail(&self) -> Duration {
        self.node.max_clock_offset() + IN_FLIGHT
    }

    pub fn other_holders(&self, view: &View, address: &Address) -> Result<Vec<Name>> {
        Ok(view.holders(address)?.filter(|name| **name != self.node.name).cloned().collect())
    }

    /// The latest view, unless it has a rewind that the records have yet to follow.
    pub fn serving_view(&self) -> Result<Arc<View>> {
        let (view, name) = (self.node.view(), &self.node.name);
        let has_followed = self.rewind_version.load(Ordering::Acquire) == view.rewind_version();
        kv_core::ensure!(has_followed, NotReady, "the store of {name} is setting its dates back");
        Ok(view)
    }

    pub fn load(&self, slot: &Slot, view: &View, reach: Reach) -> Result<Option<Record>> {
        let (key, decode) =
            (slot.key(view), |bytes: &[u8]| decode_record(&Bytes::copy_from_slice(bytes)));
        for &family in slot.families(view)? {
            if let Some((object, actor)) = self.db.get_within(reach, family, &key, decode)? {
                return Ok(Some(Record { object, actor, family }));
            }
        }
        Ok(None)
    }

    /// Reads beside the owner, so the record may move between families meanwhile: the
    /// first family is tried again after the second.
    pub fn peek(
        &self,
        slot: &Slot,
        view: &View,
        head: bool,
        reach: Reach,
    ) -> Result<Option<Object>> {
        let (key, families) = (slot.key(view), slot.families(view)?);
        let rules = view.catalog.rules_at(&slot.address)?;
        let may_lack_pins = rules.holds.being_placed_on(slot.address.bucket()).next().is_some();
        let decode = |bytes: &[u8]| {
            if head && !may_lack_pins {
                return decode_head(bytes);
            }
            let (mut object, _) = decode_record(&Bytes::copy_from_slice(bytes))?;
            if may_lack_pins {
                rules.pin(&slot.address, &mut object)?;
            }
            Ok(if head { object.into_head() } else { object })
        };
        for &family in families.iter().chain(families.first()) {
            if let Some(object) = self.db.get_within(reach, family, &key, decode)? {
                return Ok(Some(object));
            }
        }
        Ok(None)
    }

    /// The hybrid clock, past the fence: what is read from now on has seen every reap before it.
    pub fn stamp(&self, view: &View) -> Result<Stamp> {
        self.node.clock.observe(view.times.fence.clock);
        self.node.clock.stamp()
    }

    /// What a copy that was read at `clock` may claim.
    pub fn proof(&self, view: &View, clock: Stamp) -> Stamp {
        match view.topology.stores.contains_key(&self.node.name) {
            true => kv_core::replication::reap::proof(clock, view.times.agreed, view.times.fence),
            false => Stamp::MIN,
        }
    }

    pub fn check_holder(&self, view: &View, address: &Address) -> Result<()> {
        let (name, n_val) =
            (&self.node.name, view.catalog.bucket_type(address.bucket_type())?.n_val());
        let holds = view.topology.holds(name, view.ring().partition(address), n_val);
        kv_core::ensure!(holds, Moved, "the key's partition has moved from {name}");
        Ok(())
    }
}
