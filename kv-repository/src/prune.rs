//! Removes old backups, while others may be written.
//!
//! 1. List the pool. Whichever backup sent one of these files had claimed its place by then.
//! 2. Remove each old backup's manifest, so that it is no longer whole, and then the rest of it.
//! 3. Remove the listed files that no remaining backup names, and no unfinished one has sent.
//!
//! Invariant: a backup names only its own files and those of its base, which is spared. So no file
//! goes that a backup has or is about to have, however late a prune is.

use std::collections::{BTreeMap, BTreeSet};

use kv_core::cluster::backup::{CLAIM, Known, LEDGERS, MANIFEST, Stored};
use kv_core::cluster::place::Place;
use kv_core::{Result, ensure};

use crate::backup::Backup;
use crate::folder::Folder;
use crate::home::pool_of;
use crate::survey::{backups_in, is_of_the_volume};

/// `choose` is given the backups of the lineage. Gives those that have been removed.
pub async fn prune(
    repository: &Folder,
    lineage: &str,
    choose: impl FnOnce(&[Known]) -> BTreeSet<Place>,
) -> Result<BTreeSet<Place>> {
    let (pool, mut spare) = (pool_of(repository, lineage), BTreeMap::new());
    for home in pool.names().await?.folders {
        spare.insert(home.clone(), pool.child(&home).names().await?.files);
    }
    let mut found = backups_in(repository).await?;
    found.retain(|backup| backup.lineage == lineage);
    let chosen = choose(&found);
    for place in &chosen {
        let folder = repository.child(place.name());
        folder.remove([MANIFEST.to_owned()]).await?;
        for name in folder.names().await?.folders {
            let inner = folder.child(&name);
            if !is_of_the_volume(&name) && name != LEDGERS && inner.tag(CLAIM).await?.is_none() {
                inner.clear().await?;
            }
        }
        folder.remove([CLAIM.to_owned()]).await?;
    }
    for known in found.iter().filter(|it| !chosen.contains(&it.place)) {
        if spare.is_empty() {
            break;
        }
        let Some(backup) = Backup::at(repository.child(known.place.name())).await? else {
            // Another prune has taken it, after a later one that this has not seen took over its files.
            ensure!(!known.is_whole, Conflict, "{} has just been pruned", known.place);
            spare.remove(&known.id);
            continue;
        };
        let mut keep = |file: &Stored| {
            spare.get_mut(&file.home).into_iter().for_each(|names| _ = names.remove(&file.name))
        };
        backup.contents()?.trail.files.iter().for_each(&mut keep);
        for part in &backup.contents()?.parts {
            backup.listing(part).await?.files().for_each(&mut keep);
        }
    }
    for (home, names) in spare {
        pool.child(&home).remove(names).await?;
    }
    Ok(chosen)
}
