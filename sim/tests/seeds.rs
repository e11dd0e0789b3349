//! The simulator, as CI runs it.

use std::process::{Command, Stdio};

use ebb_sim::Verdict;

const FAILURES: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/failed-seeds");

#[test]
fn a_seed_replays_exactly() {
    let start = |run: &str| {
        let mut seed = Command::new(env!("CARGO_BIN_EXE_sim"));
        seed.args(["--here", "--out", &format!("{FAILURES}/{run}")])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let [first, second] = ["first", "second"].map(start).map(|run| {
        serde_json::from_slice::<Verdict>(&run.wait_with_output().unwrap().stdout).unwrap()
    });
    assert!(first.outcome.as_ref().is_ok_and(|seen| seen.faults.len() > 10), "{first:?}");
    assert_eq!(first.trace_hash, second.trace_hash);
}

/// A failure is a real one, and prints the command that repeats it.
#[test]
#[expect(clippy::disallowed_methods, reason = "these seeds are to be new each time")]
fn fresh_seeds_find_no_violation() {
    let seed = rand::random::<u32>().to_string();
    let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
    let output = sim.args(["--seed", &seed, "--hours", "0.5", "--out", FAILURES]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("2 of 2 seeds passed"), "{printed}");
}
