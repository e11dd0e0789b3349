//! The scans that this sweeper carries out for jobs, wherever those are held. A store's scan goes
//! to the sweeper beside it, so a job's holder sees no key, and a job gains from every node.
//!
//! 1. The holder asks for the next step. The sweeper acts on the page that it has in hand, and
//!    reads the one after it meanwhile.
//! 2. It answers with what became of the one, and with how many keys the other has.
//! 3. The holder saves the cursor, waits for its rate limit, and asks again.
//!
//! Invariant: nothing is acted on but a page that the holder has named. A sweeper that has lost
//! that page reads it again from the holder's cursor.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::future::{OptionFuture, join};
use kv_cluster::Node;
use kv_core::base::pace::page_entries;
use kv_core::cluster::job::JobId;
use kv_core::layout::ring::Partition;
use kv_core::records::encoding;
use kv_core::scans::fold::{Fold, Output, Page, Position};
use kv_core::{Name, Reason, Result, View};
use kv_replicas::HasReplicas;
use parking_lot::Mutex;
use proto::Wire;
use proto::internal::{WorkRequest, WorkResponse, work_response};
use tokio::sync::Semaphore;

use crate::turn::Turn;

/// The pages that it works on at once, for all jobs together.
const PAGES_AT_ONCE: usize = 6;
/// A Touch moves a key on in the order of time, so a scan can meet it again before its erasure
/// shows. A scan remembers this many versions, to count each once.
const MET_MAX: usize = 16_384;

struct InHand {
    id: u64,
    page: Page,
    met: HashSet<u64>,
}

pub struct Scans {
    node: Arc<Node>,
    turns: Semaphore,
    /// By job and store.
    in_hand: Mutex<BTreeMap<(JobId, Name), InHand>>,
}

impl Scans {
    pub fn new(node: &Arc<Node>) -> Arc<Self> {
        let turns = Semaphore::new(PAGES_AT_ONCE);
        Arc::new(Self { node: node.clone(), turns, in_hand: Mutex::default() })
    }

    /// Drops the pages of the jobs that have ended or are paused.
    pub fn tidy(&self, view: &View) {
        let goes_on = |job| view.jobs.get(&job).is_some_and(|job| job.state.needs_sweeper());
        self.in_hand.lock().retain(|(job, _), _| *job > view.version || goes_on(*job));
    }

    pub async fn step(&self, request: WorkRequest) -> Result<WorkResponse> {
        let (scan, store) = (request.scan.unwrap_or_default(), Name::from(request.store));
        let job = self.node.view_from(scan.view_version).await?.jobs.get(&request.job).cloned();
        let job = job.ok_or_else(|| Reason::Conflict.because("the job has ended"))?;
        let (from, partitions) =
            (Option::from_wire(scan.position)?, Vec::from_wire(scan.partitions)?);
        let (mut fold, key) = (Fold::from_wire(scan.fold)?, (job.id, store.clone()));
        if let Output::Heads(keys) = &mut fold.output {
            *keys = page_entries(*keys, self.node.background.is_busy());
        }
        let _turn = self
            .turns
            .acquire()
            .await
            .map_err(|_| Reason::NotReady.because("the sweeper is stopping"))?;
        let in_hand = self.in_hand.lock().remove(&key).filter(|it| Some(it.id) == request.page);
        let turn = Turn::new(&self.node, job, request.is_first);
        let read = |from: Option<Position>| self.read(&store, &fold, &partitions, from);

        let (mut moved_to, mut met) = (None, HashSet::new());
        let ahead = match in_hand {
            None => Some(read(from).await),
            Some(InHand { page, met: so_far, .. }) => {
                let ahead = OptionFuture::from(page.next.clone().map(Some).map(read));
                let (ahead, worked) = join(ahead, turn.work_on(&fold.select, &page)).await;
                worked?;
                (moved_to, met) = (Some(page.next), so_far);
                ahead
            }
        };
        let mut next = None;
        match ahead {
            None => {}
            Some(Err(error)) => turn.missed(&store, error),
            // Most scans find nothing, and need no second call.
            Some(Ok(page)) if page.heads.is_empty() && page.next.is_none() => {
                turn.work_on(&fold.select, &page).await?;
                moved_to = Some(None);
            }
            Some(Ok(mut page)) => {
                leave_out_the_met(&mut page, &mut met);
                let id = self.node.random.number();
                next = Some(work_response::Page { id, keys: page.heads.len() as u64 });
                self.in_hand.lock().insert(key, InHand { id, page, met });
            }
        }
        Ok(WorkResponse { moved_to: moved_to.as_ref().map(Wire::to_wire), next, ..turn.report() })
    }

    async fn read(
        &self,
        store: &Name,
        fold: &Fold,
        partitions: &[Partition],
        from: Option<Position>,
    ) -> Result<Page> {
        self.node.replicas().fold_page(store, fold, partitions, from.as_ref()).await
    }
}

fn leave_out_the_met(page: &mut Page, met: &mut HashSet<u64>) {
    if met.len() > MET_MAX {
        met.clear();
    }
    page.heads
        .retain(|(address, head)| met.insert(encoding::subject(&(address.joined(), &head.vector))));
}
