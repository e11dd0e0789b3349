//! Purges as the erasure ledger keeps them, and what they take from an older copy of the data.
//!
//! A purge's filter is run on the copy, through hashes of its keys and terms. It also takes the keys
//! that it has [`found`].
//!
//! Invariant: a copy that has passed through [`Purges`] has no value that one of them would have
//! taken from it, but for what is under a hold that still stood at the last of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cluster::found::{self, FOUND};
use crate::cluster::job::{Found, Job, JobId};
use crate::cluster::peer::ClusterId;
use crate::cluster::rewind::Rewound;
use crate::policy::filter::Filter;
use crate::records::index::{IndexEntry, Term};
use crate::records::pins::HoldId;
use crate::records::vector::Dot;
use crate::scans::hashing::{KEY, PREFIX, kind_of, masked, short_hash};
use crate::{Address, Object, Reason, Result, Rules, Sibling, Stamp, View, ensure};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    pub cluster: ClusterId,
    pub job: JobId,
    /// Each cluster counts its own from 1, so a gap in a ledger shows. One that a peer told of has 0.
    pub number: u64,
    pub start: Stamp,
    pub salt: String,
    /// Its keys, terms and prefix are hashes. The bounds of a range have to be compared, so they are
    /// masked instead, with the prefix that they share.
    pub filter: Filter,
    pub prefix_bytes: usize,
    /// Salted.
    pub found: Found,
    /// Those that stood in its types, if it met any.
    pub holds: BTreeSet<HoldId>,
    /// Then it is also over those that its filter lacks, such as one that only a backup still has.
    pub is_of_all_types: bool,
    /// The last that its cluster had had.
    pub rewound: Rewound,
}

/// No type has this name.
const ANY_TYPE: &str = "\0";

/// What every key that can match starts with.
fn prefix_of(filter: &Filter) -> &str {
    let [given, start, end] = [&filter.key_prefix, &filter.start_key, &filter.end_key]
        .map(|it| it.as_deref().unwrap_or_default());
    let shared = start.chars().zip(end.chars()).take_while(|(a, b)| a == b);
    let shared = &start[..shared.map(|(it, _)| it.len_utf8()).sum()];
    if shared.starts_with(given) { shared } else { given }
}

impl Purge {
    /// It has no number and no holds yet.
    pub fn of(job: &Job, cluster: &str, salt: &str) -> Self {
        let (plain, prefix) = (&job.spec.filter, prefix_of(&job.spec.filter));
        let mask = |which, bound: &Option<String>| {
            bound.as_ref().map(|bound| hex::encode(masked(salt, which, prefix, bound.as_bytes())))
        };
        let filter = Filter {
            key_prefix: (!prefix.is_empty()).then(|| short_hash(salt, PREFIX, prefix)),
            start_key: mask("start", &plain.start_key),
            end_key: mask("end", &plain.end_key),
            ..plain.with_names(|kind, name| short_hash(salt, kind, name))
        };
        let found =
            job.spec.found.iter().map(|(key, at)| (short_hash(salt, FOUND, key), *at)).collect();
        let (cluster, salt, start) = (cluster.to_owned(), salt.to_owned(), job.spec.start);
        Self {
            cluster,
            job: job.id,
            start,
            salt,
            filter,
            prefix_bytes: prefix.len(),
            found,
            is_of_all_types: !(plain.types.is_empty() || plain.left_by_holds || job.spec.is_part),
            ..Self::default()
        }
    }

    /// What it takes to keep, in hashes.
    pub fn weight(&self) -> usize {
        let Filter { types, segments, start_key, end_key, .. } = &self.filter;
        let bounds: usize = start_key.iter().chain(end_key).map(String::len).sum();
        let segments = segments.as_ref().map_or(0, |it| it.ids.len());
        8 + self.filter.listed()
            + self.found.len()
            + self.holds.len()
            + types.len()
            + bounds / 32
            + segments / 4
    }

