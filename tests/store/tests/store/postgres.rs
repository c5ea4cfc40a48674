use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use sqlx::{PgPool, postgres::PgPoolOptions};
use staunch::{
    Policy,
    idempotency::{self, Error, Idempotency, StoreError},
    saga::{
        self,
        store::{Lease, Owner, Store},
    },
    sql::Database,
};
use testkit::{PgBouncer, Postgres, Proxy};
use tokio::time::{sleep, timeout};

use crate::support::*;

const POOL: u32 = 4;
/// Longer than a write takes on a busy machine, and shorter than staunch's own limits.
const PATIENCE: Duration = ms(1500);

/// Each part that writes to Postgres, on a pool of its own.
enum Part {
    Records(Idempotency),
    Sagas(saga::PostgresStore),
    Transactions(Database<sqlx::Postgres>),
}

impl Part {
    async fn all(url: &str) -> [Self; 3] {
        let pool = async || {
            let pool = PgPoolOptions::new().max_connections(POOL).connect_lazy(url).unwrap();
            drop(join_all((0..POOL).map(|_| pool.acquire())).await);
            pool
        };
        let records = idempotency::PostgresStore::new(pool().await).await.unwrap();
        [
            Self::Records(Idempotency::new("charge", records)),
            Self::Sagas(saga::PostgresStore::new(pool().await).await.unwrap()),
            Self::Transactions(Database::new(pool().await)),
        ]
    }

    async fn write(&self) -> bool {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        match self {
            Self::Records(calls) => charge(calls, NUMBERS.fetch_add(1, Relaxed)).await.is_ok(),
            Self::Sagas(log) => {
                let lease = Lease { owner: Owner::random(), length: ms(1000) };
                log.renew("order", "17", lease).await.is_ok()
            }
            Self::Transactions(db) => {
                let insert = |mut tx| async move {
                    sqlx::query("INSERT INTO items DEFAULT VALUES")
                        .persistent(false)
                        .execute(&mut tx)
                        .await
                };
                db.run(&Policy::standard("db"), insert).await.is_ok()
            }
        }
    }

    /// Makes `count` writes at once, whose callers leave after `patience`. Gives the successes.
    async fn burst(&self, count: usize, patience: Duration) -> usize {
        let writes = join_all((0..count).map(|_| timeout(patience, self.write()))).await;
        writes.into_iter().filter(|written| *written == Ok(true)).count()
    }

    async fn recovers(&self) {
        testkit::wait_until("full service", || async { self.burst(8, PATIENCE).await == 8 }).await;
    }
}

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
    // The sockets fall silent under load, so each is at another point of its conversation.
    let is_silent = std::cell::Cell::new(false);
    let silence = async {
        sleep(ms(200)).await;
        proxy.silence_open_connections();
        is_silent.set(true);
    };
    let work = async |part: &Part| {
        while !is_silent.get() {
            part.burst(8, PATIENCE).await;
        }
    };
    tokio::join!(silence, join_all(parts.iter().map(work)));
    join_all(parts.iter().map(Part::recovers)).await;
}

#[tokio::test]
async fn callers_who_leave_in_a_stall_do_not_churn_connections() {
    let (server, _, proxy) = start().await;
    let parts = Part::all(&server.url_via(proxy.port())).await;
    let before = proxy.connections();
    proxy.stall_replies();
    for _ in 0..100 {
        let written = join_all(parts.iter().map(|part| part.burst(20, ms(40)))).await;
        assert_eq!(written, [0; 3]);
    }
    proxy.restore();
    join_all(parts.iter().map(Part::recovers)).await;
    let opened = proxy.connections() - before;
    assert!(opened <= u64::from(3 * POOL * 5), "{opened} connections for 6,000 calls");
}

#[tokio::test]
async fn every_part_leaves_a_server_that_has_become_read_only() {
    let (server, direct, proxy) = start().await;
    // The setting binds the sessions that begin under it, as a demoted primary's are bound.
    let mut admin = direct.acquire().await.unwrap();
    let set = "ALTER DATABASE postgres SET default_transaction_read_only = on";
    sqlx::query(set).execute(&mut *admin).await.unwrap();
    let parts = Part::all(&server.url_via(proxy.port())).await;

    let (before, began) = (proxy.connections(), tokio::time::Instant::now());
    for _ in 0..100 {
        assert_eq!(join_all(parts.iter().map(|part| part.burst(4, ms(20)))).await, [0; 3]);
    }
    let allowed = u64::from(3 * 2 * POOL) * (began.elapsed().as_secs() + 2);
    assert!(proxy.connections() - before <= allowed, "{}", proxy.connections() - before);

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
