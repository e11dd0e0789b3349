//! A real kube-apiserver and its etcd, on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;

use ebb_tests::{Output, eventually, free_address};
use serde_json::json;

use super::pods::Manifests;
use super::{Daemon, items, repository};

pub struct ApiServer {
    dir: PathBuf,
    daemons: [Daemon; 2],
}

/// Finds programs in `.tools/bin` first, and keeps kubectl away from the user's own clusters.
fn tool(program: impl AsRef<Path>, dir: &Path) -> Command {
    let (tools, path) = (repository().join(".tools/bin"), std::env::var("PATH").unwrap());
    let mut command = Command::new(program.as_ref());
    command.current_dir(dir).env_clear().env("PATH", format!("{}:{path}", tools.display()));
    command.env("HOME", dir).env("KUBECONFIG", dir.join("kubeconfig"));
    command
}

impl ApiServer {
    /// Starts it, and makes the namespace and Secrets as an operator would.
    pub async fn start(dir: &Path) -> Self {
        let (store, peer, address) = (free_address(), free_address(), free_address());
        let (host, port) = address.split_once(':').unwrap();
        let token = format!("{:032x}", rand::random::<u128>());
        std::fs::write(dir.join("users.csv"), format!("{token},test,1,system:masters\n")).unwrap();
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "clusters": [{"name": "test", "cluster": {
                "server": format!("https://{address}"),
                "certificate-authority": "certs/apiserver.crt",
            }}],
        });
        std::fs::write(dir.join("kubeconfig"), config.to_string()).unwrap();
        let mut openssl = tool("openssl", dir);
        openssl.args(["genrsa", "-out", "accounts.key", "2048"]);
        Output::of(openssl, b"").await.ok();

        let daemon = |program: &str, arguments: String| {
            let log = dir.join(format!("{program}.log"));
            Daemon::spawn(tool(program, dir).args(arguments.split(' ')), log)
        };
        let etcd = format!(
            "--data-dir=etcd --listen-client-urls=http://{store} \
             --advertise-client-urls=http://{store} --listen-peer-urls=http://{peer}"
        );
        let api = format!(
            "--etcd-servers=http://{store} --bind-address={host} --advertise-address={host} \
             --secure-port={port} --cert-dir=certs --token-auth-file=users.csv \
             --authorization-mode=RBAC --endpoint-reconciler-type=none \
             --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://{address} \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"
        );
        let daemons = [daemon("etcd", etcd), daemon("kube-apiserver", api)];
        let mut server = Self { dir: dir.to_owned(), daemons };
        eventually!(server.is_ready().await);

        let mut script = tool(repository().join("deploy/make-secrets.sh"), dir);
        script.arg(server.secrets_dir());
        Output::of(script, b"").await.ok();
        // With this, a pod template that is not locked down draws a warning.
        let label = "label namespace ebb pod-security.kubernetes.io/warn=restricted";
        server.kubectl(label, "").await.ok();
        server
    }

    /// The controller of StatefulSets, under its own account as in most clusters.
    pub fn start_controller(&self) -> Daemon {
        let arguments = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false \
                         --use-service-account-credentials --controllers=statefulset,serviceaccount";
        let mut command = tool("kube-controller-manager", &self.dir);
        Daemon::spawn(command.args(arguments.split(' ')), self.dir.join("controller.log"))
    }

    pub async fn apply(&self, overlay: &Path) {
        let mut apply = tool("kubectl", &self.dir);
        apply.args(["apply", "-k"]).arg(overlay);
        Output::of(apply, b"").await.ok();
    }

    async fn is_ready(&mut self) -> bool {
        self.daemons.iter_mut().for_each(Daemon::assert_running);
        self.kubectl("get --raw /readyz", "").await.code == 0
    }

    pub fn secrets_dir(&self) -> PathBuf {
        self.dir.join("secrets")
    }

    pub async fn kubectl(&self, arguments: &str, input: &str) -> Output {
        let mut command = tool("kubectl", &self.dir);
        command.args(arguments.split(' '));
        Output::of(command, input.as_bytes()).await
    }

    /// An overlay's objects as the server would store them, and the Secrets.
    pub async fn render(&self, overlay: &Path) -> Manifests {
        let mut apply = tool("kubectl", &self.dir);
        apply.args(["apply", "--dry-run=server", "--warnings-as-errors", "-o", "json", "-k"]);
        apply.arg(overlay);
        let applied = Output::of(apply, b"").await.json();
        let secrets = self.kubectl("get secrets -n ebb -o json", "").await.json();
        Manifests([items(&applied["items"]), items(&secrets["items"])].concat())
    }
}
