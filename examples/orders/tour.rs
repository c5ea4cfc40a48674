//! Five customers try the service, and the gateway's ledger is checked against what they were told.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;

use crate::{
    pretend_gateway::{Mood, PretendGateway},
    shop::{Order, Status},
};

/// One for each customer below, and one more for the retry after `Busy`.
pub const MOODS: [Mood; 6] = [
    Mood::Works,
    Mood::Busy,
    Mood::Works,
    Mood::Declines,
    Mood::LosesReply,
    Mood::Late(Duration::from_secs(60)),
];
const CUSTOMERS: [(&str, &str); 5] = [
    ("ada", "the gateway works"),
    ("bob", "it is busy at first"),
    ("cyd", "it declines the card"),
    ("dee", "it charges, and its reply is lost"),
    ("eve", "it hangs"),
];

pub async fn run(url: &str, gateway: &PretendGateway) -> anyhow::Result<()> {
    let (http, key) = (reqwest::Client::builder().no_proxy().build()?, rand::random::<u64>());
    let get = |path: &str| http.get(format!("{url}{path}"));

    println!("\nEach customer orders, and clicks again:");
    let mut orders = Vec::new();
    for (name, story) in CUSTOMERS {
        let cents: i64 = get("/prices/1").send().await?.error_for_status()?.json().await?;
        let click = async || {
            let request = http.post(format!("{url}/orders")).header("account", name);
            let request = request.header("idempotency-key", key);
            request.json(&json!({ "product": 1, "cents": cents })).send().await?.error_for_status()
        };
        let (first, second) = (click().await?, click().await?);
        let (code, replayed) =
            (first.status(), second.headers().contains_key("idempotent-replayed"));
        let order: Order = first.json().await?;
        ensure!(replayed && order == second.json().await?, "{name} got two different answers");
        println!("  {name}: {story:34} {code}, {:?}; then a replay", order.status);
        orders.push(order);
    }

    println!("\nOnce the orders in doubt are settled:");
    for mut order in orders {
        while order.status == Status::Pending {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let request = get(&format!("/orders/{}", order.id)).header("account", &order.account);
            order = request.send().await?.error_for_status()?.json().await?;
        }
        let mut charges = gateway.charges();
        charges.retain(|charge| charge.account == order.account);
        let charged: Vec<_> = charges.iter().map(|charge| charge.cents).collect();
        println!("  {}: {:?}, and the gateway charged {charged:?}", order.account, order.status);
        let owed = Vec::from_iter((order.status == Status::Paid).then_some(order.cents));
        ensure!(charged == owed, "the gateway's ledger disagrees");
    }

    let scrape = get("/metrics").send().await?.text().await?;
    let mut counters: Vec<_> = scrape.lines().filter(|line| line.starts_with("staunch_")).collect();
    counters.sort_unstable();
    println!("\nFrom /metrics:\n  {}", counters.join("\n  "));
    println!("\nTo try it yourself: cargo run --example orders -- serve");
    Ok(())
}
