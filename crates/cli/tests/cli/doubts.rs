//! `staunch doubts`.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};
use staunch::{
    events::What,
    idempotency::{Error, Idempotency, Key, PostgresStore, RedisStore, Store},
};
use testkit::{Postgres, RedisConfig};

use crate::staunch;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Receipt {
    cents: u32,
    memo: Option<String>,
}

const HOSTILE: &str = "a\u{1b}[2J\u{9b}\u{202e}\nb";

async fn doubts_are_seen_and_settled(url: &str, store: Arc<dyn Store>) {
    let (logged, mut warnings) = tokio::sync::mpsc::unbounded_channel();
    let charges = Idempotency::new("pay:card", store.clone()).listener(move |event| {
        if event.what == What::InDoubt {
            logged.send(event.clone()).unwrap();
        }
    });
    let key = |id| Key::once_per_id(id, &250).unwrap().scope("ada");
    let lost = || async { Err::<Receipt, _>(io::Error::from(io::ErrorKind::TimedOut)) };
    let paid = || async { io::Result::Ok(Receipt { cents: 1, memo: None }) };
    for id in ["order-1", "order-2", HOSTILE] {
        charges.all_or_nothing().run(&key(id), lost).await.unwrap_err();
    }
    Idempotency::new("mail", store).run(&key("order-1"), lost).await.unwrap_err();

    // The warning's ID leads to the record, and the warning does not hold its key.
    let warning = warnings.recv().await.unwrap();
    assert!(
        !warning.to_string().contains("order-1")
            && warning.cause.as_deref() == Some("failed: timed out"),
        "{warning}"
    );
    let id = warning.id.unwrap();
    assert_eq!(staunch(url, &format!("doubts show {id} --json")).await.json()["key"], "order-1");

    let (table, json) = (
        staunch(url, "doubts list").await,
        staunch(url, "doubts list --name pay:card --json").await,
    );
    assert_eq!((table.out.lines().count(), json.json().as_array().unwrap().len()), (5, 3));
    assert!(json.json().as_array().unwrap().iter().any(|it| it["key"] == HOSTILE));
    assert!(!(table.out + &json.out).contains(['\u{1b}', '\u{9b}', '\u{202e}']));

    for (words, code) in [
        ("--all", 4),
        ("--yes", 2),
        ("--all --dry-run --yes", 0),
        ("--older-than 1h --yes", 0),
        ("0123 --yes", 3),
    ] {
        assert_eq!(staunch(url, &format!("doubts retry {words}")).await.code, code, "{words}");
        assert_eq!(charges.in_doubt(None, 10).await.unwrap().items.len(), 3);
    }

    // A result of the wrong type can be taken back.
    assert_eq!(staunch(url, &format!("doubts settle {id} --result 7 --yes")).await.code, 0);
    assert!(matches!(charges.run(&key("order-1"), paid).await, Err(Error::Unreplayable(_))));
    assert_eq!(staunch(url, "doubts reopen pay:card order-1 --scope ada --yes").await.code, 0);
    let settled = staunch(
        url,
        &format!(r#"doubts settle {id} --result {{"cents":250,"memo":"found"}} --yes --json"#),
    )
    .await;
    assert_eq!(settled.json()[0]["result"], "changed");
    let replay = charges.run(&key("order-1"), paid).await.unwrap();
    assert_eq!(replay.value, Receipt { cents: 250, memo: Some("found".into()) });

    assert_eq!(staunch(url, "doubts retry --name pay:card --yes").await.code, 0);
    assert!(!charges.run(&key("order-2"), paid).await.unwrap().replayed);
    let left = staunch(url, "doubts list --json").await.json();
    assert_eq!((left.as_array().unwrap().len(), &left[0]["name"]), (1, &"mail".into()));
}

#[tokio::test]
async fn on_redis() {
    let server = RedisConfig::new().durable().start().await;
    doubts_are_seen_and_settled(
        &server.url(),
        Arc::new(RedisStore::connect(server.url()).await.unwrap()),
    )
    .await;
}

#[tokio::test]
async fn on_postgres() {
    let server = Postgres::start().await;
    let empty = staunch(&server.url(), "doubts list").await;
    assert!(empty.code == 1 && empty.err.contains("no table staunch_idempotency"), "{}", empty.err);
    doubts_are_seen_and_settled(
        &server.url(),
        Arc::new(PostgresStore::connect(server.url()).await.unwrap()),
    )
    .await;
}
