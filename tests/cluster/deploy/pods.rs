//! Stands in for the kubelet: each container is a process, and each pod a loopback address.
//!
//! Mount paths become directories and cluster DNS names become addresses. Nothing else changes.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ebb_tests::{Output, binary};
use serde_json::Value;

use super::{Daemon, items, string};

pub struct Manifests(pub Vec<Value>);

struct Pod<'a> {
    name: String,
    ip: String,
    workload: &'a Value,
}

/// Pairs of what a container would see, and what its process gets instead.
type Substitutes = Vec<(String, String)>;

fn substitute(text: &str, substitutes: &[(String, String)]) -> String {
    substitutes.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
}

/// Replaces each `$(NAME)`. Kubernetes would pass an unknown one on, which is never meant.
fn expand(text: &str, env: &BTreeMap<String, String>) -> String {
    let expanded = env
        .iter()
        .fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value));
    assert!(!expanded.contains("$("), "{text} names a variable that is not defined before it");
    expanded
}

pub fn selects(selector: &Value, labels: &Value) -> bool {
    selector.as_object().unwrap().iter().all(|(name, value)| labels[name] == *value)
}

fn decode_base64(text: &str) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command.args(["base64", "-d", "-A"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    child.wait_with_output().unwrap().stdout
}

impl Pod<'_> {
    fn labels(&self) -> &Value {
        &self.workload["spec"]["template"]["metadata"]["labels"]
    }

    fn spec(&self) -> &Value {
        &self.workload["spec"]["template"]["spec"]
    }

    fn field(&self, path: &str) -> String {
        let label = path.strip_prefix("metadata.labels['").and_then(|rest| rest.strip_suffix("']"));
        match (path, label) {
            ("metadata.name", _) => self.name.clone(),
            ("status.podIP", _) => self.ip.clone(),
            (_, Some(label)) => self.labels()[label].as_str().unwrap_or_default().to_owned(),
            _ => panic!("the test does not know the field {path}"),
        }
    }

    fn volume(&self, name: &str) -> &Value {
        let claims = items(&self.workload["spec"]["volumeClaimTemplates"]);
        let claim = claims.iter().find(|claim| claim["metadata"]["name"] == name);
        let volume = items(&self.spec()["volumes"]).iter().find(|volume| volume["name"] == name);
        claim.or(volume).unwrap_or_else(|| panic!("{} has no volume {name}", self.name))
    }
}

