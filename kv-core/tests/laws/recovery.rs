//! A recovered control plane outranks every earlier one.

use kv_core::Stamp;
use kv_core::cluster::member::Role;

use crate::receipts::formed;

#[test]
fn of_two_recoveries_within_a_second_the_later_fences_the_earlier() {
    let recovered_at = |micros: i64| {
        let mut state = formed();
        let members = std::sync::Arc::make_mut(&mut state.view.topology.value).members.values_mut();
        members.for_each(|member| member.roles = [Role::Control].into());
        state.recover(&"n1".into(), 7, Stamp(1_800_000_000_000_000 + micros)).unwrap();
        state.view
    };
    let (earlier, later) = (recovered_at(1_000), recovered_at(2_000));
    assert!(later.fences_log(earlier.version + 100) && !earlier.fences_log(later.version));
}
