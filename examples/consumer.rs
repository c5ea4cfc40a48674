//! A consumer that is killed in the middle, and still makes one row and one event for each message.
//!
//! An outbox stands in for the broker: it delivers each payment at least once. The consumer credits
//! it and enqueues a receipt, in one transaction that commits once for each message.
//!
//! It needs Postgres or MySQL at `DATABASE_URL`, and fails unless every count is right.

#[path = "orders/dialect.rs"]
mod dialect;

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use dialect::sql;
use sqlx::{
    Encode, Executor, FromRow, IntoArguments, MySqlPool, PgPool, Pool, Type, query, query_as,
};
use staunch::{
    Policy,
    idempotency::{self, Idempotency, Key, MySqlStore, PostgresStore, Store},
    outbox::{self, Delivery, DeliveryError, Outbox},
    sql::{Backend, Database},
};

const PAYMENTS: i64 = 200;
/// Short, so that the second consumer need not wait 30 s for the first one's messages.
const LEASE: Duration = Duration::from_secs(2);

struct Service<DB: Backend + outbox::Backend> {
    db: Database<DB>,
    policy: Policy,
    credits: Idempotency,
    payments: Outbox<i64, DB>,
    receipts: Outbox<i64, DB>,
}

// The bounds are here only because this program runs on two databases.
impl<DB> Service<DB>
where
    DB: Backend<Arguments: IntoArguments<DB>> + idempotency::Backend + outbox::Backend,
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    String: for<'q> Encode<'q, DB> + Type<DB>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
{
    async fn open(pool: Pool<DB>, records: impl Store) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            policy: Policy::standard("database"),
            credits: Idempotency::new("consumer-credit", records),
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
            query(sql::<DB>("INSERT INTO consumer_credits VALUES ($1)"))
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
        let publish =
            query(sql::<DB>("INSERT INTO consumer_events VALUES ($1, $2) ON CONFLICT DO NOTHING"));
        publish
            .bind(receipt.key().to_owned())
            .bind(receipt.message())
            .execute(self.db.pool())
            .await?;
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

    async fn run(self: Arc<Self>) -> anyhow::Result<()> {
        if let Some(role) = env::args().nth(1) {
            return self.consume(role == "doomed").await;
        }
        let tables = "DROP TABLE IF EXISTS consumer_credits, consumer_events;
        CREATE TABLE consumer_credits (payment bigint);
        CREATE TABLE consumer_events (id varchar(64) PRIMARY KEY, payment bigint)";
        self.db.pool().execute(tables).await?;
        let mut tx = self.db.begin();
        for payment in 0..PAYMENTS {
            self.payments.enqueue(&mut tx, &payment).await?;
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
            let (rows, payments): (i64, i64) = query_as(count).fetch_one(self.db.pool()).await?;
            println!("{rows} {what} for {payments} payments.");
            ensure!((rows, payments) == (PAYMENTS, PAYMENTS), "there should be {PAYMENTS} of each");
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match env::var("DATABASE_URL") {
        Ok(url) if url.starts_with("mysql") => {
            let pool = MySqlPool::connect(&url).await?;
            Service::open(pool.clone(), MySqlStore::new(pool).await?).await?.run().await
        }
        Ok(url) => {
            let pool = PgPool::connect(&url).await?;
            Service::open(pool.clone(), PostgresStore::new(pool).await?).await?.run().await
        }
        Err(_) => {
            println!("This example needs Postgres or MySQL. Set DATABASE_URL.");
            Ok(())
        }
    }
}
