//! The outbox beside its rivals. With the argument `backlog` or `old-transaction`, the outbox alone.

mod queues;

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use queues::{NAMES, Queue};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool};
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};

const ROUNDS: usize = 3;
const BACKLOG: u64 = 50_000;
const PRODUCED: u64 = 4_000;

static HANDLED: AtomicU64 = AtomicU64::new(0);
static FIRST_HANDLED_AT: Mutex<Option<Instant>> = Mutex::new(None);

fn handled(count: u64) {
    if HANDLED.fetch_add(count, Relaxed) == 0 {
        *FIRST_HANDLED_AT.lock().unwrap() = Some(Instant::now());
    }
}

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let server =
        runtime.block_on(testkit::Postgres::start_with(&["fsync=on", "synchronous_commit=on"]));
    let url = server.url();
    match std::env::args().nth(1).as_deref() {
        Some("backlog") => measure(&url, "staunch", huge_backlog).map(drop),
        Some("old-transaction") => measure(&url, "staunch", old_transaction).map(drop),
        only => compare(&url, only),
    }
}

fn compare(url: &str, only: Option<&str>) -> Result<()> {
    let mut results = NAMES.map(|_| [const { Vec::new() }; 3]);
    let wanted = |name: &str| only.is_none_or(|only| name == only);
    for _ in 0..ROUNDS {
        for (name, results) in NAMES.iter().zip(&mut results).filter(|it| wanted(it.0)) {
            results[0].push(measure(url, name, drain)?);
            results[1].push(measure(url, name, end_to_end)?);
            results[2].push(measure(url, name, latency)?);
            eprintln!("{name}: {results:.1?}");
        }
    }
    println!(
        "| | Drain a backlog | 32 producers, end to end | Commit to handler, p50 |\n|---|---|---|---|"
    );
    for (name, results) in NAMES.iter().zip(results).filter(|it| wanted(it.0)) {
        let [drain, end_to_end, latency] = results.map(median);
        println!("| {name} | {drain:.0}/s | {end_to_end:.0}/s | {latency:.1} ms |");
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Runs `trial` on a new database and a new runtime, so that nothing of it lasts into the next.
fn measure(
    url: &str,
    name: &str,
    trial: impl AsyncFn(Queue, PgPool) -> Result<f64>,
) -> Result<f64> {
    HANDLED.store(0, Relaxed);
    Runtime::new()?.block_on(async {
        let mut admin = PgConnection::connect(url).await?;
        admin.execute("DROP DATABASE IF EXISTS bench WITH (FORCE)").await?;
        admin.execute("CREATE DATABASE bench").await?;
        let options: sqlx::postgres::PgConnectOptions = url.parse()?;
        let pool = PgPool::connect_with(options.database("bench")).await?;
        pool.execute("CREATE TABLE orders (id bigserial PRIMARY KEY)").await?;
        trial(Queue::open(name, &pool).await?, pool).await.context(name.to_owned())
    })
}

/// Runs `work` while the queue is consumed.
async fn consuming<T>(
    queue: &Queue,
    pool: &PgPool,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        ended = queue.consume(pool.clone()) => bail!("the consumer ended: {ended:?}"),
        result = work => result,
    }
}

async fn until_handled(count: u64) {
    while HANDLED.load(Relaxed) < count {
        sleep(Duration::from_millis(1)).await;
    }
}

async fn until_done(queue: &Queue, pool: &PgPool, count: u64) -> Result<()> {
    until_handled(count).await;
    while !queue.is_empty(pool).await? {
        sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

/// A transaction with one row of its own and one message.
async fn produce(queue: &Queue, pool: &PgPool) -> Result<()> {
    let mut tx = pool.begin().await?;
    sqlx::query("INSERT INTO orders DEFAULT VALUES").execute(&mut *tx).await?;
    queue.enqueue(&mut tx).await?;
    Ok(tx.commit().await?)
}

async fn produce_all(queue: &Queue, pool: &PgPool, count: u64) -> Result<()> {
    let mut producers = JoinSet::new();
    for _ in 0..32 {
        let (queue, pool) = (queue.clone(), pool.clone());
        producers.spawn(async move {
            for _ in 0..count / 32 {
                produce(&queue, &pool).await?;
            }
            anyhow::Ok(())
        });
    }
    producers.join_all().await.into_iter().collect()
}

/// It is timed from the first message handled, so that no queue pays for starting up.
async fn drain(queue: Queue, pool: PgPool) -> Result<f64> {
    for _ in 0..BACKLOG / 500 {
        let mut tx = pool.begin().await?;
        queue.fill(&mut tx, 500).await?;
        tx.commit().await?;
    }
    pool.execute("VACUUM ANALYZE").await?;
    consuming(&queue, &pool, until_done(&queue, &pool, BACKLOG)).await?;
    Ok(BACKLOG as f64 / first_handled_at()?.elapsed().as_secs_f64())
}

fn first_handled_at() -> Result<Instant> {
    FIRST_HANDLED_AT.lock().unwrap().context("nothing was handled")
}

async fn end_to_end(queue: Queue, pool: PgPool) -> Result<f64> {
    consuming(&queue, &pool, async {
        sleep(Duration::from_millis(300)).await;
        let began = Instant::now();
        produce_all(&queue, &pool, PRODUCED).await?;
        until_done(&queue, &pool, PRODUCED).await?;
        Ok(PRODUCED as f64 / began.elapsed().as_secs_f64())
    })
    .await
}

async fn one_latency(queue: &Queue, pool: &PgPool) -> Result<f64> {
    HANDLED.store(0, Relaxed);
    produce(queue, pool).await?;
    let committed = Instant::now();
    until_handled(1).await;
    Ok((first_handled_at()? - committed).as_secs_f64() * 1000.0)
}

async fn latency(queue: Queue, pool: PgPool) -> Result<f64> {
    consuming(&queue, &pool, async {
        let mut times = Vec::new();
        for number in 0..41 {
            sleep(Duration::from_millis(20 + number * 37 % 50)).await;
            times.push(one_latency(&queue, &pool).await?);
        }
        Ok(median(times))
    })
    .await
}

async fn huge_backlog(queue: Queue, pool: PgPool) -> Result<f64> {
    const COUNT: u64 = 10_000_000;
    produce(&queue, &pool).await?;
    let copy = format!(
        "INSERT INTO staunch_outbox (outbox, key, format, payload, due)
         SELECT outbox, key, format, payload, clock_timestamp()
         FROM staunch_outbox, generate_series(2, {COUNT})"
    );
    pool.execute(AssertSqlSafe(copy)).await?;
    consuming(&queue, &pool, until_done(&queue, &pool, COUNT)).await?;
    let rate = COUNT as f64 / first_handled_at()?.elapsed().as_secs_f64();
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find(|line| line.starts_with("VmHWM")).context("no peak memory")?;
    println!("{COUNT} messages at {rate:.0}/s; {peak}");
    Ok(rate)
}

/// Each minute: 1,000 messages a second for 55 s, the latency, and then a burst at full speed.
async fn old_transaction(queue: Queue, pool: PgPool) -> Result<f64> {
    let mut old = PgConnection::connect_with(&pool.connect_options()).await?;
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()").await?;
    println!(
        "| Minute | Commit to handler, p50 | A burst, end to end | Table |\n|---|---|---|---|"
    );
    consuming(&queue, &pool, async {
        for minute in 1..=10 {
            let mut ticks = tokio::time::interval(Duration::from_millis(32));
            HANDLED.store(0, Relaxed);
            for _ in 0..55_000 / 32 {
                ticks.tick().await;
                produce_all(&queue, &pool, 32).await?;
            }
            until_handled(55_000 / 32 * 32).await;
            let mut times = Vec::new();
            for _ in 0..41 {
                sleep(Duration::from_millis(50)).await;
                times.push(one_latency(&queue, &pool).await?);
            }
            let began = Instant::now();
            produce_all(&queue, &pool, PRODUCED).await?;
            until_handled(PRODUCED + 1).await;
            let rate = PRODUCED as f64 / began.elapsed().as_secs_f64();
            let size = "SELECT pg_size_pretty(pg_total_relation_size('staunch_outbox'))";
            let size: String = sqlx::query_scalar(size).fetch_one(&pool).await?;
            println!("| {minute} | {:.1} ms | {rate:.0}/s | {size} |", median(times));
        }
        Ok(0.0)
    })
    .await
}
