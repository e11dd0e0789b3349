//! What a program printed.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn of(command: std::process::Command, input: &[u8]) -> Self {
        let mut command = tokio::process::Command::from(command);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let mut stdin = child.stdin.take().unwrap();
        // The program may stop reading early.
        let feed = async move { stdin.write_all(input).await.ok() };
        let (_, output) =
            tokio::join!(feed, tokio::time::timeout(crate::PATIENCE, child.wait_with_output()));
        let (output, text) =
            (output.unwrap().unwrap(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) {
        assert!(
            self.code == code && self.stderr.contains(cause),
            "expected {code} and {cause:?}: {self:?}"
        );
    }
}
