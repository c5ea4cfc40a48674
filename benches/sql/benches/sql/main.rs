//! Lazy transactions, two ways to guard a row, and sagas, on real servers.

mod contention;
mod lazy;
mod sagas;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{runtime::Runtime, task::JoinSet};

fn main() {
    let runtime = Runtime::new().unwrap();
    let _inside = runtime.enter();
    let server = runtime.block_on(testkit::Postgres::start());
    let statements = &[
        "SELECT price FROM products WHERE id = $1",
        "UPDATE products SET price = price + 1 WHERE id = $1",
    ];
    lazy::run::<sqlx::Postgres>(&runtime, &server.url(), "Postgres", statements);
    for flavor in testkit::Flavor::ALL {
        let server = runtime.block_on(testkit::MySql::start(flavor));
        let statements = &[
            "SELECT price FROM products WHERE id = ?",
            "UPDATE products SET price = price + 1 WHERE id = ?",
        ];
        lazy::run::<sqlx::MySql>(&runtime, &server.url(), &format!("{flavor:?}"), statements);
    }
    contention::run(&runtime, &server.url());
    sagas::run(&runtime, &server.url(), "Sagas, with no sync to disk");
    let durable = runtime.block_on(testkit::Postgres::start_with(&["fsync=on"]));
    sagas::run(&runtime, &durable.url(), "Sagas, synced to disk");
}

/// Times `operations` calls of `work`, which is given each call's number, shared among `callers`.
fn time<F: Future<Output = ()> + Send>(
    runtime: &Runtime,
    callers: u32,
    operations: u64,
    work: impl Fn(u64) -> F + Clone + Send + 'static,
) -> Duration {
    let (next, started, mut tasks) = (Arc::new(AtomicU64::new(0)), Instant::now(), JoinSet::new());
    for _ in 0..callers {
        let (next, work) = (next.clone(), work.clone());
        tasks.spawn(async move {
            while let number = next.fetch_add(1, Relaxed)
                && number < operations
            {
                work(number).await;
            }
        });
    }
    runtime.block_on(tasks.join_all());
    started.elapsed()
}

/// Lets every task borrow `value`.
fn share<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
