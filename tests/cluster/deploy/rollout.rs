//! Rollouts by the real controller. The test takes the kubelet's part, and says which pod is ready.

use std::collections::BTreeMap;

use ebb_tests::{eventually, eventually_eq};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::api_server::ApiServer;
use super::{items, repository, string};

const CONTROLLER: &str = "system:serviceaccount:kube-system:statefulset-controller";

struct Rollout(ApiServer);

impl Rollout {
    async fn kubectl(&self, arguments: &str) -> ebb_tests::Output {
        self.0.kubectl(&format!("-n ebb {arguments}"), "").await
    }

    async fn get(&self, what: &str) -> Value {
        self.kubectl(&format!("get {what} -o json")).await.json()
    }

    /// Each pod's revision, and whether it is ready.
    async fn pods(&self) -> BTreeMap<String, (String, bool)> {
        let describe = |pod: &Value| {
            let revision = string(&pod["metadata"]["labels"]["controller-revision-hash"]);
            let is_ready = pod["status"]["conditions"][0]["status"] == "True";
            (string(&pod["metadata"]["name"]).to_owned(), (revision.to_owned(), is_ready))
        };
        items(&self.get("pods").await["items"]).iter().map(describe).collect()
    }

    /// As it has been for long, so that nobody waits for `minReadySeconds`.
    async fn set_ready(&self, pod: &str, status: &str) {
        let since = "2020-01-01T00:00:00Z";
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": since});
        let patch = json!({"status": {"phase": "Running", "conditions": [ready]}});
        let command = format!("patch pod {pod} --subresource=status --type=merge -p {patch}");
        self.kubectl(&command).await.ok();
    }

    async fn await_available(&self, count: u64) {
        eventually!(self.get("statefulset/ebb").await["status"]["availableReplicas"] == count);
    }

    /// Begins a rollout while the first pod is unready.
    async fn begin_with_one_down(&self, name: &str) {
        self.set_ready("ebb-0", "False").await;
        self.await_available(2).await;
        // The API server takes a policy up, and sees a status, a moment late.
        let delete = format!("delete pod ebb-2 --dry-run=server --as={CONTROLLER}");
        eventually!(self.kubectl(&delete).await.stderr.contains("ebb-one-at-a-time"));
        self.kubectl(&format!("set env statefulset/ebb ROLLOUT={name}")).await.ok();
    }
}

#[tokio::test]
async fn a_rollout_takes_no_healthy_pod_while_another_is_unready() {
    let dir = TempDir::new().unwrap();
    let rollout = Rollout(ApiServer::start(dir.path()).await);
    let _controller = rollout.0.start_controller();
    rollout.0.apply(&repository().join("deploy/overlays/single")).await;
    eventually_eq!(rollout.pods().await.len(), 3);
    for pod in rollout.pods().await.keys() {
        rollout.set_ready(pod, "True").await;
    }
    rollout.await_available(3).await;

    let old = rollout.pods().await["ebb-2"].clone();
    rollout.begin_with_one_down("first").await;
    eventually!(rollout.get("events").await.to_string().contains("ebb-one-at-a-time"));
    assert_eq!(rollout.pods().await["ebb-2"], old);

    eventually!({
        let pods = rollout.pods().await;
        let ready = pods.values().filter(|(_, is_ready)| *is_ready).count();
        assert!(ready >= 2, "{pods:?}");
        for (pod, _) in pods.iter().filter(|(_, (_, is_ready))| !is_ready) {
            rollout.set_ready(pod, "True").await;
        }
        ready == 3 && pods.values().all(|(revision, _)| *revision != old.0)
    });

    // Scaling down is the operator's own decision, and is never held up.
    rollout.begin_with_one_down("second").await;
    rollout.kubectl("scale statefulset/ebb --replicas 0").await.ok();
    eventually_eq!(rollout.pods().await.len(), 0);
}
