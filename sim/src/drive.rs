//! A simulated disk: as a node uses it, and as faults strike it.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ebb_tests::faults::machines::DiskState;
use kv_core::{Reason, Result, Stamp, ensure};
use kv_store::{Disk, Duty, Engine, FamilySpec, LogDamage, Threads, Work};
use parking_lot::RwLock;

use crate::engine::Memory;
use crate::platter::{Health, Platter};
use crate::tables::Tables;

/// A hung device stops all work; a full write cache only some.
const STALLS: [&[Duty]; 3] = [
    &[Duty::Sync],
    &[Duty::Sync, Duty::Commit],
    &[Duty::Sync, Duty::Commit, Duty::Read, Duty::Chore],
];

#[derive(Clone)]
pub struct Drive(Arc<Platter>);

/// All that a disk held at one moment.
pub struct Image {
    files: BTreeMap<PathBuf, Vec<u8>>,
    stores: BTreeMap<PathBuf, Tables>,
}

impl Drive {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Platter::new(seed)))
    }

    pub fn cut_power(&self) {
        self.0
            .contents()
            .stores
            .values()
            .for_each(|tables| self.0.lose_unsynced(&mut tables.write()));
    }

    pub fn set_health(&self, health: Health) {
        self.0.health.send_replace(health);
    }

    pub(crate) fn set_state(&self, state: DiskState) {
        let some = |chances: [f64; 3]| chances[self.0.below(chances.len())];
        let sound = Health { is_paused: self.0.health.borrow().is_paused, ..Health::default() };
        self.set_health(match state {
            DiskState::Sound => sound,
            DiskState::Full => {
                Health { is_full: true, write_failures: some([0.0, 0.01, 1.0]), ..sound }
            }
            DiskState::Stalled => Health { stalled: STALLS[self.0.below(STALLS.len())], ..sound },
            DiskState::Failing => Health {
                read_failures: some([0.0, 0.02, 0.3]),
                write_failures: some([0.0, 0.005, 0.1]),
                ..sound
            },
        });
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.0.health.send_modify(|health| health.is_paused = is_paused);
    }

    pub(crate) fn wipe(&self, under: &Path) {
        let mut contents = self.0.contents();
        contents.files.retain(|path, _| !path.starts_with(under));
        contents.stores.retain(|path, _| !path.starts_with(under));
    }

    /// The damage is found as the store opens, by one of its first reads, or by a scan of everything.
    pub(crate) fn corrupt(&self, store: &Path) {
        let reads = if self.0.chance(0.3) { 0 } else { self.0.below(200) as u32 };
        self.0
            .contents()
            .stores
            .get(store)
            .iter()
            .for_each(|tables| tables.write().damage_after = Some(reads));
    }

    pub(crate) fn image(&self) -> Image {
        let contents = self.0.contents();
        let stores =
            contents.stores.iter().map(|(path, tables)| (path.clone(), tables.read().clone()));
        Image { files: contents.files.clone(), stores: stores.collect() }
    }

    pub(crate) fn restore(&self, image: &Image, under: &Path) {
        self.wipe(under);
        let mut contents = self.0.contents();
        contents
            .files
            .extend(image.files.clone().into_iter().filter(|(path, _)| path.starts_with(under)));
        for (path, tables) in image.stores.iter().filter(|(path, _)| path.starts_with(under)) {
            contents.stores.insert(path.clone(), Arc::new(RwLock::new(tables.clone())));
        }
    }

    pub(crate) fn is_sound(&self) -> bool {
        *self.0.health.borrow() == Health::default()
    }

    pub(crate) fn store(&self, path: &Path) -> Option<Arc<RwLock<Tables>>> {
        self.0.contents().stores.get(path).cloned()
    }

    pub(crate) fn synced_at(&self, store: &Path) -> Stamp {
        self.0.contents().synced_at.get(store).copied().unwrap_or_default()
    }
}

struct Tasks(Arc<Platter>, Duty);

impl Threads for Tasks {
    fn run(&self, work: Work) {
        let (platter, duty) = (self.0.clone(), self.1);
        tokio::spawn(async move {
            platter.wait_for(duty).await;
            work();
        });
    }
}

impl Disk for Drive {
    fn open(&self, path: &Path, specs: &[FamilySpec], _: LogDamage) -> Result<Box<dyn Engine>> {
        let tables = self.0.contents().stores.entry(path.to_owned()).or_default().clone();
        if self.0.contents().failed_syncs.remove(path) {
            self.0.lose_unsynced(&mut tables.write());
        }
        ensure!(
            tables.read().damage_after != Some(0),
            Corrupt,
            "storage failed: a table is garbled"
        );
        Ok(Box::new(Memory {
            platter: self.0.clone(),
            path: path.to_owned(),
            tables,
            specs: specs.to_vec(),
        }))
    }

    fn threads(&self, duty: Duty) -> Result<Box<dyn Threads>> {
        Ok(Box::new(Tasks(self.0.clone(), duty)))
    }

    fn note_client_call(&self) {}

    /// Simulated work takes no processor time.
    fn give_way(&self) {}

    /// A simulated machine has one process at a time.
    fn claim(&self, _: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }

    fn first_content(&self, directory: &Path) -> io::Result<Option<String>> {
        let contents = self.0.contents();
        let mut paths = contents.files.keys().chain(contents.stores.keys());
        Ok(paths.find_map(|path| {
            Some(path.strip_prefix(directory).ok()?.iter().next()?.display().to_string())
        }))
    }

    fn read(&self, directory: &Path, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.contents().files.get(&directory.join(name)).cloned())
    }

    fn write(&self, directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.0.check_write().map_err(io::Error::other)?;
        self.0.contents().files.insert(directory.join(name), bytes.to_vec());
        Ok(())
    }

    fn remove(&self, directory: &Path, name: &str) -> io::Result<()> {
        self.0.contents().files.remove(&directory.join(name));
        Ok(())
    }

    fn has_store(&self, path: &Path) -> Result<bool> {
        Ok(self.0.contents().stores.contains_key(path))
    }

    fn remove_store(&self, path: &Path) -> Result<()> {
        self.wipe(path);
        Ok(())
    }

    fn move_store(&self, from: &Path, to: &Path) -> Result<()> {
        let contents = &mut *self.0.contents();
        let tables = contents
            .stores
            .remove(from)
            .ok_or_else(|| Reason::Internal.because("there is no store to move"))?;
        contents.stores.insert(to.to_owned(), tables);
        let files = Vec::from_iter(contents.files.extract_if(.., |path, _| path.starts_with(from)));
        contents.files.extend(
            files.into_iter().map(|(path, bytes)| (to.join(path.file_name().unwrap()), bytes)),
        );
        Ok(())
    }

    fn free_bytes(&self, _: &Path) -> Result<u64> {
        Ok(if self.0.health.borrow().is_full { 0 } else { 1 << 40 })
    }
}
