//! What the services rely on of an engine. Each test runs on RocksDB and on the simulator's.
#![expect(clippy::unwrap_used, reason = "these are tests")]

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ebb_sim::Drive;
use kv_core::Reason;
use kv_core::layout::keys::{KeyRange, everything, starting_with};
use kv_store::{
    Batch, Disk, Engine, Family, FamilySpec, Flow, LocalDisk, LogDamage, Reach, Thoroughness,
};
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tempfile::TempDir;

const PLAIN: Family = "plain";
/// Its filter removes the value `dead`.
const FILTERED: Family = "filtered";

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

struct Rig {
    disk: Arc<dyn Disk>,
    /// RocksDB is set to lose what it has not synced whenever its files are copied.
    drive: Option<Drive>,
    dir: TempDir,
}

impl Rig {
    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn open(&self, name: &str) -> Box<dyn Engine> {
        let filtered = FamilySpec {
            filter: Some(Arc::new(|| Box::new(|_, value| value == b"dead"))),
            holds_values: true,
            ..FamilySpec::named(FILTERED)
        };
        let specs = [FamilySpec::named(PLAIN), filtered, FamilySpec::named(kv_store::META)];
        self.disk.open(&self.path(name), &specs, LogDamage::LosesTheRest).unwrap()
    }

    /// The store `a`, as it is found after a loss of power.
    fn cut_power(&self) -> Box<dyn Engine> {
        if let Some(drive) = &self.drive {
            drive.cut_power();
            return self.open("a");
        }
        std::fs::create_dir(self.path("cut")).unwrap();
        for file in std::fs::read_dir(self.path("a")).unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), self.path("cut").join(file.file_name())).unwrap();
        }
        self.open("cut")
    }
}

fn put(engine: &dyn Engine, family: Family, entries: &[(&str, &str)]) {
    let mut batch = Batch::default();
    entries.iter().for_each(|(key, value)| batch.put(family, key.as_bytes(), value.as_bytes()));
    engine.write(&batch).unwrap();
}

fn get(engine: &dyn Engine, family: Family, key: &[u8]) -> Option<Vec<u8>> {
    let mut found = None;
    engine.get(family, key, Reach::Disk, &mut |value| found = Some(value.to_vec())).unwrap();
    found
}

fn scan(engine: &dyn Engine, families: &[Family], ranges: &[KeyRange], skip: usize) -> Entries {
    let mut entries = Vec::new();
    let flow = engine.scan(families, ranges, skip, &mut |key, value| {
        entries.push((key.to_vec(), value.to_vec()));
        Ok(Flow::Continue)
    });
    assert_eq!(flow, Ok(Flow::Continue));
    entries
}

fn keys(entries: Entries) -> Vec<String> {
    entries.into_iter().map(|(key, _)| String::from_utf8(key).unwrap()).collect()
}

fn all_keys(engine: &dyn Engine, family: Family) -> Vec<String> {
    keys(scan(engine, &[family], &[everything()], 0))
}

fn range(start: &str, end: &str) -> KeyRange {
    start.into()..end.into()
}

fn it_is_an_ordered_map(rig: &Rig) {
    let (engine, mut model) = (rig.open("a"), BTreeMap::new());
    let mut rng = StdRng::seed_from_u64(1);
    let mut key = || Vec::from_iter((0..rng.random_range(1..3)).map(|_| rng.random_range(0..6u8)));
    for round in 0..300u32 {
        let mut batch = Batch::default();
        for change in round..round + 5 {
            let (first, second) = (key(), key());
            match change % 11 {
                0 if first < second => {
                    model.retain(|key, _| !(&first..&second).contains(&key));
                    batch.delete_range(PLAIN, &(first..second));
                }
                0..3 => {
                    batch.delete(PLAIN, &first);
                    model.remove(&first);
                }
                _ => {
                    batch.put(PLAIN, &first, &second);
                    model.insert(first, second);
                }
            }
        }
        engine.write(&batch).unwrap();
        match round % 40 {
            19 => engine.flush().unwrap(),
            39 => engine.compact(PLAIN, &everything(), Thoroughness::Usual).unwrap(),
            _ => {}
        }
        // It may be empty, or end before it starts.
        let asked = key()..key();
        let expected =
            Vec::from_iter(model.clone().into_iter().filter(|(key, _)| asked.contains(key)));
        assert_eq!(get(&*engine, PLAIN, &asked.start).as_ref(), model.get(&asked.start));
        assert_eq!(engine.last(PLAIN, &asked).unwrap().as_ref(), expected.last());
        assert_eq!(scan(&*engine, &[PLAIN], &[asked], 0), expected);
    }
    assert!(all_keys(&*engine, FILTERED).is_empty());
}

