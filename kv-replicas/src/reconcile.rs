//! Brings the primaries of some keys into line. Read repair, exchanges and repair jobs all end here.
//!
//! 1. Read the heads. Keys whose replicas hold the same siblings are done.
//! 2. Read the rest again, whole. That confirms the difference: a write in flight has landed.
//! 3. Send each primary what it needs. A copy that a reap has overtaken is read again.
//!
//! Invariant: only primaries are read and written, and no stamp changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use kv_core::replication::repair::{self, Need};
use kv_core::replication::replica::Replica;
use kv_core::{Address, Error, Name, Reason, Result, View};
use proto::internal::{Origin, Read, Write, WriteRequest};

use crate::batches::by_node;
use crate::replicas::Replicas;

/// Whole objects are held in memory for this many bytes of values at a time.
const CHUNK_BYTES: u64 = 8 << 20;
const ATTEMPTS: u32 = 5;

#[derive(Debug, Default)]
pub struct Reconciled {
    /// The keys whose replicas agreed all along.
    pub agreed: Vec<Address>,
    /// The keys of which some replica was changed.
    pub changed: BTreeSet<Address>,
    /// The nodes that had no room for what they lack. The others were mended all the same.
    pub full: BTreeMap<Name, Error>,
}

type Copies = Vec<(Name, Replica)>;

fn agree(copies: &Copies) -> bool {
    repair::agree(copies.iter().map(|(_, copy)| &copy.object))
}

/// Groups keys, given their heads, so that a group's whole objects fit in memory and in a message.
pub(crate) fn in_chunks<'a>(
    keys: impl IntoIterator<Item = (&'a Address, Copies)>,
) -> Vec<Vec<Address>> {
    let (mut chunks, mut chunk, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (address, heads) in keys {
        let siblings = heads.iter().flat_map(|(_, head)| &head.object.siblings);
        bytes += siblings.map(|sibling| u64::from(sibling.value_bytes)).sum::<u64>();
        chunk.push(address.clone());
        if bytes >= CHUNK_BYTES {
            chunks.push(std::mem::take(&mut chunk));
            bytes = 0;
        }
    }
    chunks.extend((!chunk.is_empty()).then_some(chunk));
    chunks
}

/// The pause before a refused copy is read again. Its source's clock has to pass the fence, which
/// takes at most the clocks' offset.
pub async fn outlast_fence(refusals: u32) {
    if refusals > 0 {
        tokio::time::sleep(Duration::from_millis(20) * refusals * refusals).await;
    }
}

impl Replicas<'_> {
    /// Primaries that are down or unfilled are left out; a failure of any other is an error.
    pub async fn reconcile(self, addresses: &[Address]) -> Result<Reconciled> {
        let (view, _) = self.node.serving()?;
        let heads = self.copies(&view, addresses, true).await?;
        let (agreed, differing): (Vec<_>, Vec<_>) =
            addresses.iter().zip(heads).partition(|(_, heads)| agree(heads));
        let agreed = agreed.into_iter().map(|(address, _)| address.clone()).collect();
        let mut outcome = Reconciled { agreed, ..Reconciled::default() };
        for chunk in in_chunks(differing) {
            self.settle(chunk, &mut outcome).await?;
        }
        Ok(outcome)
    }

    /// What each readable primary holds of each address.
    pub async fn copies(
        self,
        view: &View,
        addresses: &[Address],
        head: bool,
    ) -> Result<Vec<Copies>> {
        let mut shares = by_node(addresses.iter(), |address| view.primaries(address))?;
        shares.retain(|name, _| self.node.is_readable(name, view));
        let read = async |(name, indexes): (&Name, &Vec<usize>)| {
            let read = |&at: &usize| Read {
                address: addresses[at].joined().to_owned(),
                head,
                ..Read::default()
            };
            self.read_all(name, &indexes.iter().map(read).collect::<Vec<_>>(), false).await
        };
        let answers = join_all(shares.iter().map(read).collect::<Vec<_>>()).await;
        let mut copies = vec![Copies::new(); addresses.len()];
        for ((name, indexes), outcomes) in shares.iter().zip(answers) {
            for (&at, outcome) in indexes.iter().zip(outcomes?) {
                copies[at]
                    .push((name.clone(), outcome.into_result()?.to_replica()?.unwrap_or_default()));
            }
        }
        Ok(copies)
    }

    async fn settle(self, mut addresses: Vec<Address>, outcome: &mut Reconciled) -> Result<()> {
        for attempt in 0..=ATTEMPTS {
            if addresses.is_empty() {
                return Ok(());
            }
            outlast_fence(attempt).await;
            addresses = self.settle_once(&addresses, outcome).await?;
        }
        kv_core::ensure!(addresses.is_empty(), StaleCopy, "reaps kept overtaking a repair");
        Ok(())
    }

    /// Returns the addresses that must be read again.
    async fn settle_once(
        self,
        addresses: &[Address],
        outcome: &mut Reconciled,
    ) -> Result<Vec<Address>> {
        let view = self.node.view();
        let mut sends = BTreeMap::<Name, (Vec<&Address>, Vec<Write>)>::new();
        for (address, copies) in addresses.iter().zip(self.copies(&view, addresses, false).await?) {
            if agree(&copies) {
                continue;
            }
            let rules = view.catalog.rules_at(address)?;
            let target =
                repair::target(copies.iter().map(|(_, copy)| copy), rules, view.times.agreed);
            for (name, held) in copies {
                let copy = match repair::need(&held.object, &target.object) {
                    Need::Nothing => continue,
                    Need::Erasure => Replica::unproven(target.object.clone().into_head()),
                    Need::Repair => target.clone(),
                };
                let (sent, writes) = sends.entry(name).or_default();
                sent.push(address);
                writes.push(Write::merge(address, &copy));
            }
        }
        let mut again = BTreeSet::new();
        for (name, (sent, writes)) in sends {
            let (origin, view_version) = (Origin::Repair.into(), view.rules_version());
            let request = WriteRequest { writes, origin, view_version, ..WriteRequest::default() };
            let response = self.write_all(&name, request).await?;
            for (address, result) in sent.into_iter().zip(response.outcomes) {
                match result.into_result() {
                    Ok(done) => outcome.changed.extend(done.is_changed().then(|| address.clone())),
                    Err(error) if error.reason.wants_a_fresh_copy() => {
                        again.extend([address.clone()])
                    }
                    Err(error) if error.reason == Reason::DiskFull => {
                        outcome.full.insert(name.clone(), error);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(again.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {

    use kv_core::{Object, Sibling};

    use super::*;

    #[test]
    fn large_values_make_small_chunks() {
        let address = Address::new("t", "b", "k").unwrap();
        let of_size = |value_bytes| {
            let siblings = vec![Sibling { value_bytes, ..Sibling::default() }];
            let head = Replica::unproven(Object { siblings, ..Object::default() });
            (&address, vec![(Name::from("n1"), head)])
        };
        let chunks = in_chunks([1, 1, 16 << 20, 16 << 20, 1].map(of_size));
        assert_eq!(Vec::from_iter(chunks.iter().map(Vec::len)), [3, 1, 1]);
    }
}
