//! Runs every program in examples/: alone, and on each real server that it can take.

use std::{fs, path::Path, process::Stdio};

use testkit::{Postgres, RedisServer};
use tokio::process::Command;

/// Each example's name, and the source of its main file.
fn examples() -> Vec<(String, String)> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples")).unwrap();
    let programs = folder.filter_map(|entry| {
        let path = entry.unwrap().path();
        let main = if path.is_dir() { path.join("main.rs") } else { path.clone() };
        (main.extension()? == "rs" && main.exists()).then_some(())?;
        Some((path.file_stem()?.to_str()?.to_owned(), fs::read_to_string(main).unwrap()))
    });
    programs.collect()
}

/// `cargo test` builds the examples next to the folder of this test.
async fn run(name: &str, server: Option<(&str, &str)>) -> String {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    let mut command = Command::new(program.join(name));
    command.env_remove("REDIS_URL").env_remove("DATABASE_URL").envs(server);
    command.current_dir(env!("CARGO_TARGET_TMPDIR")).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(std::time::Duration::from_secs(300), command.output()).await;
    let output =
        output.expect("an example must end by itself").expect("run `cargo test` unfiltered");
    let (printed, complaint) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{name} with {server:?} failed:\n{printed}\n{complaint}");
    printed.into_owned()
}

#[tokio::test]
async fn every_example_runs_with_no_server_and_is_in_the_index() {
    let index = include_str!("../examples/README.md");
    for (name, _) in examples() {
        assert!(index.contains(&format!("[`{name}`]")), "examples/README.md leaves out {name}");
        assert!(!run(&name, None).await.is_empty(), "{name} shows nothing");
    }
}

#[tokio::test]
async fn every_example_that_takes_a_server_runs_on_a_real_one() {
    let (redis, postgres) = tokio::join!(RedisServer::start(), Postgres::start());
    let mysql = testkit::MySql::start(testkit::Flavor::MariaDb).await;
    for (variable, url) in [
        ("REDIS_URL", redis.url()),
        ("DATABASE_URL", postgres.url()),
        ("DATABASE_URL", mysql.url()),
    ] {
        for (name, _) in examples().iter().filter(|(_, source)| source.contains(variable)) {
            let printed = run(name, Some((variable, &url))).await;
            assert!(name != "checkout" || printed.contains("not durable"), "{printed}");
        }
    }
    assert!(redis.query::<u64>(&["DBSIZE"]).await >= 300);
}
