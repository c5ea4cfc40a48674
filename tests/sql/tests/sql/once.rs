//! A transaction under an idempotency key.

use futures_util::future::join_all;
use sqlx::query;
use staunch_core::{KeyRefusal, Stop};
use staunch_idempotency::{Idempotency, InTransaction, Key, PostgresStore};
use staunch_policy::Policy;
use staunch_sql::{Fault, Isolation};

use crate::support::*;

async fn records(rig: &Rig) -> Idempotency {
    Idempotency::new("delivery", PostgresStore::new(rig.direct.clone()).await.unwrap())
}

fn key(id: i64) -> Key {
    Key::once_per_id(id.to_string(), &()).unwrap()
}

#[tokio::test]
async fn each_delivery_commits_once_at_every_isolation_level() {
    let (rig, policy) = (Rig::start(10).await, &Policy::standard("db"));
    let records = &records(&rig).await;
    let levels = [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];
    for (first, level) in [0, 100, 200].into_iter().zip(levels) {
        let deliver = |delivery: i64| {
            let (db, id) = (rig.db.isolation(level), first + delivery / 3);
            let insert = move |mut tx| async move {
                query(INSERT).bind(id).execute(&mut tx).await.map(|_| id)
            };
            let (policy, records) = (policy.clone(), records.clone());
            tokio::spawn(async move { db.run_once(&policy, &records, &key(id), insert).await })
        };
        let outcomes =
            join_all((0..300).map(deliver)).await.into_iter().map(|it| it.unwrap().unwrap());
        let firsts = outcomes.filter(|it| !it.replayed).map(|it| it.value);
        assert_eq!(Vec::from_iter(firsts), Vec::from_iter(first..first + 100));
    }
    let other = Key::once_per_id("0", &"another request").unwrap();
    let refusal =
        rig.db.run_once(policy, records, &other, |_| async { Ok::<_, sqlx::Error>(0) }).await;
    assert_eq!(refusal.unwrap_err().reason(), Some(Stop::Idempotency(KeyRefusal::Mismatch)));
}

#[tokio::test]
async fn a_commit_whose_outcome_is_unknown_is_settled_by_its_key() {
    let (rig, runs) = (Rig::start(2).await, &Counter::default());
    let (db, proxy) = (rig.db.clone().commit_timeout(ms(50)), &rig.proxy);
    let (records, holder) = (records(&rig).await, rig.hold_commits().await);
    let (policy, key) = (patient(), key(1));
    let insert = |mut tx| async move {
        query(INSERT).bind(i64::from(runs.add())).execute(&mut tx).await.map(drop)
    };
    let lose_the_outcome = async {
        rig.wait_for_running("COMMIT", 1).await;
        proxy.stall();
        holder.commit().await.unwrap();
        tokio::time::sleep(ms(500)).await;
        proxy.restore();
    };
    let (outcome, ()) =
        tokio::join!(db.run_once(&policy, &records, &key, insert), lose_the_outcome);
    assert_eq!((outcome.unwrap().replayed, rig.ids().await), (true, vec![1]));
}

#[tokio::test]
async fn a_transaction_cannot_commit_a_claim_that_it_has_not_completed() {
    let rig = Rig::start(1).await;
    let (records, mut tx) = (records(&rig).await, rig.db.begin());
    let claim = records.claim_in::<i64>(&mut tx, &key(1)).await.unwrap();
    assert!(matches!(claim, InTransaction::First(_)));
    query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
    assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::OpenClaim));
    assert!(rig.ids().await.is_empty() && records.inspect(&key(1)).await.unwrap().is_none());
}
