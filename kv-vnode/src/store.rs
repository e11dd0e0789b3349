//! One node's store: RocksDB, and the state that changes with each write.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use kv_core::encoding::{decode_head, decode_record};
use kv_core::reap::Marks;
use kv_core::write::Actor;
use kv_core::{Address, Name, Object, Result, Stamp, View, keys};
use kv_rpc::Node;
use kv_store::{Batch, Budget, Db, Family};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Settings;
use crate::ledgers::Ledgers;
use crate::log::Log;
use crate::notes::Notes;
use crate::outbox::Outboxes;
use crate::preload::Stripes;
use crate::schema::{self, EXPIRING, HINTS, MAIN};
use crate::tallies::Tallies;

/// A client's call within this time means that clients are using the node.
const BUSY_WINDOW: Duration = Duration::from_millis(200);

/// A place for a record: a replica, or a hint for another member.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub address: Address,
    pub hint_for: Option<Name>,
}

impl Slot {
    pub fn parse(address: &str, hint_for: Option<&str>) -> Result<Self> {
        Ok(Self { address: Address::from_joined(address)?, hint_for: hint_for.map(Name::from) })
    }

    pub fn key(&self, view: &View) -> Vec<u8> {
        match &self.hint_for {
            Some(member) => keys::hint(member, &self.address),
            None => keys::object(&self.address, view.ring().partition(&self.address)),
        }
    }

    /// Where it may be, the family that it would be written to first.
    pub fn families(&self, view: &View) -> Result<&'static [Family]> {
        let expires = !view.catalog.rules_at(&self.address)?.props.backend_object_ttl.is_zero();
        Ok(match (&self.hint_for, expires) {
            (Some(_), _) => &[HINTS],
            (None, true) => &[EXPIRING, MAIN],
            (None, false) => &[MAIN, EXPIRING],
        })
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub object: Object,
    pub actor: Option<Actor>,
    pub family: Family,
}

/// Writes are read, changed and committed one batch at a time, under the lock that holds this.
/// That is every key's lock, and it makes the order of the log the order of commits.
pub struct Writer {
    pub log: Log,
    pub outboxes: Outboxes,
    pub marks: Marks,
    pub hints: Tallies,
    pub notes: Notes,
    pub ledgers: Ledgers,
    /// Every type that has a tombstone is in here.
    pub types_with_tombstones: BTreeSet<String>,
    /// How many batches have changed something.
    pub commits: u64,
}

pub struct Store {
    pub node: Arc<Node>,
    pub settings: Settings,
    pub db: Db,
    pub id: u64,
    pub epoch: u64,
    pub writer: Mutex<Writer>,
    pub stripes: Stripes,
    pub log_grew: Notify,
    pub disk_is_low: AtomicBool,
    /// Written since the free space was last measured.
    pub unmeasured_bytes: AtomicU64,
    /// Compactions by the janitor and for purges take turns.
    pub compacting: Mutex<()>,
    /// An attempt at a backup goes on after its caller gives up, so the next has to wait for it.
    pub backing_up: Mutex<()>,
    /// The last rewind that its records follow.
    pub rewind_version: AtomicU64,
    last_client_call: AtomicI64,
}

/// What a hint holds the closed time back to.
pub fn hint_date(hint: &Object) -> Stamp {
    kv_core::reap::oldest_sibling(hint).unwrap_or(Stamp::MAX)
}

pub fn load_hints(db: &Db) -> Result<Tallies> {
    Tallies::load(db, HINTS, |value| Ok(hint_date(&decode_head(value)?)))
}

