//! Places the same orders with two copies of a flaky payment gateway: with one through a plain
//! retry loop, and with the other through staunch. Then it counts what each gateway really charged.
//!
//! Set `REDIS_URL` to keep the idempotency records in Redis.

#[path = "../common/mod.rs"]
mod common;
mod gateway;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use gateway::{Gateway, PayError};
use serde::Serialize;
use staunch::{
    Breaker, BreakerLayer, Class, Error, IdempotencyLayer, LiftLayer, Retry, RetryLayer,
    TimeoutLayer,
    breaker::State,
    events::{self, What},
    idempotency::{Idempotency, Key, Recovery, Store},
};
use tokio::time::sleep;
use tower::{Service, ServiceBuilder, ServiceExt};

const ORDERS: u32 = 300;

#[derive(Clone, Serialize)]
struct Order {
    id: u32,
    cents: u32,
}

/// What is often written by hand.
async fn plain_retry(gateway: &Gateway, order: &Order) -> Result<u32, PayError> {
    for delay in [100, 200] {
        match gateway.charge(order).await {
            Ok(receipt) => return Ok(receipt),
            Err(_) => sleep(Duration::from_millis(delay)).await,
        }
    }
    gateway.charge(order).await
}

/// The same call as a stack of layers. The times are shortened to fit the show.
fn guarded(
    gateway: &Gateway,
    store: Arc<dyn Store>,
) -> anyhow::Result<impl Service<Order, Response = u32, Error = Error<PayError>> + Clone> {
    let second = Duration::from_secs(1);
    let charges = Idempotency::new("charge", store).window(600 * second).settle_after(second / 5);
    // Each run of this program has its own gateway, so it must not meet an earlier run's records.
    let run = format!("run-{:x}", rand::random::<u64>());
    let key = move |order: &Order| Ok(Key::once_per_id(order.id.to_string(), order)?.scope(&run));
    let breaker = Breaker::new().open_for(second).max_open_for(second).build("gateway")?;

    // A lost reply leaves an order in doubt, and only the gateway knows whether it was charged.
    let (to_ask, circuit) = (gateway.clone(), breaker.clone());
    let ask_the_gateway = move |order: &Order, _| {
        let (gateway, circuit, order) = (to_ask.clone(), circuit.clone(), order.clone());
        async move {
            match circuit.call(|| gateway.settle(&order)).await {
                Ok(Some(receipt)) => Recovery::Found(receipt),
                Ok(None) => Recovery::NeverHappened,
                Err(_) => Recovery::Unknown,
            }
        }
    };

    let gateway = gateway.clone();
    Ok(ServiceBuilder::new()
        .layer(IdempotencyLayer::new(charges, key).all_or_nothing().recover(ask_the_gateway))
        .layer(RetryLayer::new(Retry::new().build("gateway")?))
        .layer(BreakerLayer::new(breaker))
        .layer(TimeoutLayer::new(second))
        .layer(LiftLayer::new())
        .service_fn(move |order: Order| {
            let gateway = gateway.clone();
            async move { gateway.charge(&order).await }
        }))
}

/// Customers arrive over 5 s. One in ten double-clicks, and all try again when they see an error.
async fn customers<F: Future<Output = bool>>(pay: impl Fn(Order) -> F) {
    let click = async |id: u32, delay: u32| {
        sleep(Duration::from_millis((id * 5000 / ORDERS + delay).into())).await;
        for _ in 0..12 {
            if pay(Order { id, cents: 1000 + id }).await {
                return;
            }
            sleep(Duration::from_millis(700)).await;
        }
    };
    let double_clicks = (0..ORDERS).step_by(10).map(|id| (id, 5));
    join_all(
        (0..ORDERS).map(|id| (id, 0)).chain(double_clicks).map(|(id, delay)| click(id, delay)),
    )
    .await;
}

/// What an event means to the shop.
fn story(what: &What) -> Option<&'static str> {
    Some(match what {
        What::Replayed => "A customer clicks twice, and gets the first receipt again.",
        What::Retry { cause, .. } => match cause.class {
            Class::Throttled { .. } => "The gateway says to slow down. staunch waits, and retries.",
            Class::Transient => "The gateway restarts. Nothing reached it, so a retry is safe.",
            _ => "The gateway goes down. staunch allows only a few retries.",
        },
        What::InDoubt => "A reply is lost. The card may have been charged, so there is no retry.",
        What::Settled { .. } => {
            "staunch asks the gateway what became of that order, and settles it."
        }
        What::Breaker { to: State::Open, .. } => "The breaker opens, and calls are no longer sent.",
        What::Breaker { to: State::Closed, .. } => "A trial call succeeds, and orders flow again.",
        _ => return None,
    })
}

/// Tells of each thing the first time that it happens.
fn narrate(gateway: Gateway) {
    let told = Mutex::new(HashSet::new());
    events::listen(move |event| {
        if let Some(line) = story(&event.what).filter(|line| told.lock().unwrap().insert(*line)) {
            println!("{:4.1} s  {line}", gateway.age().as_secs_f32());
        }
    });
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = common::store().await?;
    let (for_plain, for_staunch) = (Gateway::start()?, Gateway::start()?);
    let service = guarded(&for_staunch, store)?;
    println!("Two shops take {ORDERS} orders each, through a payment gateway that misbehaves.");
    println!(
        "One has a plain retry loop. This is what happens in the other, which uses staunch.\n"
    );
    narrate(for_staunch.clone());

    tokio::join!(
        customers(async |order| plain_retry(&for_plain, &order).await.is_ok()),
        customers(async |order| service.clone().oneshot(order).await.is_ok()),
    );

    let [plain, staunch] = [&for_plain, &for_staunch].map(|gateway| {
        let ledger = gateway.ledger.lock().unwrap();
        let twice = ledger.receipts.values().filter(|receipts| receipts.len() > 1).count();
        [ledger.receipts.len(), twice, ledger.calls_during_outage as usize]
    });
    println!("\n{:26}{:>12}{:>9}", "From the gateway's ledger", "plain retry", "staunch");
    let rows = ["orders paid", "orders charged twice", "calls during the outage"];
    for (index, row) in rows.iter().enumerate() {
        println!("{row:26}{:>12}{:>9}", plain[index], staunch[index]);
    }
    anyhow::ensure!(staunch[1] == 0, "staunch charged {} orders twice", staunch[1]);
    Ok(())
}
