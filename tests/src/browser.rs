//! Headless Chromium, through its WebDriver.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use nix::sys::signal::{Signal, killpg};
use serde_json::{Value, json};

use crate::{PATIENCE, eventually, free_address};

const DESKTOP: u32 = 1280;
const PHONE: u32 = 375;

/// What a page must never do, as a list of complaints.
const FAULTS: &str = "
    const edge = document.documentElement.clientWidth + 1;
    const shown = [...document.querySelectorAll('a, td, dd, h1, p, code, svg')];
    const outside = shown.filter((it) => it.getBoundingClientRect().right > edge);
    const foreign = performance.getEntriesByType('resource').map((it) => it.name)
        .filter((name) => new URL(name).host !== location.host);
    const links = [...document.querySelectorAll('nav a')].filter((it) => it.checkVisibility());
    return [...outside.map((it) => it.outerHTML), ...foreign, ...(links.length ? [] : ['no navigation'])];";

pub struct Browser {
    driver: Child,
    http: reqwest::Client,
    session: String,
    _profile: tempfile::TempDir,
}

impl Drop for Browser {
    fn drop(&mut self) {
        let group = nix::unistd::Pid::from_raw(self.driver.id().cast_signed());
        if let Err(error) = killpg(group, Signal::SIGKILL) {
            eprintln!("the browser was not stopped: {error}");
        }
        self.driver.wait().ok();
    }
}

impl Browser {
    pub async fn start() -> Self {
        let (address, profile) = (free_address(), tempfile::tempdir().unwrap());
        let port = address.rsplit(':').next().unwrap();
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={port}")).env("TMPDIR", profile.path()).stdout(Stdio::null());
        let driver = driver.process_group(0).spawn().unwrap();
        let mut args = Vec::from_iter(
            "--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server --disable-sync \
             --disable-background-networking --disable-component-update --hide-scrollbars"
                .split_whitespace(),
        );
        args.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        // An error says that another test has done it.
        std::sync::Arc::unwrap_or_clone(kv_rpc::provider()).install_default().ok();
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { driver, http, session, _profile: profile };
        eventually!(
            browser.http.get(format!("http://127.0.0.1:{port}/status")).send().await.is_ok()
        );

        let mut options = json!({"args": args});
        std::env::var("CHROMIUM").into_iter().for_each(|path| options["binary"] = path.into());
        let wanted = json!({"acceptInsecureCerts": true, "goog:chromeOptions": options});
        let opened = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser.emulate(DESKTOP, 900, "light").await;
        browser
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let request = self.http.post(format!("{}{path}", self.session)).body(body.to_string());
        let answer: Value =
            serde_json::from_slice(&request.send().await.unwrap().bytes().await.unwrap()).unwrap();
        assert!(answer["value"]["error"].is_null(), "{body} gave {answer}");
        answer["value"].clone()
    }

    async fn devtools(&self, cmd: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": cmd, "params": params})).await
    }

    async fn emulate(&self, width: u32, height: u64, scheme: &str) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size).await;
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", features).await;
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    pub async fn run(&self, script: &str, arguments: &[&str]) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": arguments})).await
    }

    pub async fn url(&self) -> String {
        self.run("return location.href", &[]).await.as_str().unwrap().to_owned()
    }

    /// Goes where the first link with this text leads.
    pub async fn follow(&self, text: &str) {
        let script =
            "return [...document.links].find((it) => it.textContent === arguments[0])?.href";
        let url = self.run(script, &[text]).await;
        self.open(url.as_str().unwrap_or_else(|| panic!("there is no link {text:?}"))).await;
    }

    /// Types into a field of the form, and presses Enter.
    pub async fn submit(&self, field: &str, text: &str) {
        let (before, selector) = (self.url().await, format!("[name={field}]"));
        let found =
            self.post("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/value"), json!({"text": format!("{text}\u{e007}")}))
            .await;
        eventually!(self.url().await != before);
    }

    /// What can be seen of the elements, with single spaces.
    pub async fn text(&self, selector: &str) -> String {
        let script = "return [...document.querySelectorAll(arguments[0])].filter((it) => it.checkVisibility())
            .map((it) => it.innerText ?? it.textContent).join(' ')";
        let text = self.run(script, &[selector]).await;
        Vec::from_iter(text.as_str().unwrap().split_whitespace()).join(" ")
    }

    /// Waits, without loading the page again, until the elements show all of these.
    pub async fn sees(&self, selector: &str, expected: &[&str]) {
        let unless_all =
            |text: String| Some(text).filter(|it| !expected.iter().all(|part| it.contains(part)));
        crate::eventually_eq!(
            unless_all(self.text(selector).await).map(|it| format!("{expected:?} in {it}")),
            None::<String>
        );
    }

    /// Checks the layout on a phone and on a desktop, and saves a picture of each in both schemes.
    pub async fn inspect(&self, directory: &Path, name: &str) {
        for (width, scheme) in
            [(PHONE, "dark"), (PHONE, "light"), (DESKTOP, "dark"), (DESKTOP, "light")]
        {
            self.emulate(width, 400, scheme).await;
            assert_eq!(self.run(FAULTS, &[]).await, json!([]), "{name} at {width} pixels");
            let height = self.run("return document.documentElement.scrollHeight", &[]).await;
            self.emulate(width, height.as_u64().unwrap().min(2400), scheme).await;
            let picture = self.devtools("Page.captureScreenshot", json!({})).await;
            let png =
                base64::engine::general_purpose::STANDARD.decode(picture["data"].as_str().unwrap());
            std::fs::write(directory.join(format!("{name}-{width}-{scheme}.png")), png.unwrap())
                .unwrap();
        }
    }
}
