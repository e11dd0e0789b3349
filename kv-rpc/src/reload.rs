//! Settings that come from files and follow them: certificates and tokens.

use std::path::PathBuf;
use std::sync::Arc;

use kv_core::{Reason, Result};
use parking_lot::RwLock;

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

    pub fn names(&self) -> String {
        names(&self.paths)
    }

    /// Reads the files again. If they have turned bad, the last good ones stay in use.
    pub fn reload(&self) -> Result<()> {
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
