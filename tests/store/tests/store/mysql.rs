use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use sqlx::{Executor, MySqlPool, query_scalar};
use staunch::idempotency::{Idempotency, MySqlStore};
use testkit::{Flavor, MySql, MySqlDatabase, Proxy};
use tokio::time::timeout;

use crate::{
    parts::{self, POOL, Part},
    support::*,
};

/// The parts, which have each written once through the proxy, and a pool that goes past it.
async fn open(database: MySqlDatabase) -> ([Part; 3], Proxy, MySqlPool) {
    let direct = MySqlPool::connect(&database.admin_url()).await.unwrap();
    direct.execute("CREATE TABLE items (id int)").await.unwrap();
    let proxy = Proxy::start(database.port(), 1).await;
    let parts = Part::all(&database.url_via(proxy.port())).await;
    join_all(parts.iter().map(Part::recovers)).await;
    (parts, proxy, direct)
}

async fn on_both(test: impl AsyncFn(Flavor)) {
    join_all(Flavor::ALL.map(|flavor| test(flavor))).await;
}

#[tokio::test]
async fn every_part_replaces_connections_that_fall_silent() {
    on_both(async |flavor| {
        let (parts, proxy, _) = open(flavor.database().await).await;
        parts::replace_connections_that_fall_silent(&parts, &proxy).await;
    })
    .await;
}

#[tokio::test]
async fn callers_who_leave_in_a_stall_do_not_churn_connections() {
    on_both(async |flavor| {
        let (parts, proxy, _) = open(flavor.database().await).await;
        parts::do_not_churn_connections_in_a_stall(&parts, &proxy).await;
    })
    .await;
}

#[tokio::test]
async fn every_part_leaves_a_server_that_is_read_only_and_outlasts_its_restart() {
    on_both(async |flavor| {
        let mut server = MySql::start(flavor).await;
        let (parts, proxy, direct) = open(*server).await;
        direct.execute("SET GLOBAL read_only = 1").await.unwrap();
        let before = proxy.connections();
        parts::seldom_redial_a_server_that_refuses_writes(&parts, &proxy).await;
        assert!(proxy.connections() >= before + 3);
        server.restart().await;
        join_all(parts.iter().map(Part::recovers)).await;
    })
    .await;
}

#[tokio::test]
async fn callers_who_leave_behind_a_lock_never_hold_over_twice_the_pool() {
    on_both(async |flavor| {
        let (parts, _proxy, direct) = open(flavor.database().await).await;
        let mut blocker = direct.acquire().await.unwrap();
        let lock = "LOCK TABLES items WRITE, staunch_idempotency WRITE, staunch_sagas WRITE";
        blocker.execute(lock).await.unwrap();
        for _ in 0..24 {
            join_all(parts.iter().map(|part| part.burst(8, ms(500)))).await;
            let busy = "SELECT count(*) FROM information_schema.processlist
                WHERE user = 'app' AND db = database() AND command <> 'Sleep'";
            let busy: i64 = query_scalar(busy).fetch_one(&direct).await.unwrap();
            assert!(busy <= i64::from(3 * 2 * POOL), "{busy}");
        }
        blocker.execute("UNLOCK TABLES").await.unwrap();
        join_all(parts.iter().map(Part::recovers)).await;
    })
    .await;
}

#[tokio::test]
async fn callers_who_leave_at_any_point_leave_no_key_claimed_whose_work_never_ran() {
    on_both(async |flavor| {
        let pool = MySqlPool::connect(&flavor.database().await.url()).await.unwrap();
        let calls = Idempotency::new("charge", MySqlStore::new(pool.clone()).await.unwrap());
        let ran = &AtomicU64::new(0);
        let leave = async |number: u64, patience| {
            let work = || std::future::ready(Ok::<_, ()>(ran.fetch_add(1, Relaxed)));
            drop(timeout(patience, calls.run(&key(number), work)).await);
        };
        for round in 0..30 {
            join_all((0..30).map(|caller| leave(round * 30 + caller, ms((round + caller) % 24))))
                .await;
        }
        calls.shutdown().await;
        let live =
            query_scalar("SELECT count(*) FROM staunch_idempotency WHERE state <> 'released'");
        assert_eq!(ran.load(Relaxed) as i64, live.fetch_one(&pool).await.unwrap_or(-1i64));
    })
    .await;
}

#[test]
fn every_part_outlives_the_runtime_that_made_it() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let database = runtime().block_on(Flavor::MariaDb.database());
    runtime().block_on(open(database));
    let parts = runtime().block_on(Part::all(&database.url()));
    for part in parts.iter().chain(&parts) {
        assert!(runtime().block_on(part.write()));
    }
}
