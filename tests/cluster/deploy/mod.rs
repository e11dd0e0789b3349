//! What is under `deploy/`: the manifests, run without a container engine, and the monitoring.

mod api_server;
mod monitoring;
mod pods;
mod rollout;

use std::path::{Path, PathBuf};

use ebb_tests::{Output, Process, eventually, eventually_eq, now};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::api_server::ApiServer;
use self::pods::{Container, Manifests};
use crate::DAY;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn overlays() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(repository().join("deploy/overlays")).unwrap();
    let overlays: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert!(!overlays.is_empty());
    overlays
}

/// Nothing, if the list is absent.
fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

#[track_caller]
fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

#[tokio::test]
async fn an_api_server_accepts_every_overlay_and_refuses_a_broken_selector() {
    let dir = TempDir::new().unwrap();
    let server = ApiServer::start(dir.path()).await;
    for overlay in overlays() {
        let manifests = server.render(&overlay).await;
        for workload in manifests.workloads() {
            let labels = &workload["spec"]["template"]["metadata"]["labels"];
            let budgets = manifests.of_kind("PodDisruptionBudget");
            let covering = budgets
                .filter(|budget| pods::selects(&budget["spec"]["selector"]["matchLabels"], labels));
            assert_eq!(covering.count(), 1, "budgets of {labels}");
        }

        let mut broken = manifests.workloads().next().unwrap().clone();
        broken["spec"]["selector"]["matchLabels"]["app.kubernetes.io/name"] = json!("other");
        let applied = server.kubectl("apply --dry-run=server -f -", &broken.to_string()).await;
        applied.fails(1, "`selector` does not match template `labels`");
    }
}

#[tokio::test]
async fn every_overlay_takes_the_optional_components_and_a_node_their_settings() {
    let dir = TempDir::new().unwrap();
    let server = ApiServer::start(dir.path()).await;
    let mut copy = std::process::Command::new("cp");
    copy.arg("-r").arg(repository().join("deploy")).arg(dir.path());
    Output::of(copy, b"").await.ok();
    for overlay in overlays() {
        let overlay = dir.path().join("deploy/overlays").join(overlay.file_name().unwrap());
        let (file, member) = (overlay.join("kustomization.yaml"), "  - ../../components/member\n");
        let all = ["member", "backups", "s3-backups", "peers"]
            .map(|it| member.replace("member", it))
            .concat();
        std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace(member, &all))
            .unwrap();
        let manifests = server.render(&overlay).await;
        for stateful in manifests.of_kind("StatefulSet") {
            let containers = items(&stateful["spec"]["template"]["spec"]["containers"]);
            let ebb = containers.iter().find(|it| it["name"] == "ebb").unwrap();
            let mounts = Vec::from_iter(
                items(&ebb["volumeMounts"]).iter().map(|it| string(&it["mountPath"])),
            );
            assert!(
                ["/backups", "/etc/ebb-backups", "/etc/ebb-peers"]
                    .iter()
                    .all(|it| mounts.contains(it)),
                "{mounts:?}"
            );

            let settings = &manifests
                .named("ConfigMap", string(&ebb["envFrom"][0]["configMapRef"]["name"]))["data"];
            let mut node = Process::new(dir.path(), "n1").command();
            node.envs(
                settings.as_object().unwrap().iter().map(|(name, value)| (name, string(value))),
            );
            // It has taken every setting, and lacks only the secret.
            Output::of(node, b"").await.fails(2, "/etc/ebb-backups/credentials");
        }
    }
}

#[tokio::test]
async fn every_overlay_runs_as_local_processes_and_expires_imported_records() {
    let dir = TempDir::new().unwrap();
    let server = ApiServer::start(dir.path()).await;
    let mut rendered = Vec::new();
    for overlay in overlays() {
        rendered.push((server.render(&overlay).await, overlay));
    }
    let secrets = server.secrets_dir();
    drop(server);

    for (manifests, overlay) in rendered {
        eprintln!("running {}", overlay.display());
        let root = dir.path().join(overlay.file_name().unwrap());
        let mut containers = manifests.start(&root, &secrets.join("public-ca.crt"));
        for container in &mut containers {
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
                eventually!(container.passes(probe).await);
            }
        }
        let token = std::fs::read_to_string(secrets.join("admin.token")).unwrap();
        expire_imported_records(&manifests, &containers, &root, &token).await;
    }
}

async fn expire_imported_records(
    manifests: &Manifests,
    containers: &[Container],
    root: &Path,
    token: &str,
) {
    let service = manifests.named("Service", "ebb");
    let gateways: Vec<_> = containers.iter().filter(|each| each.is_behind(service)).collect();
    assert!(gateways.len() >= 2);
    for gateway in &gateways {
        let ready = async || {
            let status = gateway.ebb("cluster status --output json", Some(token)).await.json();
            items(&status["members"]).iter().filter(|member| member["ready"] == true).count()
        };
        eventually_eq!(ready().await, containers.len());
        assert_ne!(gateway.ebb("type list", None).await.code, 0, "a call needs no token");
    }

    let row = |key: &str, days: i64| format!("{key},{}\n", now().0 / 1_000_000 - days * DAY);
    let rows = ["id,at\n".to_owned(), row("old1", 400), row("old2", 31), row("new", 29)];
    std::fs::write(root.join("rows.csv"), rows.concat()).unwrap();
    let ebb = async |arguments: &str| gateways[0].ebb(arguments, Some(token)).await;
    ebb("type create records").await.ok();
    assert_eq!(ebb("import records/b rows.csv --time-field at").await.ok(), "Imported 3 rows.\n");
    ebb("get records/b old1").await.ok();
    ebb("bucket update records/b --sweeper-object-ttl 30d --yes --no-undo --wait").await.ok();

    for gateway in &gateways {
        gateway.ebb("get records/b old1", Some(token)).await.fails(3, "no key");
        gateway.ebb("get records/b old2", Some(token)).await.fails(3, "no key");
        assert_eq!(gateway.ebb("get records/b new", Some(token)).await.json()["id"], "new");
    }
    // Hidden is not enough: a sweeper has to have reached the stores.
    let erased = async || {
        let counts = containers.iter().map(|container| container.counter("ebb_erased_total"));
        futures::future::join_all(counts).await.into_iter().sum::<u64>()
    };
    eventually!(erased().await >= 2);
}

/// A child process that is killed on drop, and shows the end of its log if the test has failed.
struct Daemon {
    child: std::process::Child,
    log: PathBuf,
}

impl Daemon {
    fn spawn(command: &mut std::process::Command, log: PathBuf) -> Self {
        let file = std::fs::File::create(&log).unwrap();
        command.stdin(std::process::Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file);
        match command.spawn() {
            Ok(child) => Self { child, log },
            Err(error) => panic!("cannot run {:?}: {error}", command.get_program()),
        }
    }

    fn assert_running(&mut self) {
        let exit = self.child.try_wait().unwrap();
        assert!(exit.is_none(), "the process that writes {} has exited", self.log.display());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(15)..].join("\n");
            eprintln!("--- {}\n{end}", self.log.display());
        }
    }
}
