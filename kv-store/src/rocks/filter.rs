//! Compaction filters. They are made by a factory, whose life RocksDB manages. Every family has one,
//! since it is the only place where a compaction can give way to clients, or wait for its turn.

use std::ffi::CStr;
use std::sync::Arc;

use rocksdb::CompactionDecision;
use rocksdb::compaction_filter::CompactionFilter;
use rocksdb::compaction_filter_factory::{CompactionFilterContext, CompactionFilterFactory};

use super::courtesy::Courtesy;
use super::turns::{Turn, Turns};
use crate::engine::Removes;

type Test = Box<dyn Fn(&[u8], &[u8]) -> bool>;

pub(crate) struct Factory {
    pub removes: Option<Removes>,
    pub courtesy: Arc<Courtesy>,
    pub turns: Arc<Turns>,
}

pub(crate) struct Filter {
    removes: Option<Test>,
    courtesy: Arc<Courtesy>,
    _turn: Turn,
}

impl CompactionFilterFactory for Factory {
    type Filter = Filter;

    fn create(&mut self, _: CompactionFilterContext) -> Filter {
        Filter {
            _turn: futures::executor::block_on(self.turns.take()),
            removes: self.removes.as_ref().map(|make| make()),
            courtesy: self.courtesy.clone(),
        }
    }

    fn name(&self) -> &CStr {
        c"ebb"
    }
}

impl CompactionFilter for Filter {
    fn filter(&mut self, _level: u32, key: &[u8], value: &[u8]) -> CompactionDecision {
        self.courtesy.give_way_in_compaction();
        let is_dead = self.removes.as_ref().is_some_and(|removes| removes(key, value));
        // Remove leaves a deletion marker, so no older value is uncovered.
        if is_dead { CompactionDecision::Remove } else { CompactionDecision::Keep }
    }

    fn name(&self) -> &CStr {
        c"ebb"
    }
}
