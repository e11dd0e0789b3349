//! Has the compactions of a store take turns when its disk is short of room.
//!
//! A compaction keeps every table that its family had when it began. While a long one runs, those
//! beside it therefore give nothing back, however many of them finish.
//!
//! Invariant: turns are given in order, so one that waits keeps only the inputs of those before it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kv_core::policy::space::compactions_take_turns;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

pub struct Turns {
    path: PathBuf,
    file_bytes: u64,
    running: Arc<RwLock<()>>,
}

pub enum Turn {
    Shared { _held: OwnedRwLockReadGuard<()> },
    Alone { _held: OwnedRwLockWriteGuard<()> },
}

impl Turns {
    pub fn new(path: &Path, file_bytes: u64) -> Self {
        Self { path: path.to_owned(), file_bytes, running: Arc::default() }
    }

    pub async fn take(&self) -> Turn {
        // The store's heartbeat reports a disk that cannot be measured.
        let free = fs4::available_space(&self.path).unwrap_or(0);
        if compactions_take_turns(free, self.file_bytes) {
            Turn::Alone { _held: self.running.clone().write_owned().await }
        } else {
            Turn::Shared { _held: self.running.clone().read_owned().await }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn compactions_run_side_by_side_with_room_and_in_order_without() {
        let dir = tempfile::TempDir::new().unwrap();
        let roomy = Turns::new(dir.path(), 1);
        let (first, second) = (roomy.take().now_or_never(), roomy.take().now_or_never());
        assert!(first.is_some() && second.is_some());

        let tight = Turns { file_bytes: 1 << 50, ..roomy };
        let (mut third, mut fourth) = (Box::pin(tight.take()), Box::pin(tight.take()));
        drop(first);
        assert!((&mut third).now_or_never().is_none() && (&mut fourth).now_or_never().is_none());
        drop(second);
        assert!((&mut fourth).now_or_never().is_none());
        let third = third.now_or_never();
        assert!(third.is_some() && (&mut fourth).now_or_never().is_none());
        drop(third);
        assert!(fourth.now_or_never().is_some());
    }
}
