//! Makes the data directories of a new cluster, of any shape, from a backup.
//!
//! 1. Read the backup's ledger as it is now.
//! 2. Give each record, less what has been purged, to its primaries in the new ring.
//! 3. Write the audit trail, and last each directory's label.
//!
//! Invariant: no purged value is ever in a store, so none can be served or sent on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use kv_cluster::{Identity, Node, Surroundings};
use kv_core::cluster::backup::{Legacy, Seed};
use kv_core::cluster::place::WhichLedger;
use kv_core::cluster::restoring::to_restore;
use kv_core::cluster::topology::Topology;
use kv_core::cluster::view::Section;
use kv_core::layout::placement::place;
use kv_core::layout::ring::Ring;
use kv_core::{Name, Object, Stamp, View};
use kv_repository::{Backup, Storage, survey};
use kv_store::Disk;
use kv_vnode::Filling;

use crate::data_dir::DataDir;

pub struct Restore {
    pub backup: Backup,
    pub seed: Seed,
    rewound_to: Option<Stamp>,
}

/// Of the partitions that were restored.
#[derive(Default)]
pub struct Restored {
    pub records: u64,
    /// The keys that lost a value to the ledger.
    pub purged: u64,
}

/// A node that never runs: a store takes its ring and rules from one.
fn idle_node(name: &Name, seed: &Seed, surroundings: Surroundings) -> Arc<Node> {
    let (member, cluster_id, seeds, tls, max_clock_offset) = Default::default();
    let node = Node::new(
        Identity { name: name.clone(), member, cluster_id, seeds, tls, max_clock_offset },
        surroundings,
    );
    let topology = Topology { ring: seed.ring.clone(), ..Topology::default() };
    node.install_view(View {
        version: 1,
        topology: Section { changed_at: 1, value: topology.into() },
        catalog: Section { changed_at: 1, value: seed.catalog.clone().into() },
        ..View::default()
    });
    node
}

impl Restore {
    /// Step 1. `nodes` are the new storage nodes with their zones; with none, those of the backup.
    pub async fn prepare(
        storage: &dyn Storage,
        backup: Backup,
        ledger: &WhichLedger,
        nodes: &BTreeMap<Name, String>,
    ) -> Result<Self> {
        let (manifest, contents) = (&backup.manifest, backup.contents()?);
        let purges = backup.purges(storage, ledger).await?;
        let repository = backup.folder.parent();
        // It may be closed to this user. Receipts then name none of these.
        let beside = survey::backups_in(&repository).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "the backups beside this one cannot be listed");
            Vec::new()
        });
        let register = contents.bequeath(backup.ledger_place(ledger), &repository.place, beside);
        let rewound_to = manifest.rewound_to(purges.iter().map(|it| (&*it.cluster, it.rewound)));
        let ring = match nodes.is_empty() {
            true => manifest.ring.clone(),
            false => {
                place(manifest.ring.size(), &Ring::default(), nodes, &manifest.catalog.n_vals())
            }
        };
        let seed = Seed {
            id: manifest.id.clone(),
            ring,
            catalog: manifest.catalog_at(rewound_to),
            audit: contents.trail.span.clone(),
            legacy: Legacy { register, purges, kin: contents.kin.clone() },
        };
        Ok(Self { backup, seed, rewound_to })
    }

    /// Steps 2 and 3, for some of the members. Those that are no storage nodes get no records.
    pub async fn make(
        &self,
        members: &[(Name, Arc<dyn Disk>, PathBuf)],
        surroundings: impl Fn() -> Surroundings,
    ) -> Result<Restored> {
        let (mut dirs, mut stores) = (Vec::new(), BTreeMap::new());
        for (name, disk, path) in members {
            let dir = DataDir::to_restore(disk.clone(), path, name, self.seed.clone())?;
            if self.seed.ring.contains(name) {
                stores.insert(
                    name,
                    Filling::open(
                        &idle_node(name, &self.seed, surroundings()),
                        disk,
                        &dir.store("vnode"),
                    )?,
                );
            }
            dirs.push(dir);
        }
        let filled = self.fill(&stores).await;
        for store in stores.into_values() {
            store.close().await?;
        }
        let restored = filled?;
        dirs.iter()
            .try_for_each(|dir| kv_control::restore_trail(&dir.disk, &dir.store("control"), &[]))?;
        for file in &self.backup.contents()?.trail.files {
            let events = self.backup.events(file).await?;
            dirs.iter().try_for_each(|dir| {
                kv_control::restore_trail(&dir.disk, &dir.store("control"), &events)
            })?;
        }
        dirs.iter_mut().try_for_each(DataDir::make_current)?;
        Ok(restored)
    }

    async fn fill(&self, stores: &BTreeMap<&Name, Filling>) -> Result<Restored> {
        let (Seed { ring, catalog, legacy, .. }, manifest) = (&self.seed, &self.backup.manifest);
        let (purges, mut restored) = (manifest.purges_since(&legacy.purges), Restored::default());
        let began = manifest.began.min(self.rewound_to.unwrap_or(Stamp::MAX));
        for part in &self.backup.contents()?.parts {
            let owners = Vec::from_iter(
                ring.primaries(part.partition, part.n_val).iter().filter_map(|it| stores.get(it)),
            );
            if owners.is_empty() {
                continue;
            }
            for span in self.backup.listing(part).await?.spans {
                let mut records = Vec::new();
                for record in self.backup.records(&span).await? {
                    let (address, stored) = record.decode()?;
                    let Some(mut object) = to_restore(stored, &address, manifest, self.rewound_to)?
                    else {
                        continue;
                    };
                    let rules = catalog.rules_at(&address)?;
                    restored.purged +=
                        u64::from(purges.cleanse(&address, &mut object, rules, began)?);
                    records.extend((object != Object::default()).then_some((address, object)));
                }
                restored.records += records.len() as u64;
                futures::future::try_join_all(Vec::from_iter(
                    owners.iter().map(|it| it.add(records.clone())),
                ))
                .await?;
            }
        }
        Ok(restored)
    }
}
