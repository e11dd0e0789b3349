//! Options, chosen for small memory and for space that comes back.

use kv_core::policy::space::step_bytes;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DBCompressionType, DBRecoveryMode, LogLevel,
    Options, WriteBufferManager,
};

use crate::engine::{FamilySpec, LogDamage};

const MIB: usize = 1 << 20;
const DAY_SECONDS: u64 = 86_400;

/// The memory that all the stores of a process share.
pub struct Budget {
    cache: Cache,
    write_buffers: WriteBufferManager,
}

impl Budget {
    /// Memtables are flushed at half of it, and the block cache, indexes and filters included, has
    /// whatever they leave. So a flush that lags behind takes from the cache, and adds nothing.
    pub fn new(bytes: usize) -> Self {
        let cache = Cache::new_lru_cache(bytes);
        let write_buffers = WriteBufferManager::new_write_buffer_manager_with_cache(
            bytes / 2,
            false,
            cache.clone(),
        );
        Self { cache, write_buffers }
    }

    pub(crate) fn db_options(
        &self,
        damage: LogDamage,
        open_tables: u32,
        file_bytes: u64,
    ) -> Result<Options, rocksdb::Error> {
        // Otherwise each write-ahead log holds tens of megabytes, however little is in it.
        let mut options = Options::default().get_options_from_string("allow_fallocate=false")?;
        options.set_wal_recovery_mode(match damage {
            LogDamage::LosesTheRest => DBRecoveryMode::PointInTime,
            LogDamage::IsCorruption => DBRecoveryMode::TolerateCorruptedTailRecords,
        });
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_write_buffer_manager(&self.write_buffers);
        options.set_max_total_wal_size(step_bytes(file_bytes));
        options.set_max_background_jobs(4);
        options.set_max_open_files(open_tables.cast_signed());
        options.set_bytes_per_sync(MIB as u64);
        // A compaction cannot give way inside one write to its file.
        options.set_writable_file_max_buffer_size(128 << 10);
        options.set_log_level(LogLevel::Warn);
        options.set_keep_log_file_num(2);
        options.set_max_log_file_size(MIB);
        // A MANIFEST names the first and last key of every table that it has known, and no call
        // replaces it. So it is replaced whenever it has grown by a hundredth.
        options.set_max_manifest_file_size(1);
        options.get_options_from_string("max_manifest_space_amp_pct=1")
    }

    pub(crate) fn family_options(&self, spec: &FamilySpec, file_bytes: u64) -> Options {
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&self.cache);
        table.set_block_size(8 * 1024);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_l0_filter_and_index_blocks_in_cache(true);
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        let mut options = Options::default();
        if spec.point_reads {
            table.set_bloom_filter(10.0, false);
            table.set_partition_filters(true);
            options.set_memtable_whole_key_filtering(true);
            options.set_memtable_prefix_bloom_ratio(0.02);
        } else {
            // A table's index is built in memory, and would otherwise hold a whole key for each block.
            table.set_index_block_restart_interval(16);
            table.set_metadata_block_size(32 << 10);
        }
        options.set_block_based_table_factory(&table);
        let buffer_bytes = if spec.holds_values { 48 * MIB } else { 12 * MIB };
        options.set_write_buffer_size(buffer_bytes.min(file_bytes as usize));
        options.set_target_file_size_base(file_bytes);
        options.set_max_bytes_for_level_base(step_bytes(file_bytes));
        options.set_max_compaction_bytes(step_bytes(file_bytes));
        // With fewer, RocksDB does not slow writes down before it stops them for a whole flush.
        options.set_max_write_buffer_number(4);
        // Each family takes a whole block at its first write, which a small budget cannot afford.
        options.set_arena_block_size(128 << 10);
        options.set_compression_type(DBCompressionType::Lz4);
        // Seeks crawl over runs of deleted entries, which is what the old end of an index is.
        options.add_compact_on_deletion_collector_factory(32_768, 24_576, 0.0);
        if spec.expiring {
            // A backstop for what is too little for the janitor to compact.
            options.set_ttl(DAY_SECONDS);
            options.set_periodic_compaction_seconds(DAY_SECONDS);
        }
        options
    }
}