    /// As it is told to a peer that is to be sent these types, if it is about any of them.
    pub fn within(&self, types: &BTreeSet<String>) -> Option<Self> {
        let is_its = |name: &&String| self.bucket_types().any(|it| it == ANY_TYPE || it == *name);
        let types = BTreeSet::from_iter(types.iter().filter(is_its).cloned());
        if types.is_empty() || self.filter.left_by_holds {
            return None;
        }
        let filter = if self.filter.types.is_empty() {
            self.filter.clone()
        } else {
            self.filter.clone().across(types)
        };
        Some(Self { filter, is_of_all_types: false, holds: BTreeSet::new(), ..self.clone() })
    }

    fn is_over_type(&self, address: &Address) -> bool {
        self.bucket_types().any(|name| name == ANY_TYPE || name == address.bucket_type())
    }

    fn bucket_types(&self) -> impl Iterator<Item = &str> {
        let named = self.filter.bucket_types().filter(|_| !self.is_of_all_types);
        named.chain(self.is_of_all_types.then_some(ANY_TYPE))
    }

    fn is_over(&self, address: &Address) -> bool {
        self.is_over_type(address) && self.filter.scope.has(address.bucket())
    }

    fn has_address(&self, address: &Address) -> bool {
        let (Self { salt, filter, .. }, key) = (self, address.key());
        let Some(prefix) = key.get(..self.prefix_bytes) else { return false };
        let bound = |which, bound: &String| {
            masked(salt, which, prefix, &hex::decode(bound).unwrap_or_default())
        };
        self.is_over(address)
            && filter.has_segment_of(address)
            && filter.key_prefix.as_ref().is_none_or(|own| *own == short_hash(salt, PREFIX, prefix))
            && (filter.listed_keys.is_empty()
                || filter.listed_keys.contains(&short_hash(salt, KEY, key)))
            && filter.start_key.as_ref().is_none_or(|it| *bound("start", it) <= *key.as_bytes())
            && filter.end_key.as_ref().is_none_or(|it| *key.as_bytes() <= *bound("end", it))
    }

    fn has_any_of(&self, entries: &BTreeSet<IndexEntry>) -> bool {
        let Some(own) = &self.filter.index else { return true };
        let hashed = |IndexEntry { name, term }: &IndexEntry| IndexEntry {
            name: name.clone(),
            term: Term::Text(short_hash(&self.salt, kind_of(term), &term.to_string())),
        };
        self.filter.has_any_of(&Vec::from_iter(
            entries.iter().filter(|it| it.name == own.name).map(hashed),
        ))
    }
}

/// The purges with one salt, each filed by its narrowest limit.
#[derive(Debug, Default)]
struct Shelf {
    /// By a hash or, for one that has none, by each of its types.
    filed: BTreeMap<String, Vec<Arc<Purge>>>,
    has_keys: bool,
    /// By each key that they have found.
    finders: BTreeMap<String, Vec<Arc<Purge>>>,
    indexes: BTreeSet<String>,
    prefix_lengths: BTreeSet<usize>,
}

impl Shelf {
    fn file(&mut self, purge: &Arc<Purge>) {
        for key in purge.found.keys() {
            self.finders.entry(key.clone()).or_default().push(purge.clone());
        }
        let filter = &purge.filter;
        let labels = if !filter.listed_keys.is_empty() {
            self.has_keys = true;
            Vec::from_iter(filter.listed_keys.iter().cloned())
        } else if let Some(entry) = &filter.index {
            self.indexes.insert(entry.name.clone());
            filter.terms().map(Term::to_string).collect()
        } else if let Some(prefix) = &filter.key_prefix {
            self.prefix_lengths.insert(purge.prefix_bytes);
            vec![prefix.clone()]
        } else {
            purge.bucket_types().map(str::to_owned).collect()
        };
        labels
            .into_iter()
            .for_each(|label| self.filed.entry(label).or_default().push(purge.clone()));
    }

