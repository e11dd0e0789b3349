//! Generations of backups, of records that come, change and go.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use kv_core::cluster::backup::{Contents, Known, MANIFEST, Manifest, Part};
use kv_core::cluster::purges::Purge;
use kv_core::{Reason, Stamp, records};
use object_store::memory::InMemory;
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use crate::*;

/// Some 400 make a span.
const RECORD_BYTES: usize = 10_000;
/// In generations.
const DEADLINE: i64 = 20;

struct History {
    repository: Folder,
    records: BTreeMap<String, Record>,
    generation: i64,
    rng: StdRng,
}

impl History {
    fn new(place: &str) -> Self {
        let (store, keys) =
            (Arc::new(InMemory::new()), Arc::new(Keys::parse(&"k".repeat(32)).unwrap()));
        let repository = Folder {
            place: place.parse().unwrap(),
            store,
            keys,
            offload: |work| work(),
            is_local: false,
        };
        Self { repository, records: BTreeMap::new(), generation: 0, rng: StdRng::seed_from_u64(1) }
    }

    fn put(&mut self, numbers: impl IntoIterator<Item = u32>) {
        for number in numbers {
            let (address, mut bytes) = (format!("t\0b\0{number:08}"), vec![0; RECORD_BYTES]);
            self.rng.fill_bytes(&mut bytes);
            self.records.insert(address.clone(), Record { address, object: bytes.into() });
        }
    }

    fn some(&mut self, count: usize, below: u32) -> Vec<u32> {
        (0..count).map(|_| self.rng.random_range(0..below)).collect()
    }

    fn folder(&self, generation: i64) -> Folder {
        self.repository.child(&generation.to_string())
    }

    /// Also prunes the one before, and reads the new one back.
    async fn back_up(&mut self) -> (Part, Listing) {
        let id = |generation| format!("c-{generation}");
        let earlier =
            Base::backup_at(self.folder(self.generation), &id(self.generation)).await.unwrap();
        self.generation += 1;
        let (folder, began) = (self.folder(self.generation), Stamp(self.generation));
        let backup =
            Known { id: id(self.generation), lineage: "c".to_owned(), began, ..Known::default() };
        survey::claim(&folder, &backup).await.unwrap();
        let overdue_before = Stamp(self.generation - DEADLINE);
        let base =
            earlier.map(|backup| Base { backup, purges: Default::default(), overdue_before });
        let writer = Writer { folder: folder.clone(), backup, node: "n1".into(), base };
        let part = writer
            .write_part(1, 0, stream::iter(self.records.values().cloned()).map(Ok))
            .await
            .unwrap();
        let (ledger, purges, register, kin, trail, ring, catalog) = Default::default();
        let (lineage, key, is_pooled, parts) =
            ("c".to_owned(), folder.keys.fingerprint(), writer.is_pooled(), vec![part.clone()]);
        let contents =
            Some(Contents { lineage, ledger, purges, register, kin, key, is_pooled, parts, trail });
        let manifest = Manifest {
            format: records::encoding::FORMAT,
            id: id(self.generation),
            began,
            ring,
            catalog,
            contents,
        };
        writer.finish(&manifest).await.unwrap();
        prune(&self.repository, "c", |_| [self.folder(self.generation - 1).place].into())
            .await
            .unwrap();

        let (backup, mut found) = (Backup { folder, manifest }, Vec::new());
        let listing = backup.listing(&part).await.unwrap();
        for span in &listing.spans {
            found.extend(backup.records(span).await.unwrap());
        }
        assert!(found.iter().eq(self.records.values()), "generation {}", self.generation);
        (part, listing)
    }

    async fn stored_bytes(&self) -> u64 {
        self.repository
            .store
            .list(None)
            .try_fold(0, async |sum, it| Ok(sum + it.size))
            .await
            .unwrap()
    }
}

#[tokio::test]
async fn each_backup_is_whole_and_sends_little_more_than_what_has_changed() {
    for place in ["s3://pooled", "/linked"] {
        let mut history = History::new(place);
        history.put((0..3000).step_by(2));
        let (first, mut sent) = (history.back_up().await.0.bytes_sent, 0);
        assert_eq!(history.back_up().await.0.bytes_sent, 0);
        for round in 0..DEADLINE as u32 - 2 {
            let (changed, gone) = (history.some(12, 3000), history.some(6, 3000));
            history.put(changed.into_iter().chain(3000 + 3 * round..3003 + 3 * round));
            gone.iter()
                .for_each(|number| drop(history.records.remove(&format!("t\0b\0{number:08}"))));
            let (part, listing) = history.back_up().await;
            assert!(listing.spans.iter().all(|span| span.packs.len() <= 12));
            sent += part.bytes_sent;
        }
        // A hundredth in each round, and the small packs once more.
        assert!(sent < first * 36 / 100, "{sent} of {first}");

        // A stretch grows threefold, and most of the rest goes.
        history.put(10_000..11_200);
        history.put(0..1000);
        history.records.retain(|address, _| {
            !("t\0b\x0000001000".."t\0b\x0000002900").contains(&address.as_str())
        });
        let part = history.back_up().await.0;
        assert!(history.stored_bytes().await < 2 * part.bytes);
    }
}

#[tokio::test]
async fn a_dead_record_leaves_the_backups_by_the_deadline() {
    let mut history = History::new("s3://pooled");
    history.put(0..100);
    history.back_up().await;
    history.records.pop_first();
    for _ in 0..=DEADLINE {
        assert_eq!(history.back_up().await.0.bytes_sent, 0);
    }
    assert!(history.stored_bytes().await > 100 * RECORD_BYTES as u64);
    history.back_up().await;
    assert!(history.stored_bytes().await < 100 * RECORD_BYTES as u64);
}

#[tokio::test]
async fn a_prune_that_another_has_overtaken_removes_no_file() {
    let mut history = History::new("s3://pooled");
    history.put(0..10);
    history.back_up().await;
    history.back_up().await;
    let overtaken = |_: &[Known]| {
        history.folder(2).remove([MANIFEST.to_owned()]).now_or_never().unwrap().unwrap();
        Default::default()
    };
    let pruned = prune(&history.repository, "c", overtaken).await;
    assert_eq!(pruned.unwrap_err().reason, Reason::Conflict);
    assert!(history.stored_bytes().await > 10 * RECORD_BYTES as u64);
}

#[tokio::test]
async fn a_ledger_that_is_made_again_does_without_the_purges_that_are_forgotten() {
    let mut history = History::new("/linked");
    history.put(0..1);
    history.back_up().await;
    let backup = Backup::at(history.folder(1)).await.unwrap().unwrap();
    let contents = |purges| Contents { purges, ..backup.contents().unwrap().clone() };
    let ledger = ledger::Ledger::at(&history.repository, "c");
    let remembered =
        [8, 9].map(|number| Arc::new(Purge { cluster: "c".into(), number, ..Purge::default() }));
    for _ in 0..2 {
        ledger.bring_up_to_date("c", 1, &remembered).await.unwrap();
        assert_eq!(ledger.read("c-1", &contents(7)).await.unwrap(), remembered);
        assert_eq!(ledger.read("c-1", &contents(6)).await.unwrap_err().reason, Reason::NoLedger);
    }
}
