//! The files of a backup that are named by their content.

use bytes::Bytes;
use kv_core::Result;
use kv_core::cluster::backup::Stored;
use ring::digest::{SHA256, digest};

use crate::folder::Folder;

const POOL: &str = "ebb-files";

pub(crate) fn name_of(packed: &[u8]) -> String {
    hex::encode(digest(&SHA256, packed))
}

pub(crate) fn pool_of(repository: &Folder, lineage: &str) -> Folder {
    repository.child(POOL).child(lineage)
}

/// The directory in which a backup's files have their homes.
pub(crate) fn homes_of(backup: &Folder, lineage: &str, is_pooled: bool) -> Folder {
    if is_pooled { pool_of(&backup.parent(), lineage) } else { backup.clone() }
}

impl Folder {
    pub(crate) async fn load(&self, file: &Stored) -> Result<Bytes> {
        let (home, name) = (self.child(&file.home), file.name.clone());
        let packed = home.get(&name).await?.ok_or_else(|| home.fault(&name, "is missing"))?;
        self.compute(move || {
            let intact = Some(&packed).filter(|packed| name_of(packed) == name);
            let plain = intact.and_then(|packed| lz4_flex::decompress_size_prepended(packed).ok());
            plain.map(Bytes::from).ok_or_else(|| home.fault(&name, "is damaged"))
        })
        .await
    }

    /// Compresses a file, and names it.
    pub(crate) async fn pack(&self, plain: Vec<u8>) -> Result<(String, Vec<u8>)> {
        let packed = move || {
            let packed = lz4_flex::compress_prepend_size(&plain);
            Ok((name_of(&packed), packed))
        };
        self.compute(packed).await
    }

    /// Sends a file, unless an earlier attempt has.
    pub(crate) async fn save(&self, home: &str, name: String, packed: Vec<u8>) -> Result<Stored> {
        let folder = self.child(home);
        let tag = match folder.tag(&name).await? {
            Some(tag) => tag,
            None => folder.put(&name, packed).await?,
        };
        Ok(Stored { home: home.to_owned(), name, tag })
    }
}
