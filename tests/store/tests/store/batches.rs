//! Steps that share a Postgres statement.

use std::time::Duration;

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use sqlx::PgPool;
use staunch::idempotency::{
    Error, Fingerprint, Idempotency, MemoryStore, PostgresStore, Store,
    store::{Action, Payload, RecordId, Step, Token},
};
use testkit::{Postgres, Proxy};

use crate::support::*;

#[tokio::test]
async fn steps_in_company_get_the_replies_that_they_would_get_alone() {
    let server = Postgres::start().await;
    let proxy = Proxy::start(server.port(), 1).await;
    let store = PostgresStore::connect(server.url_via(proxy.port())).await.unwrap();
    let (model, lease) = (MemoryStore::new(), Duration::from_secs(3600));
    let one_record = async |seed: u64| {
        let (mut dice, id) =
            (StdRng::seed_from_u64(seed), RecordId::from(&*format!("test::{seed}")));
        for _ in 0..12 {
            let action = match dice.random_range(0..10) {
                0..5 => Action::Claim { lease },
                5..8 => Action::Complete(Payload::Value(vec![dice.random()].into())),
                _ => Action::Release,
            };
            let owner = Token([dice.random_range(1..3); 16]);
            // With no window, a result leaves an expired row behind.
            let window = if dice.random_bool(0.3) { Duration::ZERO } else { lease };
            let request = Fingerprint::of(&dice.random::<u8>()).unwrap();
            let step = Step::new(owner, request, window, action);
            let (got, wanted) = (store.apply(&id, &step).await, model.apply(&id, &step).await);
            assert_eq!(got.unwrap(), wanted.unwrap(), "seed {seed}: {step:?}");
        }
    };
    join_all((0..300).map(one_record)).await;

    let calls = Idempotency::new("charge", store);
    let outcomes = join_all((0..3000).map(|number| charge(&calls, number / 2))).await;
    assert_eq!(outcomes.iter().filter(|it| !it.as_ref().unwrap().replayed).count(), 1500);
    let before_replays = proxy.round_trips();
    assert!(
        join_all((0..1500).map(|number| charge(&calls, number))).await.iter().all(Result::is_ok)
    );
    assert!(proxy.round_trips() - before_replays < 300);
}

#[tokio::test]
async fn rows_that_a_transaction_holds_stall_none_of_their_neighbours() {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let calls = Idempotency::new("charge", PostgresStore::new(pool.clone()).await.unwrap());
    let tx = &tokio::sync::Mutex::new(pool.begin().await.unwrap());
    let _claim = calls.claim_in::<u64>(&mut *tx.lock().await, &key(100)).await.unwrap();

    // The transaction holds key 100 from before its claim, and three more from before their results.
    let call = async |number: u64| {
        let work = || async move {
            if [0, 1, 150].contains(&number) {
                let lock = sqlx::query("SELECT FROM staunch_idempotency WHERE id = $1 FOR UPDATE");
                lock.bind(format!("charge::{number}")).execute(&mut **tx.lock().await).await?;
            }
            Ok::<_, sqlx::Error>(number)
        };
        calls.call().no_wait().run(&key(number), work).await
    };
    let mut running: futures_util::stream::FuturesUnordered<_> = (0..200).map(call).collect();
    for _ in 0..197 {
        match futures_util::StreamExt::next(&mut running).await.unwrap() {
            Ok(outcome) => assert!(outcome.recorded && ![0, 1, 100, 150].contains(&outcome.value)),
            Err(error) => assert!(matches!(error, Error::InProgress), "{error}"),
        }
    }
    sqlx::query("ROLLBACK").execute(&mut **tx.lock().await).await.unwrap();
    assert!(
        futures_util::StreamExt::collect::<Vec<_>>(running)
            .await
            .iter()
            .all(|it| it.as_ref().unwrap().recorded)
    );
}

#[tokio::test]
async fn duplicates_of_many_held_rows_leave_most_of_the_pool_to_other_keys() {
    let server = Postgres::start().await;
    let calls = Idempotency::new("charge", PostgresStore::connect(server.url()).await.unwrap());
    let own = PgPool::connect(&server.url()).await.unwrap();
    let mut tx = own.begin().await.unwrap();
    for number in 0..300 {
        let _claim = calls.claim_in::<u64>(&mut tx, &key(number)).await.unwrap();
    }
    let ask =
        async |number| calls.call().no_wait().run(&key(number), async || Ok::<u8, ()>(1)).await;
    assert!(
        join_all((0..300).map(ask)).await.iter().all(|it| matches!(it, Err(Error::InProgress)))
    );

    let others = async {
        for number in 1000..1050 {
            charge(&calls, number).await.unwrap();
            let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted";
            assert!(sqlx::query_scalar::<_, i64>(waiting).fetch_one(&own).await.unwrap() <= 2);
        }
        tx.rollback().await.unwrap();
    };
    let (duplicates, ()) = tokio::join!(join_all((0..300).map(|it| charge(&calls, it))), others);
    assert!(duplicates.iter().all(Result::is_ok));
}