fn a_lookup_in_memory_is_right_or_fails(rig: &Rig) {
    let (engine, names) = (rig.open("a"), Vec::from_iter((0..2000).map(|it| it.to_string())));
    put(&*engine, PLAIN, &Vec::from_iter(names.iter().map(|it| (&**it, "old"))));
    engine.flush().unwrap();
    put(&*engine, PLAIN, &Vec::from_iter(names.iter().map(|it| (&**it, &**it))));
    engine.flush().unwrap();
    let (engine, mut hits) = (rig.cut_power(), 0);
    for name in &names {
        let mut found = None;
        match engine.get(PLAIN, name.as_bytes(), Reach::Memory, &mut |it| found = Some(it.to_vec()))
        {
            Ok(()) => hits += 1,
            Err(error) => {
                assert_eq!(error.reason, Reason::Overloaded);
                found = get(&*engine, PLAIN, name.as_bytes());
            }
        }
        assert_eq!(found.as_deref(), Some(name.as_bytes()));
    }
    assert!((1..names.len()).contains(&hits), "{hits}");
}

fn a_scan_merges_ranges_and_families(rig: &Rig) {
    let engine = rig.open("a");
    put(&*engine, PLAIN, &[("1b", ""), ("1e", ""), ("2a", ""), ("3a", "")]);
    put(&*engine, FILTERED, &[("1d", ""), ("2c", "")]);
    let found = scan(&*engine, &[PLAIN, FILTERED], &[range("1", "2"), range("2", "3")], 1);
    assert_eq!(keys(found), ["2a", "1b", "2c", "1d", "1e"]);
}

fn a_visitor_can_stop_a_scan_or_fail_it(rig: &Rig) {
    let engine = rig.open("a");
    put(&*engine, PLAIN, &[("a", ""), ("b", "")]);
    for answer in [Ok(Flow::Stop), Err(Reason::Moved.because("gone"))] {
        let mut visits = 0;
        let ended = engine.scan(&[PLAIN], &[everything()], 0, &mut |_, _| {
            visits += 1;
            answer.clone()
        });
        assert_eq!((ended, visits), (answer, 1));
    }
}

fn a_power_cut_takes_whole_batches_and_only_unsynced_ones(rig: &Rig) {
    let (engine, names) = (rig.open("a"), Vec::from_iter((10..40).map(|n| n.to_string())));
    for (at, name) in names.iter().enumerate() {
        let mut batch = Batch::default();
        [PLAIN, FILTERED].into_iter().for_each(|family| batch.put(family, name.as_bytes(), b""));
        engine.write(&batch).unwrap();
        if at == 9 {
            engine.sync().unwrap();
        }
    }
    let after = rig.cut_power();
    let kept = all_keys(&*after, PLAIN);
    assert!((10..names.len()).contains(&kept.len()), "{kept:?}");
    assert_eq!(kept, names[..kept.len()]);
    assert_eq!(all_keys(&*after, FILTERED), kept);
}

fn what_is_flushed_survives_a_power_cut(rig: &Rig) {
    let engine = rig.open("a");
    put(&*engine, PLAIN, &[("a", "1")]);
    engine.flush().unwrap();
    assert_eq!(all_keys(&*rig.cut_power(), PLAIN), ["a"]);
}

fn a_filter_removes_what_it_names_and_uncovers_nothing(rig: &Rig) {
    let engine = rig.open("a");
    put(&*engine, FILTERED, &[("a", "old"), ("b", "dead")]);
    engine.flush().unwrap();
    put(&*engine, FILTERED, &[("a", "dead"), ("b", "new"), ("c", "dead")]);
    put(&*engine, PLAIN, &[("a", "dead")]);
    engine.flush().unwrap();
    for family in [PLAIN, FILTERED] {
        engine.compact(family, &everything(), Thoroughness::Usual).unwrap();
    }
    assert_eq!(scan(&*engine, &[FILTERED], &[everything()], 0), [(b"b".into(), b"new".into())]);
    assert_eq!(all_keys(&*engine, PLAIN), ["a"]);
}

