//! `cluster recover`, which works on a stopped member's files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kv_control::Survivor;
use kv_server::DataDir;

use crate::client::confirm;
use crate::exit::Failure;
use crate::output;

const MEMORY: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Recover {
    /// The survivor's data directory
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Recover {
    pub fn run(self) -> Result<()> {
        let disk = kv_store::LocalDisk::shared(MEMORY, false);
        let (mut dir, name) = DataDir::of_a_member(disk, &self.data_dir)?;
        let cannot = || format!("cannot recover from {}", self.data_dir.display());
        let survivor = Survivor::open(&dir.disk, &dir.store("control")).with_context(cannot)?;
        let lost = survivor.view().lost_in_a_recovery(&name);
        if lost.is_empty() {
            let reason = format!("{name} is the only control member already; just start it");
            return Err(Failure::Refused(reason).into());
        }
        let types = survivor.view().types_lost_with(&lost).join(", ");
        let (others, mut what) = (Vec::from_iter(lost).join(", "), String::new());
        if !types.is_empty() {
            what =
                format!("; that includes parts of the types {types}, which no other node stores");
        }
        let heard = output::time(proto::time::timestamp(survivor.view().times.agreed));
        confirm(
            &format!(
                "make {name}, last in a quorum at {heard}, the only voter, and give up all that \
                 only {others} had{what}"
            ),
            self.yes,
        )?;
        dir.make_current()?;
        let now = kv_core::Stamp(jiff::Timestamp::now().as_microsecond());
        survivor.recover(&name, rand::random(), now).with_context(cannot)?;
        let with_a_disk = match types.is_empty() {
            true => "",
            false => {
                " One that still has its disk may hold a last copy: start it with \
                      storage.if_restored=keep."
            }
        };
        output::line(output::plain(&format!(
            "Start {name}. Of {others}, start those that have lost their disks empty, or evict \
             them.{with_a_disk}"
        )))
    }
}
