//! Results that are costly, so that pages which refresh themselves put little load on the stores.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const ENTRIES: usize = 512;
/// So the work on one entry takes at most a tenth of the time.
const KEPT_PER_WORK: u32 = 9;
const KEPT_AT_LEAST: Duration = Duration::from_secs(1);

pub struct Memo<K, V>(Mutex<BTreeMap<K, (Instant, V)>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, V: Clone> Memo<K, V> {
    pub async fn get(&self, key: K, work: impl Future<Output = V>) -> V {
        let began = Instant::now();
        if let Some((_, value)) = self.0.lock().get(&key).filter(|(until, _)| began < *until) {
            return value.clone();
        }
        let value = work.await;
        let (now, mut entries) = (Instant::now(), self.0.lock());
        entries.retain(|_, (until, _)| now < *until);
        if entries.len() < ENTRIES {
            let until = now + KEPT_AT_LEAST.max((now - began) * KEPT_PER_WORK);
            entries.insert(key, (until, value.clone()));
        }
        value
    }
}
