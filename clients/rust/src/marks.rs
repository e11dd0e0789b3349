//! How a conditional write that got no answer is recognised later.
//!
//! A value's metadata has a digest of the last value that was written blindly, and then the mark of
//! each later writer's latest write, oldest first. A writer is in one call at a time, so only a blind
//! write or a full list takes a call's mark out.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use proto::v1;
use ring::digest::{SHA256, digest};

pub(crate) const KEY: &str = "ebb-writes";
const MOST: usize = 64;

static IDLE_WRITERS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn random() -> String {
    hex::encode(rand::random::<[u8; 6]>())
}

pub(crate) struct Writer(String);

impl Writer {
    pub fn new() -> Self {
        Self(IDLE_WRITERS.lock().pop().unwrap_or_else(random))
    }

    pub fn new_mark(&self) -> String {
        format!("{}.{}", self.0, random())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        IDLE_WRITERS.lock().push(std::mem::take(&mut self.0));
    }
}

#[derive(Clone, Default)]
pub(crate) struct Marks {
    origin: String,
    pub all: Vec<String>,
}

impl Marks {
    /// For a key that has no value.
    pub fn fresh() -> Self {
        Self { origin: random(), all: Vec::new() }
    }

    pub fn of(siblings: &[v1::Sibling]) -> Self {
        fn words(sibling: &v1::Sibling) -> impl Iterator<Item = &str> {
            sibling.metadata.get(KEY).into_iter().flat_map(|list| list.split_whitespace())
        }
        let blind = |it: &v1::Sibling| hex::encode(&digest(&SHA256, &it.value).as_ref()[..6]);
        let origin =
            siblings.last().map(|it| words(it).next().map_or_else(|| blind(it), str::to_owned));
        let mut seen = BTreeSet::new();
        let all =
            siblings.iter().flat_map(|it| words(it).skip(1)).filter(|mark| seen.insert(*mark));
        Self { origin: origin.unwrap_or_default(), all: all.map(str::to_owned).collect() }
    }

    pub fn and_also(&self, mark: &str) -> String {
        let is_another_writers = |it: &&str| it.split('.').next() != mark.split('.').next();
        let all = Vec::from_iter(
            self.all.iter().map(String::as_str).filter(is_another_writers).chain([mark]),
        );
        format!("{} {}", self.origin, all[all.len().saturating_sub(MOST)..].join(" "))
    }

    pub fn may_have_lost_one_after(&self, before: &Self) -> bool {
        let is_overrun =
            self.all.len() >= MOST && !self.all.iter().any(|mark| before.all.contains(mark));
        self.origin != before.origin || is_overrun
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(marks: &Marks, mark: &str) -> Marks {
        Marks::of(&[v1::Sibling {
            metadata: [(KEY.to_owned(), marks.and_also(mark))].into(),
            ..Default::default()
        }])
    }

    #[test]
    fn a_mark_stays_or_is_known_to_be_lost() {
        let (before, own) = (after(&Marks::fresh(), "first.1"), "own.1".to_owned());
        let mut marks =
            (0..3 * MOST).fold(after(&before, &own), |it, n| after(&it, &format!("busy.{n}")));
        assert!(marks.all.len() == 3 && !marks.may_have_lost_one_after(&before));
        for writer in 0..MOST {
            marks = after(&marks, &format!("{writer}.1"));
            assert!(marks.all.contains(&own) || marks.may_have_lost_one_after(&before));
        }
        assert!(!marks.all.contains(&own) && marks.all.len() == MOST);
        assert!(Marks::of(&[v1::Sibling::default()]).may_have_lost_one_after(&before));
    }
}
