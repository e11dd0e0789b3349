//! Folds: functions over heads, run a page at a time by whichever store has the heads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::layout::tree;
use crate::policy::expiry::Agreed;
use crate::policy::filter::Filter;
use crate::policy::rules::State;
use crate::records::pins::HoldId;
use crate::records::vector::Dot;
use crate::scans::stats::{Measure, Stats};
use crate::{Address, Object, Result, Rules, Sibling, Stamp};

/// Which of the heads that match the filter a fold takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Select {
    /// Objects that a read would find.
    Live,
    /// Live objects with more siblings, or more bytes, than is given.
    Large {
        siblings_above: Option<u64>,
        bytes_above: Option<u64>,
    },
    /// Objects with a sibling, live or expired.
    Stored,
    /// Objects that are kept for an undo.
    Kept,
    /// Both of those.
    StoredOrKept,
    /// What an erase job that began at `start` removes. A purge also takes what is hidden.
    Erasable {
        start: Stamp,
        hidden_too: bool,
        is_purge: bool,
    },
    /// Objects past their TTL at the agreed time or, with `cuts`, under a cut that a TTL left.
    Expired {
        cuts: bool,
    },
    Tombstones,
    /// Tombstones that are settled, or that need no evidence. A drop's window does not hide them.
    Reapable {
        settled: Stamp,
    },
    /// Objects that show a value which was written after this.
    WrittenAfter(Stamp),
    /// Live objects that show a held value, which need not carry the index entry.
    Held,
    /// Objects that show a value without this hold's pin.
    Unpinned(HoldId),
    /// Objects that have its pin, void or not.
    Pinned(HoldId),
    /// Objects that show a value only because of this hold or, with none, of any.
    Overdue {
        without: Option<HoldId>,
    },
}

impl Select {
    pub const ALL_TOMBSTONES: Self = Self::Reapable { settled: Stamp::MAX };
    /// What a purge that began now would take.
    pub const ALL_VALUES: Self =
        Self::Erasable { start: Stamp::MAX, hidden_too: true, is_purge: true };