    fn labels(&self, salt: &str, address: &Address, entries: &BTreeSet<IndexEntry>) -> Vec<String> {
        let (key, mut labels) =
            (address.key(), vec![address.bucket_type().to_owned(), ANY_TYPE.to_owned()]);
        labels.extend(self.has_keys.then(|| short_hash(salt, KEY, key)));
        let terms = entries.iter().filter(|it| self.indexes.contains(&it.name)).map(|it| &it.term);
        labels.extend(terms.map(|term| short_hash(salt, kind_of(term), &term.to_string())));
        let prefixes = self.prefix_lengths.iter().filter_map(|&length| key.get(..length));
        labels.extend(prefixes.map(|prefix| short_hash(salt, PREFIX, prefix)));
        labels
    }
}

/// Finds the purges of a value without going through them all.
#[derive(Debug, Default)]
pub struct Purges {
    by_salt: BTreeMap<String, Shelf>,
    /// Those that took what earlier ones had left to holds.
    of_releases: Vec<Arc<Purge>>,
    /// Of each type, and bucket unless it is all of them.
    scopes: BTreeSet<(String, Option<String>)>,
}

impl FromIterator<Arc<Purge>> for Purges {
    fn from_iter<I: IntoIterator<Item = Arc<Purge>>>(purges: I) -> Self {
        let mut all = Self::default();
        for purge in purges {
            let bucket = &purge.filter.scope.bucket;
            all.scopes.extend(purge.bucket_types().map(|name| (name.to_owned(), bucket.clone())));
            match purge.filter.left_by_holds {
                true => all.of_releases.push(purge),
                false => all.by_salt.entry(purge.salt.clone()).or_default().file(&purge),
            }
        }
        all
    }
}