/// Gives the size of what it has rewritten.
fn scrub(engine: &dyn Engine, family: Family) -> u64 {
    let (mut next, mut bytes) = (Some(Vec::new()), 0);
    engine.begin_scrub().unwrap();
    while let Some(from) = next {
        let step = engine.scrub(family, &[everything()], &from).unwrap();
        (next, bytes) = (step.next, bytes + step.bytes);
    }
    engine.end_scrub().unwrap();
    bytes
}

fn a_scrub_needs_no_flush_and_gives_room_back(rig: &Rig) {
    let (engine, mut rng) = (rig.open("a"), StdRng::seed_from_u64(1));
    let noise = String::from_iter((0..100_000).map(|_| rng.random_range('!'..='~')));
    put(&*engine, FILTERED, &[("a", &noise), ("b", "kept")]);
    engine.flush().unwrap();
    assert!(engine.bytes_in(FILTERED, &everything()) > 50_000);
    put(&*engine, FILTERED, &[("a", "dead")]);
    scrub(&*engine, FILTERED);
    assert_eq!(all_keys(&*engine, FILTERED), ["b"]);
    assert!(engine.bytes_in(FILTERED, &everything()) < 5000);
}

fn stores_and_files_can_be_moved_and_removed(rig: &Rig) {
    let (engine, disk, root) = (rig.open("a"), &rig.disk, rig.dir.path());
    put(&*engine, PLAIN, &[("k", "")]);
    engine.sync().unwrap();
    drop(engine);
    disk.write(&rig.path("a"), "mark", b"1").unwrap();
    disk.move_store(&rig.path("a"), &rig.path("b")).unwrap();
    assert_eq!(["a", "b"].map(|name| disk.has_store(&rig.path(name))), [Ok(false), Ok(true)]);
    assert_eq!(disk.first_content(root).unwrap().as_deref(), Some("b"));
    assert_eq!(disk.read(&rig.path("b"), "mark").unwrap(), Some(b"1".into()));
    assert_eq!(all_keys(&*rig.open("b"), PLAIN), ["k"]);
    for _ in 0..2 {
        disk.remove(&rig.path("b"), "mark").unwrap();
        assert_eq!(disk.read(&rig.path("b"), "mark").unwrap(), None);
        disk.remove_store(&rig.path("b")).unwrap();
    }
    assert_eq!(disk.first_content(root).unwrap(), None);
}

macro_rules! on_both {
    ($($test:ident,)*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn rocksdb() {
                let disk = LocalDisk::shared(16 << 20, true);
                $test(&Rig { disk, drive: None, dir: TempDir::new().unwrap() });
            }

            #[test]
            fn simulated() {
                let drive = Drive::new(1);
                let disk = Arc::new(drive.clone());
                $test(&Rig { disk, drive: Some(drive), dir: TempDir::new().unwrap() });
            }
        }
    )*};
}

on_both! {
    it_is_an_ordered_map,
    a_lookup_in_memory_is_right_or_fails,
    a_scan_merges_ranges_and_families,
    a_visitor_can_stop_a_scan_or_fail_it,
    a_power_cut_takes_whole_batches_and_only_unsynced_ones,
    what_is_flushed_survives_a_power_cut,
    a_filter_removes_what_it_names_and_uncovers_nothing,
    a_scrub_needs_no_flush_and_gives_room_back,
    stores_and_files_can_be_moved_and_removed,
}

fn files_of(rig: &Rig) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = std::fs::read_dir(rig.path("a")).unwrap().map(|file| file.unwrap().path());
    files.filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?))).collect()
}

