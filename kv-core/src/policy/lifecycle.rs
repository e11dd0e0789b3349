//! The properties that peers share, in groups that each change as one.

use crate::policy::props::Props;

pub const GROUPS: usize = 7;

pub(crate) const TTL_GROUP: usize = 0;

/// Swaps one group of properties between two sets.
pub(crate) fn swap(group: usize, a: &mut Props, b: &mut Props) {
    macro_rules! swap {
        ($($name:ident),*) => {{ $(std::mem::swap(&mut a.$name, &mut b.$name);)* }};
    }
    match group {
        TTL_GROUP => swap!(sweeper_object_ttl, backend_object_ttl, aae_tree_exclude),
        1 => swap!(allow_mult, last_write_wins),
        2 => swap!(delete_mode),
        3 => swap!(delete_delay),
        4 => swap!(sweeper_tomb_ttl),
        5 => swap!(undo_window),
        _ => swap!(ttl_from),
    }
}

/// Only these groups of the properties.
pub(crate) fn only(groups: impl IntoIterator<Item = usize>, props: &Props) -> Props {
    let (mut kept, mut all) = (Props::default(), props.clone());
    groups.into_iter().for_each(|group| swap(group, &mut kept, &mut all));
    kept
}

/// The properties that peers share. The rest, `n_val` and the quorums among them, stay local.
pub fn lifecycle(props: &Props) -> Props {
    only(0..GROUPS, props)
}