    pub fn is_of_tombstones(&self) -> bool {
        matches!(self, Self::Tombstones | Self::Reapable { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    Count,
    Stats,
    /// At most this many heads a page.
    Heads(usize),
    Tree {
        size: u32,
        salt: u64,
    },
    /// The first head of each bucket, for at most this many buckets a page.
    Buckets(usize),
    /// A histogram with bins of this width.
    Ages(std::time::Duration),
}

/// The order in which heads are read, which is also where they come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// The LMD index of the AAE store, or a vnode's tombstone index.
    Time,
    /// A vnode's objects.
    Key,
    /// A vnode's secondary index.
    Index,
}

/// The LMD index lists pinned heads from this time on, where no sweep looks.
const PINNED_FROM: i64 = 1 << 61;

fn among_the_pinned(time: Stamp) -> Stamp {
    Stamp(time.0.clamp(-PINNED_FROM, PINNED_FROM) + 2 * PINNED_FROM)
}

/// A head's place in the LMD index.
pub fn listed_time(head: &Object) -> Stamp {
    if head.is_pinned() { among_the_pinned(head.fold_time()) } else { head.fold_time() }
}

/// Where a scan goes on. It holds on any replica of the same partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub order: Order,
    pub from: Vec<u8>,
    /// The node whose AAE store gave it, and so has waited for its log already.
    pub read_at: Option<crate::Name>,
}

impl Position {
    pub fn start(order: Order) -> Self {
        Self { order, from: Vec::new(), read_at: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fold {
    pub filter: Filter,
    pub select: Select,
    pub output: Output,
    /// The caller's clock, which decides what is hidden.
    pub now: Stamp,
}

impl Fold {
    /// The order that reads the fewest heads. `in_aae` says whether the AAE store has them.
    pub fn best_order(&self, in_aae: bool) -> Order {
        let filter = &self.filter;
        let by_time = filter.times() != (Stamp::MIN..Stamp::MAX) || !filter.limits_keys();
        if self.select.is_of_tombstones() {
            Order::Time
        } else if filter.index.is_some() {
            Order::Index
        } else if in_aae && by_time && filter.listed_keys.is_empty() {
            Order::Time
        } else {
            Order::Key
        }
    }

    /// The listed times, in order, outside which nothing in a bucket with these rules is taken.
    pub fn times(&self, rules: &Rules, agreed: Stamp) -> Vec<Range<Stamp>> {
        let Range { start, end } = self.filter.times();
        let expiry = &rules.expiry;
        let due_before = match self.select {
            Select::Expired { cuts: false } => expiry.horizon(agreed),
            Select::Expired { cuts: true } => {
                expiry.horizon(agreed).max(expiry.cuts.expired_before())
            }
            Select::Reapable { settled } if expiry.ttl.is_none() => {
                expiry.cuts.iter().map(|cut| cut.written_before).fold(settled, Stamp::max)
            }
            _ => Stamp::MAX,
        };
        let (mut times, mut rest) =
            (Vec::new(), start..end.min(due_before).min(Stamp(PINNED_FROM)));
        let is_sweep = matches!(self.select, Select::Expired { .. });
        let mut kept =
            Vec::from_iter(expiry.kept_dates(agreed).filter(|it| is_sweep && !it.is_empty()));
        kept.sort_by_key(|dates| dates.start);
        for dates in kept {
            times.push(rest.start..dates.start.min(rest.end));
            rest.start = rest.start.max(dates.end);
        }
        times.push(rest);
        if !is_sweep && !self.select.is_of_tombstones() && !rules.holds.is_unused() {
            times.push(among_the_pinned(start)..among_the_pinned(end));
        }
        times.retain(|range| !range.is_empty());
        times
    }

    fn selects(
        &self,
        head: &Object,
        carriers: Option<&[Dot]>,
        rules: &Rules,
        agreed: Agreed,
    ) -> bool {
        let carries = |s: &Sibling| {
            carriers.is_none_or(|dots| dots.contains(&s.dot))
                && (!self.filter.left_by_holds || rules.is_left_by_holds(s))
        };
        let shown = || rules.visible(head, self.now).filter(|s| carries(s));
        let is_live = || shown().next().is_some();
        let state = rules.state(head, self.now);
        if state == State::Absent
            || head.is_tombstone() != self.select.is_of_tombstones()
            || (self.filter.left_by_holds && head.is_tombstone())
        {
            return false;
        }
        match self.select {
            Select::Tombstones => state != State::Kept,
            Select::Stored => state == State::Expired || is_live(),
            Select::Kept => state == State::Kept,
            Select::StoredOrKept => state != State::Live || is_live(),
            Select::Live => is_live(),
            Select::Large { siblings_above, bytes_above } => {
                let measure = Measure::of(head, rules, self.now);
                is_live()
                    && siblings_above.is_none_or(|bound| measure.siblings > bound)
                    && bytes_above.is_none_or(|bound| measure.value_bytes > bound)
            }
            Select::Erasable { start, hidden_too, is_purge } => {
                (hidden_too || is_live())
                    && head.siblings.iter().any(|s| carries(s) && s.precedes_erase(start, is_purge))
            }
            Select::Expired { .. } => {
                head.siblings.iter().all(|s| rules.is_gone_with_the_bucket(s, agreed.time))
            }
            Select::WrittenAfter(time) => shown().any(|s| s.stamps.written_at > time),
            Select::Held => is_live() && rules.visible(head, self.now).any(|s| rules.is_held(s)),
            Select::Unpinned(hold) => shown().any(|s| !s.pins.holds.contains(&hold)),
            Select::Pinned(hold) => head.siblings.iter().any(|s| s.pins.holds.contains(&hold)),
            Select::Overdue { without } => shown().any(|s| rules.is_overdue(s, without, self.now)),
            Select::Reapable { settled } => {
                crate::replication::reap::is_settled(head, settled) || rules.is_spent(head, agreed)
            }
        }
    }
}

/// One entry that a scan has read.
pub struct Scanned<'a> {
    pub bucket: &'a str,
    pub key: &'a str,
    pub head: Object,
    /// With an index filter: the siblings that have the entry.
    pub carriers: Option<&'a [Dot]>,
}

/// The result of a fold over a stretch of one store.
#[derive(Clone, Debug, Default)]
pub struct Page {
    pub examined: u64,
    pub matched: u64,
    pub stats: Stats,
    pub heads: Vec<(Address, Object)>,
    /// Segments, each with a hash to toggle.
    pub hashes: Vec<(u32, u32)>,
    pub next: Option<Position>,
    head_bytes: usize,
}

impl Page {
    /// Keeps one call short, however little it matches.
    const EXAMINED_MAX: u64 = 32_768;

    /// Adds an entry if the fold takes it, and says whether it did.
    pub fn offer(
        &mut self,
        fold: &Fold,
        entry: Scanned,
        rules: &Rules,
        agreed: Agreed,
    ) -> Result<bool> {
        self.examined += 1;
        let Scanned { bucket, key, head, carriers } = entry;
        let filter = &fold.filter;
        let address = || Address::new(&filter.scope.bucket_type, bucket, key);
        let taken = filter.has_key(key)
            && filter.times().contains(&head.fold_time())
            && head.purged_at >= filter.purged_since
            && (filter.index.is_none() || carriers.is_some())
            && fold.selects(&head, carriers, rules, agreed)
            && (filter.segments.is_none() || filter.has_segment_of(&address()?));
        if !taken {
            return Ok(false);
        }
        self.matched += 1;
        match fold.output {
            Output::Count => {}
            Output::Stats => self.stats.observe(&head, rules, fold.now),
            Output::Ages(width) => self.stats.observe_age(&head, width, fold.now),
            Output::Tree { size, salt } => {
                let address = address()?;
                self.hashes
                    .push((tree::segment(&address, size), tree::hash(&address, &head, salt)));
            }
            Output::Heads(_) | Output::Buckets(_) => {
                let parts = head.siblings.iter().map(|sibling| 1 + sibling.pins.holds.len());
                self.head_bytes += bucket.len() + key.len() + 64 * (2 + parts.sum::<usize>());
                self.heads.push((address()?, head));
            }
        }
        Ok(true)
    }

    pub fn is_full(&self, fold: &Fold) -> bool {
        let has_all_heads = match fold.output {
            Output::Heads(most) | Output::Buckets(most) => self.heads.len() >= most,
            _ => false,
        };
        has_all_heads
            || self.head_bytes >= limits::PAGE_BYTES
            || self.examined >= Self::EXAMINED_MAX
    }
}
