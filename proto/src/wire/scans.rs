//! Folds and queries.

use kv_core::policy::filter::{Filter, Segments};
use kv_core::records::index::{IndexEntry, Match};
use kv_core::scans::fold::{Fold, Order, Output, Position, Select};
use kv_core::scans::query::{Query, QueryPage};
use kv_core::scans::stats::Stats;

use super::mirror::{choices, enums, messages};

messages! {
    IndexEntry => IndexEntry { name, term }
    Match => Match { term, key }
    Segments => Segments { tree_size, ids }
    Filter => Filter {
        scope, after_bucket, start_key, end_key, key_prefix, modified_from, modified_before,
        segments, index, more_terms, listed_keys, types, purged_since, left_by_holds,
    }
    Position => Position { order, from, read_at }
    Fold => Fold { filter, select, output, now }
    Stats => Stats { live, live_bytes, expired, tombstones, sizes, siblings, ages, oldest }
    Query => Query { bucket_type, bucket, index, from, to }
    QueryPage => QueryPage { matches, reached }
}

choices! {
    Select in select {
        Live {}, Large { siblings_above, bytes_above }, Stored {}, Kept {}, StoredOrKept {},
        Erasable { start, hidden_too, is_purge },
        Expired { cuts }, Tombstones {}, Reapable { settled }, WrittenAfter(it), Held {},
        Unpinned(it), Pinned(it), Overdue { without },
    }
    Output in output { Count {}, Stats {}, Heads(it), Tree { size, salt }, Buckets(it), Ages(it) }
}

enums! {
    Order { Time, Key, Index }
}
