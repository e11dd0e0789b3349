//! One open RocksDB.

use std::sync::atomic::AtomicBool;

use kv_core::Result;
use kv_core::policy::space::Contents;
use rocksdb::{ColumnFamily, DB, FlushOptions};

use super::failure::failed;
use crate::engine::Family;

pub struct Rocks {
    pub db: DB,
    pub is_halted: AtomicBool,
    pub file_bytes: u64,
    families: Vec<Family>,
}

impl Rocks {
    pub fn new(db: DB, families: Vec<Family>, file_bytes: u64) -> Self {
        Self { db, families, file_bytes, is_halted: AtomicBool::new(false) }
    }

    pub fn family(&self, name: Family) -> &ColumnFamily {
        self.db.cf_handle(name).expect("column families are fixed at open")
    }

    pub fn contents(&self) -> Result<Contents> {
        let mut contents = Contents::default();
        for family in self.families.iter().map(|name| self.family(name)) {
            let number = |name: &str| {
                self.db
                    .property_int_value_cf(family, name)
                    .map(Option::unwrap_or_default)
                    .map_err(failed)
            };
            contents.in_memory += number("rocksdb.cur-size-all-mem-tables")?;
            contents.in_files += number("rocksdb.live-sst-files-size")?;
            // Below its heading, each line has a level, its files and their mebibytes.
            let levels = self.db.property_value_cf(family, "rocksdb.levelstats").map_err(failed)?;
            let newest = [0, number("rocksdb.base-level")?];
            for line in levels.unwrap_or_default().lines() {
                let figures: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
                let [level, files @ (1..), mebibytes] = figures[..] else { continue };
                contents.mean_file = contents.mean_file.max((mebibytes << 20) / files);
                if newest.contains(&level) {
                    contents.in_newest_files += mebibytes << 20;
                }
            }
        }
        Ok(contents)
    }

    pub fn flush_all(&self) -> Result<()> {
        let families: Vec<_> = self.families.iter().map(|name| self.family(name)).collect();
        self.db.flush_cfs_opt(&families, &FlushOptions::default()).map_err(failed)
    }
}
