//! What must hold in clusters that have healed, and so have no cause for repair.

use std::collections::BTreeSet;
use std::time::Duration;

use proto::v1::{self, ChangeMethod};
use tokio::time::sleep;

use super::healing::{check_replicas, in_the_end, require};
use super::history::Place;
use super::machines::{AAE, DiskState, NAMES};
use super::nemesis::World;
use crate::{Client, key};

const BUCKET: &str = "calm";
const KEYS: usize = 16;
/// The first is erased; the others expire, one by each kind of TTL if the workload left them so.
const TYPES: [&str; 3] = ["plain", "swept", "sessions"];
const POLL: Duration = Duration::from_millis(500);
/// A store is overdue after three seconds, and the others then hear of it at once.
const GONE_ROUND_WITHIN: Duration = Duration::from_secs(5);
const IDLE_TRIES: usize = 5;

pub async fn check(world: &mut World) -> Result<(), String> {
    cleaning_needs_no_repair(world).await?;
    idle_sweeps_read_nothing(world).await?;
    if world.machines.is_simulated() {
        a_stalled_disk_is_gone_round(world).await?;
    }
    Ok(())
}

async fn put_all(client: &Client, bucket_type: &str, pw: &str) -> Result<(), String> {
    for number in 0..KEYS {
        let put = client.bucket(bucket_type, BUCKET).put_request(&key(number), "calm");
        let stored =
            client.key_value().put(v1::PutRequest { pw: Some(pw.to_owned()), ..put }).await;
        stored.map_err(|status| format!("in a calm, a Put failed: {}", status.message()))?;
    }
    Ok(())
}

async fn await_rise(world: &mut World, metric: &'static str, by: u64) -> Result<(), String> {
    let before = world.machines.count(metric).await;
    for _ in 0..crate::PATIENCE.div_duration_f64(POLL) as u32 {
        world.attend(sleep(POLL)).await?;
        if world.machines.count(metric).await >= before + by {
            return Ok(());
        }
    }
    Err(format!("in a calm, {metric} stands still"))
}

async fn cleaning_needs_no_repair(world: &mut World) -> Result<(), String> {
    // Enough for each pair of stores to have begun and ended one.
    let exchanges = (AAE * AAE) as u64;
    await_rise(world, "ebb_exchanges_total", exchanges).await?;
    let (client, before) = (&world.client(), world.machines.count("ebb_repairs_total").await);
    for bucket_type in TYPES {
        world.attend(put_all(client, bucket_type, "all")).await??;
    }
    let filter = Some(client.bucket(TYPES[0], BUCKET).filter());
    let erase = v1::EraseKeysRequest {
        filter,
        change_method: ChangeMethod::Job.into(),
        ..Default::default()
    };
    let started = world.attend(client.folds().erase_keys(erase)).await?;
    let job_id = started.map_err(|status| format!("in a calm, {status}"))?.into_inner().job_id;
    world.attend(client.await_done(&job_id)).await?;
    world.machines.kill(AAE);
    world.machines.wipe(AAE, "aae");
    let place = |bucket_type, number| Place { bucket_type, bucket: BUCKET, key: key(number) };
    let places = &BTreeSet::from_iter(
        TYPES.into_iter().flat_map(|of| (0..KEYS).map(move |at| place(of, at))),
    );
    in_the_end(world, || check_replicas(client, places)).await?;
    world.calm().await?;
    await_rise(world, "ebb_exchanges_total", exchanges).await?;
    match world.machines.count("ebb_repairs_total").await - before {
        0 => Ok(()),
        repairs => {
            Err(format!("calm: P4: expiry, an erase, reaps and a rebuild led to {repairs} repairs"))
        }
    }
}

/// The first tries may meet the last things that were due.
async fn idle_sweeps_read_nothing(world: &mut World) -> Result<(), String> {
    // Whichever TTL the workload left, something is swept, and it holds keys that are not due.
    let props = v1::Props { sweeper_object_ttl: crate::seconds(15), ..Default::default() };
    let client = world.client();
    world.attend(client.create("idle", props)).await?;
    for _ in 0..IDLE_TRIES {
        world.attend(put_all(&client, "idle", "all")).await??;
        let before = world.machines.count("ebb_sweep_examined_total").await;
        await_rise(world, "ebb_sweeps_total", 4).await?;
        if world.machines.count("ebb_sweep_examined_total").await == before {
            return Ok(());
        }
    }
    Err("calm: P5: sweeps go on reading keys although none is due".to_owned())
}

async fn a_stalled_disk_is_gone_round(world: &mut World) -> Result<(), String> {
    let stalled = world.members().next().unwrap();
    world.machines.set_disk(stalled, DiskState::Stalled);
    world.attend(sleep(GONE_ROUND_WITHIN)).await?;
    for gateway in Vec::from_iter(world.members()) {
        let client = world.machines.client(gateway);
        let puts = tokio::time::timeout(GONE_ROUND_WITHIN, put_all(&client, TYPES[0], "quorum"));
        world.attend(puts).await?.map_err(|_| "Puts wait for a stalled disk")??;
    }
    let client = &world.client();
    in_the_end(world, || async move {
        let is_named = client.is_blocked_by(NAMES[stalled], "waiting for its disk").await;
        require(is_named, || "the status does not name a stalled disk".to_owned())
    })
    .await?;
    world.machines.set_disk(stalled, DiskState::Sound);
    world.calm().await
}
