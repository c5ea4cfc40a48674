//! A business state machine: two payers and a cancellation race for each order, and one wins.
//!
//! `cargo run --example order_states --features full` keeps the states in memory, or in the Redis at `REDIS_URL`.

mod common;

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use staunch::idempotency::{MemoryStore, Move, StateMachine};

#[tokio::main]
async fn main() -> Result<()> {
    let orders = StateMachine::builder("order", "pending")
        .allow("pending", ["paid", "cancelled"])
        .allow("paid", ["shipped", "refunded"])
        .allow("shipped", ["delivered"])
        .ttl(Duration::from_secs(3600));
    let orders = match common::redis_store().await? {
        Some(store) => orders.build(store)?,
        None => orders.build(MemoryStore::new())?,
    };

    for _ in 0..4 {
        let id = format!("{:08x}", rand::random::<u32>());
        orders.start(&id).await?;
        println!("order {id}");

        let racers = [("the card", "paid"), ("the wallet", "paid"), ("the customer", "cancelled")];
        let answers = try_join_all(racers.map(|(who, to)| attempt(&orders, &id, who, to))).await?;
        let winners = answers.iter().filter(|answer| **answer == Move::Applied).count();
        ensure!(winners == 1, "{winners} racers were told that they won");

        attempt(&orders, &id, "the warehouse", "shipped").await?;
    }
    Ok(())
}

async fn attempt(orders: &StateMachine, id: &str, who: &str, to: &str) -> Result<Move> {
    tokio::time::sleep(Duration::from_millis(rand::random_range(0..20))).await;
    let answer = orders.advance(id, to).await?;
    match &answer {
        Move::Applied => println!("  {who} made it {to}"),
        Move::AlreadyApplied => println!("  {who} found it already {to}"),
        Move::Refused { current } => {
            println!("  {who} cannot make it {to}: it is {}", current.as_deref().unwrap_or("gone"));
        }
    }
    Ok(answer)
}
