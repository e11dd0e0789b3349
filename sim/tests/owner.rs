//! A store's owner, on a disk that can stall, fail and lose power.
#![expect(clippy::unwrap_used, reason = "these are tests")]

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ebb_sim::{Drive, Health};
use kv_core::{Reason, Result};
use kv_store::{Batch, Command, Db, Disk, Duty, LogDamage, META, Owner, Queue, State};
use tokio::time::timeout;

/// Simulated, so it passes as soon as nothing can go on.
const LONG: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Commits(usize);

impl State for Commits {
    fn committed(&mut self) {
        self.0 += 1;
    }
}

/// Stores a name, and says which commit it was part of.
#[derive(Clone, Copy, Default)]
struct Set {
    name: &'static str,
    must_sync: bool,
    bytes: usize,
}

const DURABLE: Set = Set { name: "durable", must_sync: true, bytes: 0 };

impl Command<Commits> for Set {
    type Reply = usize;

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn must_sync(&self) -> bool {
        self.must_sync
    }

    fn apply(self, commits: &mut Commits, batch: &mut Batch) -> Result<usize> {
        batch.set_meta(self.name, &true);
        Ok(commits.0)
    }
}

fn start() -> (Drive, Arc<Db>, Arc<Owner<Commits>>) {
    let drive = Drive::new(1);
    let disk: Arc<dyn Disk> = Arc::new(drive.clone());
    let db = Arc::new(Db::open(&disk, Path::new("/s"), &[], LogDamage::LosesTheRest).unwrap());
    let owner = Owner::start(&db, Commits::default()).unwrap();
    (drive, db, owner)
}

#[tokio::test(start_paused = true)]
async fn clients_go_first_and_share_one_commit() {
    let (_, _, owner) = start();
    let queues = [[Queue::Background; 3], [Queue::Clients; 3]].concat();
    let replies = queues.into_iter().map(|queue| owner.submit(queue, DURABLE));
    assert_eq!(futures::future::try_join_all(replies).await.unwrap(), [1, 2, 3, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn the_background_has_every_fourth_step_however_many_clients_wait() {
    let (_, _, owner) = start();
    let background = [(); 2].map(|()| owner.ask(DURABLE));
    let fills_a_step = Set { bytes: 8 << 20, ..Set::default() };
    let _clients = [(); 20].map(|()| owner.submit(Queue::Clients, fills_a_step));
    assert_eq!(futures::future::try_join_all(background).await.unwrap(), [3, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_fsync_holds_up_only_what_must_be_durable() {
    let (drive, db, owner) = start();
    drive.set_health(Health { stalled: &[Duty::Sync], ..Health::default() });
    let mut durable = Box::pin(owner.submit(Queue::Clients, DURABLE));
    assert!(timeout(LONG, &mut durable).await.is_err());
    assert_eq!(owner.submit(Queue::Clients, Set::default()).await, Ok(1));
    assert_eq!(owner.read(|db| db.meta(DURABLE.name)).await, Ok(Some(true)));
    assert_eq!(owner.probe()(), Some([None, Some(0), None]));

    drive.set_health(Health::default());
    durable.await.unwrap();
    drive.cut_power();
    assert!(db.get(META, DURABLE.name.as_bytes()).unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_and_leaves_the_other_its_room() {
    let (_, _, owner) = start();
    let large = Set { bytes: 200 << 20, ..Set::default() };
    let [first, second, third] = [(); 3].map(|()| owner.ask(large));
    let of_client = owner.submit(Queue::Clients, large);
    assert_eq!(third.await.unwrap_err().reason, Reason::Overloaded);
    assert_eq!((first.await, second.await, of_client.await), (Ok(1), Ok(2), Ok(0)));
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_write_nothing_more_is_taken() {
    let (drive, db, owner) = start();
    drive.set_health(Health { write_failures: 1.0, ..Health::default() });
    assert!(owner.ask(DURABLE).await.unwrap_err().reason.is_ambiguous());
    drive.set_health(Health::default());
    assert!(owner.ask(Set { name: "later", ..DURABLE }).await.unwrap_err().reason.is_declined());
    assert_eq!((db.meta::<bool>("later"), db.fault().is_some()), (Ok(None), true));
}
