//! The client libraries, installed outside the checkout as a user would.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Output;

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Runs a script in the checkout, with a directory as `$1`.
async fn bash(script: &str, directory: &Path) {
    let mut bash = Command::new("bash");
    bash.args(["-euc", script, "bash"]).arg(directory).current_dir(checkout());
    Output::of(bash, b"").await.ok();
}

/// Has the Python package, installed from a git URL, and a copy of its tests and examples.
pub struct Python(PathBuf);

impl Python {
    pub async fn install(directory: &Path) -> Self {
        let script = r#"
            mkdir "$1/repository" "$1/python"
            cp -r clients proto "$1/repository"
            cp clients/python/tests/*.py examples/python/*.py "$1/python"
            git() { command git -C "$1/repository" -c user.name=ebb -c user.email=ebb "${@:2}"; }
            git "$1" init -q && git "$1" add . && git "$1" commit -qm copy --no-gpg-sign --no-verify
            .tools/python/bin/pip install -q --no-index --no-deps --no-build-isolation --no-cache-dir \
                --target "$1/python" "git+file://$1/repository#subdirectory=clients/python""#;
        bash(script, directory).await;
        Self(directory.join("python"))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let tools = checkout().join(".tools/python");
        let mut python = Command::new(tools.join("bin/python"));
        python.args(arguments).current_dir(&self.0).env("PYTHONPATH", tools.join("tests"));
        python
    }
}

/// Builds a program that depends on a copy of the Rust crate.
pub async fn rust_program(directory: &Path, dependencies: &str, main: &str) -> Command {
    let script = r#"
        mkdir -p "$1/copy" "$1/program/src"
        cp -rp Cargo.toml clients kv-* proto sim tests "$1/copy"
        cp Cargo.lock "$1/program""#;
    bash(script, directory).await;
    let program = directory.join("program");
    let manifest = format!(
        "[package]\nname = 'program'\nedition = '2024'\n[profile.dev]\ndebug = false\n{}",
        dependencies.replace(r#"git = "REPOSITORY_URL""#, r#"path = "../copy/clients/rust""#)
    );
    std::fs::write(program.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(program.join("src/main.rs"), main).unwrap();
    // What it has from the registry is kept between runs.
    let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/outside");
    let cargo = async |arguments: &[&str]| {
        let mut cargo = tokio::process::Command::new(env!("CARGO"));
        cargo.args(arguments).args(["--offline", "-q"]).current_dir(&program);
        cargo.env("CARGO_TARGET_DIR", &target).env("CARGO_INCREMENTAL", "0").kill_on_drop(true);
        let output = cargo.output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    cargo(&["build"]).await;
    std::fs::copy(target.join("debug/program"), program.join("program")).unwrap();
    cargo(&["clean", "-pprogram", "-pebb-client", "-pkv-core", "-pkv-rpc", "-pproto"]).await;
    Command::new(program.join("program"))
}
