//! `staunch sagas` and `staunch outbox`.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use serde_json::json;
use sqlx::{PgPool, Pool, SqlitePool};
use staunch::{
    Class, Policy,
    outbox::{Backend, DeliveryError, Outbox},
    saga::{Error, MySqlStore, PostgresStore, Saga, SqliteStore, StepError, store::Store},
};
use testkit::{Flavor, Postgres, wait_until};

use crate::staunch;

#[tokio::test]
async fn sagas_on_each_database() {
    let (postgres, mysql) = (Postgres::start().await, Flavor::MySql.database().await.url());
    let folder = tempfile::tempdir().unwrap();
    let sqlite = format!("sqlite:{}?mode=rwc", folder.path().join("db").display());
    parked_sagas_are_retried_skipped_or_dropped(
        &postgres.url(),
        PostgresStore::connect(postgres.url()).await.unwrap(),
    )
    .await;
    parked_sagas_are_retried_skipped_or_dropped(&mysql, MySqlStore::connect(&mysql).await.unwrap())
        .await;
    parked_sagas_are_retried_skipped_or_dropped(
        &sqlite,
        SqliteStore::connect(&sqlite).await.unwrap(),
    )
    .await;
}

async fn parked_sagas_are_retried_skipped_or_dropped(url: &str, log: impl Store) {
    let policy = Policy::builder("steps").build().unwrap();
    let (is_mended, warnings) =
        (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let (mended, heard) = (is_mended.clone(), warnings.clone());
    let ship = move |_| {
        let outcome = mended
            .load(SeqCst)
            .then_some(9_u32)
            .ok_or(StepError::named(Class::Uncertain, "no reply"));
        async { outcome }
    };
    let orders = Saga::<String>::builder("order", 1)
        .step("charge", &policy, |_| async { Ok(250_u32) }, |_, _| async { Ok(()) })
        .irreversible_step("ship", &policy, ship)
        .listener(move |event| {
            heard.lock().unwrap().extend(event.id.clone().zip(event.cause.clone()))
        })
        .build(log)
        .unwrap();
    let run = async |id| orders.run(id, &"a book".into()).await;
    for id in ["retried", "skipped", "dropped"] {
        assert!(matches!(run(id).await, Err(Error::Parked { .. })));
    }
    let [(retried, cause), (skipped, _), (dropped, _)] =
        warnings.lock().unwrap().clone().try_into().unwrap();
    assert!(cause.contains("at the step ship; uncertain, no reply"), "{cause}");
    let shown = staunch(url, &format!("sagas show {retried} --json")).await.json();
    assert_eq!(
        [&shown["saga"], &shown["input"], &shown["outputs"]],
        [&json!("retried"), &json!("a book"), &json!([250])]
    );

    is_mended.store(true, SeqCst);
    let change = async |words: String| {
        let ran = staunch(url, &format!("sagas {words} --yes")).await;
        assert_eq!(ran.code, 0, "{}", ran.err);
        orders.recover().await.unwrap();
    };
    change(format!("retry {retried}")).await;
    assert_eq!(run("retried").await.unwrap(), (250, 9));
    // An output of the wrong type parks it again, and can be replaced.
    change(format!(r#"skip {skipped} --output "text""#)).await;
    change(format!("skip {skipped} --output 4")).await;
    assert_eq!(run("skipped").await.unwrap(), (250, 4));
    change(format!("drop {dropped}")).await;
    assert!(matches!(run("dropped").await, Err(Error::Abandoned)));
    assert_eq!(staunch(url, "sagas list --json").await.json(), json!([]));
}

type Message = (u32, BTreeMap<u8, String>);

async fn parked_messages_are_retried_or_dropped<DB: Backend>(
    url: &str,
    outbox: Outbox<Message, DB>,
    pool: Pool<DB>,
) where
    DB::Connection: staunch::outbox::AnyTransaction<Database = DB>,
{
    let mut tx = pool.begin().await.unwrap();
    for number in 0..4 {
        outbox.enqueue(&mut tx, &(number, [(7, "seven".into())].into())).await.unwrap();
    }
    tx.commit().await.unwrap();
    let deliveries = Arc::new(Mutex::new([0; 4]));
    let counted = deliveries.clone();
    let courier = outbox.deliver(&Policy::builder("broker").build().unwrap(), move |delivery| {
        let (number, counts) = (delivery.message().0 as usize, &mut *counted.lock().unwrap());
        counts[number] += 1;
        let class = if number < 2 { Class::Permanent } else { Class::Uncertain };
        std::future::ready(
            (counts[number] > 1).then_some(()).ok_or(DeliveryError::named(class, "refused")),
        )
    });
    tokio::spawn(courier.run().unwrap());
    let until = async |expected| {
        let counts = async || {
            outbox.count().await.map(|it| [it.waiting, it.no_effect, it.in_doubt]).unwrap()
        };
        wait_until("the counts", || async { counts().await == expected }).await;
    };
    until([0, 2, 2]).await;
    assert_eq!(staunch(url, "outbox count --json").await.json()[0]["in_doubt"], 2);
    assert_eq!(
        staunch(url, "outbox show 3 --json").await.json()["message"],
        json!([2, { "7": "seven" }])
    );

    assert_eq!(staunch(url, "outbox retry 3 --yes").await.code, 3);
    assert_eq!(staunch(url, "outbox retry --all --yes").await.code, 0);
    until([0, 0, 2]).await;
    assert_eq!(staunch(url, "outbox retry 3 --in-doubt --yes").await.code, 0);
    assert_eq!(staunch(url, "outbox drop 4 --yes").await.code, 0);
    until([0, 0, 0]).await;
    assert_eq!(*deliveries.lock().unwrap(), [2, 2, 2, 1]);
}

#[tokio::test]
async fn messages_on_postgres() {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    parked_messages_are_retried_or_dropped(
        &server.url(),
        Outbox::new("events", pool.clone()).await.unwrap(),
        pool,
    )
    .await;
}

#[tokio::test]
async fn messages_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite:{}", folder.path().join("db").display());
    let pool = SqlitePool::connect(&format!("{url}?mode=rwc")).await.unwrap();
    parked_messages_are_retried_or_dropped(
        &url,
        Outbox::new("events", pool.clone()).await.unwrap(),
        pool,
    )
    .await;
}

#[tokio::test]
async fn messages_on_mariadb() {
    let url = Flavor::MariaDb.database().await.url();
    let pool = sqlx::MySqlPool::connect(&url).await.unwrap();
    parked_messages_are_retried_or_dropped(
        &url,
        Outbox::new("events", pool.clone()).await.unwrap(),
        pool,
    )
    .await;
}
