//! What changes with a store's writes. Its owner has it, so commands are the only way to it, and
//! the order of the log is the order of commits.

pub mod dues;
pub mod ledgers;
pub mod log;
pub mod notes;
pub mod outboxes;
pub mod tallies;
pub mod watches;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kv_cluster::Node;
use kv_core::Result;
use kv_core::control::IfRestored;
use kv_core::layout::keys;
use kv_core::replication::reap::Marks;
use kv_store::{Batch, Db, Disk, LogDamage};

use self::dues::Dues;
use self::ledgers::Ledgers;
use self::log::Log;
use self::notes::Notes;
use self::outboxes::Outboxes;
use self::tallies::{Tallies, load_hints};
use self::watches::Watches;
use crate::schema::{self, TOMBSTONES};
use crate::settings::Settings;
use crate::slot::{Record, Slot};
use crate::store::Store;

pub struct State {
    pub store: Arc<Store>,
    pub log: Log,
    pub outboxes: Outboxes,
    pub marks: Marks,
    pub hints: Tallies,
    /// Whether hints that have been handed over may still be in files.
    pub has_handed_over: bool,
    pub notes: Notes,
    pub ledgers: Ledgers,
    pub dues: Dues,
    pub watches: Watches,
    /// Every type that has a tombstone is in one of these.
    pub types_with_tombstones: BTreeSet<String>,
    pub doubted_types: BTreeSet<String>,
    /// The records that the step in hand has written so far.
    pub staged: HashMap<Slot, Option<Record>>,
    announced_log_end: u64,
}

pub fn types_with_tombstones(db: &Db) -> Result<BTreeSet<String>> {
    let (mut types, mut rest) = (BTreeSet::new(), keys::everything());
    while let Some(key) = db.first_key(&[TOMBSTONES], &rest)? {
        let (name, _) = keys::split_name(&key)?;
        rest.start = keys::starting_with(&keys::name_prefix(name)).end;
        types.insert(name.to_owned());
    }
    Ok(types)
}

impl State {
    pub fn open(
        node: &Arc<Node>,
        disk: &Arc<dyn Disk>,
        path: &Path,
        settings: &Settings,
    ) -> Result<Self> {
        let mut db = Db::open(disk, path, &schema::families(node), LogDamage::LosesTheRest)?;
        if settings.if_restored != IfRestored::Keep {
            db.check_files()?;
        }
        let (random, mut batch) = (|| node.random.number(), Batch::default());
        let known_id = db.meta("id")?;
        let (id, epoch) = (known_id.unwrap_or_else(random), random());
        batch.set_meta("id", &id);
        let log = Log::open(&db, &mut batch, epoch, settings.aae_enabled)?;
        db.prepare(&batch)?;
        Ok(Self {
            announced_log_end: log.end(),
            log,
            outboxes: Outboxes::load(&db)?,
            marks: db.meta("marks")?.unwrap_or_default(),
            hints: load_hints(&db)?,
            has_handed_over: false,
            notes: Notes::load(&db, random())?,
            ledgers: Ledgers::load(&db)?,
            dues: Dues::default(),
            watches: Watches::load(&db)?,
            types_with_tombstones: types_with_tombstones(&db)?,
            doubted_types: BTreeSet::new(),
            staged: HashMap::new(),
            store: Arc::new(Store::new(node, settings, db, id, epoch, known_id.is_some())?),
        })
    }

    /// Adds the clock to a batch, as the mark that the next fsync makes durable.
    pub fn mark(&mut self, batch: &mut Batch) -> Result<Marks> {
        self.marks.durable = self.marks.durable.max(self.store.node.clock.stamp()?);
        batch.set_meta("marks", &self.marks);
        Ok(self.marks)
    }
}

impl kv_store::State for State {
    fn committed(&mut self) {
        self.store.space.lock().commit();
        self.store.commits.fetch_add(u64::from(!self.staged.is_empty()), Ordering::Relaxed);
        self.staged.drain().for_each(|(slot, _)| self.store.stripes.note_commit(&slot));
        if std::mem::replace(&mut self.announced_log_end, self.log.end()) != self.log.end() {
            self.store.log_grew.notify_waiters();
        }
    }
}
