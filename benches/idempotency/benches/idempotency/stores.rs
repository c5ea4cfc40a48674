//! Whole calls, from the request to its result, on each store.

use std::{
    convert::Infallible,
    ops::Range,
    time::{Duration, Instant},
};

use benchkit::{Contender, Table};
use serde::{Deserialize, Serialize};
use sqlx::{MySqlPool, PgPool};
use staunch_idempotency::{Idempotency, Key, MemoryStore, MySqlStore, PostgresStore, RedisStore};
use testkit::{Cluster, Flavor, MySql, Postgres, RedisConfig, RedisServer};
use tokio::{runtime::Runtime, task::JoinSet};

use crate::obvious::{InMemory, OnMySql, OnPostgres, OnRedis};

#[derive(Serialize)]
pub struct Request {
    customer: &'static str,
    cents: u64,
    currency: &'static str,
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    id: u64,
    text: String,
}

impl Receipt {
    /// About `size` bytes as JSON.
    pub fn of(size: usize) -> Self {
        Self { id: 1_234_567, text: "x".repeat(size - 24) }
    }
}

pub trait Charger: Clone + Send + 'static {
    /// Gives a receipt of `size` bytes, and whether it was replayed.
    fn charge(
        &mut self,
        id: String,
        request: &Request,
        size: usize,
    ) -> impl Future<Output = (Receipt, bool)> + Send;
}

impl Charger for Idempotency {
    async fn charge(&mut self, id: String, request: &Request, size: usize) -> (Receipt, bool) {
        let key = Key::once_per_id(id, request).unwrap();
        let outcome =
            self.run(&key, || async { Ok::<_, Infallible>(Receipt::of(size)) }).await.unwrap();
        assert!(outcome.recorded);
        (outcome.value, outcome.replayed)
    }
}

#[derive(Clone, Copy)]
struct Load {
    replay: bool,
    size: usize,
    callers: u64,
    calls: u64,
}

const fn first(size: usize, callers: u64, calls: u64) -> Load {
    Load { replay: false, size, callers, calls }
}

const fn replay(size: usize, callers: u64, calls: u64) -> Load {
    Load { replay: true, size, callers, calls }
}

impl Load {
    fn name(self) -> String {
        let size = match self.size {
            ..1000 => format!("{} B", self.size),
            1000..1_000_000 => format!("{} kB", self.size / 1000),
            _ => format!("{} MB", self.size / 1_000_000),
        };
        let call = if self.replay { "Replay" } else { "First call" };
        format!(
            "{call}, {size}, {} caller{}",
            self.callers,
            if self.callers == 1 { "" } else { "s" }
        )
    }

    async fn drive(self, charger: &impl Charger, orders: Range<u64>) -> Duration {
        let (started, mut callers) = (Instant::now(), JoinSet::new());
        for caller in 0..self.callers {
            let (mut charger, orders) = (charger.clone(), orders.clone());
            callers.spawn(async move {
                for order in orders.skip(caller as usize).step_by(self.callers as usize) {
                    let request =
                        Request { customer: "ada@example.com", cents: order, currency: "EUR" };
                    let (receipt, replayed) =
                        charger.charge(format!("order-{order:09}"), &request, self.size).await;
                    assert_eq!((receipt.text.len() + 24, replayed), (self.size, self.replay));
                }
            });
        }
        callers.join_all().await;
        started.elapsed()
    }

    /// Each round starts from an empty store.
    fn contender<'a>(
        self,
        runtime: &'a Runtime,
        charger: &'a impl Charger,
        empty: &'a dyn Fn(),
    ) -> Contender<'a> {
        Contender::new("by hand", move |calls| {
            empty();
            if self.replay {
                runtime.block_on(Self { replay: false, ..self }.drive(charger, 0..calls));
            }
            runtime.block_on(self.drive(charger, 0..calls))
        })
    }
}

const SMALL: Load = first(100, 64, 100_000);

/// A row for each load and its target.
fn compare(
    table: &mut Table,
    runtime: &Runtime,
    (ours, theirs): (&Idempotency, &impl Charger),
    empty: &dyn Fn(),
    loads: &[(Load, Option<f64>)],
) {
    for &(load, target) in loads {
        let contenders =
            vec![load.contender(runtime, ours, empty), load.contender(runtime, theirs, empty)];
        table.row(&load.name(), load.calls, target, contenders);
    }
}

