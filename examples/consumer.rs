//! A consumer that is killed in the middle, and still makes one row and one event for each message.
//!
//! An outbox stands in for the broker: it delivers each payment at least once. The consumer credits
//! it and enqueues a receipt, in one transaction that commits once for each message.
//!
//! It needs Postgres at `DATABASE_URL`, and fails unless every count is right.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use sqlx::{PgPool, Postgres, query, query_as, raw_sql};
use staunch::{
    Policy,
    idempotency::{Idempotency, Key, PostgresStore},
    outbox::{Delivery, DeliveryError, Outbox},
    sql::Database,
};

const PAYMENTS: i64 = 200;
/// Short, so that the second consumer need not wait 30 s for the first one's messages.
const LEASE: Duration = Duration::from_secs(2);

struct Service {
    db: Database<Postgres>,
    policy: Policy,
    credits: Idempotency,
    payments: Outbox<i64, Postgres>,
    receipts: Outbox<i64, Postgres>,
}

impl Service {
    async fn open(url: &str) -> anyhow::Result<Arc<Self>> {
        let pool = PgPool::connect(url).await?;
        Ok(Arc::new(Self {
            policy: Policy::standard("database"),
            credits: Idempotency::new("consumer-credit", PostgresStore::new(pool.clone()).await?),
            payments: Outbox::new("consumer-payments", pool.clone()).await?,
            receipts: Outbox::new("consumer-receipts", pool.clone()).await?,
            db: Database::new(pool),
        }))
    }

    /// The row, the event and the memory of this message all commit together.
    async fn credit(&self, delivery: &Delivery<i64>) -> Result<(), DeliveryError> {
        let payment = delivery.message();
        let key = Key::once_per_id(delivery.key(), payment)?;
        let credit = self.db.run_once(&self.policy, &self.credits, &key, |mut tx| async move {
            query("INSERT INTO consumer_credits VALUES ($1)")
                .bind(payment)
                .execute(&mut tx)
                .await?;
            self.receipts.enqueue(&mut tx, payment).await
        });
        if credit.await?.replayed {
            println!("Payment {payment} came again, and changed nothing.");
        }
        Ok(())
    }

    /// Stands in for a service that honours idempotency keys.
    async fn publish(&self, receipt: &Delivery<i64>) -> Result<(), DeliveryError> {
        let publish = query("INSERT INTO consumer_events VALUES ($1, $2) ON CONFLICT DO NOTHING");
        publish.bind(receipt.key()).bind(receipt.message()).execute(self.db.pool()).await?;
        Ok(())
    }

    async fn consume(self: Arc<Self>, is_doomed: bool) -> anyhow::Result<()> {
        let (policy, this) = (Policy::standard("consumer"), self.clone());
        let payments = self.payments.deliver(&policy, move |delivery| {
            let this = this.clone();
            async move {
                this.credit(&delivery).await?;
                if is_doomed && *delivery.message() == PAYMENTS / 2 {
                    println!("Payment {} is credited, and not acknowledged.", delivery.message());
                    std::future::pending().await
                }
                Ok(())
            }
        });
        let this = self.clone();
        let receipts = self.receipts.deliver(&Policy::standard("events"), move |receipt| {
            let this = this.clone();
            async move { this.publish(&receipt).await }
        });
        tokio::spawn(payments.idempotent().lease(LEASE).run()?);
        tokio::spawn(receipts.idempotent().lease(LEASE).run()?);
        while self.payments.count().await?.waiting + self.receipts.count().await?.waiting > 0 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Ok(url) = env::var("DATABASE_URL") else {
        println!("This example needs Postgres. Set DATABASE_URL.");
        return Ok(());
    };
    let service = Service::open(&url).await?;
    if let Some(role) = env::args().nth(1) {
        return service.consume(role == "doomed").await;
    }
    let tables = "DROP TABLE IF EXISTS consumer_credits, consumer_events;
        CREATE TABLE consumer_credits (payment bigint);
        CREATE TABLE consumer_events (key text PRIMARY KEY, payment bigint)";
    raw_sql(tables).execute(service.db.pool()).await?;
    let mut tx = service.db.begin();
    for payment in 0..PAYMENTS {
        service.payments.enqueue(&mut tx, &payment).await?;
    }
    tx.commit().await?;

    let consumer = || env::current_exe().map(Command::new);
    let mut doomed = consumer()?.arg("doomed").stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(doomed.stdout.take().context("no output")?).lines();
    println!("{} Killing the consumer.", output.next().context("it ended too soon")??);
    doomed.kill()?;
    doomed.wait()?;
    ensure!(consumer()?.arg("survivor").status()?.success(), "the second consumer failed");

    for (what, count) in [
        ("credits", "SELECT count(*), count(DISTINCT payment) FROM consumer_credits"),
        ("events", "SELECT count(*), count(DISTINCT payment) FROM consumer_events"),
    ] {
        let (rows, payments): (i64, i64) = query_as(count).fetch_one(service.db.pool()).await?;
        println!("{rows} {what} for {payments} payments.");
        ensure!((rows, payments) == (PAYMENTS, PAYMENTS), "there should be {PAYMENTS} of each");
    }
    Ok(())
}
