//! One `ebb serve` process, and what can be done to it.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Client, Output, eventually};

/// `EBB_BINARY` runs the tests against another build, such as a release.
pub fn binary() -> PathBuf {
    let beside_the_tests =
        || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("ebb-under-test");
    std::env::var_os("EBB_BINARY").map_or_else(beside_the_tests, PathBuf::from)
}

/// Below the range that the system gives to outgoing connections, so a restart finds it free.
pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 10_000
            + (std::process::id() % 10 * 2000 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 22_000;
        let address = format!("127.0.0.1:{port}");
        // Binding it to find out could leak the socket into a process that another test is starting.
        if TcpStream::connect(&address).is_err() {
            return address;
        }
    }
}

pub struct Process {
    pub name: String,
    pub public: String,
    pub cluster: String,
    pub http: String,
    pub dir: PathBuf,
    pub log_path: PathBuf,
    /// Its configuration file and the copy of its data are named after this.
    home: PathBuf,
    /// Written to its configuration file at each start.
    pub settings: BTreeMap<String, String>,
    /// The soft and the hard limit on its open files.
    pub open_files: Option<(u32, u32)>,
    child: Option<Child>,
}

fn copy_tree(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").arg(from).arg(to).status().unwrap().success());
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

impl Process {
    pub fn new(root: &Path, name: &str) -> Self {
        let (public, cluster, http) = (free_address(), free_address(), free_address());
        Self {
            name: name.to_owned(),
            public,
            cluster,
            http,
            dir: root.join(name),
            log_path: root.join(format!("{name}.log")),
            home: root.join(name),
            settings: BTreeMap::new(),
            open_files: None,
            child: None,
        }
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.settings.insert(key.to_owned(), value.to_owned());
    }

    pub fn write_settings(&self) -> PathBuf {
        let path = self.home.with_extension("toml");
        let lines: String =
            self.settings.iter().map(|(key, value)| format!("{key} = {value:?}\n")).collect();
        std::fs::write(&path, lines).unwrap();
        path
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(binary());
        if let Some((soft, hard)) = self.open_files {
            command = Command::new("prlimit");
            command.arg(format!("--nofile={soft}:{hard}")).arg(binary());
        }
        command.args(["serve", "--name", &self.name, "--listen", &self.public]);
        command.args(["--cluster-listen", &self.cluster, "--http-listen", &self.http]);
        command.arg("--data-dir").arg(&self.dir).arg("--config").arg(self.write_settings());
        command
    }

    pub fn spawn(&mut self) {
        assert!(self.child.is_none(), "{} is running", self.name);
        let log = File::options().create(true).append(true).open(&self.log_path).unwrap();
        self.child = Some(
            self.command()
                .arg("--stop-with-stdin")
                .stdin(Stdio::piped())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        eventually!(self.child.as_mut().unwrap().try_wait().unwrap().is_some());
        self.child.take().unwrap().wait().unwrap()
    }

    /// Returns once every thread has stopped; until then the process can still answer.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(Pid::from_raw(self.pid().cast_signed())), flags).unwrap();
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sets the clock of the process, running or not.
    pub fn set_clock(&mut self, offset: &str) {
        self.set("testing.clock_offset", offset);
        if self.is_running() {
            self.write_settings();
            self.signal(Signal::SIGHUP);
        }
    }

    /// Removes one store, or with an empty name the whole data directory.
    pub fn wipe(&self, store: &str) {
        assert!(!self.is_running());
        std::fs::remove_dir_all(self.dir.join(store)).unwrap();
    }

    /// Removes one key from a column family of its vnode, or all, and leaves no trace of that.
    pub fn lose(&self, family: kv_store::Family, key: Option<&str>) {
        let families = [
            "main",
            "expiring",
            "index",
            "deadlines",
            "tombstones",
            "hints",
            "notes",
            "watches",
            "timers",
            "log",
            "ledgers",
        ];
        let (disk, specs) = (
            kv_store::LocalDisk::shared(16 << 20, false),
            families.map(kv_store::FamilySpec::named),
        );
        let db = kv_store::Db::open(
            &disk,
            &self.dir.join("vnode"),
            &specs,
            kv_store::LogDamage::LosesTheRest,
        );
        let mut batch = kv_store::Batch::default();
        match key {
            Some(key) => batch.delete(family, key.as_bytes()),
            None => batch.delete_range(family, &kv_core::layout::keys::everything()),
        }
        db.unwrap().prepare(&batch).unwrap();
    }

    pub fn save_copy(&self, store: &str) {
        kv_store::files::remove_dir(&self.home.with_extension("copy")).unwrap();
        copy_tree(&self.dir.join(store).join("."), &self.home.with_extension("copy"));
    }

    pub fn restore_copy(&self, store: &str) {
        self.wipe(store);
        copy_tree(&self.home.with_extension("copy"), &self.dir.join(store));
    }

    pub fn has_copy(&self) -> bool {
        self.home.with_extension("copy").exists()
    }

    /// Restores one store, or with an empty name all, from a copy of the whole directory.
    pub fn restore_part_of_copy(&self, store: &str) {
        self.wipe(store);
        copy_tree(&self.home.with_extension("copy").join(store), &self.dir.join(store));
    }

    /// Garbles the start of each of a store's files of one kind, and says how many there were.
    pub fn corrupt(&self, store: &str, extension: &str) -> usize {
        use std::os::unix::fs::FileExt;
        let mut files = files_in(&self.dir.join(store));
        files.retain(|path| path.extension().is_some_and(|found| found == extension));
        for path in &files {
            File::options().write(true).open(path).unwrap().write_all_at(b"garbled", 12).unwrap();
        }
        files.len()
    }

    /// How it ended, if it has ended by itself.
    pub fn exit(&mut self) -> Option<ExitStatus> {
        let status = self.child.as_mut()?.try_wait().unwrap()?;
        self.child = None;
        Some(status)
    }

    /// The authority that its certificates are from, if it has any.
    pub fn authority(&self) -> Option<&str> {
        self.settings.get("tls.cluster_ca").map(String::as_str)
    }

    pub fn client_with(&self, token: Option<&str>) -> Client {
        let ca_cert = self.authority().map(|path| std::fs::read_to_string(path).unwrap());
        let options =
            ebb_client::Options { token: token.map(str::to_owned), ca_cert, ..Default::default() };
        Client::with(&self.public, &options)
    }

    pub fn client(&self) -> Client {
        self.client_with(Some(crate::ADMIN))
    }

    /// A figure of its memory, such as `VmHWM`, in MiB.
    pub fn memory(&self, figure: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(figure)).unwrap();
        line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() / 1024
    }

    pub fn processor_time(&self) -> std::time::Duration {
        processor_time(self.pid())
    }

    /// To files and sockets alike.
    pub fn bytes_written(&self) -> u64 {
        let io = std::fs::read_to_string(format!("/proc/{}/io", self.pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
    }

    pub fn disk_bytes(&self) -> u64 {
        use std::os::unix::fs::MetadataExt;
        files_in(&self.dir)
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|file| file.blocks() * 512)
            .sum()
    }

    /// How often RocksDB has slowed or stopped writes, by its own logs.
    pub fn write_stalls(&self) -> u64 {
        let is_log =
            |path: &PathBuf| path.file_name().unwrap().as_encoded_bytes().starts_with(b"LOG");
        let logs = files_in(&self.dir).into_iter().filter(is_log);
        let text: String = logs.map(|path| std::fs::read_to_string(path).unwrap()).collect();
        (text.matches("Stalling writes").count() + text.matches("Stopping writes").count()) as u64
    }

    pub fn has_on_disk(&self, marker: &[u8]) -> bool {
        !self.files_with(marker).is_empty()
    }

    pub fn files_with(&self, marker: &[u8]) -> Vec<PathBuf> {
        let holds = |bytes: Vec<u8>| memchr::memmem::find(&bytes, marker).is_some();
        let mut files = files_in(&self.dir);
        files.retain(|path| std::fs::read(path).is_ok_and(holds));
        files
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log_path).unwrap_or_default()
    }

    /// The status and body of a GET on the HTTP port.
    pub async fn http_get(&self, path: &str) -> Option<(u16, String)> {
        if self.authority().is_some() {
            return self.curl(path, &[]).await;
        }
        let mut stream = tokio::net::TcpStream::connect(&self.http).await.ok()?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
        let mut response = String::new();
        stream.read_to_string(&mut response).await.ok()?;
        let (head, body) = response.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    }

    /// The same over TLS, with more arguments for curl.
    pub async fn curl(&self, path: &str, arguments: &[&str]) -> Option<(u16, String)> {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-w", "\n%{http_code}", "--cacert", self.authority()?]);
        curl.args(arguments).arg(format!("https://{}{path}", self.http));
        let output = Output::of(curl, b"").await;
        let (body, status) = output.stdout.rsplit_once('\n').filter(|_| output.code == 0)?;
        Some((status.parse().ok()?, body.to_owned()))
    }

    pub async fn is_ready(&mut self) -> bool {
        let exit = self.child.as_mut().unwrap().try_wait().unwrap();
        assert!(exit.is_none(), "{} has exited:\n{}", self.name, self.log());
        self.http_get("/readyz").await.is_some_and(|(status, _)| status == 200)
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let (_, text) = self.http_get("/metrics").await.unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("there is no metric {name}")).parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}

/// A program that `scripts/setup` installs, or else one on the path.
pub fn tool(name: &str) -> Command {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools");
    let mut installed = ["bin", "databases/bin"].into_iter().map(|bin| tools.join(bin).join(name));
    Command::new(installed.find(|path| path.exists()).unwrap_or_else(|| name.into()))
}

/// What all the threads of a process have used, in ticks of a hundredth of a second.
pub fn processor_time(pid: u32) -> std::time::Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
    std::time::Duration::from_millis(10 * ticks.sum::<u64>())
}