/// By how much `size` grows for each record of 100 B.
fn growth(runtime: &Runtime, charger: &impl Charger, load: Load, size: &dyn Fn() -> u64) -> String {
    let before = size();
    runtime.block_on(load.drive(charger, 0..load.calls));
    format!("{} B", (size() - before) / load.calls)
}

const RECORD_SIZE: &str = "Bytes for each record of 100 B";

fn logged() -> RedisConfig {
    // A rewrite of the log would fall on whoever's round it is.
    RedisConfig::new().set("appendonly", "yes").set("auto-aof-rewrite-percentage", 0)
}

fn on_redis(runtime: &Runtime) {
    let mut table = Table::new("Idempotency on one Redis");
    let server: RedisServer = runtime.block_on(logged().start());
    let ours =
        Idempotency::new("charge", runtime.block_on(RedisStore::connect(server.url())).unwrap());
    let patient =
        redis::AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(5)));
    let client = redis::Client::open(server.url()).unwrap();
    let theirs = OnRedis(
        runtime.block_on(client.get_multiplexed_async_connection_with_config(&patient)).unwrap(),
    );
    let empty = || runtime.block_on(server.execute(&["FLUSHALL"]));
    let loads = [
        (first(100, 256, 20_000), Some(1.5)),
        (replay(100, 256, 20_000), None),
        (first(100, 1, 2000), Some(1.0 / 1.1)),
        (replay(100, 1, 2000), Some(1.0 / 1.1)),
        (first(10_000, 256, 2048), None),
        (replay(10_000, 256, 2048), None),
        (first(1_000_000, 1, 10), None),
        (replay(1_000_000, 1, 10), None),
    ];
    compare(&mut table, runtime, (&ours, &theirs), &empty, &loads);
    if table.wants(RECORD_SIZE) {
        let used = || runtime.block_on(server.info("used_memory")).parse().unwrap();
        empty();
        let size = growth(runtime, &ours, SMALL, &used);
        empty();
        table.figure(
            RECORD_SIZE,
            &size,
            &format!("by hand {}", growth(runtime, &theirs, SMALL, &used)),
        );
    }

    runtime.block_on(server.execute(&["CONFIG", "SET", "appendonly", "no"]));
    let mut table = Table::new("Idempotency on one Redis with no append-only file");
    compare(&mut table, runtime, (&ours, &theirs), &empty, &loads[..1]);
}

fn on_cluster(runtime: &Runtime) {
    let mut table = Table::new("Idempotency on a Cluster of three");
    let loads = [
        (first(100, 256, 10_000), Some(1.0)),
        (replay(100, 256, 10_000), None),
        (first(100, 1, 1000), None),
    ];
    if !loads.iter().any(|(load, _)| table.wants(&load.name())) {
        return;
    }
    let cluster = runtime.block_on(Cluster::start(logged()));
    let ours =
        Idempotency::new("charge", runtime.block_on(RedisStore::connect(cluster.url())).unwrap());
    let client = redis::cluster::ClusterClient::new([cluster.url()]).unwrap();
    let theirs = OnRedis(runtime.block_on(client.get_async_connection()).unwrap());
    let empty =
        || cluster.nodes.iter().for_each(|node| runtime.block_on(node.execute(&["FLUSHALL"])));
    compare(&mut table, runtime, (&ours, &theirs), &empty, &loads);
}

fn on_postgres(runtime: &Runtime) {
    let mut table = Table::new("Idempotency on Postgres");
    let loads = [
        (first(100, 256, 5000), Some(5.0)),
        (replay(100, 256, 5000), None),
        (first(10_000, 256, 1024), None),
        (first(100, 64, 2048), None),
        (first(100, 8, 1024), None),
        (first(100, 1, 300), Some(0.9)),
    ];
    if !loads.iter().any(|(load, _)| table.wants(&load.name())) && !table.wants(RECORD_SIZE) {
        return;
    }
    let server = runtime.block_on(Postgres::start_with(&["fsync=on"]));
    let pool = runtime.block_on(PgPool::connect(&server.url())).unwrap();
    let execute =
        |sql: &'static str| _ = runtime.block_on(sqlx::raw_sql(sql).execute(&pool)).unwrap();
    execute(OnPostgres::TABLE);
    let ours =
        Idempotency::new("charge", runtime.block_on(PostgresStore::new(pool.clone())).unwrap());
    let theirs = OnPostgres(pool.clone());
    let empty = || execute("TRUNCATE staunch_idempotency, obvious");
    compare(&mut table, runtime, (&ours, &theirs), &empty, &loads);
    if table.wants(RECORD_SIZE) {
        let on_disk = || {
            let query = "SELECT pg_total_relation_size('staunch_idempotency') + pg_total_relation_size('obvious')";
            runtime.block_on(sqlx::query_scalar::<_, i64>(query).fetch_one(&pool)).unwrap() as u64
        };
        empty();
        let load = Load { calls: 5000, ..SMALL };
        let size = growth(runtime, &ours, load, &on_disk);
        table.figure(
            RECORD_SIZE,
            &size,
            &format!("by hand {}", growth(runtime, &theirs, load, &on_disk)),
        );
    }
    runtime.block_on(pool.close());
}

