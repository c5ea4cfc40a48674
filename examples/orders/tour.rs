//! Five customers try the service, and the gateway's ledger is checked against what they were told.

use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::pretend_gateway::{Mood, PretendGateway};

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

    let cents: i64 = get("/prices/1").send().await?.error_for_status()?.json().await?;
    let click = |name| {
        let request = http.post(format!("{url}/orders")).header("account", name);
        request.header("idempotency-key", key).json(&json!({ "product": 1, "cents": cents })).send()
    };
    println!("\nEach customer orders once, and goes away:");
    for (name, story) in CUSTOMERS {
        println!("  {name}: {story:34} {}", click(name).await?.status());
    }

    println!("\nThe service finishes every order by itself, and a second click gets that answer:");
    for (name, _) in CUSTOMERS {
        let answer = loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let listing = get("/orders").header("account", name).send().await?;
            if listing.json::<Vec<Value>>().await?.len() == 1
                && let Ok(response) = click(name).await?.error_for_status()
            {
                break response.json::<Value>().await?;
            }
        };
        let status = &answer["status"];

        let charges = gateway.charges().into_iter().filter(|charge| charge.account == name);
        let charged: Vec<_> = charges.map(|charge| charge.cents).collect();
        println!("  {name}: {status}, and the gateway charged {charged:?}");
        ensure!(charged == Vec::from_iter((status == "paid").then_some(cents)), "a wrong charge");
    }

    let scrape = get("/metrics").send().await?.text().await?;
    let mut counters: Vec<_> = scrape.lines().filter(|line| line.starts_with("staunch_")).collect();
    counters.sort_unstable();
    println!("\nFrom /metrics:\n  {}", counters.join("\n  "));
    println!("\nTo try it yourself: cargo run --example orders --features full -- serve");
    Ok(())
}
