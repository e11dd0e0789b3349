//! How a conditional write that got no answer is recognised later.
//!
//! A value's metadata has the mark of each recent writer's latest write, oldest first. A writer is in
//! one call at a time, so nothing but a full list takes a call's mark out.

use parking_lot::Mutex;
use proto::v1;

pub(crate) const KEY: &str = "ebb-writes";
const MOST: usize = 64;

static IDLE_WRITERS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) struct Mark {
    writer: String,
    pub text: String,
}

impl Mark {
    pub fn new() -> Self {
        let random = || format!("{:012x}", rand::random::<u64>() >> 16);
        let writer = IDLE_WRITERS.lock().pop().unwrap_or_else(random);
        Self { text: format!("{writer}.{}", random()), writer }
    }

    pub fn added_to(&self, marks: &[String]) -> String {
        let others = marks.iter().filter(|mark| mark.split('.').next() != Some(&self.writer));
        let all = Vec::from_iter(others.chain([&self.text]).map(String::as_str));
        all[all.len().saturating_sub(MOST)..].join(" ")
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        IDLE_WRITERS.lock().push(std::mem::take(&mut self.writer));
    }
}

pub(crate) fn of(siblings: &[v1::Sibling]) -> Vec<String> {
    let lists = siblings.iter().filter_map(|sibling| sibling.metadata.get(KEY));
    let mut seen = std::collections::BTreeSet::new();
    let marks = lists.flat_map(|list| list.split_whitespace()).filter(|mark| seen.insert(*mark));
    marks.map(str::to_owned).collect()
}

/// Whether a mark that was added to `before` may have been pushed out since.
pub(crate) fn may_have_lost(now: &[String], before: &[String]) -> bool {
    now.len() >= MOST && !now.iter().any(|mark| before.contains(mark))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(marks: &[String], mark: &Mark) -> Vec<String> {
        mark.added_to(marks).split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn a_mark_stays_or_is_known_to_be_lost() {
        let first = Mark::new();
        let before = after(&[], &first);
        let own = Mark::new();
        let (mut marks, others) =
            (after(&before, &own), Vec::from_iter((0..MOST).map(|_| Mark::new())));
        for _ in 0..3 * MOST {
            let again =
                Mark { writer: "busy".to_owned(), text: format!("busy.{}", rand::random::<u64>()) };
            marks = after(&marks, &again);
        }
        assert_eq!(marks.len(), 3);
        for other in &others {
            marks = after(&marks, other);
            assert!(marks.contains(&own.text) || may_have_lost(&marks, &before));
        }
        assert!(!marks.contains(&own.text) && marks.len() == MOST);
    }
}
