use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use sqlx::{PgPool, postgres::PgPoolOptions};
use staunch::idempotency::{self, Error, Idempotency, StoreError};
use testkit::{PgBouncer, Postgres, Proxy};
use tokio::time::{sleep, timeout};

use crate::{
    parts::{self, POOL, Part},
    support::*,
};

async fn start() -> (Postgres, PgPool, Proxy) {
    let server = Postgres::start().await;
    let direct = PgPool::connect(&server.url()).await.unwrap();
    sqlx::query("CREATE TABLE items (id serial)").execute(&direct).await.unwrap();
    Part::all(&server.url()).await;
    let proxy = Proxy::start(server.port(), 1).await;
    (server, direct, proxy)
}

#[tokio::test]
async fn every_part_replaces_connections_that_fall_silent() {
    let (server, _, proxy) = start().await;
    let parts = Part::all(&server.url_via(proxy.port())).await;
    parts::replace_connections_that_fall_silent(&parts, &proxy).await;
}

#[tokio::test]
async fn callers_who_leave_in_a_stall_do_not_churn_connections() {
    let (server, _, proxy) = start().await;
    let parts = Part::all(&server.url_via(proxy.port())).await;
    parts::do_not_churn_connections_in_a_stall(&parts, &proxy).await;
}

#[tokio::test]
async fn every_part_leaves_a_server_that_has_become_read_only() {
    let (server, direct, proxy) = start().await;
    // The setting binds the sessions that begin under it, as a demoted primary's are bound.
    let mut admin = direct.acquire().await.unwrap();
    let set = "ALTER DATABASE postgres SET default_transaction_read_only = on";
    sqlx::query(set).execute(&mut *admin).await.unwrap();
    let parts = Part::all(&server.url_via(proxy.port())).await;
    parts::seldom_redial_a_server_that_refuses_writes(&parts, &proxy).await;
    sqlx::query("ALTER DATABASE postgres RESET ALL").execute(&mut *admin).await.unwrap();
    join_all(parts.iter().map(Part::recovers)).await;
}

#[tokio::test]
async fn a_claim_that_gets_no_connection_is_known_not_to_have_been_sent() {
    let (server, _, proxy) = start().await;
    let store = idempotency::PostgresStore::connect(server.url_via(proxy.port())).await.unwrap();
    let calls = Idempotency::new("charge", store).store_timeout(ms(1000));
    proxy.stall();
    let refusal = charge(&calls, 1).await.unwrap_err();
    assert!(matches!(refusal, Error::Store(StoreError::NotSent(_))), "{refusal:?}");
}

#[tokio::test]
async fn a_burst_far_above_capacity_leaves_no_key_claimed() {
    let (server, direct, _) = start().await;
    let pool = PgPoolOptions::new().max_connections(POOL).connect_lazy(&server.url()).unwrap();
    let store = idempotency::PostgresStore::new(pool).await.unwrap();
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.0005); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE INSERT ON staunch_idempotency FOR EACH ROW EXECUTE FUNCTION slow()";
    sqlx::raw_sql(slow).execute(&direct).await.unwrap();
    let calls = Idempotency::new("charge", store).store_timeout(ms(2000));
    let each = |number| {
        let calls = calls.clone();
        tokio::spawn(async move { charge(&calls, number).await.is_ok() })
    };
    let outcomes = join_all((0..10_000).map(each)).await;
    let succeeded = outcomes.iter().filter(|it| matches!(it, Ok(true))).count() as i64;
    calls.shutdown().await;
    assert!((1..10_000).contains(&succeeded), "{succeeded}");
    let states = "SELECT state, count(*) FROM staunch_idempotency WHERE expires > now() GROUP BY 1";
    let states: Vec<(String, i64)> = sqlx::query_as(states).fetch_all(&direct).await.unwrap();
    assert_eq!(states, [("done".to_owned(), succeeded)]);
}