impl Manifests {
    pub fn of_kind(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn named(&self, kind: &'static str, name: &str) -> &Value {
        let found = self.of_kind(kind).find(|object| object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Value> {
        self.of_kind("StatefulSet").chain(self.of_kind("Deployment"))
    }

    /// Starts every container of every replica. `ca` is what a scraper would trust.
    pub fn start(&self, root: &Path, ca: &Path) -> Vec<Container> {
        // The manifests fix the ports, so each run takes a network of its own.
        let network = format!("127.{}.{}", rand::random_range(1..255_u8), rand::random::<u8>());
        let mut pods = Vec::new();
        for workload in self.workloads() {
            for replica in 0..workload["spec"]["replicas"].as_u64().unwrap() {
                let name = format!("{}-{replica}", string(&workload["metadata"]["name"]));
                let ip = format!("{network}.{}", pods.len() + 1);
                pods.push(Pod { name, ip, workload });
            }
        }
        let hosts: Substitutes = pods.iter().filter_map(|pod| self.dns_record(pod)).collect();
        let mut containers = Vec::new();
        for pod in &pods {
            for spec in items(&pod.spec()["containers"]) {
                let substitutes = [hosts.clone(), self.mount(pod, spec, root)].concat();
                let env = self.environment(pod, spec, &substitutes);
                let arguments = items(&spec["args"])
                    .iter()
                    .map(|argument| substitute(&expand(string(argument), &env), &substitutes));
                let mut command = ebb_in(root, &env);
                command.args(arguments).arg("--stop-with-stdin");
                let log = root.join(format!("{}.{}.log", pod.name, string(&spec["name"])));
                containers.push(Container {
                    process: Daemon::spawn(&mut command, log),
                    spec: spec.clone(),
                    labels: pod.labels().clone(),
                    ip: pod.ip.clone(),
                    env,
                    root: root.to_owned(),
                    ca: ca.to_owned(),
                });
            }
        }
        containers
    }

    /// The name of a StatefulSet's pod, which has to resolve before any pod is ready.
    fn dns_record(&self, pod: &Pod<'_>) -> Option<(String, String)> {
        let name = pod.workload["spec"]["serviceName"].as_str()?;
        let service = &self.named("Service", name)["spec"];
        assert_eq!(pod.workload["spec"]["podManagementPolicy"], "Parallel");
        assert_eq!(service["clusterIP"], "None");
        assert_eq!(service["publishNotReadyAddresses"], true);
        assert!(selects(&service["selector"], pod.labels()));
        Some((format!("{}.{name}", pod.name), pod.ip.clone()))
    }

    /// Makes a container's volumes, and returns the directory for each mount path.
    fn mount(&self, pod: &Pod<'_>, container: &Value, root: &Path) -> Substitutes {
        let (mut paths, mut settings) = (Substitutes::new(), Vec::new());
        for mount in items(&container["volumeMounts"]) {
            let name = string(&mount["name"]);
            let volume = pod.volume(name);
            let mut dir = root.join(&pod.name).join(name);
            // Files are written for each container; the others may be reading theirs already.
            if mount["readOnly"] == true {
                dir.push(string(&container["name"]));
            }
            std::fs::create_dir_all(&dir).unwrap();
            if let Some(secret) = volume["secret"]["secretName"].as_str() {
                for (file, data) in self.named("Secret", secret)["data"].as_object().unwrap() {
                    std::fs::write(dir.join(file), decode_base64(string(data))).unwrap();
                }
            }
            if let Some(map) = volume["configMap"]["name"].as_str() {
                let files = self.named("ConfigMap", map)["data"].as_object().unwrap();
                settings.extend(files.iter().map(|(file, text)| (dir.join(file), string(text))));
            }
            paths.push((string(&mount["mountPath"]).to_owned(), dir.display().to_string()));
        }
        for (file, text) in settings {
            std::fs::write(file, substitute(text, &paths)).unwrap();
        }
        paths
    }

    fn environment(
        &self,
        pod: &Pod<'_>,
        container: &Value,
        substitutes: &[(String, String)],
    ) -> BTreeMap<String, String> {
        let mut env = BTreeMap::new();
        for variable in items(&container["env"]) {
            let from = &variable["valueFrom"];
            let value = if let Some(path) = from["fieldRef"]["fieldPath"].as_str() {
                pod.field(path)
            } else if let Some(map) = from["configMapKeyRef"]["name"].as_str() {
                let key = string(&from["configMapKeyRef"]["key"]);
                string(&self.named("ConfigMap", map)["data"][key]).to_owned()
            } else {
                expand(string(&variable["value"]), &env)
            };
            env.insert(string(&variable["name"]).to_owned(), substitute(&value, substitutes));
        }
        env
    }
}

fn ebb_in(dir: &Path, env: &BTreeMap<String, String>) -> Command {
    let mut command = Command::new(binary());
    command.current_dir(dir).env_clear().envs(env);
    command
}

pub struct Container {
    process: Daemon,
    spec: Value,
    labels: Value,
    ip: String,
    env: BTreeMap<String, String>,
    root: PathBuf,
    ca: PathBuf,
}

impl Container {
    /// The address of a port that it declares, by name.
    fn address(&self, name: &Value) -> Option<String> {
        let port = items(&self.spec["ports"]).iter().find(|port| port["name"] == *name)?;
        Some(format!("{}:{}", self.ip, port["containerPort"]))
    }

    /// Whether a Service leads to the address that `ebb` calls.
    pub fn is_behind(&self, service: &Value) -> bool {
        let target = self.address(&service["spec"]["ports"][0]["targetPort"]);
        selects(&service["spec"]["selector"], &self.labels)
            && target.is_some_and(|target| self.env.get("EBB_ENDPOINT") == Some(&target))
    }

    /// A GET with a probe's scheme and port. It checks the certificate, as Prometheus does.
    async fn get(&self, probe: &Value, path: &str) -> Output {
        let address = self.address(&probe["port"]).unwrap();
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--max-time", "30", "--noproxy", "*"]);
        curl.arg("--cacert").arg(&self.ca).arg("--connect-to").arg(format!("::{address}"));
        curl.arg(format!("{}://ebb{path}", string(&probe["scheme"]).to_lowercase()));
        Output::of(curl, b"").await
    }

    pub async fn passes(&mut self, probe: &str) -> bool {
        self.process.assert_running();
        let probe = &self.spec[probe]["httpGet"];
        self.get(probe, string(&probe["path"])).await.code == 0
    }

    pub async fn counter(&self, name: &str) -> u64 {
        let text = self.get(&self.spec["livenessProbe"]["httpGet"], "/metrics").await.ok();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap().parse().unwrap()
    }

    /// Runs the client as `kubectl exec -i` would, with the token on standard input.
    pub async fn ebb(&self, arguments: &str, token: Option<&str>) -> Output {
        let mut command = ebb_in(&self.root, &self.env);
        if token.is_some() {
            command.args(["--token-file", "/dev/stdin"]);
        }
        command.args(arguments.split(' '));
        Output::of(command, token.unwrap_or_default().as_bytes()).await
    }
}
