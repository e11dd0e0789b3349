//! The manual is true: its `sh` blocks run, and its tables agree with the program.

use ebb_tests::{Authority, Cluster, Output, Python, READER, binary, checkout, rust_program};
use kv_core::Reason;

/// The pages whose `sh` blocks are run, each on a cluster of its own. A `shell` block is not.
const RUN: &[&str] = &[
    "docs/expiry.md",
    "docs/deletion.md",
    "docs/undo.md",
    "docs/holds.md",
    "docs/erasure.md",
    "docs/feeds.md",
    "docs/audit.md",
    "docs/backups.md",
    "docs/consistency.md",
    "docs/folds.md",
    "docs/indexes.md",
    "docs/import.md",
    "docs/properties.md",
];
const RUN_APART: &[&str] =
    &["docs/tutorial.md", "docs/clients.md", "docs/security.md", "README.md"];

fn page(name: &str) -> String {
    std::fs::read_to_string(checkout().join(name)).unwrap()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Runs a page as one script. A command whose comment starts with "not found" or "refused" must
/// fail, and any other must succeed. The manual's ports stand for those of `clusters`.
async fn run(name: &str, clusters: &[&Cluster]) -> String {
    run_text(&page(name), clusters, &[]).await
}

/// Runs the part of a page under a heading, with some variables set.
pub async fn run_section(
    name: &str,
    heading: &str,
    cluster: &Cluster,
    variables: &[(&str, &str)],
) -> String {
    let page = page(name);
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    run_text(section, &[cluster], variables).await
}

async fn run_text(text: &str, clusters: &[&Cluster], variables: &[(&str, &str)]) -> String {
    let checked = |line: &str| match line.split_once(" # ") {
        Some((command, comment)) if comment.starts_with("not found") => {
            format!("{command} && exit 1 || test $? = 3\n")
        }
        Some((command, comment)) if comment.starts_with("refused") => {
            format!("{command} && exit 1 || test $? = 5\n")
        }
        _ => format!("{line}\n"),
    };
    let mut script: String = blocks(text, "sh").concat().lines().map(checked).collect();
    for (ports, cluster) in ["127.0.0.1:770", "127.0.0.1:780"].into_iter().zip(clusters) {
        script = script
            .replace(&format!("{ports}0"), &cluster[0].public)
            .replace(&format!("{ports}1"), &cluster[0].cluster);
    }
    let dir = clusters[0].dir();
    for (target, link) in [
        (binary(), "ebb"),
        (checkout().join("proto"), "proto"),
        (checkout().join("examples"), "examples"),
    ] {
        std::os::unix::fs::symlink(target, dir.join(link)).unwrap();
    }
    let (tools, path) = (checkout().join(".tools"), std::env::var("PATH").unwrap());
    let mut bash = std::process::Command::new("bash");
    bash.args(["-euxc", &script]).current_dir(dir).env("EBB_ENDPOINT", &clusters[0][0].public);
    let path = format!(
        "{}:{1}/python/bin:{path}:{1}/bin:{1}/databases/bin",
        dir.display(),
        tools.display()
    );
    bash.env("PATH", path).envs(variables.iter().copied());
    Output::of(bash, b"").await.ok()
}

#[tokio::test]
async fn the_examples_run() {
    for name in RUN {
        assert_ne!(run(name, &[&Cluster::of(1).start().await]).await, "", "{name}");
    }
}

#[test]
fn no_grpcurl_line_goes_untried() {
    let pages = std::fs::read_dir(checkout().join("docs"))
        .unwrap()
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    for name in pages.filter(|name| name.ends_with(".md")).chain(["README.md".to_owned()]) {
        let (page, is_run) = (page(&name), RUN.iter().chain(RUN_APART).any(|run| *run == name));
        let calls = |text: &str| text.lines().filter(|line| line.starts_with("grpcurl -")).count();
        assert_eq!(
            calls(&page),
            if is_run { calls(&blocks(&page, "sh").concat()) } else { 0 },
            "{name}"
        );
    }
}

#[tokio::test]
async fn the_readme_and_then_the_tutorial_do_their_jobs() {
    let (east, west) = tokio::join!(Cluster::of(3).start(), Cluster::of(1).start());
    let said = run_text(&(page(RUN_APART[3]) + &page(RUN_APART[0])), &[&east, &west], &[]).await;
    for expected in [
        "expires at",
        "Imported 3 rows.",
        "This would expire 1 object.",
        "Undid job",
        "It passes over 2 held objects",
        "and remove 1 overdue object",
        "west/n1 at",
        "sending to it is paused",
    ] {
        assert!(said.contains(expected), "{expected} is not in {said}");
    }
    assert_eq!(west.client().bucket("crm", "orders").keys().await, ["o2"]);
}

#[tokio::test]
async fn the_examples_of_clients_run() {
    let (cluster, page) = (Cluster::of(1).start().await, page(RUN_APART[1]));
    let said = run(RUN_APART[1], &[&cluster]).await;
    assert!(said.contains("// ") && said.contains(r#""reason": "UNKNOWN_TYPE""#), "{said}");

    let code = |language| {
        blocks(&page, language)
            .concat()
            .replace("127.0.0.1:7700", &cluster[0].public)
            .replace("127.0.0.1:7710", &cluster[0].public)
    };
    let python = Python::install(cluster.dir()).await.command(&["-c", &code("python")]);
    assert_eq!(Output::of(python, b"").await.ok(), "['tea']\n['s1']\nNone\n2\n1\n");
    let rust = rust_program(cluster.dir(), &code("toml"), &code("rust")).await;
    assert_eq!(Output::of(rust, b"").await.ok(), "b\"hello, again\"\ns2\n1\n");
}

#[tokio::test]
async fn the_examples_of_tls_and_tokens_run() {
    let authority = Authority::named("ca");
    let cluster = Cluster::of(1).secured_by(&authority).start().await;
    std::fs::write(cluster.dir().join("public-ca.crt"), authority.pem()).unwrap();
    std::fs::write(cluster.dir().join("reader.token"), READER).unwrap();
    assert!(run(RUN_APART[2], &[&cluster]).await.contains("clusterId"));
}

/// The rows of the table that has this header, without their backquotes.
fn table(page: &str, header: &str) -> Vec<Vec<String>> {
    let lines = page.lines().skip_while(|line| !line.starts_with(header)).skip(2);
    let cells = |line: &str| {
        line.replace('`', "").split('|').skip(1).map(|cell| cell.trim().to_owned()).collect()
    };
    let rows: Vec<_> = lines.take_while(|line| line.starts_with('|')).map(cells).collect();
    assert!(!rows.is_empty(), "there is no table {header}");
    rows
}

#[tokio::test]
async fn the_tables_of_properties_agree_with_the_program() {
    let (cluster, page) = (Cluster::of(1).start().await, page("docs/properties.md"));
    let ebb = async |command: String, sets: &str| {
        let flags = sets.split_whitespace().map(|set| format!(" --{}", set.replace('_', "-")));
        cluster.ebb(&flags.fold(command, |command, flag| command + &flag)).await
    };
    let rows = |shown: String| {
        Vec::from_iter(
            shown.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace()).join(" ")),
        )
    };

    let built_in = table(&page, "| Property |")
        .into_iter()
        .map(|row| format!("{} {} built in", row[0], row[1]));
    assert_eq!(rows(ebb("type create plain".to_owned(), "").await.ok()), Vec::from_iter(built_in));

    for (number, row) in table(&page, "| The type sets | The bucket sets |").into_iter().enumerate()
    {
        ebb(format!("type create t{number}"), &row[0]).await.ok();
        ebb(format!("bucket update t{number}/b"), &row[1]).await.ok();
        let shown = rows(ebb(format!("bucket get t{number}/b"), "").await.ok());
        assert!(
            shown.contains(&format!("{} {}", row[2].replace('=', " "), row[3])),
            "{row:?} gave {shown:?}"
        );
    }
    for row in table(&page, "| Refused |") {
        ebb("type create refused".to_owned(), &row[0]).await.fails(2, "");
    }
}

#[tokio::test]
async fn the_reference_has_every_setting_error_and_metric() {
    let page = page("docs/reference.md");
    let (settings, mut section) = (table(&page, "| Setting |"), "");
    for line in include_str!("../../kv-server/src/defaults.toml").lines() {
        section = line.strip_prefix('[').map_or(section, |name| name.trim_end_matches(']'));
        let Some((key, default)) = line.split_once(" = ") else { continue };
        let row = settings
            .iter()
            .find(|row| row[0] == format!("{section}.{key}"))
            .unwrap_or_else(|| panic!("{line}"));
        assert!(row[2] == default.trim_matches('"') || default == "\"\"", "{line} is not {row:?}");
    }

    let (mut listed, mut code) = (Vec::new(), String::new());
    for row in table(&page, "| Code |") {
        code = if row[0].is_empty() { code } else { row[0].replace('_', "") };
        listed.extend(row[1].split(", ").map(|reason| (reason.to_owned(), code.clone())));
    }
    let of = |&reason: &Reason| {
        (reason.name().to_owned(), format!("{:?}", proto::code(reason)).to_uppercase())
    };
    let mut reasons = Vec::from_iter(Reason::ALL.iter().map(of));
    listed.sort();
    reasons.sort();
    assert_eq!(listed, reasons);

    let (_, metrics) = Cluster::of(1).start().await[0].http_get("/metrics").await.unwrap();
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(
            page.contains(&format!("`{name}`")) || page.contains(&format!("`{name}_total`")),
            "{name}"
        );
    }
}
