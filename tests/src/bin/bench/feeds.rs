//! What a feed costs, and how soon its events come.

use std::time::{Duration, Instant};

use ebb_tests::{Reader, at, now, seconds};
use kv_cli::load::Load;
use proto::v1::Props;

use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::rig::{CALLERS, KIB, Rig};

const TTL: i64 = 6;
const CHURNED: u64 = 200_000;

/// Reads and acknowledges events, and gives the longest that one came after its time.
async fn follow(mut reader: Reader, mut left: u64) -> Duration {
    let mut latest = Duration::ZERO;
    while left > 0 {
        let events = reader.take(1).await;
        reader.try_ack().await.unwrap();
        latest = events.iter().map(|event| now().since(at(event.time))).fold(latest, Duration::max);
        left = left.checked_sub(events.len() as u64).expect("a healthy cluster repeats no event");
    }
    latest
}

async fn expiring() -> Rig {
    Rig::start(Props { backend_object_ttl: seconds(TTL), ..Props::default() }).await
}

pub async fn beside_churn_and_an_erase(figures: &mut Figures, keys: u64) {
    let at_peak = Load::closed(CALLERS, CHURNED);
    figures.add_calls("churn with no feed", expiring().await.puts(at_peak, 0, KIB).await);
    let steady = Load { rate: Some(3000.0), ..Load::closed(CALLERS, CHURNED / 3) };
    for (name, load, calls) in
        [("churn with a feed", at_peak, CHURNED), ("steady churn", steady, CHURNED / 3)]
    {
        let rig = expiring().await;
        let reader = rig.bucket().feed("f").await;
        let (measured, latest) = tokio::join!(rig.puts(load, 0, KIB), follow(reader, calls));
        figures.add_calls(name, measured);
        figures.add_judged(
            &format!("latest event of {name}, s"),
            latest.as_secs_f64(),
            AtMost(5.0),
        );
    }
    figures.judge("churn with a feed/s", Some("churn with no feed/s"), AtLeast(0.75));

    let rig = Rig::start(Props::default()).await;
    rig.load(0..keys, KIB).await;
    rig.quiet().await;
    let began = Instant::now();
    let reader = rig.bucket().feed("f").await;
    figures.add("keys/s that a new feed goes through", keys as f64 / began.elapsed().as_secs_f64());
    rig.quiet().await;
    let (began, job) = (Instant::now(), rig.bucket().erase(|_, _| {}).await);
    let erase = async { rig.finish(job).await as f64 / began.elapsed().as_secs_f64() };
    let (rate, latest) = tokio::join!(erase, follow(reader, keys));
    figures.add("keys erased/s", rate);
    figures.add("events read/s", keys as f64 / began.elapsed().as_secs_f64());
    figures.add("latest event of the erase, s", latest.as_secs_f64());
}
