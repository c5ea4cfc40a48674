//! The alerts, and the runbook played against the example `orders` with the command alone.

use std::{path::PathBuf, process::Stdio};

use axum::{Router, http::StatusCode};
use serde_json::{Value, json};
use testkit::{RedisConfig, wait_until};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::{Child, Command},
};

#[tokio::test]
async fn each_alert_fires_only_with_cause_and_is_in_the_runbook() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/alerts/tests.yml");
    let output = Command::new("promtool").args(["test", "rules", tests]).output().await.unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    let (rules, runbook) =
        (include_str!("../docs/alerts/rules.yml"), include_str!("../docs/runbook.md"));
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            runbook.contains(alert) && include_str!("../docs/alerts/tests.yml").contains(alert),
            "{alert}"
        );
    }
}

/// `cargo test --workspace` builds the command and the examples near this test.
fn built(path: &str) -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name(path)
}

async fn start_service(variables: &[(&str, String)]) -> (Child, String) {
    let mut command = Command::new(built("examples/orders"));
    command
        .env_remove("DATABASE_URL")
        .envs(variables.iter().cloned())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut service = command.spawn().unwrap();
    let mut lines = BufReader::new(service.stdout.take().unwrap()).lines();
    loop {
        if let Some(url) = lines.next_line().await.unwrap().unwrap().strip_prefix("Listening on ") {
            tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
            return (service, url.into());
        }
    }
}

#[tokio::test]
async fn a_doubt_shows_after_a_crash_and_the_command_ends_it() {
    // The gateway cannot say what became of a charge, so the service cannot settle it.
    let (redis, gateway) = (
        RedisConfig::new().durable().start().await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let variables = [
        ("REDIS_URL", redis.url()),
        ("GATEWAY_URL", format!("http://{}", gateway.local_addr().unwrap())),
    ];
    tokio::spawn(
        axum::serve(gateway, Router::new().fallback(StatusCode::BAD_GATEWAY)).into_future(),
    );
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let order = |url: &str| {
        let request = http
            .post(format!("{url}/orders"))
            .header("account", "ada")
            .header("idempotency-key", "1");
        request.json(&json!({ "product": 1, "cents": 2499 })).send()
    };
    let shows = async |url: &str, line: &str| {
        let scrape = || async {
            http.get(format!("{url}/metrics")).send().await.unwrap().text().await.unwrap()
        };
        wait_until(line, || async { scrape().await.lines().any(|it| it == line) }).await;
    };
    let staunch = async |words: &[&str]| {
        let mut command = Command::new(built("staunch"));
        let output = command
            .env("STAUNCH_STORE", redis.url())
            .arg("--json")
            .args(words)
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };

    let (mut service, url) = start_service(&variables).await;
    shows(&url, r#"staunch_in_doubt_total{name="shop-order"} 0"#).await;
    assert!(order(&url).await.unwrap().status().is_server_error());
    shows(&url, r#"staunch_in_doubt_total{name="shop-order"} 1"#).await;
    service.kill().await.unwrap();
    let (mut service, url) = start_service(&variables).await;
    shows(&url, r#"staunch_doubts{name="shop-order"} 1"#).await;
    service.kill().await.unwrap();

    assert_eq!(staunch(&["doctor"]).await["fit"], true);
    let id = staunch(&["doubts", "list", "--name", "shop-order"]).await[0]["id"].take();
    let doubt = staunch(&["doubts", "show", id.as_str().unwrap()]).await;
    let answer = json!({ "id": doubt["downstream_key"], "status": "paid" });
    staunch(&[
        "doubts",
        "settle",
        id.as_str().unwrap(),
        "--status",
        "201",
        "--result",
        &answer.to_string(),
        "--yes",
    ])
    .await;

    let (_service, url) = start_service(&variables).await;
    shows(&url, r#"staunch_doubts{name="shop-order"} 0"#).await;
    let response = order(&url).await.unwrap();
    assert_eq!(
        (response.status(), response.json::<Value>().await.unwrap()),
        (StatusCode::CREATED, answer)
    );
}
