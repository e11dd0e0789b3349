//! A store's part of a backup. Nodes may share the directory, or each have one of that path.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kv_core::base::limits::PAGE_SIZE;
use kv_core::cluster::audit::{Query, Span};
use kv_core::cluster::backup::{CLAIM, Files, MANIFEST, Manifest, Request, TRAIL};
use kv_core::layout::keys;
use kv_core::records::encoding::decode_head;
use kv_core::replication::reap::Marks;
use kv_core::{Error, Reason, Result, ensure};
use kv_store::files::Draft;
use kv_store::{Flow, files};

use crate::handle::Handle;
use crate::schema::{EXPIRING, HINTS, INDEX, LEDGERS, LOG, MAIN, OBJECTS, TOMBSTONES};
use crate::store::Store;

/// A store saves its clock every second, so its checkpoint is hardly older than the backup.
const MARK_AGE_MAX: Duration = Duration::from_secs(60);

/// Reads the whole of a checkpoint that no manifest lists the files of, and gives its store's id.
pub fn check_format_1(path: &Path, name: &str, manifest: &Manifest) -> Result<u64> {
    let others = [INDEX, TOMBSTONES, HINTS, LOG, LEDGERS];
    let db = kv_store::inspect(path, &[&[MAIN, EXPIRING], &others[..]].concat(), true)?;
    let lost = || Reason::Corrupt.because("it has lost its own settings");
    let (id, marks): (u64, Marks) = db.meta("id")?.zip(db.meta("marks")?).ok_or_else(lost)?;
    ensure!(
        manifest.began.since(marks.durable) <= MARK_AGE_MAX,
        Corrupt,
        "it is of an earlier backup"
    );

    db.scan(OBJECTS, &keys::everything(), |key, value| {
        let (address, ring) = (keys::parse_object(key)?, &manifest.ring);
        let (partition, head) = (ring.partition(&address), decode_head(value)?);
        let is_own = manifest.catalog.rules_at(&address).is_ok_and(|rules| {
            head.is_tombstone() || ring.is_primary(name, partition, rules.props.n_val)
        });
        ensure!(
            is_own && keys::object(&address, partition) == key,
            Corrupt,
            "it is of another node or cluster"
        );
        Ok(Flow::Continue)
    })?;
    for family in others {
        db.scan(&[family], &keys::everything(), |_, _| Ok(Flow::Continue))?;
    }
    Ok(id)
}

/// Whether the directory is, or has now become, this backup's.
fn claim(directory: &Path, id: &str) -> std::io::Result<bool> {
    files::create_dir(directory)?;
    match std::fs::read(directory.join(CLAIM)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            if files::first_content(directory)?.is_some() {
                return Ok(false);
            }
            files::write(directory, CLAIM, id.as_bytes()).map(|()| true)
        }
        owner => Ok(owner? == id.as_bytes()),
    }
}

impl Handle {
    pub async fn back_up(&self, request: Request) -> Result<Files> {
        match &request.trail {
            Some(span) => self.write_trail(request.directory.clone().into(), span).await,
            None => self.chore(move |store| store.back_up(&request)).await,
        }
    }

    /// The chain is not checked: a broken one must not keep the data from being backed up.
    async fn write_trail(&self, directory: PathBuf, span: &Span) -> Result<Files> {
        let (failed, path) = (self.store.unusable(&directory), directory.join(TRAIL));
        let mut draft =
            self.chore(move |_| Ok(Draft::begin(&directory))).await?.map_err(&failed)?;
        let mut next = Some(0);
        while let Some(after) = next.filter(|after| *after < span.end.sequence) {
            let query = Query { after, limit: PAGE_SIZE, ..Query::default() };
            let (page, mut lines) = (self.store.node.events(&query).await?, String::new());
            for event in page.events.iter().filter(|event| event.sequence <= span.end.sequence) {
                lines += &(event.to_json() + "\n");
            }
            draft = self
                .chore(move |_| Ok(draft.followed_by(lines.as_bytes())))
                .await?
                .map_err(&failed)?;
            next = page.next;
        }
        let sum = self.chore(move |_| Ok(draft.finish(&path).and_then(|()| files::sum(&path))));
        Ok([(TRAIL.to_owned(), sum.await?.map_err(failed)?)].into())
    }
}

impl Store {
    fn unusable(&self, directory: &Path) -> impl Fn(std::io::Error) -> Error + use<> {
        let what = format!("{} cannot write to {}", self.node.name, directory.display());
        move |error| Reason::InvalidArgument.because(format!("{what}: {error}"))
    }

    /// A chore, so an attempt whose caller has given up ends before the next begins.
    fn back_up(&self, request: &Request) -> Result<Files> {
        let (directory, name) = (Path::new(&request.directory), &*self.node.name);
        let unusable = &self.unusable(directory);
        ensure!(
            claim(directory, &request.id).map_err(unusable)?,
            InvalidArgument,
            "{} is not empty on {name}; choose a new directory",
            directory.display()
        );
        if let Some(manifest) = &request.manifest {
            files::write(directory, MANIFEST, &manifest.to_json()).map_err(unusable)?;
            return Ok(Files::new());
        }
        self.check_filled(&self.node.view())?;
        // An earlier attempt's. Its manifest goes first, as that says that the backup is whole.
        files::remove(directory, MANIFEST).map_err(unusable)?;
        files::remove_dir(&directory.join(name))?;
        self.db.checkpoint(&directory.join(name))?;
        files::sum_all(&directory.join(name)).map_err(unusable)
    }
}
