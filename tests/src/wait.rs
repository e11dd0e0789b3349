//! Tests wait for conditions, never for a length of time.

use std::sync::OnceLock;
use std::time::Duration;

use kv_core::Stamp;

/// Far longer than anything takes, even on a machine that is busy with other tests.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `$actual == $expected`, and fails with the last value if that never happens.
#[macro_export]
macro_rules! eventually_eq {
    ($actual:expr, $expected:expr) => {{
        let began = tokio::time::Instant::now();
        loop {
            let actual = $actual;
            if actual == $expected {
                break;
            }
            let what = stringify!($actual);
            assert!(
                began.elapsed() < $crate::PATIENCE,
                "{what} is still {actual:?}, not {:?}",
                $expected
            );
            tokio::time::sleep((began.elapsed() / 10).clamp(
                std::time::Duration::from_millis(20),
                std::time::Duration::from_millis(500),
            ))
            .await;
        }
    }};
}

#[macro_export]
macro_rules! eventually {
    ($condition:expr) => {
        $crate::eventually_eq!($condition, true)
    };
}

/// Set by the simulator, whose clients live on its time.
pub static CLOCK: OnceLock<fn() -> Stamp> = OnceLock::new();

pub fn now() -> Stamp {
    CLOCK.get_or_init(|| kv_cluster::system_time)()
}

/// Returns when the clock has passed a deadline that the cluster gave.
pub async fn until(deadline: Stamp) {
    while now() <= deadline {
        tokio::time::sleep(deadline.since(now()) + Duration::from_millis(1)).await;
    }
}
