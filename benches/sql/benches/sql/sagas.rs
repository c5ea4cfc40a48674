//! A saga of three steps that do nothing, beside four statements of its own that log it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use benchkit::{Contender, Table};
use sqlx::{PgPool, query, query_as, raw_sql};
use staunch_policy::Policy;
use staunch_saga::{MemoryStore, PostgresStore, Saga, store::Store};
use tokio::runtime::Runtime;

use crate::{share, time};

const CREATE: &str =
    "INSERT INTO staunch_sagas (saga, id, status, input, progress, owner, entries, due)
    VALUES ($1, $2, 'active', $5, $6, $3, 0, now() + make_interval(secs => $4))
    ON CONFLICT DO NOTHING";
const WRITE: &str =
    "UPDATE staunch_sagas SET entries = $4, status = $5, progress = $6, reason = $7,
        due = CASE $5 WHEN 'active' THEN due ELSE now() + make_interval(secs => $8) END
    WHERE saga = $1 AND id = $2 AND owner = $3 AND entries <= $4";

fn new_id() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("order-{}", NEXT.fetch_add(1, Relaxed))
}

fn define(store: impl Store) -> &'static Saga<String, (u32, u32, u32)> {
    let policy = Policy::standard("steps");
    let saga = Saga::builder("order", 1)
        .step("reserve", &policy, |_| async { Ok(1) }, |_, _| async { Ok(()) })
        .step("charge", &policy, |_| async { Ok(2) }, |_, _| async { Ok(()) })
        .step("ship", &policy, |_| async { Ok(3) }, |_, _| async { Ok(()) });
    share(saga.build(store).unwrap())
}

pub fn run(runtime: &Runtime, url: &str, title: &str) {
    let pool = share(PgPool::connect_lazy(url).unwrap());
    let saga = define(runtime.block_on(PostgresStore::new(pool.clone())).unwrap());
    let order = share("x".repeat(256));
    let (input, progress): &(Vec<u8>, String) = share(runtime.block_on(async {
        saga.run("first", order).await.unwrap();
        let fill = "INSERT INTO staunch_sagas
            SELECT saga, 'old-' || n, status, input, progress, reason, owner, entries, due
            FROM staunch_sagas, generate_series(1, 100000) n;
            ANALYZE staunch_sagas";
        raw_sql(fill).execute(pool).await.unwrap();
        query_as("SELECT input, progress FROM staunch_sagas LIMIT 1").fetch_one(pool).await.unwrap()
    }));
    let ours = move |saga: &'static Saga<_, _>| {
        move |_| async move { assert_eq!(saga.run(&new_id(), order).await.unwrap(), (1, 2, 3)) }
    };
    let bare = move |_| async move {
        let id = new_id();
        let on_row = |sql| query(sql).bind("order").bind(&id).bind([7_u8; 16]);
        on_row(CREATE).bind(30.0).bind(input).bind(progress).execute(pool).await.unwrap();
        for (number, status) in [(1_i64, "active"), (2, "active"), (3, "done")] {
            let write = on_row(WRITE).bind(number).bind(status).bind(progress);
            let written = write.bind(None::<&str>).bind(604_800.0).execute(pool).await;
            assert_eq!(written.unwrap().rows_affected(), 1);
        }
    };

    let mut table = Table::new(title);
    for (name, callers, count) in [("64 callers", 64, 3000), ("1 caller", 1, 200)] {
        let contenders = vec![
            Contender::new("staunch", |count| time(runtime, callers, count, ours(saga))),
            Contender::new("bare writes", |count| time(runtime, callers, count, bare)),
        ];
        table.row(name, count, None, contenders);
    }
    let idle = move |_| async move { assert_eq!(saga.recover().await.unwrap(), 0) };
    let idle = Contender::new("staunch", |count| time(runtime, 1, count, idle));
    table.row("A worker's round with nothing to do", 100, None, vec![idle]);
    let memory = define(MemoryStore::new());
    let memory = Contender::new("staunch", |count| time(runtime, 64, count, ours(memory)));
    table.row("In memory, 64 callers", 10_000, None, vec![memory]);
}
