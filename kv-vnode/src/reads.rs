//! Reads of single records, of pages for folds, and of pages for another node or a backup.

use bytes::Bytes;
use kv_core::base::limits::{PAGE_BYTES, Room};
use kv_core::layout::keys;
use kv_core::layout::ring::Partition;
use kv_core::records::encoding::{decode_head, decode_object, encode_object};
use kv_core::replication::replica::Replica;
use kv_core::replication::restoring::to_back_up;
use kv_core::scans::fold::{Fold, Order, Page, Position};
use kv_core::{Result, Stamp, View, ensure};
use kv_replicas::BATCH_BYTES;
use kv_store::fold::{Scan, glance};
use kv_store::{Seen, clipped};
use proto::Wire;
use proto::internal::{
    Entry, ExportRequest, ExportResponse, Outcome, Read, ReadRequest, ReadResponse, RecordsRequest,
    RecordsResponse,
};

use crate::schema::{INDEX, OBJECTS, TOMBSTONES};
use crate::slot::Slot;
use crate::store::Store;

const EXPORT_RECORDS: usize = 2048;

impl Store {
    pub fn check_filled(&self, view: &View) -> Result<()> {
        let name = &self.node.name;
        ensure!(view.topology.is_filled(name), NotReady, "the store of {name} is being refilled");
        Ok(())
    }

    pub fn read(&self, request: &ReadRequest) -> Result<ReadResponse> {
        let view = self.node.view();
        let now = self.stamp(&view)?;
        let read_at = self.proof(&view, now);
        let read_one = |read: &Read| -> Result<(Outcome, usize)> {
            let slot = Slot::parse(&read.address, read.hint_for.as_deref())?;
            if slot.hint_for.is_none() && !request.inspect {
                self.check_filled(&view)?;
                let partition = view.ring().partition(&slot.address);
                view.check_whole(&self.node.name, slot.address.bucket_type(), &[partition])?;
            }
            let read_at = if slot.hint_for.is_some() { Stamp::MIN } else { read_at };
            let object = self.peek(&slot, &view, read.head)?;
            // The disk reads the values even for a head.
            let values = object.iter().flat_map(|object| &object.siblings);
            let value_bytes = values.map(|sibling| sibling.value_bytes as usize).sum();
            let replica = object.map(|object| (&Replica { object, read_at }).into());
            Ok((Outcome { replica, ..Outcome::default() }, value_bytes))
        };
        let (mut outcomes, mut room) =
            (Vec::with_capacity(request.reads.len()), Room::new(usize::MAX, BATCH_BYTES));
        for read in &request.reads {
            let (outcome, value_bytes) = read_one(read).unwrap_or_else(|error| (error.into(), 0));
            let sent = outcome.replica.as_ref().map_or(0, |replica| replica.object.len());
            room.take(sent.max(value_bytes));
            outcomes.push(outcome);
            if room.is_full() {
                break;
            }
        }
        if request.for_client {
            self.node.background.note_client_call();
        }
        // The view as it is now: a partition may have been drained during the reads.
        Ok(ReadResponse { outcomes, rules_version: self.node.view().rules_version() })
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
        let (mut page, room) =
            (RecordsResponse::default(), &mut Room::new(EXPORT_RECORDS, PAGE_BYTES));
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
        let room = &mut Room::new(EXPORT_RECORDS, BATCH_BYTES);
        let next = self.db.page(OBJECTS, &range, &request.from, room, |key, value| {
            let address = keys::parse_object(key)?;
            let entry = if request.for_trees {
                let head = Some(decode_head(value)?).filter(|head| !head.is_tombstone());
                head.map(|head| Entry::head(&address, &head))
            } else if view.holders(&address)?.any(|name| **name == *request.receiver) {
                // Encoded afresh, because a record's actor never leaves its store.
                Some(Entry::new(
                    &address,
                    encode_object(&decode_object(&Bytes::copy_from_slice(value))?),
                ))
            } else {
                None
            };
            let seen = entry
                .as_ref()
                .map_or(Seen::Passed, |entry| Seen::Taken(key.len() + entry.object.len()));
            page.entries.extend(entry);
            Ok(seen)
        })?;
        page.next = next.map(Bytes::from);
        Ok(page)
    }
}
