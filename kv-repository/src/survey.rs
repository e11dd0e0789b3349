//! Which backups a repository has. That can be seen without their key.

use futures::stream::{self, StreamExt, TryStreamExt};
use kv_core::cluster::backup::{CLAIM, Known, LEDGERS, MANIFEST, from_document, to_document};
use kv_core::cluster::place::Place;
use kv_core::cluster::pruning::put_in_order;
use kv_core::{Result, ensure};

use crate::folder::{AT_ONCE, Folder};

/// That of format 1 is only an id, and reads as none.
async fn claimant(folder: &Folder) -> Result<Option<Known>> {
    let claim = folder.get_as_stored(CLAIM).await?;
    Ok(claim.and_then(|bytes| from_document(CLAIM, &bytes).ok()))
}

pub(crate) fn is_of_the_volume(name: &str) -> bool {
    name.starts_with('.') || name == "lost+found"
}

/// Makes a new or empty directory a backup's. It may be that backup's already.
pub async fn claim(folder: &Folder, backup: &Known) -> Result<()> {
    if claimant(folder).await?.is_some_and(|it| it.id == backup.id) {
        return Ok(());
    }
    ensure!(
        folder.place.name() != LEDGERS,
        InvalidArgument,
        "{LEDGERS} is the name of the erasure ledger; choose another"
    );
    let names = folder.names().await?;
    let mut all = names.folders.iter().chain(&names.files);
    ensure!(
        all.all(|name| name != CLAIM && is_of_the_volume(name)),
        InvalidArgument,
        "{} is not empty; choose a new directory",
        folder.place
    );
    folder.put_as_is(CLAIM, to_document(backup).into()).await.map(drop)
}

pub async fn give_up(folder: &Folder) -> Result<()> {
    folder.remove([CLAIM.to_owned()]).await
}

async fn look_at(folder: Folder) -> Result<Option<Known>> {
    let claim = match claimant(&folder).await {
        // A directory's neighbours may be anybody's, and no backup there depends on another.
        Err(error) if !folder.place.is_in_s3() => {
            tracing::debug!(%error, "passing over a directory");
            None
        }
        claim => claim?,
    };
    let Some(claim) = claim else { return Ok(None) };
    Ok(Some(Known {
        is_whole: folder.tag(MANIFEST).await?.is_some(),
        place: folder.place,
        ..claim
    }))
}

/// Oldest first.
pub async fn backups_in(repository: &Folder) -> Result<Vec<Known>> {
    let looks = Vec::from_iter(
        repository.names().await?.folders.iter().map(|it| look_at(repository.child(it))),
    );
    let found: Vec<_> = stream::iter(looks).buffered(AT_ONCE).try_collect().await?;
    let mut found = Vec::from_iter(found.into_iter().flatten());
    put_in_order(&mut found);
    Ok(found)
}

pub async fn is_empty(repository: &Folder) -> Result<bool> {
    Ok(repository.names().await?.folders.iter().all(|name| name == "lost+found"))
}

/// Those of some backups in one repository whose directories are not there.
pub async fn missing_from(repository: &Folder, mut backups: Vec<Place>) -> Result<Vec<Place>> {
    let present = repository.names().await?.folders;
    backups.retain(|place| !present.contains(place.name()));
    Ok(backups)
}
