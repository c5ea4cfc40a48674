//! Each part that writes to a SQL server, and what must hold of them all on any such server.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use sqlx::{Executor, MySql, Pool, Postgres, pool::PoolOptions};
use staunch::{
    Policy,
    idempotency::{self, Idempotency},
    saga::{
        self,
        store::{Lease, Owner, Store},
    },
    sql::{Backend, Database},
};
use testkit::Proxy;
use tokio::time::{sleep, timeout};

use crate::support::*;

pub const POOL: u32 = 4;
/// Longer than a write takes on a busy machine, and shorter than staunch's own limits.
const PATIENCE: Duration = ms(1500);

/// Each has a pool of its own.
pub enum Part {
    Records(Idempotency),
    Sagas(Box<dyn Store>),
    Postgres(Database<Postgres>),
    MySql(Database<MySql>),
}

async fn pool<DB: sqlx::Database>(url: &str) -> Pool<DB> {
    let pool = PoolOptions::new().max_connections(POOL).connect_lazy(url).unwrap();
    drop(join_all((0..POOL).map(|_| pool.acquire())).await);
    pool
}

async fn insert<DB: Backend>(db: &Database<DB>) -> bool {
    let insert = |mut tx: staunch::sql::Lent<DB>| async move {
        tx.execute("INSERT INTO items VALUES (1)").await.map(drop)
    };
    db.run(&Policy::standard("db"), insert).await.is_ok()
}

impl Part {
    pub async fn all(url: &str) -> [Self; 3] {
        if url.starts_with("mysql") {
            let records = idempotency::MySqlStore::new(pool(url).await).await.unwrap();
            return [
                Self::Records(Idempotency::new("charge", records)),
                Self::Sagas(Box::new(saga::MySqlStore::new(pool(url).await).await.unwrap())),
                Self::MySql(Database::new(pool(url).await)),
            ];
        }
        let records = idempotency::PostgresStore::new(pool(url).await).await.unwrap();
        [
            Self::Records(Idempotency::new("charge", records)),
            Self::Sagas(Box::new(saga::PostgresStore::new(pool(url).await).await.unwrap())),
            Self::Postgres(Database::new(pool(url).await)),
        ]
    }

    pub async fn write(&self) -> bool {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        match self {
            Self::Records(calls) => charge(calls, NUMBERS.fetch_add(1, Relaxed)).await.is_ok(),
            Self::Sagas(log) => {
                let lease = Lease { owner: Owner::random(), length: ms(1000) };
                log.renew("order", "17", lease).await.is_ok()
            }
            Self::Postgres(db) => insert(db).await,
            Self::MySql(db) => insert(db).await,
        }
    }

    /// Makes `count` writes at once, whose callers leave after `patience`. Gives the successes.
    pub async fn burst(&self, count: usize, patience: Duration) -> usize {
        let writes = join_all((0..count).map(|_| timeout(patience, self.write()))).await;
        writes.into_iter().filter(|written| *written == Ok(true)).count()
    }

    pub async fn recovers(&self) {
        testkit::wait_until("full service", || async { self.burst(8, PATIENCE).await == 8 }).await;
    }
}

pub async fn replace_connections_that_fall_silent(parts: &[Part], proxy: &Proxy) {
    // The sockets fall silent under load, so each is at another point of its conversation.
    let is_silent = Cell::new(false);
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

pub async fn do_not_churn_connections_in_a_stall(parts: &[Part], proxy: &Proxy) {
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

pub async fn seldom_redial_a_server_that_refuses_writes(parts: &[Part], proxy: &Proxy) {
    let (before, began) = (proxy.connections(), tokio::time::Instant::now());
    for _ in 0..100 {
        assert_eq!(join_all(parts.iter().map(|part| part.burst(4, ms(20)))).await, [0; 3]);
    }
    let allowed = u64::from(3 * 2 * POOL) * (began.elapsed().as_secs() + 2);
    assert!(proxy.connections() - before <= allowed, "{}", proxy.connections() - before);
}