#[tokio::test]
async fn every_part_works_behind_pgbouncer() {
    let server = Postgres::start().await;
    let bouncer = PgBouncer::start(&server).await;
    let url = server.url_via(bouncer.port());
    let pool = PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql("CREATE TABLE items (id serial)").execute(&pool).await.unwrap();
    let parts = Part::all(&url).await;
    assert_eq!(join_all(parts.iter().map(|part| part.burst(100, ms(60_000)))).await, [100; 3]);

    let store = idempotency::PostgresStore::new(pool.clone()).await.unwrap();
    let calls = Idempotency::new("payout", store);
    let pay = async |number| {
        let mut tx = pool.begin().await.unwrap();
        if let idempotency::InTransaction::First(claim) =
            calls.claim_in(&mut tx, &key(number)).await.unwrap()
        {
            claim.complete(&mut tx, number).await.unwrap();
        }
        tx.commit().await.unwrap();
        charge(&calls, number).await.unwrap().replayed
    };
    assert_eq!(join_all((0..50).map(pay)).await, [true; 50]);
}

#[tokio::test]
async fn callers_who_leave_at_any_point_leave_no_key_claimed_whose_work_never_ran() {
    let (server, direct, _) = start().await;
    let store = idempotency::PostgresStore::connect(server.url()).await.unwrap();
    let (calls, ran) = (Idempotency::new("charge", store), &AtomicU64::new(0));
    let leave = async |number: u64, patience| {
        let work = || std::future::ready(Ok::<_, ()>(ran.fetch_add(1, Relaxed)));
        drop(timeout(patience, calls.run(&key(number), work)).await);
    };
    for round in 0..30 {
        join_all((0..30).map(|caller| leave(round * 30 + caller, ms((round + caller) % 12)))).await;
    }
    // This claim reaches the table long after its release.
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(2.5); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE INSERT ON staunch_idempotency FOR EACH ROW
        WHEN (NEW.id = 'charge::5000' AND NEW.state = 'pending') EXECUTE FUNCTION slow()";
    sqlx::raw_sql(slow).execute(&direct).await.unwrap();
    leave(5000, ms(300)).await;
    tokio::join!(calls.shutdown(), sleep(ms(3000)));
    let live = sqlx::query_scalar("SELECT count(*) FROM staunch_idempotency WHERE expires > now()");
    assert_eq!(ran.load(Relaxed) as i64, live.fetch_one(&direct).await.unwrap_or(-1i64));
}

#[tokio::test]
async fn claims_that_were_never_sent_are_not_released() {
    let (server, direct, proxy) = start().await;
    let store = idempotency::PostgresStore::connect(server.url_via(proxy.port())).await.unwrap();
    let calls = Idempotency::new("charge", store);
    proxy.stall();
    join_all((0..500).map(|number| timeout(ms(300), charge(&calls, number)))).await;
    proxy.restore();
    calls.shutdown().await;
    let rows = sqlx::query_scalar("SELECT count(*) FROM staunch_idempotency").fetch_one(&direct);
    assert_eq!(rows.await.ok(), Some(0i64));
}

#[tokio::test]
async fn callers_who_leave_behind_a_lock_never_hold_over_twice_the_pool() {
    let (server, direct, _) = start().await;
    let parts = Part::all(&format!("{}?application_name=app", server.url())).await;
    let mut blocker = direct.begin().await.unwrap();
    let lock = "LOCK items, staunch_idempotency, staunch_sagas";
    sqlx::query(lock).execute(&mut *blocker).await.unwrap();
    for _ in 0..24 {
        join_all(parts.iter().map(|part| part.burst(8, ms(500)))).await;
    }
    let backends = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'app'";
    let backends: i64 = sqlx::query_scalar(backends).fetch_one(&direct).await.unwrap();
    assert!(backends <= i64::from(3 * 2 * POOL), "{backends}");
    drop(blocker);
    join_all(parts.iter().map(Part::recovers)).await;
}

#[test]
fn every_part_outlives_the_runtime_that_made_it() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (server, ..) = runtime().block_on(start());
    let parts = runtime().block_on(Part::all(&server.url()));
    for part in parts.iter().chain(&parts) {
        assert!(runtime().block_on(part.write()));
    }
}
