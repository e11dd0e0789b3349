//! The causal context that clients carry from a read to a write.

use bytes::Bytes;

use crate::object::Stamps;
use crate::vector::VersionVector;
use crate::{Address, Object, Reason, Result, Stamp, encoding, ensure, limits};

pub fn encode(address: &Address, seen: &Object) -> Bytes {
    encoding::seal(&(&seen.vector, seen.stamps), address.placement_hash()).into()
}

/// The history that a context stands for, or `None` if there is no context. No correct clock is
/// past `latest`; a stamp beyond it would drag this node's clock along.
pub fn decode(address: &Address, context: &[u8], latest: Stamp) -> Result<Option<Object>> {
    if context.is_empty() {
        return Ok(None);
    }
    limits::at_most("the context's size in bytes", context.len(), limits::CONTEXT_BYTES)?;
    let (vector, stamps) =
        encoding::unseal::<(VersionVector, Stamps)>(context, address.placement_hash())
            .filter(|(vector, stamps)| {
                vector.is_well_formed() && stamps.last_modified <= stamps.written_at
            })
            .ok_or_else(|| {
                Reason::InvalidContext.because(
                    "the context is garbled or belongs to another key; \
                     pass it on exactly as a call on this key returned it",
                )
            })?;
    ensure!(
        stamps.written_at <= latest,
        InvalidContext,
        "the context is dated in the future; read the key again for a new one"
    );
    Ok(Some(Object { vector, stamps, ..Object::default() }))
}
