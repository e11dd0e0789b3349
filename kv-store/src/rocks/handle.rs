//! One open RocksDB.

use std::sync::atomic::AtomicBool;

use kv_core::Result;
use rocksdb::{ColumnFamily, DB, FlushOptions};

use super::failure::failed;
use crate::engine::Family;

pub struct Rocks {
    pub db: DB,
    pub is_halted: AtomicBool,
    families: Vec<Family>,
}

impl Rocks {
    pub fn new(db: DB, families: Vec<Family>) -> Self {
        Self { db, families, is_halted: AtomicBool::new(false) }
    }

    pub fn family(&self, name: Family) -> &ColumnFamily {
        self.db.cf_handle(name).expect("column families are fixed at open")
    }

    pub fn flush_all(&self) -> Result<()> {
        let families: Vec<_> = self.families.iter().map(|name| self.family(name)).collect();
        self.db.flush_cfs_opt(&families, &FlushOptions::default()).map_err(failed)
    }
}
