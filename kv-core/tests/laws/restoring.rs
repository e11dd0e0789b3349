//! What a restore into a running cluster writes.

use kv_core::base::limits;
use kv_core::policy::props::Props;
use kv_core::records::content::Content;
use kv_core::records::object::Stamps;
use kv_core::replication::restoring::puts;
use kv_core::replication::write::{Coordinator, Outcome};
use kv_core::{Object, Rules, Sibling, Stamp};

#[test]
fn a_key_that_merges_took_past_its_limits_is_restored_whole() {
    let props = Props { allow_mult: Some(true), ..Props::default() };
    let (rules, now) = (Rules::new(&props, &Props::default(), Default::default()), Stamp(1000));
    let mut merged = Object::default();
    for actor in 0..=limits::SIBLINGS as u64 {
        let body = Some(Content { value: actor.to_string().into(), ..Content::default() }.encode());
        let (ttl, value_bytes, digest, pins, restored_from) = Default::default();
        let (dot, stamps) = (merged.vector.mint(actor), Stamps::at(Stamp(1 + actor as i64)));
        merged.siblings.push(Sibling {
            dot,
            stamps,
            ttl,
            value_bytes,
            digest,
            pins,
            restored_from,
            body,
        });
    }
    let (address, agreed) = (&crate::address(), Default::default());
    let coordinator = Coordinator { address, rules: &rules, actor: 1000, now, agreed };
    let mut object = Object::default();
    for put in puts(&merged.siblings, (&[], 0), &rules, now, 0) {
        let Outcome::Stored(next, _) = coordinator.put(&object, &put).unwrap() else { panic!() };
        object = next;
    }
    assert_eq!(rules.visible(&object, now).count(), limits::SIBLINGS + 1);
}
