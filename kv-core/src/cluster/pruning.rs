//! Which of a repository's backups are old enough to go.

use std::collections::{BTreeMap, BTreeSet};

use crate::Stamp;
use crate::cluster::backup::{Known, Register, cluster_of, job_of};
use crate::cluster::place::Place;

/// Oldest first, with the dates set back that a rewind has overtaken.
pub fn put_in_order(backups: &mut [Known]) {
    let rewinds = BTreeMap::from_iter(
        backups
            .iter()
            .map(|it| ((cluster_of(&it.id).to_owned(), it.rewound.version), it.rewound.to)),
    );
    for backup in &mut *backups {
        let since = rewinds.iter().filter(|((cluster, version), _)| {
            cluster == cluster_of(&backup.id) && Some(*version) > job_of(&backup.id)
        });
        backup.began = since.map(|(_, to)| *to).fold(backup.began, Stamp::min);
    }
    backups.sort_by_key(|it| (it.began, job_of(&it.id)));
}

/// The backups of a repository that a prune removes: those that began before a time, and those that
/// `has_ended` without a manifest. It never takes the latest whole one, nor one that another may be
/// building on.
pub fn to_prune(found: &[Known], before: Stamp, has_ended: impl Fn(&Known) -> bool) -> Vec<&Known> {
    let latest = |is_among: &dyn Fn(&Known) -> bool| {
        let whole = found.iter().filter(|it| it.is_whole && is_among(it));
        whole.max_by_key(|it| it.began).map(|it| &it.id)
    };
    let running = Vec::from_iter(found.iter().filter(|it| !it.is_whole && !has_ended(it)));
    let base = |next: &&Known| latest(&|it| cluster_of(&it.id) == cluster_of(&next.id));
    let spared = BTreeSet::from_iter(running.iter().filter_map(base).chain(latest(&|_| true)));
    let goes = |it: &&Known| match it.is_whole {
        true => it.began < before && !spared.contains(&it.id),
        false => has_ended(it),
    };
    found.iter().filter(goes).collect()
}

impl Register {
    /// Of the backups `found` in a repository, those that this cluster's prune removes: its own, and
    /// those that it took over when it was restored. See [`to_prune`].
    pub fn prunes(
        &self,
        cluster: &str,
        found: &[Known],
        before: Stamp,
        has_ended: impl Fn(&Known) -> bool,
    ) -> BTreeSet<Place> {
        let entry = |backup: &Known| self.backups.iter().find(|it| it.id == backup.id);
        // A node's own directory lacks the manifest, if the node was down at the end.
        let as_known = |it: &Known| Known {
            is_whole: it.is_whole || entry(it).is_some_and(|it| it.is_whole),
            ..it.clone()
        };
        let all = Vec::from_iter(found.iter().map(as_known));
        let is_own = |it: &&Known| cluster_of(&it.id) == cluster || entry(it).is_some();
        let own = Vec::from_iter(all.iter().filter(is_own).cloned());
        let is_base = |backup: &Known| {
            self.base_in(&backup.place.parent(), cluster).is_some_and(|it| it.id == backup.id)
        };
        let chosen = |among: &[Known]| {
            let chosen = to_prune(among, before, &has_ended).into_iter();
            BTreeSet::from_iter(chosen.filter(|it| !is_base(it)).map(|it| it.place.clone()))
        };
        &chosen(&all) & &chosen(&own)
    }
}
