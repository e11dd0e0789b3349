//! Settings that come from files and follow them: certificates and tokens.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kv_core::{Reason, Result};
use parking_lot::RwLock;

use crate::{Node, Worker};

/// Kubernetes replaces a secret's files without a signal, so they are simply read again.
const INTERVAL: Duration = Duration::from_secs(2);

type Contents = Vec<Vec<u8>>;

pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    /// Its errors must not quote the files.
    parse: fn(&[Vec<u8>]) -> Result<T, String>,
    current: RwLock<(Contents, Arc<T>)>,
}

fn read(paths: &[PathBuf]) -> Result<Contents> {
    let read = |path: &PathBuf| {
        std::fs::read(path).map_err(|error| {
            Reason::InvalidArgument.because(format!("cannot read {}: {error}", path.display()))
        })
    };
    paths.iter().map(read).collect()
}

fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" and ")
}

fn unusable(paths: &[PathBuf], problem: &str) -> kv_core::Error {
    Reason::InvalidArgument.because(format!("cannot use {}: {problem}", names(paths)))
}

impl<T: Send + Sync + 'static> Reloading<T> {
    pub fn load(
        paths: Vec<PathBuf>,
        parse: fn(&[Vec<u8>]) -> Result<T, String>,
    ) -> Result<Arc<Self>> {
        let contents = read(&paths)?;
        let value = parse(&contents).map_err(|problem| unusable(&paths, &problem))?;
        Ok(Arc::new(Self { paths, parse, current: RwLock::new((contents, Arc::new(value))) }))
    }

    pub fn get(&self) -> Arc<T> {
        self.current.read().1.clone()
    }

    /// Follows the files while the node runs. If they turn bad, the last good ones stay in use.
    pub fn follow(self: &Arc<Self>, node: &Arc<Node>) {
        node.spawn_worker(Follower(self.clone(), node.clone()));
    }

    fn reload(&self) -> Result<()> {
        let contents = read(&self.paths)?;
        if contents != self.current.read().0 {
            let value =
                (self.parse)(&contents).map_err(|problem| unusable(&self.paths, &problem))?;
            *self.current.write() = (contents, Arc::new(value));
            tracing::info!("reloaded {}", names(&self.paths));
        }
        Ok(())
    }
}

struct Follower<T>(Arc<Reloading<T>>, Arc<Node>);

impl<T: Send + Sync + 'static> Worker for Follower<T> {
    const NAME: &'static str = "reload";

    async fn step(&mut self) -> Result<Duration> {
        let (files, topic) = (self.0.clone(), names(&self.0.paths));
        let reloaded = tokio::task::spawn_blocking(move || files.reload()).await;
        match reloaded.map_err(|error| Reason::Internal.because(error.to_string()))? {
            Ok(()) => self.1.clear_trouble(&topic),
            Err(error) => {
                let remedy = "correct it; the last good version is in use meanwhile";
                self.1.report_trouble(&topic, format!("it {error}"), remedy);
            }
        }
        Ok(INTERVAL)
    }
}
