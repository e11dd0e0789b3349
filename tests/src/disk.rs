//! A small file system that can really run full. It lives in a mount namespace of its own, so it
//! needs no privilege and goes away with the test.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::Process;

pub struct SmallDisk {
    /// Keeps the namespace until its standard input closes.
    holder: Child,
    root: PathBuf,
}

impl SmallDisk {
    /// Moves a node that has not started yet onto a new disk.
    pub fn under(node: &mut Process, mebibytes: u64) -> Self {
        let mount_point = node.dir.with_extension("disk");
        std::fs::create_dir(&mount_point).unwrap();
        let script = r#"mount -t tmpfs -o "size=$1m" tmpfs "$2" && echo mounted && exec cat"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["-Urm", "sh", "-c", script, "sh", &mebibytes.to_string()]).arg(&mount_point);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert_eq!(said, "mounted\n", "this test needs Linux with user namespaces");
        let root = PathBuf::from(format!("/proc/{}/root{}", holder.id(), mount_point.display()));
        node.dir = root.join("data");
        Self { holder, root }
    }

    pub fn take_up(&self, mebibytes: usize) {
        std::fs::write(self.root.join("ballast"), vec![0; mebibytes << 20]).unwrap();
    }

    /// Takes up all the space that is left.
    pub fn fill(&self) {
        let mut ballast =
            File::options().create(true).append(true).open(self.root.join("ballast")).unwrap();
        while ballast.write_all(&[0; 1 << 16]).is_ok() {}
    }

    pub fn fill_but_for(&self, bytes: u64) {
        let free = kv_store::LocalDisk::shared(16 << 20, false).free_bytes(&self.root).unwrap();
        let ballast = vec![0; (free - bytes) as usize];
        std::fs::write(self.root.join("ballast"), ballast).unwrap();
    }

    pub fn free(&self) {
        File::create(self.root.join("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}
