//! The causal context that clients carry from a read to a write.

use bytes::Bytes;

use crate::base::limits;
use crate::records::encoding;
use crate::records::object::{Hollow, Stamps};
use crate::records::vector::VersionVector;
use crate::{Address, Object, Reason, Result, Rules, Stamp, ensure};

/// A Touch takes no part in it. The hollows that may be alive elsewhere follow, if there are any:
/// the client was not shown those, so it must not replace them.
pub fn encode(address: &Address, seen: &Object, rules: &Rules, now: Stamp) -> Bytes {
    let (history, subject) = (
        (&seen.vector, seen.stamps.written_at, seen.stamps.last_modified),
        address.placement_hash(),
    );
    let is_unseen = |hollow: &&Hollow| !rules.is_dead(&hollow.sibling, now);
    match Vec::from_iter(seen.hollows.iter().filter(is_unseen)) {
        unseen if unseen.is_empty() => encoding::seal(&history, subject).into(),
        unseen => encoding::seal(&(history, unseen), subject).into(),
    }
}

fn parse(sealed: &[u8]) -> Option<Object> {
    let ((vector, written_at, last_modified), rest) =
        encoding::take::<(VersionVector, Stamp, Stamp)>(sealed).ok()?;
    let mut hollows: Vec<Hollow> =
        if rest.is_empty() { Vec::new() } else { encoding::take(rest).ok()?.0 };
    // A client could forge them.
    hollows.iter_mut().for_each(|hollow| hollow.sibling.pins = Default::default());
    let mut stamps = Stamps { written_at, last_modified, touched_at: None };
    hollows.iter().for_each(|hollow| stamps.raise(hollow.sibling.stamps));
    let seen = Object { vector, stamps, hollows, ..Object::default() };
    let is_sound = seen.vector.may_be_claimed()
        && seen.is_well_formed()
        && seen.hollows.len() <= limits::HOLLOWS
        && stamps.last_modified <= stamps.written_at;
    is_sound.then_some(seen)
}

/// The history that a context stands for, or `None` if there is no context. No correct clock is
/// past `latest`; a stamp beyond it would drag this node's clock along.
pub fn decode(address: &Address, context: &[u8], latest: Stamp) -> Result<Option<Object>> {
    if context.is_empty() {
        return Ok(None);
    }
    limits::at_most("the context's size in bytes", context.len(), limits::CONTEXT_BYTES)?;
    let seen = encoding::sealed_bytes(context, address.placement_hash())
        .and_then(parse)
        .ok_or_else(|| {
            Reason::InvalidContext.because(
                "the context is garbled or belongs to another key; \
                     pass it on exactly as a call on this key returned it",
            )
        })?;
    ensure!(
        seen.stamps.written_at.max(seen.stamps.renewed_at()) <= latest
            && seen.hollows.iter().all(|hollow| hollow.expired_at <= Some(latest)),
        InvalidContext,
        "the context is dated in the future; read the key again for a new one"
    );
    Ok(Some(seen))
}

/// Refuses a context that would grow a key's version vector past the limit.
pub fn check_growth(stored: &Object, context: &Object) -> Result<()> {
    match context.vector.actors_beyond(&stored.vector) {
        0 => Ok(()),
        added => limits::at_most(
            "with this context, the number of actors in the key's history",
            stored.vector.actors() + added,
            limits::ACTORS,
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::vector::Dot;

    fn forged(dots: impl Iterator<Item = (u64, u64)>) -> Result<Object> {
        let address = Address::new("t", "b", "k")?;
        let dots: Vec<_> = dots.map(|(actor, counter)| Dot { actor, counter }).collect();
        let context = encoding::seal(&(dots, Stamp::MIN, Stamp::MIN), address.placement_hash());
        decode(&address, &context, Stamp::MAX).map(Option::unwrap_or_default)
    }

    #[test]
    fn no_context_leads_to_a_record_that_cannot_be_read() {
        let counters = (1..64).flat_map(|bits| [(1 << bits) - 1, 1 << bits]);
        let accepted = counters.filter_map(|counter| forged([(7, counter)].into_iter()).ok());
        let written = accepted.map(|mut object| {
            object.vector.mint(7);
            object.is_well_formed()
        });
        assert_eq!(written.collect::<Vec<_>>(), [true; 121]);
    }

    #[test]
    fn contexts_cannot_grow_a_history_for_ever() {
        let of = |actors: std::ops::Range<usize>| forged(actors.map(|id| (id as u64, 1))).unwrap();
        let full = of(0..limits::ACTORS);
        assert!(check_growth(&Object::default(), &full).is_ok());
        assert!(check_growth(&of(0..limits::ACTORS + 1), &full).is_ok());
        assert!(check_growth(&full, &of(limits::ACTORS..limits::ACTORS + 1)).is_err());
    }
}
