//! One store, as its readers see it. Whatever may reach the disk blocks, and belongs on the
//! store's threads.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use kv_core::layout::keys::{self, KeyRange};
use kv_core::records::encoding::is_readable;
use kv_core::{Error, Reason, Result, ensure};
use serde::de::DeserializeOwned;

use crate::batch::Batch;
use crate::disk::Disk;
use crate::engine::{
    Engine, Family, FamilySpec, Flow, LogDamage, META, Reach, Scrubbed, Thoroughness,
};

/// A file that marks a store as corrupt, so that it is replaced at the next start.
const CONDEMNED: &str = "CORRUPT";

pub struct Db {
    engine: Box<dyn Engine>,
    disk: Arc<dyn Disk>,
    path: PathBuf,
    fault: OnceLock<Error>,
    pub(crate) families: Vec<Family>,
    /// Whether it was made as it opened.
    pub(crate) was_blank: bool,
}

/// Lets a store that was marked as corrupt be opened all the same.
pub fn pardon(disk: &dyn Disk, path: &Path) -> Result<()> {
    disk.remove(path, CONDEMNED).map_err(|error| crate::files::failed(path, &error))
}

impl Db {
    pub fn open(
        disk: &Arc<dyn Disk>,
        path: &Path,
        specs: &[FamilySpec],
        damage: LogDamage,
    ) -> Result<Self> {
        let mark =
            disk.read(path, CONDEMNED).map_err(|error| crate::files::failed(path, &error))?;
        ensure!(mark.is_none(), Corrupt, "{} was found to be corrupt", path.display());
        let specs = [specs, &[FamilySpec::named(META)]].concat();
        let engine = disk.open(path, &specs, damage);
        let engine =
            engine.map_err(|error| error.and(&format!("it was opening {}", path.display())))?;
        let db = Self::over(engine, disk.clone(), path);
        let was_blank = db.first_key(&[META], &keys::everything())?.is_none();
        Ok(Self { was_blank, families: specs.iter().map(|spec| spec.name).collect(), ..db })
    }

    pub(crate) fn over(engine: Box<dyn Engine>, disk: Arc<dyn Disk>, path: &Path) -> Self {
        let (fault, families, was_blank) = Default::default();
        Self { engine, disk, path: path.to_owned(), fault, families, was_blank }
    }

    pub fn families(&self) -> &[Family] {
        &self.families
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.disk.free_bytes(&self.path)
    }

    pub fn working_bytes(&self) -> Result<u64> {
        self.engine.working_bytes()
    }

    fn note_damage<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if error.reason == Reason::Corrupt {
                self.fault.get_or_init(|| error.clone());
            }
        })
    }

    fn note_failure(&self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| _ = self.fault.get_or_init(|| error.clone()))
    }

    /// The first damage or failed write. After either, the engine may take no write until it is
    /// opened again.
    pub fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    /// If damage has been found, keeps the store from being opened again.
    pub fn condemn_if_corrupt(&self) -> Result<()> {
        let Some(fault) = self.fault.get().filter(|fault| fault.reason == Reason::Corrupt) else {
            return Ok(());
        };
        let marked = self.disk.write(&self.path, CONDEMNED, fault.message.as_bytes());
        marked.map_err(|error| crate::files::failed(&self.path, &error))
    }

    pub(crate) fn commit(&self, batch: &Batch) -> Result<()> {
        if batch.is_empty() { Ok(()) } else { self.note_failure(self.engine.write(batch)) }
    }

    pub(crate) fn is_holding_back(&self) -> bool {
        self.engine.is_holding_back()
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.note_failure(self.engine.sync())
    }

    /// Writes durably to a store that has no owner yet.
    pub fn prepare(&mut self, batch: &Batch) -> Result<()> {
        self.commit(batch).and_then(|()| self.sync())
    }

    pub fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_with(family, key, |value| Ok(Bytes::copy_from_slice(value)))
    }

    /// Reads a value in place.
    pub fn get_with<T>(
        &self,
        family: Family,
        key: &[u8],
        read: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get_within(Reach::Disk, family, key, read)
    }

    pub fn get_within<T>(
        &self,
        reach: Reach,
        family: Family,
        key: &[u8],
        read: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut found = None;
        self.note_damage(
            self.engine.get(family, key, reach, &mut |value| found = Some(read(value))),
        )?;
        found.transpose()
    }

    pub fn parse_json<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
        let Some((_, json)) =
            value.split_first().filter(|(format, _)| is_readable((**format).into()))
        else {
            return Err(Reason::Corrupt.because("a stored document has an unknown format"));
        };
        serde_json::from_slice(json).map_err(|error| {
            Reason::Corrupt.because(format!("a stored document is garbled: {error}"))
        })
    }

    pub fn meta<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get_with(META, name.as_bytes(), Self::parse_json)
    }

    /// Visits a range in order, as if the families were one.
    pub fn scan(
        &self,
        families: &[Family],
        range: &KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<Flow>,
    ) -> Result<Flow> {
        self.scan_merged(families, std::slice::from_ref(range), 0, visit)
    }

    /// Visits several ranges at once, in the order of what follows each key's first `skip` bytes.
    pub fn scan_merged(
        &self,
        families: &[Family],
        ranges: &[KeyRange],
        skip: usize,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<Flow>,
    ) -> Result<Flow> {
        // The visitor's own failure says nothing of the engine.
        let mut refusal = None;
        let mut visit = |key: &[u8], value: &[u8]| {
            Ok(visit(key, value).map_err(|error| refusal = Some(error)).unwrap_or(Flow::Stop))
        };
        let flow = self.note_damage(self.engine.scan(families, ranges, skip, &mut visit))?;
        refusal.map_or(Ok(flow), Err)
    }

    pub fn first_key(&self, families: &[Family], range: &KeyRange) -> Result<Option<Vec<u8>>> {
        let mut first = None;
        self.scan(families, range, |key, _| {
            first = Some(key.to_vec());
            Ok(Flow::Stop)
        })?;
        Ok(first)
    }

    pub fn last(&self, family: Family, range: &KeyRange) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        self.note_damage(self.engine.last(family, range))
    }

    pub fn flush(&self) -> Result<()> {
        self.note_damage(self.engine.flush())
    }

    pub fn compact(
        &self,
        family: Family,
        range: &KeyRange,
        thoroughness: Thoroughness,
    ) -> Result<()> {
        self.note_damage(self.engine.compact(family, range, thoroughness))
    }

    pub fn begin_scrub(&self) -> Result<()> {
        self.note_damage(self.engine.begin_scrub())
    }

    pub fn scrub(&self, family: Family, ranges: &[KeyRange], from: &[u8]) -> Result<Scrubbed> {
        self.note_damage(self.engine.scrub(family, ranges, from))
    }

    pub fn end_scrub(&self) -> Result<()> {
        self.note_damage(self.engine.end_scrub())
    }

    pub fn bytes_in(&self, family: Family, range: &KeyRange) -> u64 {
        self.engine.bytes_in(family, range)
    }

    pub fn check_files(&self) -> Result<()> {
        self.note_damage(self.engine.check_files())
    }

    /// Reads a family to its end, to meet any damage in it now.
    pub fn check_blocks(&self, family: Family) -> Result<()> {
        self.scan(&[family], &keys::everything(), |_, _| Ok(Flow::Continue)).map(drop)
    }

    pub(crate) fn halt(&self) {
        self.engine.halt();
    }
}
