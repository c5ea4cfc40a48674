//! `doctor`, `migrate`, `check` and `simulate`, and what holds for every verb.

use sqlx::{Executor, PgPool};
use testkit::{Postgres, RedisConfig};
use tokio::process::Command;

use crate::{run, staunch};

#[tokio::test]
async fn the_doctor_names_what_a_redis_could_lose_and_the_fix() {
    let stock = RedisConfig::new().set("maxmemory", "64mb").set("maxmemory-policy", "allkeys-lru");
    let (stock, fit) = tokio::join!(stock.start(), RedisConfig::new().durable().start());
    let ran = staunch("", &format!("doctor {}", stock.url())).await;
    assert_eq!(ran.code, 3);
    assert!(
        ["`appendonly yes`", "`maxmemory-policy noeviction`"]
            .iter()
            .all(|fix| ran.out.contains(fix)),
        "{}",
        ran.out
    );
    assert_eq!(staunch(&fit.url(), "doctor").await.out, "The server is fit.\n");
}

#[tokio::test]
async fn the_doctor_checks_postgres_and_migrate_makes_its_tables() {
    let safe = ["fsync=on", "synchronous_commit=on", "full_page_writes=on"];
    let (fast, safe) =
        tokio::join!(Postgres::start_with(&["fsync=off"]), Postgres::start_with(&safe));
    let ran = staunch(&fast.url(), "doctor").await;
    assert!(ran.code == 3 && ran.out.contains("`fsync = on`"), "{}", ran.out);
    assert_eq!(staunch(&safe.url(), "doctor --json").await.json()["fit"], true);
    let standby = safe.standby().await;
    assert!(staunch(&standby.url(), "doctor").await.out.contains("it is a standby"));
    testkit::wait_until("the standby to show", || async {
        staunch(&safe.url(), "doctor").await.out.contains("asynchronous")
    })
    .await;

    assert_eq!(staunch(&safe.url(), "migrate").await.code, 4);
    assert_eq!(staunch(&safe.url(), "sagas list").await.code, 1);
    assert_eq!(staunch(&safe.url(), "migrate --yes").await.code, 0);
    let printed = sqlx::AssertSqlSafe(staunch("", "migrate --print").await.out);
    PgPool::connect(&fast.url()).await.unwrap().execute(printed).await.unwrap();
    for (server, verb) in [&fast, &safe]
        .into_iter()
        .flat_map(|it| ["doubts", "sagas", "outbox"].map(|verb| (it, verb)))
    {
        assert_eq!(staunch(&server.url(), &format!("{verb} list")).await.out, "None.\n");
    }
}

#[tokio::test]
async fn the_doctor_checks_mysql_and_migrate_makes_its_tables() {
    for flavor in testkit::Flavor::ALL {
        let url = &flavor.database().await.url();
        let ran = staunch(url, "doctor").await;
        assert!(
            ran.code == 3 && ran.out.contains("`innodb_flush_log_at_trx_commit = 1`"),
            "{}",
            ran.out
        );
        assert!(!ran.out.contains("read-only"), "{}", ran.out);
        assert_eq!(staunch(url, "doubts list").await.code, 1);
        assert_eq!(staunch(url, "migrate --yes").await.code, 0);
        assert!(staunch(url, "migrate --print").await.out.contains("staunch_commits"));
        for verb in ["doubts", "sagas", "outbox"] {
            assert_eq!(staunch(url, &format!("{verb} list")).await.out, "None.\n");
        }
    }
}

#[tokio::test]
async fn a_password_can_come_from_the_environment_and_is_never_printed() {
    const PASSWORD: &str = "s3cr%41et/@#";
    let server = RedisConfig::new().durable().start().await;
    server.execute(&["CONFIG", "SET", "requirepass", PASSWORD]).await;
    let bare = format!("redis://127.0.0.1:{}", server.port());
    let mut command = Command::new(env!("CARGO_BIN_EXE_staunch"));
    assert_eq!(
        run(command.env("STAUNCH_PASSWORD", PASSWORD).args(["doctor", &bare])).await.code,
        0
    );

    let wrong = ["redis", "postgres"]
        .map(|scheme| format!("{scheme}://ada:hunter2@127.0.0.1:{}/0", server.port()));
    for url in
        wrong.into_iter().chain(["postgres://ada:hunter2@[".into(), "mysql://ada:hunter2@".into()])
    {
        for words in [
            "doubts list".into(),
            "--help".into(),
            format!("doctor {url}"),
            format!("doctor a {url}"),
            url.clone(),
        ] {
            let ran = staunch(&url, &words).await;
            assert!(
                !ran.out.contains("hunter2") && !ran.err.contains("hunter2"),
                "{}{}",
                ran.out,
                ran.err
            );
            assert!(ran.code != 0 || words == "--help");
        }
    }
}

#[tokio::test]
async fn a_policy_file_is_explained_and_simulated() {
    let folder = tempfile::tempdir().unwrap();
    let [file, svg] =
        ["policies.toml", "outage.svg"].map(|name| folder.path().join(name).display().to_string());
    let text = "\u{feff}[good]\r\nstandard = true\r\nattempt_timeout = '1s'\r\n[bad]\r\nattempt_timeout = '1s'\r\nretry.budget = false\r\n";
    std::fs::write(&file, text).unwrap();
    assert!(staunch("", &format!("check {file}")).await.out.contains("no budget"));
    for traffic in ["--rate 200", "--rate 200 --fleet 20 --latency 80ms", "--rate 5"] {
        for (name, code) in [("good", 0), ("bad", 3)] {
            let ran = staunch("", &format!("simulate {file} {name} {traffic} --svg {svg}")).await;
            assert_eq!(ran.code, code, "{name} {traffic}:\n{}{}", ran.out, ran.err);
        }
    }
    assert!(std::fs::read_to_string(svg).unwrap().contains("calls that succeed"));

    std::fs::write(&file, text.replace("standard", "standrad")).unwrap();
    let ran = staunch("", &format!("check {file}")).await;
    assert!(ran.code == 3 && ran.err.contains("standrad"), "{}", ran.err);
    let nested = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/orders/settings.toml");
    assert_eq!(
        staunch("", &format!("check {nested} --field policies --json")).await.json()[1]["name"],
        "gateway"
    );
}