impl Store {
    pub fn open(
        node: &Arc<Node>,
        path: &Path,
        budget: &Budget,
        settings: &Settings,
    ) -> Result<Self> {
        let db =
            Db::open(path, budget, &schema::families(node), kv_store::LogDamage::LosesTheRest)?;
        let (id, epoch) = (db.meta("id")?.unwrap_or_else(rand::random), rand::random());
        db.set_meta("id", &id)?;
        let writer = Writer {
            log: Log::open(&db, epoch, settings.aae_enabled)?,
            outboxes: Outboxes::load(&db)?,
            marks: db.meta("marks")?.unwrap_or_default(),
            hints: load_hints(&db)?,
            notes: Notes::load(&db)?,
            ledgers: Ledgers::load(&db)?,
            types_with_tombstones: crate::marks::types_with_tombstones(&db)?,
            commits: 0,
        };
        db.sync()?;
        Ok(Self {
            node: node.clone(),
            settings: settings.clone(),
            rewind_version: AtomicU64::new(db.meta(crate::rewind::FOLLOWED)?.unwrap_or_default()),
            db,
            id,
            epoch,
            writer: Mutex::new(writer),
            stripes: Stripes::default(),
            log_grew: Notify::new(),
            disk_is_low: AtomicBool::new(false),
            unmeasured_bytes: AtomicU64::new(0),
            compacting: Mutex::new(()),
            backing_up: Mutex::new(()),
            last_client_call: AtomicI64::new(Stamp::MIN.0),
        })
    }

    pub async fn on_disk_for<T: Send + 'static>(
        self: &Arc<Self>,
        member: &Name,
        work: impl FnOnce(&Self, &Name) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, member) = (self.clone(), member.clone());
        kv_store::on_disk(move || work(&store, &member)).await
    }

    /// The latest view, unless it has a rewind that the records have yet to follow.
    pub fn serving_view(&self) -> Result<Arc<View>> {
        let (view, name) = (self.node.view(), &self.node.name);
        let has_followed = self.rewind_version.load(Ordering::Acquire) == view.rewind_version();
        kv_core::ensure!(has_followed, NotReady, "the store of {name} is setting its dates back");
        Ok(view)
    }

    pub fn load(&self, slot: &Slot, view: &View) -> Result<Option<Record>> {
        let key = slot.key(view);
        for &family in slot.families(view)? {
            if let Some(bytes) = self.db.get(family, &key)? {
                let (object, actor) = decode_record(&bytes)?;
                return Ok(Some(Record { object, actor, family }));
            }
        }
        Ok(None)
    }

    /// Reads without the write lock, so the record may move between families meanwhile: the
    /// first family is tried again after the second.
    pub fn peek(&self, slot: &Slot, view: &View, head: bool) -> Result<Option<Object>> {
        let (key, families) = (slot.key(view), slot.families(view)?);
        let decode = |bytes: &[u8]| match head {
            true => decode_head(bytes),
            false => Ok(decode_record(&bytes::Bytes::copy_from_slice(bytes))?.0),
        };
        for &family in families.iter().chain(families.first()) {
            if let Some(object) = self.db.get_with(family, &key, decode)? {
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
            true => kv_core::reap::proof(clock, view.times.agreed, view.times.fence),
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

    /// Adds the clock to a batch, as the mark that the next fsync makes durable.
    pub fn mark(&self, writer: &mut Writer, batch: &mut Batch) -> Result<Marks> {
        writer.marks.durable = writer.marks.durable.max(self.node.clock.stamp()?);
        batch.set_meta("marks", &writer.marks);
        Ok(writer.marks)
    }

    pub fn note_client_call(&self, now: Stamp) {
        self.last_client_call.store(now.0, Ordering::Relaxed);
    }

    pub fn is_busy(&self, now: Stamp) -> bool {
        now.since(Stamp(self.last_client_call.load(Ordering::Relaxed))) < BUSY_WINDOW
    }

    pub fn close(&self) -> Result<()> {
        let mut batch = self.db.batch();
        let mut writer = self.writer.lock();
        writer.ledgers.save(&mut batch);
        let log_end = writer.log.end();
        writer.notes.write_down_while(&mut batch, |_| true);
        writer.notes.save(&mut batch, log_end);
        batch.commit()?;
        drop(writer);
        self.db.close()
    }
}
