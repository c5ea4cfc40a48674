//! `staunch::shutdown` waits for the whole process, so this test has one to itself.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use staunch::{
    idempotency::{Idempotency, Key, MemoryStore},
    lock::Locks,
    redis::Redis,
    sql::Database,
};
use testkit::{Postgres, Proxy, RedisServer};
use tokio::time::{sleep, timeout};

const MOMENT: Duration = Duration::from_millis(20);

static FINISHED: AtomicU32 = AtomicU32::new(0);

async fn slow_work() {
    sleep(MOMENT * 15).await;
    FINISHED.fetch_add(1, SeqCst);
}

#[tokio::test]
async fn shutdown_waits_for_the_background_work_of_each_part() {
    let (calls, key) = (Idempotency::new("a", MemoryStore::new()), Key::once_per_id("k", &1));
    let work = |_| async {
        slow_work().await;
        io::Result::Ok(())
    };
    timeout(MOMENT, calls.call().run_detached(&key.unwrap(), work)).await.unwrap_err();
    staunch::shutdown().await;
    assert_eq!(FINISHED.load(SeqCst), 1);

    let postgres = Postgres::start().await;
    let mut tx = Database::new(sqlx::PgPool::connect_lazy(&postgres.url()).unwrap()).begin();
    tx.after_commit(slow_work());
    timeout(MOMENT, tx.commit()).await.unwrap_err();
    staunch::shutdown().await;
    assert_eq!(FINISHED.load(SeqCst), 2);

    let pool = sqlx::PgPool::connect_lazy(&postgres.url()).unwrap();
    let outbox = staunch::outbox::Outbox::new("test", pool.clone()).await.unwrap();
    for number in 0..2 {
        outbox.enqueue(&mut pool.acquire().await.unwrap(), &number).await.unwrap();
    }
    let courier = outbox.deliver(&staunch::Policy::standard("test"), async |_| {
        FINISHED.fetch_add(1, SeqCst);
        sleep(MOMENT * 100).await;
        Ok(())
    });
    let courier = tokio::spawn(courier.at_once(1).run().unwrap());
    testkit::wait_until("a delivery", || async { FINISHED.load(SeqCst) == 3 }).await;
    staunch::shutdown().await;
    assert_eq!(outbox.count().await.unwrap().waiting, 1);
    courier.await.unwrap();
    assert_eq!(FINISHED.load(SeqCst), 3);

    let redis = RedisServer::start().await;
    let proxy = Proxy::start(redis.port(), 1).await;
    let locks = Locks::new(Redis::connect(redis.url_via(proxy.port())).await.unwrap());
    let guard = locks.try_acquire("order").await.unwrap();
    proxy.stall();
    drop(guard);
    timeout(MOMENT, staunch::shutdown()).await.unwrap_err();
    proxy.restore();
    staunch::shutdown().await;
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "staunch:lock:*"]).await, [""; 0]);
}