impl Purges {
    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty()
    }

    /// Whether any is about the bucket.
    pub fn are_over(&self, address: &Address) -> bool {
        let has = |name: &str, bucket: Option<&str>| {
            self.scopes.contains(&(name.to_owned(), bucket.map(str::to_owned)))
        };
        let own = address.bucket_type();
        !self.is_empty()
            && (has(ANY_TYPE, None) || has(own, None) || has(own, Some(address.bucket())))
    }

    /// Those whose filters match a value that was written at one time, of an object dated at another.
    fn on(
        &self,
        address: &Address,
        entries: &BTreeSet<IndexEntry>,
        written: Stamp,
        date: Stamp,
    ) -> Vec<&Purge> {
        let mut found = Vec::new();
        for (salt, shelf) in &self.by_salt {
            let labels = shelf.labels(salt, address, entries);
            found.extend(
                labels.iter().filter_map(|label| shelf.filed.get(label)).flatten().map(|it| &**it),
            );
        }
        found.retain(|it| {
            written <= it.start
                && it.filter.times().contains(&date)
                && it.has_address(address)
                && it.has_any_of(entries)
        });
        found
    }

    /// Those that have found the key, each with the time until which it took the key's values.
    fn finders(&self, address: &Address) -> Vec<(&Purge, Stamp)> {
        let mut all = Vec::new();
        for (salt, shelf) in self.by_salt.iter().filter(|(_, it)| !it.finders.is_empty()) {
            let key = short_hash(salt, FOUND, &found::digest(address));
            let finders =
                shelf.finders.get(&key).into_iter().flatten().filter(|it| it.is_over(address));
            all.extend(finders.filter_map(|it| Some((&**it, it.start.min(*it.found.get(&key)?)))));
        }
        all
    }

    /// Whether one has taken a value of which only the date is known, as of an exported row.
    pub fn have_taken(
        &self,
        address: &Address,
        entries: &BTreeSet<IndexEntry>,
        date: Stamp,
    ) -> bool {
        self.are_over(address)
            && (!self.on(address, entries, date, date).is_empty()
                || self.finders(address).iter().any(|(_, until)| date <= *until))
    }

    /// Each sibling that a purge takes, with that purge. `rules` and `now` say which siblings show.
    pub fn takers(
        &self,
        address: &Address,
        object: &Object,
        rules: &Rules,
        now: Stamp,
    ) -> Result<Vec<(Dot, &Purge)>> {
        let mut taken = Vec::new();
        if !self.are_over(address) {
            return Ok(taken);
        }
        for (purge, until) in self.finders(address) {
            let older = object.siblings.iter().filter(|it| it.first_written() <= until);
            taken.extend(older.map(|it| (it.dot, purge)));
        }
        let shows = |sibling| rules.shows(sibling, object, now);
        for carrier in &object.siblings {
            let entries = carrier.content()?.indexes;
            for purge in self.on(address, &entries, carrier.first_written(), object.fold_time()) {
                // A term that only a hidden sibling carries says nothing of those that show.
                let takes_all = purge.filter.index.is_none() || shows(carrier);
                let older = object.siblings.iter().filter(|it| it.first_written() <= purge.start);
                taken.extend(older.filter(|it| takes_all || !shows(it)).map(|it| (it.dot, purge)));
            }
        }
        Ok(taken)
    }

    fn is_still_held(&self, address: &Address, sibling: &Sibling, by: Option<&Purge>) -> bool {
        sibling.pins.holds.iter().any(|hold| {
            let later = |it: &&Arc<Purge>| it.start > hold.placed_at && it.is_over_type(address);
            let since = self.of_releases.iter().filter(later).map(|it| &**it);
            since.chain(by).all(|purge| purge.holds.contains(hold))
        })
    }

    /// Takes out of a record what has been purged, and says whether there was any. What the purge had
    /// to leave to a hold stays, and goes on its release. A record with nothing left becomes the default.
    pub fn cleanse(
        &self,
        address: &Address,
        object: &mut Object,
        rules: &Rules,
        now: Stamp,
    ) -> Result<bool> {
        if !self.are_over(address) {
            return Ok(false);
        }
        rules.pin(address, object)?;
        let (taken, before) = (self.takers(address, object, rules, now)?, object.siblings.len());
        object.siblings.retain_mut(|sibling| {
            let takers = Vec::from_iter(taken.iter().filter(|(dot, _)| *dot == sibling.dot));
            sibling.pins.awaits_purge |= !takers.is_empty();
            !sibling.pins.awaits_purge
                || (self.is_still_held(address, sibling, None)
                    && takers.iter().all(|(_, by)| self.is_still_held(address, sibling, Some(by))))
        });
        let has_lost = object.siblings.len() < before;
        let is_reaped = || {
            !self
                .on(address, &BTreeSet::new(), object.stamps.written_at, object.fold_time())
                .is_empty()
        };
        if object.is_tombstone() && (has_lost || is_reaped()) {
            *object = Object::default();
        }
        Ok(has_lost)
    }
}

impl View {
    /// The purges that still have their filters, and may not have been recorded.
    pub fn open_purges(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.values().filter(|job| job.spec.task.is_purge() && job.salt.is_none())
    }

    /// Refuses an old value that was tested before the latest purge began, which may be done with
    /// this store by now.
    pub fn check_no_purge_since(&self, last_purge: JobId) -> Result<()> {
        ensure!(self.times.last_purge <= last_purge, Conflict, "a purge has just begun; try again");
        Ok(())
    }
}

/// Checks that a ledger has every purge of a cluster from one number to another.
pub fn check_unbroken(purges: &[Arc<Purge>], cluster: &str, first: u64, last: u64) -> Result<()> {
    let own = purges.iter().filter(|purge| purge.cluster == cluster);
    let numbers = BTreeSet::from_iter(own.map(|purge| purge.number));
    let mut wanted = first..=numbers.last().map_or(last, |found| last.max(*found));
    match wanted.find(|number| !numbers.contains(number)) {
        Some(lost) => {
            Err(Reason::NoLedger.because(format!("it lacks purge {lost} of the cluster {cluster}")))
        }
        None => Ok(()),
    }
}