#[test]
fn rocksdb_scrubs_only_the_files_with_garbage_and_keeps_no_trace_of_it() {
    let rig =
        Rig { disk: LocalDisk::shared(64 << 20, false), drive: None, dir: TempDir::new().unwrap() };
    let (engine, mut rng) = (rig.open("a"), StdRng::seed_from_u64(1));
    let mut noise = |length| String::from_iter((0..length).map(|_| rng.random_range('!'..='~')));
    // Each in a file of its own, which the MANIFEST names it for.
    let entries =
        ["a", "b", "c", "d", "e", "f"].map(|first| (first.to_owned() + &noise(30), noise(100_000)));
    for (key, value) in &entries {
        put(&*engine, FILTERED, &[(key, value)]);
        engine.compact(FILTERED, &starting_with(key.as_bytes()), Thoroughness::Usual).unwrap();
    }
    let holder = |text: &str| {
        let holds = |bytes: &[u8]| bytes.windows(20).any(|some| some == &text.as_bytes()[5..25]);
        Vec::from_iter(
            files_of(&rig).into_iter().filter(|(_, bytes)| holds(bytes)).map(|(path, _)| path),
        )
    };
    assert_eq!(scrub(&*engine, FILTERED), 0);
    let [kept, deleted, _, overwritten, also_kept, filtered] = &entries;
    let (before, mut batch) = ([kept, also_kept].map(|(_, value)| holder(value)), Batch::default());
    assert_eq!(holder(&deleted.0).len(), 2);

    for change in 0..3 {
        match change {
            0 => batch.delete(FILTERED, deleted.0.as_bytes()),
            1 => batch.put(FILTERED, overwritten.0.as_bytes(), b"new"),
            _ => batch.put(FILTERED, filtered.0.as_bytes(), b"dead"),
        }
        engine.write(&std::mem::take(&mut batch)).unwrap();
        assert!((90_000..250_000).contains(&scrub(&*engine, FILTERED)));
    }
    for gone in [&deleted.0, &deleted.1, &overwritten.1, &filtered.0, &filtered.1] {
        assert_eq!(holder(gone), [""; 0].map(PathBuf::from));
    }
    assert_eq!([kept, also_kept].map(|(_, value)| holder(value)), before);
    assert_eq!(scrub(&*engine, FILTERED), 0);

    batch.delete_range(FILTERED, &starting_with(b"a"));
    engine.write(&batch).unwrap();
    scrub(&*engine, FILTERED);
    assert!(holder(&kept.0).is_empty() && holder(&kept.1).is_empty());
}

/// It opens only its first few tables by itself.
#[test]
fn rocksdb_notices_a_missing_table_that_it_has_not_opened() {
    let (dir, disk) = (TempDir::new().unwrap(), LocalDisk::shared(16 << 20, false));
    let families = Vec::from_iter((0..24).map(|number| &*number.to_string().leak()));
    let specs = Vec::from_iter(
        families.iter().chain([&kv_store::META]).map(|name| FamilySpec::named(name)),
    );
    let open = || disk.open(dir.path(), &specs, LogDamage::LosesTheRest);
    let engine = open().unwrap();
    families.iter().for_each(|family| put(&*engine, family, &[("k", "")]));
    engine.flush().unwrap();
    drop(engine);
    let files = std::fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().path());
    let mut opened_without = 0;
    for table in Vec::from_iter(files.filter(|path| path.extension() == Some("sst".as_ref()))) {
        let bytes = std::fs::read(&table).unwrap();
        std::fs::remove_file(&table).unwrap();
        let checked =
            open().inspect(|_| opened_without += 1).and_then(|engine| engine.check_files());
        assert_eq!(checked.unwrap_err().reason, Reason::Corrupt);
        std::fs::write(table, bytes).unwrap();
    }
    assert!(opened_without > 0);
    assert_eq!(open().unwrap().check_files(), Ok(()));
}

/// The simulated disk has no end, so only this engine asks for room to work in.
#[test]
fn rocksdb_asks_for_room_to_merge_its_newest_files() {
    let rig =
        Rig { disk: LocalDisk::shared(16 << 20, false), drive: None, dir: TempDir::new().unwrap() };
    let (engine, mut value) = (rig.open("store"), vec![0; 3 << 20]);
    let empty = engine.working_bytes().unwrap();
    StdRng::seed_from_u64(1).fill_bytes(&mut value);
    let mut batch = Batch::default();
    batch.put(kv_store::META, b"k", &value);
    engine.write(&batch).unwrap();
    engine.flush().unwrap();
    // Once as one of those, and once as any file.
    assert_eq!((engine.working_bytes().unwrap() - empty + (1 << 19)) >> 20, 6);
}
