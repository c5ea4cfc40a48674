//! A handler that opens a transaction, looks in a cache, and reads the database on a miss.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use benchkit::{Contender, Table};
use sqlx::{AssertSqlSafe, Encode, Executor, IntoArguments, Type, pool::PoolOptions, query};
use staunch_sql::{Backend, Database};
use tokio::runtime::Runtime;

use crate::{share, time};

static BORROWS: AtomicU64 = AtomicU64::new(0);

async fn is_cached(number: u64, hit_rate: u64, look_up: Duration) -> bool {
    if !look_up.is_zero() {
        tokio::time::sleep(look_up).await;
    }
    // 37 is prime to 100, which spreads the hits evenly.
    number * 37 % 100 < hit_rate
}

/// `read` and `write` each take a product's ID.
pub fn run<DB>(runtime: &Runtime, url: &str, title: &str, [read, write]: &'static [&'static str; 2])
where
    DB: Backend<Arguments: IntoArguments<DB>>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let options = PoolOptions::<DB>::new().max_connections(10).before_acquire(|_, _| {
        BORROWS.fetch_add(1, Relaxed);
        Box::pin(async { Ok(true) })
    });
    let pool = share(options.connect_lazy(url).unwrap());
    let rows = Vec::from_iter((0..10_000).map(|id| format!("({id}, {id})"))).join(",");
    let create = format!(
        "CREATE TABLE products (id bigint PRIMARY KEY, price bigint); INSERT INTO products VALUES {rows}"
    );
    runtime.block_on(pool.execute(AssertSqlSafe(create))).unwrap();
    let db = share(Database::new(pool.clone()));

    let mut table = Table::new(format!("Lazy transactions on {title}"));
    let (slow, none) = (Duration::from_millis(2), Duration::ZERO);
    for (name, callers, hit_rate, look_up, target) in [
        ("0% hits", 500, 0, slow, Some(1.0)),
        ("50% hits", 500, 50, slow, None),
        ("80% hits", 500, 80, slow, Some(4.0)),
        ("95% hits", 500, 95, slow, None),
        ("No look-up, 500 callers", 500, 0, none, Some(0.95)),
        ("No look-up, 1 caller", 1, 0, none, Some(0.95)),
    ] {
        let lazy = move |number: u64| async move {
            let mut tx = db.begin();
            if !is_cached(number, hit_rate, look_up).await {
                query(*read).bind(number as i64 % 10_000).fetch_one(&mut tx).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        let eager = move |number: u64| async move {
            let mut tx = pool.begin().await.unwrap();
            if !is_cached(number, hit_rate, look_up).await {
                query(*read).bind(number as i64 % 10_000).fetch_one(&mut *tx).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        let contenders = vec![
            Contender::new("staunch", |count| time(runtime, callers, count, lazy)),
            Contender::new("`Pool::begin`", |count| time(runtime, callers, count, eager)),
        ];
        table.row(name, 2000, target, contenders);
        if table.wants(name) && !look_up.is_zero() {
            BORROWS.store(0, Relaxed);
            time(runtime, callers, 1000, lazy);
            let ours = BORROWS.swap(0, Relaxed).to_string();
            time(runtime, callers, 1000, eager);
            let name = format!("{name}: borrows in 1,000");
            table.figure(&name, &ours, &BORROWS.load(Relaxed).to_string());
        }
    }

    let writes = [
        ("An update, 500 callers", 500, &share([*write])[..]),
        ("An update, 1 caller", 1, share([*write])),
        ("A read and an update, 1 caller", 1, share([*read, *write])),
    ];
    for (name, callers, statements) in writes {
        let ours = move |number: u64| async move {
            let mut tx = db.begin();
            for sql in statements {
                query(*sql).bind(number as i64 % 10_000).execute(&mut tx).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        let plain = move |number: u64| async move {
            let mut tx = pool.begin().await.unwrap();
            for sql in statements {
                query(*sql).bind(number as i64 % 10_000).execute(&mut *tx).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        let contenders = vec![
            Contender::new("staunch", |count| time(runtime, callers, count, ours)),
            Contender::new("`Pool::begin`", |count| time(runtime, callers, count, plain)),
        ];
        table.row(name, 2000, Some(0.95), contenders);
    }
}