fn on_mysql(runtime: &Runtime, flavor: Flavor) {
    let mut table = Table::new(format!("Idempotency on {flavor:?}"));
    let loads = [
        (first(100, 256, 5000), Some(3.0)),
        (replay(100, 256, 5000), None),
        (first(10_000, 256, 1024), None),
        (first(100, 8, 1024), None),
        (first(100, 1, 300), None),
    ];
    if !loads.iter().any(|(load, _)| table.wants(&load.name())) {
        return;
    }
    let server =
        runtime.block_on(MySql::start_with(flavor, &["--innodb-flush-log-at-trx-commit=1"]));
    let pool = runtime.block_on(MySqlPool::connect(&server.url())).unwrap();
    let execute =
        |sql: &'static str| _ = runtime.block_on(sqlx::raw_sql(sql).execute(&pool)).unwrap();
    execute(OnMySql::TABLE);
    let ours = Idempotency::new("charge", runtime.block_on(MySqlStore::new(pool.clone())).unwrap());
    let empty = || execute("TRUNCATE staunch_idempotency; TRUNCATE obvious");
    compare(&mut table, runtime, (&ours, &OnMySql(pool.clone())), &empty, &loads);
    runtime.block_on(pool.close());
}

/// This process's resident bytes, on systems that have `ps`.
fn resident() -> u64 {
    let ps = std::process::Command::new("ps")
        .args(["-o", "rss=", "-p", &std::process::id().to_string()])
        .output();
    String::from_utf8(ps.unwrap().stdout).unwrap().trim().parse::<u64>().unwrap() * 1024
}

fn in_memory(runtime: &Runtime) {
    const LIVE: u64 = 1_000_000;
    fn contender<'a>(
        runtime: &'a Runtime,
        charger: &'a impl Charger,
        load: Load,
        mut next: u64,
    ) -> Contender<'a> {
        Contender::new("by hand", move |calls| {
            next += calls;
            runtime.block_on(load.drive(charger, next - calls..next))
        })
    }
    let mut table = Table::new("Idempotency in memory, with a million live keys");
    let loads = [
        (first(100, 1, 20_000), LIVE),
        (first(100, 256, 20_000), LIVE + LIVE * u64::from(benchkit::scale())),
        (replay(100, 1, 20_000), 0),
        (replay(100, 256, 20_000), 0),
    ];
    if !loads.iter().any(|(load, _)| table.wants(&load.name())) && !table.wants(RECORD_SIZE) {
        return;
    }
    let store = MemoryStore::new().max_bytes((benchkit::scale() as usize) << 30);
    let (ours, theirs) = (Idempotency::new("charge", store), InMemory::default());
    let fill = first(100, 1, LIVE);
    let sizes =
        (growth(runtime, &ours, fill, &resident), growth(runtime, &theirs, fill, &resident));
    for (load, from) in loads {
        let contenders =
            vec![contender(runtime, &ours, load, from), contender(runtime, &theirs, load, from)];
        table.row(&load.name(), load.calls, None, contenders);
    }
    table.figure(RECORD_SIZE, &sizes.0, &format!("by hand {}", sizes.1));
}

pub fn run() {
    let runtime = Runtime::new().unwrap();
    on_redis(&runtime);
    on_cluster(&runtime);
    on_postgres(&runtime);
    Flavor::ALL.into_iter().for_each(|flavor| on_mysql(&runtime, flavor));
    in_memory(&runtime);
}
