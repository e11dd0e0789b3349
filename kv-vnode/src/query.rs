//! One replica's part of a query: the matches that it would show, in order.

use kv_core::base::limits;
use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::records::index::{Match, Term};
use kv_core::scans::posting::decode_posting;
use kv_core::scans::query::{Query, QueryPage};
use kv_core::{Result, Stamp};
use kv_store::Flow;
use kv_store::clipped;

use crate::schema::{INDEX, OBJECTS};
use crate::store::Store;

struct Collector {
    page: QueryPage,
    room: limits::Room,
}

impl Collector {
    fn offer(&mut self, found: Match, is_visible: bool) -> Flow {
        if is_visible {
            self.room.take(found.key.len() + found.term.bytes());
            self.page.matches.push(found.clone());
        } else {
            self.room.pass();
        }
        if !self.room.is_full() {
            return Flow::Continue;
        }
        self.page.reached = Some(found);
        Flow::Stop
    }
}

impl Store {
    pub fn query(
        &self,
        query: &Query,
        after: Option<&Match>,
        limit: usize,
        now: Stamp,
        rules_version: u64,
    ) -> Result<QueryPage> {
        let view = self.node.view();
        self.check_filled(&view)?;
        self.note_client_call(None);
        let rules = view.catalog.rules(&query.bucket_type, Some(&query.bucket))?;
        let bucket = keys::bucket_prefix(&query.bucket_type, &query.bucket);
        let mut collector = Collector {
            page: QueryPage::default(),
            room: limits::Room::new(limit, limits::PAGE_BYTES),
        };

        if query.is_by_key() {
            let user = query.keys(after);
            let range =
                |p| keys::by_key(&bucket, p, &user.start)..keys::by_key(&bucket, p, &user.end);
            let partitions = view.ring().owned_by(&self.node.name, rules.props.n_val);
            let ranges: Vec<_> = partitions.into_iter().map(range).collect();
            let key_at = bucket.len() + keys::OBJECT_INFIX;
            self.db.scan_merged(OBJECTS, &ranges, key_at, |stored, value| {
                let key = keys::key_after(stored, key_at)?.to_owned();
                let is_visible = rules.is_live(&decode_head(value)?, now);
                Ok(collector.offer(Match { term: Term::Text(key.clone()), key }, is_visible))
            })?;
        } else {
            let index = keys::index_prefix(&bucket, &query.index);
            let from =
                after.map(|last| keys::after(&keys::with_term(&index, &last.term, &last.key)));
            let range = clipped(
                kv_core::scans::query::query_range(&index, query),
                &from.unwrap_or_default(),
            );
            self.db.scan(&[INDEX], &range, |stored, value| {
                let is_visible = decode_posting(value)?.is_visible(rules, now);
                Ok(collector.offer(keys::parse_match(&stored[index.len()..])?, is_visible))
            })?;
        }
        let is_current = self.node.layout() <= rules_version;
        kv_core::ensure!(is_current, Moved, "partitions have moved; try again");
        Ok(collector.page)
    }
}
