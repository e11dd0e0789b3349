//! Reads of pages: for folds, for another node, or for a backup.

use bytes::Bytes;
use kv_core::base::limits::PAGE_BYTES;
use kv_core::layout::keys;
use kv_core::layout::ring::Partition;
use kv_core::records::encoding::{decode_head, decode_object, encode_object};
use kv_core::replication::restoring::to_back_up;
use kv_core::scans::fold::{Fold, Order, Page, Position};
use kv_core::{Result, View, ensure};
use kv_replicas::BATCH_BYTES;
use kv_store::fold::{Scan, glance};
use kv_store::{Seen, clipped};
use proto::Wire;
use proto::internal::{Entry, ExportRequest, ExportResponse, RecordsRequest, RecordsResponse};

use crate::schema::{INDEX, OBJECTS, TOMBSTONES};
use crate::store::Store;

const EXPORT_RECORDS: usize = 2048;

impl Store {
    pub fn check_filled(&self, view: &View) -> Result<()> {
        let name = &self.node.name;
        ensure!(view.topology.is_filled(name), NotReady, "the store of {name} is being refilled");
        Ok(())
    }

    pub fn fold(&self, fold: &Fold, partitions: &[Partition], position: &Position) -> Result<Page> {
        let view = self.node.view();
        self.check_filled(&view)?;
        let families = match position.order {
            Order::Time => &[TOMBSTONES],
            Order::Index => &[INDEX],
            Order::Key => OBJECTS,
        };
        let page =
            Scan { db: &self.db, families, view: &view, fold, partitions, position }.page()?;
        self.node.view().check_whole(
            &self.node.name,
            &fold.filter.scope.bucket_type,
            partitions,
        )?;
        self.node.metrics.fold_examined.inc_by(page.examined);
        Ok(page)
    }

    pub fn glance(&self, folds: Vec<Fold>) -> Result<Vec<bool>> {
        let view = self.node.view();
        self.check_filled(&view)?;
        glance(&self.db, TOMBSTONES, &view, folds)
    }

    pub fn records(&self, request: &RecordsRequest) -> Result<RecordsResponse> {
        let (view, partition) = (self.node.view(), Partition::from_wire(request.partition)?);
        self.check_filled(&view)?;
        if request.from.is_empty() {
            self.db.check_files()?;
        }
        let (mut page, room) = (
            RecordsResponse::default(),
            &mut self.node.background.room(EXPORT_RECORDS, PAGE_BYTES),
        );
        let mut next = Some(request.from.to_vec());
        while let Some(from) = next.take_if(|_| !room.is_full()) {
            let Some(first) = self.db.first_key(OBJECTS, &clipped(keys::everything(), &from))?
            else {
                break;
            };
            let (bucket_type, bucket, _) = keys::split_bucket(&first)?;
            let mut done = keys::name_prefix(bucket_type);
            if view.catalog.existing(bucket_type).is_ok_and(|it| it.n_val() == request.n_val) {
                done = keys::bucket_prefix(bucket_type, bucket);
                let (range, rules) = (
                    keys::starting_with(&keys::by_key(&done, partition, &[])),
                    view.catalog.rules(bucket_type, Some(bucket))?,
                );
                next = self.db.page(OBJECTS, &range, &from, room, |key, value| {
                    let (address, stored) =
                        (keys::parse_object(key)?, decode_object(&Bytes::copy_from_slice(value))?);
                    let Some(object) = to_back_up(stored, &address, rules, view.agreed())? else {
                        return Ok(Seen::Passed);
                    };
                    page.entries.push(Entry::new(&address, encode_object(&object)));
                    Ok(Seen::Taken(key.len() + value.len()))
                })?;
            }
            room.pass();
            next = next.or(Some(keys::starting_with(&done).end));
        }
        let (name, topology) = (&self.node.name, &self.node.view().topology);
        ensure!(
            topology.has_whole(name, partition, request.n_val),
            Moved,
            "a partition has moved from {name}"
        );
        page.next = next.map(Bytes::from);
        Ok(page)
    }

    pub fn export(&self, request: &ExportRequest) -> Result<ExportResponse> {
        let view = self.node.view();
        if !request.for_trees {
            self.check_filled(&view)?;
        }
        let mut page = ExportResponse {
            read_at: self.proof(&view, self.stamp(&view)?).0,
            ..ExportResponse::default()
        };
        let range = keys::starting_with(&request.prefix);
        let room = &mut self.node.background.room(EXPORT_RECORDS, BATCH_BYTES);
        let next = self.db.page(OBJECTS, &range, &request.from, room, |key, value| {
            let address = keys::parse_object(key)?;
            if !request.for_trees && view.holders(&address)?.all(|name| **name != *request.receiver)
            {
                let partition = view.ring().partition(&address);
                return Ok(Seen::PassedAll(keys::by_key(address.bucket_prefix(), partition, &[])));
            }
            let object = match request.for_trees || request.without_values {
                true => decode_head(value)?,
                false => decode_object(&Bytes::copy_from_slice(value))?,
            };
            if request.for_trees && object.is_tombstone() {
                return Ok(Seen::Passed);
            }
            // Encoded afresh, because a record's actor never leaves its store.
            page.entries.push(Entry::new(&address, encode_object(&object)));
            Ok(Seen::Taken(key.len() + value.len()))
        })?;
        page.next = next.map(Bytes::from);
        Ok(page)
    }
}
