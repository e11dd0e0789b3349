//! What ends each seed. Every disk is lost, and a smaller cluster is restored from the latest backup.
//! Then that loses two disks of three, and is recovered from the last.

use std::sync::Arc;
use std::time::Duration;

use ebb_tests::PATIENCE;
use ebb_tests::faults::Archive;
use ebb_tests::faults::machines::{Machines, NAMES};
use kv_control::Survivor;
use kv_core::Name;
use kv_core::cluster::place::WhichLedger;
use kv_repository::Backup;
use kv_server::Restore;
use kv_store::Disk;
use proto::v1;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{Instant, sleep};

use crate::machines::{DATA, Park, store_path};
use crate::trace::now;

const NODES: usize = 3;
const POLL: Duration = Duration::from_millis(200);

pub async fn strike(mut park: Park, archive: &Archive, mut luck: StdRng) -> Result<(), String> {
    (0..NAMES.len()).for_each(|machine| park.kill(machine));
    sleep(POLL).await;
    park.note(format_args!("every disk is lost, and {} is restored", archive.place));
    restore(&mut park, archive)
        .await
        .map_err(|error| format!("P13: a whole restore failed: {error:#}"))?;
    check(&mut park, archive).await.map_err(|it| format!("after a whole restore: {it}"))?;

    let survivor = luck.random_range(0..NODES);
    park.note(format_args!("every disk is lost but that of {}", NAMES[survivor]));
    (0..NODES).for_each(|machine| park.cut_power(machine));
    sleep(POLL).await;
    (0..NODES).filter(|&machine| machine != survivor).for_each(|machine| park.wipe(machine, ""));
    let disk: Arc<dyn Disk> = Arc::new(park.at(survivor).drive.clone());
    let recovered = Survivor::open(&disk, &store_path("control"))
        .and_then(|it| it.recover(&NAMES[survivor].into(), luck.random(), now()));
    recovered.map_err(|error| format!("a recovery failed: {error}"))?;
    check(&mut park, archive).await.map_err(|it| format!("after a recovery: {it}"))
}

async fn restore(park: &mut Park, archive: &Archive) -> anyhow::Result<()> {
    let (vault, mut members) = (park.vault.sound(), Vec::new());
    for (machine, name) in NAMES.into_iter().enumerate().take(NODES) {
        park.wipe(machine, "");
        park.at(machine).found_with(0..NODES);
        let disk: Arc<dyn Disk> = Arc::new(park.at(machine).drive.clone());
        members.push((Name::from(name), disk, DATA.into()));
    }
    let nodes = members.iter().map(|(name, ..)| (name.clone(), String::new())).collect();
    let backup = Backup::open(&vault, &archive.place.parse()?).await?;
    backup.verify().await?.chain?;
    let restore = Restore::prepare(&vault, backup, &WhichLedger::Own, &nodes).await?;
    let seeds = std::cell::Cell::new(0);
    restore.make(&members, || park.surroundings(0, seeds.replace(seeds.get() + 1))).await.map(drop)
}

/// From the first read that is answered until all is well, every read must be right.
async fn check(park: &mut Park, archive: &Archive) -> Result<(), String> {
    (0..NODES).for_each(|machine| park.start(machine));
    let (client, began) = (park.client(0), Instant::now());
    loop {
        let status = client
            .cluster()
            .get_status(v1::GetStatusRequest {})
            .await
            .map(tonic::Response::into_inner);
        let is_well = |it: &v1::GetStatusResponse| {
            it.blockers.is_empty()
                && it.members.iter().filter(|it| it.ready && it.voter).count() == NODES
        };
        let read = archive.check(&client).await;
        match read {
            Ok(Err(violation)) => return Err(violation),
            Ok(Ok(())) if status.as_ref().is_ok_and(is_well) => return Ok(()),
            _ if began.elapsed() > PATIENCE => {
                return Err(format!("it does not heal: {read:?}, {status:?}"));
            }
            _ => sleep(POLL).await,
        }
    }
}
