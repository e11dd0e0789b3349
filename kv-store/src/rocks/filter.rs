//! Compaction filters. They are made by a factory, whose life RocksDB manages.

use std::ffi::CStr;

use rocksdb::CompactionDecision;
use rocksdb::compaction_filter::CompactionFilter;
use rocksdb::compaction_filter_factory::{CompactionFilterContext, CompactionFilterFactory};

use crate::engine::Removes;

type Test = Box<dyn Fn(&[u8], &[u8]) -> bool>;

pub(crate) struct Factory(pub Removes);

pub(crate) struct Filter(Test);

impl CompactionFilterFactory for Factory {
    type Filter = Filter;

    fn create(&mut self, _: CompactionFilterContext) -> Filter {
        Filter(self.0())
    }

    fn name(&self) -> &CStr {
        c"ebb"
    }
}

impl CompactionFilter for Filter {
    fn filter(&mut self, _level: u32, key: &[u8], value: &[u8]) -> CompactionDecision {
        // Remove leaves a deletion marker, so no older value is uncovered.
        if self.0(key, value) { CompactionDecision::Remove } else { CompactionDecision::Keep }
    }

    fn name(&self) -> &CStr {
        c"ebb"
    }
}
