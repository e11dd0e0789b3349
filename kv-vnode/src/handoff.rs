//! Hinted handoff.
//!
//! 1. When a member that hints are held for is back, send them to it a page at a time.
//! 2. It fsyncs them, because removing a hint lets the closed time pass it.
//! 3. Remove each hint that is still what was sent.
//!
//! The key's other holders are offered the hint too, as the stores that noted the write for them may
//! have lost their disks. If the member no longer holds the key, they must all take it.
//!
//! Invariant: a hint is removed only when its primary holds all that it does; no stamp changes.

use std::time::Duration;

use bytes::Bytes;
use kv_cluster::{Fsync, Worker};
use kv_core::base::limits::Room;
use kv_core::layout::keys;
use kv_core::records::encoding::decode_object;
use kv_core::replication::replica::Replica;
use kv_core::{Address, Name, Object, Reason, Result};
use kv_replicas::BATCH_BYTES;
use kv_store::{Batch, Command, Seen};
use proto::internal::{Origin, WriteRequest};
use tokio::time::Instant;

use crate::handle::Handle;
use crate::schema::HINTS;
use crate::slot::Slot;
use crate::state::State;
use crate::store::Store;
use crate::txn::Txn;

const PAGE_HINTS: usize = 512;
const INTERVAL: Duration = Duration::from_millis(500);

type Hints = Vec<(Address, Object)>;

pub struct Handoff(pub Handle);

impl Worker for Handoff {
    const NAME: &'static str = "handoff";

    async fn step(&mut self) -> Result<Duration> {
        let mut outcome = Ok(INTERVAL);
        for member in self.0.owner.ask(BeginPasses).await? {
            // One member's failure must not starve the others.
            outcome = self.pass(&member).await.and(outcome);
        }
        outcome
    }
}

impl Handoff {
    async fn pass(&self, member: &Name) -> Result<()> {
        let (mut next, mut refusal) = (Some(Vec::new()), Ok(()));
        while let (Some(from), of) = (next, member.clone()) {
            let (page, mut delivered);
            (page, next) = self.0.scan(move |store| store.hints_from(&of, &from)).await?;
            delivered = Vec::new();
            for (outcome, hint) in self.deliver(member, &page).await?.into_iter().zip(page) {
                match outcome {
                    Ok(()) => delivered.push(hint),
                    // Only a store that was kept after a restore, or evicted, has such a hint.
                    Err(error) if error.reason == Reason::StaleCopy => {
                        tracing::warn!(member = &**member, "giving up a hint from before a reap");
                        delivered.push(hint);
                    }
                    Err(error) => refusal = Err(error),
                }
            }
            let remove = |delivered| RemoveHints { member: member.clone(), delivered };
            self.0.in_slices(delivered, 1, remove).await?;
        }
        refusal?;
        self.0.owner.ask(EndPass(member.clone())).await
    }

    async fn deliver(&self, member: &Name, page: &[(Address, Object)]) -> Result<Vec<Result<()>>> {
        let (store, view) = (&self.0.store, self.0.store.serving_view()?);
        let shares = kv_replicas::by_holder(&view, page.iter().map(|(address, _)| address))?;
        let copy = |(address, hint): (Address, Object)| {
            kv_cluster::planted!("restamping-handoff", let hint = {
                let stamps = kv_core::records::object::Stamps::at(store.node.clock.unchecked());
                let renew = |sibling| kv_core::Sibling { stamps, ..sibling };
                Object { stamps, siblings: hint.siblings.into_iter().map(renew).collect(), ..hint }
            });
            (address, Replica::unproven(hint))
        };
        let copies: Vec<_> = page.iter().cloned().map(copy).collect();
        let template = WriteRequest {
            origin: Origin::Handoff.into(),
            sync: Fsync::Handoff.is_made(),
            view_version: view.rules_version(),
            ..WriteRequest::default()
        };
        let is_members =
            |at: &usize| shares.get(member).is_some_and(|own| own.binary_search(at).is_ok());
        let mut outcomes = vec![Ok(()); page.len()];
        for (name, places) in &shares {
            let records: Vec<_> = places.iter().map(|&at| &copies[at]).collect();
            let asked = Instant::now();
            let sent = store.send_heads_first(name, &records, &template).await;
            let sent = sent.inspect(|_| Fsync::Handoff.relied_on(name, asked));
            for (place, &at) in
                places.iter().enumerate().filter(|(_, at)| name == member || !is_members(at))
            {
                if let Err(error) = &sent.as_ref().map_err(Clone::clone)?[place] {
                    outcomes[at] = Err(error.clone());
                }
            }
        }
        Ok(outcomes)
    }
}

impl Store {
    fn hints_from(&self, member: &Name, from: &[u8]) -> Result<(Hints, Option<Vec<u8>>)> {
        let (range, mut hints) = (keys::starting_with(&keys::name_prefix(member)), Vec::new());
        let room = &mut Room::new(PAGE_HINTS, BATCH_BYTES);
        let next = self.db.page(&[HINTS], &range, from, room, |key, value| {
            hints.push((keys::parse_hint(key)?.1, decode_object(&Bytes::copy_from_slice(value))?));
            Ok(Seen::Taken(value.len()))
        })?;
        Ok((hints, next))
    }
}

/// Gives the members that there are hints for and whose hints can be handed over now.
struct BeginPasses;

impl Command<State> for BeginPasses {
    type Reply = Vec<Name>;

    fn apply(self, State { store, hints, .. }: &mut State, _: &mut Batch) -> Result<Vec<Name>> {
        Ok(hints.begin_passes(|member| store.can_deliver_for(member)))
    }
}

/// It needs no fsync: the closed time that it lets pass is published only after a later one.
struct RemoveHints {
    member: Name,
    delivered: Hints,
}

impl Command<State> for RemoveHints {
    type Reply = ();

    fn bytes(&self) -> usize {
        self.delivered.iter().map(|(_, hint)| hint.body_bytes()).sum()
    }

    fn apply(self, state: &mut State, batch: &mut Batch) -> Result<()> {
        let view = state.store.node.view();
        Txn::run(state, batch, &view, |txn| {
            for (address, sent) in self.delivered {
                let slot = Slot { address, hint_for: Some(self.member.clone()) };
                if let Some(held) = txn.load(&slot)?.filter(|held| held.object == sent) {
                    txn.remove(&slot, &held)?;
                    txn.store.node.metrics.handoffs.inc();
                }
            }
            Ok(())
        })
    }
}

struct EndPass(Name);

impl Command<State> for EndPass {
    type Reply = ();

    fn apply(self, state: &mut State, _: &mut Batch) -> Result<()> {
        state.hints.end_pass(&self.0);
        state.has_handed_over = true;
        Ok(())
    }
}
