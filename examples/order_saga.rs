//! Reserve stock, charge, book shipping. For the second order shipping fails, and the rest is undone.
//!
//! The saga is logged in memory, or in Postgres or MySQL with `DATABASE_URL`. The warehouse and the
//! bank stand for other services, and each has its own SQLite database with a barrier.

use serde::{Deserialize, Serialize};
use sqlx::{Sqlite, query, query_scalar, raw_sql, sqlite::SqlitePoolOptions};
use staunch::{
    Class, Policy,
    saga::{
        Error, MemoryStore, MySqlStore, PostgresStore, Saga, StepError, StepKey,
        barrier::{self, Passage},
    },
    sql::{self, Database},
};

#[derive(Serialize, Deserialize)]
struct Order {
    units: i64,
    cents: i64,
    address: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // They last as long as the program, so the steps can simply borrow them.
    let warehouse: &_ = Box::leak(Box::new(Ledger::open("warehouse", 10).await?));
    let bank: &_ = Box::leak(Box::new(Ledger::open("bank", 5000).await?));

    let orders = Saga::<Order>::builder("order", 1)
        .idempotent_step(
            "reserve",
            &Policy::standard("warehouse"),
            move |step| warehouse.add(step.key(), -step.input().units),
            move |step, _| warehouse.add(step.key(), step.input().units),
        )
        .idempotent_step(
            "charge",
            &Policy::standard("bank"),
            move |step| bank.add(step.key(), -step.input().cents),
            move |step, _| bank.add(step.key(), step.input().cents),
        )
        // The carrier takes no idempotency key, so a booking is never repeated.
        .step(
            "ship",
            &Policy::standard("carrier"),
            |step| async move {
                match &*step.input().address {
                    "the Moon" => Err(StepError::new(Class::Permanent, "no van goes there")),
                    _ => Ok(format!("parcel for {}", step.id())),
                }
            },
            |step, parcel: Option<String>| async move {
                println!("  carrier: cancelling {parcel:?}, or whatever it has for {}", step.id());
                Ok(())
            },
        );
    let orders = match std::env::var("DATABASE_URL") {
        Ok(url) if url.starts_with("mysql") => orders.build(MySqlStore::connect(url).await?)?,
        Ok(url) => orders.build(PostgresStore::connect(url).await?)?,
        Err(_) => orders.build(MemoryStore::new())?,
    };
    tokio::spawn(orders.work()); // finishes the sagas of processes that died

    for address in ["1 High Street", "the Moon"] {
        let id = format!("order-{}", rand::random::<u32>());
        println!("{id}, to {address}:");
        match orders.run(&id, &Order { units: 2, cents: 1500, address: address.into() }).await {
            Ok(((), (), parcel)) => println!("  done: {parcel}"),
            Err(undone @ Error::Undone { .. }) => println!("  {:#}", anyhow::Error::new(undone)),
            Err(other) => return Err(other.into()),
        }
    }
    let left = (warehouse.balance().await?, bank.balance().await?);
    println!("{} units and {} cents are left", left.0, left.1);
    anyhow::ensure!(left == (8, 3500), "only the first order should have had an effect");
    Ok(())
}

/// A participant that keeps one balance.
struct Ledger {
    name: &'static str,
    db: Database<Sqlite>,
}

impl Ledger {
    async fn open(name: &'static str, balance: i64) -> sqlx::Result<Self> {
        let pool = SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
        raw_sql(barrier::MIGRATION).execute(&pool).await?;
        query("CREATE TABLE ledger (balance bigint CHECK (balance >= 0))").execute(&pool).await?;
        query("INSERT INTO ledger VALUES ($1)").bind(balance).execute(&pool).await?;
        Ok(Self { name, db: Database::new(pool) })
    }

    async fn add(&self, key: StepKey, amount: i64) -> Result<(), StepError> {
        let work = async {
            let mut tx = self.db.begin();
            let passage = barrier::enter(&mut tx, key).await?;
            if passage == Passage::Proceed {
                let add = query("UPDATE ledger SET balance = balance + $1").bind(amount);
                add.execute(&mut tx).await?;
            }
            tx.commit().await.map(|()| passage)
        };
        let passage = work.await.map_err(|error| StepError::new(sql::failure(&error), error))?;
        println!("  {}: {amount:+} ({passage:?})", self.name);
        match passage {
            Passage::TooLate => Err(StepError::new(Class::Permanent, "the order was called off")),
            _ => Ok(()),
        }
    }

    async fn balance(&self) -> sqlx::Result<i64> {
        query_scalar("SELECT balance FROM ledger").fetch_one(self.db.pool()).await
    }
}
