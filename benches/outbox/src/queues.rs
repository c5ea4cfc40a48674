//! Each queue, set up as its own docs advise for throughput. All deliver at least once.

use std::time::Duration;

use anyhow::Result;
use apalis::prelude::{BoxDynError, ParallelizeExt, TaskBuilder, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use graphile_worker::{
    IntoTaskHandlerResult, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions,
};
use pgmq::PGMQueueExt;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool, Postgres, query, query_scalar, types::Json};
use staunch::{Policy, outbox::Outbox};

use crate::handled;

const BATCH: usize = 1000;
const PGMQ_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    text: String,
}

pub fn event() -> Event {
    Event { text: "x".repeat(200) }
}

impl TaskHandler for Event {
    const IDENTIFIER: &'static str = "bench";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {
        handled(1);
    }
}

pub const NAMES: [&str; 5] =
    ["staunch", "staunch, not idempotent", "pgmq", "graphile_worker", "apalis-postgres"];

#[derive(Clone)]
pub enum Queue {
    Staunch { outbox: Outbox<Event, Postgres>, idempotent: bool },
    Pgmq(PGMQueueExt),
    Graphile,
    Apalis,
}

fn graphile(pool: &PgPool) -> WorkerOptions {
    let options = WorkerOptions::default().pg_pool(pool.clone()).define_job::<Event>();
    let options = options.concurrency(64).listen_os_shutdown_signals(false);
    let options = options.local_queue(LocalQueueConfig::default().with_size(BATCH));
    options.complete_job_batch_delay(Duration::from_millis(5))
}

impl Queue {
    pub async fn open(name: &str, pool: &PgPool) -> Result<Self> {
        Ok(match name {
            "pgmq" => {
                let queue = PGMQueueExt::new_with_pool(pool.clone()).await;
                queue.install_sql_from_embedded().await?;
                queue.create("bench").await?;
                Self::Pgmq(queue)
            }
            "graphile_worker" => graphile(pool).init().await.map(|_| Self::Graphile)?,
            "apalis-postgres" => PostgresStorage::setup(pool).await.map(|()| Self::Apalis)?,
            _ => {
                let outbox = Outbox::new("bench", pool.clone()).await?;
                Self::Staunch { outbox, idempotent: name == "staunch" }
            }
        })
    }

    pub async fn enqueue(&self, tx: &mut PgConnection) -> Result<()> {
        match self {
            Self::Staunch { outbox, .. } => outbox.enqueue(tx, &event()).await?,
            Self::Pgmq(queue) => _ = queue.send_with_cxn("bench", &event(), tx).await?,
            Self::Graphile => {
                let add = query("SELECT 1 FROM graphile_worker.add_job('bench', $1::json)");
                add.bind(Json(event())).execute(tx).await?;
            }
            Self::Apalis => {
                let task = TaskBuilder::new(serde_json::to_vec(&event())?).build();
                apalis_postgres::queries::push_tasks(tx, "bench", vec![task]).await?;
            }
        }
        Ok(())
    }

    /// Enqueues many messages, for a backlog.
    pub async fn fill(&self, tx: &mut PgConnection, count: u64) -> Result<()> {
        if let Self::Graphile = self {
            let add = "SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
                SELECT ('bench', $1::json, NULL, NULL, NULL, NULL, NULL, NULL)::graphile_worker.job_spec
                FROM generate_series(1, $2)
            ))";
            query(add).bind(Json(event())).bind(count as i64).execute(tx).await?;
            return Ok(());
        }
        for _ in 0..count {
            self.enqueue(tx).await?;
        }
        Ok(())
    }

    pub async fn is_empty(&self, pool: &PgPool) -> Result<bool> {
        let sql = match self {
            Self::Staunch { .. } => "SELECT NOT EXISTS (SELECT FROM staunch_outbox)",
            Self::Pgmq(_) => "SELECT NOT EXISTS (SELECT FROM pgmq.q_bench)",
            Self::Graphile => "SELECT NOT EXISTS (SELECT FROM graphile_worker._private_jobs)",
            Self::Apalis => "SELECT NOT EXISTS (SELECT FROM apalis.jobs WHERE status <> 'Done')",
        };
        Ok(query_scalar(sql).fetch_one(pool).await?)
    }

    /// Consumes until its runtime is dropped.
    pub async fn consume(&self, pool: PgPool) -> Result<()> {
        match self {
            Self::Staunch { outbox, idempotent } => {
                let courier = outbox.deliver(&Policy::standard("bench"), async |_| {
                    handled(1);
                    Ok(())
                });
                if *idempotent { courier.idempotent() } else { courier }.run()?.await;
            }
            Self::Pgmq(queue) => {
                // One reader for each core.
                let other = queue.clone();
                tokio::spawn(async move { poll_pgmq(&other).await.unwrap() });
                poll_pgmq(queue).await?;
            }
            Self::Graphile => graphile(&pool).init().await?.run().await?,
            Self::Apalis => {
                let config = Config::default().queue("bench").batch_size(BATCH).lock_tasks(false);
                let backend = PostgresStorage::new(&pool).with_config(config).with_pubsub();
                let worker = WorkerBuilder::new("bench").backend(backend).parallelize(tokio::spawn);
                worker.build(handle).run().await?;
            }
        }
        Ok(())
    }
}

async fn handle(_: Event) -> Result<(), BoxDynError> {
    handled(1);
    Ok(())
}

async fn poll_pgmq(queue: &PGMQueueExt) -> Result<()> {
    loop {
        let batch = queue.read_batch::<Event, ()>("bench", 30, BATCH as i32).await?;
        if !batch.is_empty() {
            handled(batch.len() as u64);
            queue.delete_batch("bench", &Vec::from_iter(batch.iter().map(|it| it.msg_id))).await?;
        }
        if batch.len() < BATCH {
            tokio::time::sleep(PGMQ_POLL).await;
        }
    }
}
