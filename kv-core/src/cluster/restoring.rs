//! What a backup stands for when it is restored, given what has happened since it was taken.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cluster::backup::{Contents, Known, Manifest, Register, cluster_of, job_of};
use crate::cluster::place::Place;
use crate::cluster::pruning::put_in_order;
use crate::cluster::purges::{Purge, Purges};
use crate::cluster::rewind::{Rewound, redate};
use crate::policy::catalog::Catalog;
use crate::policy::expiry::Agreed;
use crate::replication::restoring::to_back_up;
use crate::{Address, Object, Result, Stamp};

impl Manifest {
    /// Without those of its ledger's purges that ended before a rewind which it has followed. They
    /// would seem later than what it holds.
    pub fn purges_since(&self, ledger: &[Arc<Purge>]) -> Purges {
        let own =
            self.contents.iter().flat_map(|it| &it.register.backups).find(|it| it.id == self.id);
        let rewind = own.map_or(0, |it| it.rewound.version);
        ledger
            .iter()
            .filter(|it| it.cluster != cluster_of(&self.id) || it.job > rewind)
            .cloned()
            .collect()
    }

    /// Where its dates are to be set back to, as its cluster's have been since. Otherwise they would
    /// seem later than the purges that followed. `rewinds` are any that are known, with their clusters.
    pub fn rewound_to<'a>(
        &self,
        rewinds: impl IntoIterator<Item = (&'a str, Rewound)>,
    ) -> Option<Stamp> {
        let is_since = |(cluster, it): &(&str, Rewound)| {
            *cluster == cluster_of(&self.id) && Some(it.version) > job_of(&self.id)
        };
        rewinds.into_iter().filter(is_since).map(|(_, it)| it.to).min()
    }

    pub fn catalog_at(&self, rewound_to: Option<Stamp>) -> Catalog {
        rewound_to.map_or_else(|| self.catalog.clone(), |to| self.catalog.set_back(to))
    }
}

/// What a backup's record stands for. It may have been dropped, or its type deleted, while the backup
/// ran. See [`Manifest::rewound_to`].
pub fn to_restore(
    stored: Object,
    address: &Address,
    manifest: &Manifest,
    rewound_to: Option<Stamp>,
) -> Result<Option<Object>> {
    let rules = manifest.catalog.rules_at(address)?;
    let object = to_back_up(stored, address, rules, Agreed::default())?;
    Ok(match rewound_to {
        Some(to) => object.and_then(|object| redate(&object, rules, to)),
        None => object,
    })
}

impl Contents {
    /// The register of a cluster that is restored from this backup. `ledger` is where its own ledger
    /// has been read, and `beside` has the backups that its repository has now.
    pub fn bequeath(
        &self,
        ledger: Option<Place>,
        repository: &Place,
        beside: Vec<Known>,
    ) -> Register {
        let others = self.register.ledgers.keys().filter(|it| **it != self.ledger).cloned();
        let ledgers = BTreeMap::from_iter(others.chain(ledger.clone()).map(|it| (it, 1)));
        let elsewhere =
            self.register.backups.iter().filter(|it| it.place.parent() != *repository).cloned();
        let follow = |it: Known| {
            let ledger = if it.ledger == self.ledger { ledger.clone()? } else { it.ledger.clone() };
            (it.lineage == self.lineage && ledgers.contains_key(&ledger))
                .then_some(Known { ledger, ..it })
        };
        let mut backups = Vec::from_iter(elsewhere.chain(beside).filter_map(follow));
        put_in_order(&mut backups);
        Register { lineage: Some(self.lineage.clone()), ledgers, backups, purges: 0 }
    }
}
