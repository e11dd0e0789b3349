//! The alerts and the dashboard name only what exists.

use ebb_tests::Cluster;

use super::repository;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

#[tokio::test]
async fn a_new_node_has_every_metric_that_is_named() {
    let cluster = Cluster::of(1).start().await;
    let (_, metrics) = cluster[0].http_get("/metrics").await.unwrap();
    let series: Vec<_> = metrics.lines().filter_map(|line| line.split([' ', '{']).next()).collect();
    for file in ["deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json"] {
        let text = read(file);
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let named: Vec<_> = words.filter(|word| word.starts_with("ebb_")).collect();
        assert!(!named.is_empty(), "{file} names no metric");
        for name in named {
            assert!(series.contains(&name), "{file} names {name}, which a node lacks");
        }
    }
}

#[test]
fn every_alert_has_a_runbook() {
    let (rules, runbooks) = (read("deploy/monitoring/alerts.yaml"), read("docs/alerts.md"));
    let alerts: Vec<_> = rules.split("- alert: ").skip(1).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        let name = alert.lines().next().unwrap();
        let link = format!("runbook: docs/alerts.md#{}\n", name.to_lowercase());
        assert!(alert.contains(&link), "{name} does not link to its runbook");
        assert!(runbooks.contains(&format!("\n## {name}\n")), "{name} has no runbook");
    }
}
