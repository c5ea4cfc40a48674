//! An order service: axum, idempotency keys, steps, a payment gateway that fails, a cache,
//! retried transactions, policies from a file, and Prometheus metrics. Read `shop.rs` first.
//!
//! It tries itself out and ends. With the argument `serve`, it goes on until you stop it.
//!
//! | Variable | Without it |
//! |---|---|
//! | `DATABASE_URL` | SQLite in memory instead of Postgres or MySQL |
//! | `REDIS_URL` | idempotency records and prices in memory |
//! | `GATEWAY_URL`, which implies `serve` | the gateway in `pretend_gateway.rs` |
//! | `ORDERS_SETTINGS`, a file | the `settings.toml` beside this file |

mod api;
mod books;
#[path = "../common/mod.rs"]
mod common;
mod dialect;
mod gateway;
mod pretend_gateway;
mod shop;
mod tour;

use std::{env, sync::Arc, time::Duration};

use anyhow::Context;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;
use staunch::{Policies, PolicyFile, cache::Cache, idempotency::Idempotency, redis::Redis};
use tokio::{net::TcpListener, time::timeout};

use crate::{books::Books, gateway::Gateway, pretend_gateway::PretendGateway, shop::Shop};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    window_secs: u64,
    keep_doubt_secs: u64,
    lease_secs: u64,
    settle_after_secs: u64,
    price_ttl_secs: u64,
    policies: PolicyFile,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let settings: Settings = toml::from_str(&match env::var("ORDERS_SETTINGS") {
        Ok(path) => std::fs::read_to_string(&path).context(format!("cannot read {path}"))?,
        Err(_) => include_str!("settings.toml").to_owned(),
    })?;
    let (policies, seconds) = (Policies::new(settings.policies), Duration::from_secs);
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    staunch::events::record_metrics();

    let (gateway_url, pretend) = match env::var("GATEWAY_URL") {
        Ok(url) => (url, None),
        Err(_) => {
            let pretend = PretendGateway::start(tour::MOODS.into_iter().cycle()).await?;
            (format!("http://127.0.0.1:{}", pretend.port), Some(pretend))
        }
    };
    let mut prices = Cache::builder("shop-price", seconds(settings.price_ttl_secs));
    if let Ok(url) = env::var("REDIS_URL") {
        prices = prices.redis(Redis::connect(&url).await?);
    }
    let shop = Arc::new(Shop {
        books: Books::open(policies.get("database")?, prices.build().await?).await?,
        gateway: Gateway::new(gateway_url, policies.get("gateway")?)?,
        keys: Idempotency::new("shop-order", common::store().await?)
            .window(seconds(settings.window_secs))
            .keep_doubt_for(seconds(settings.keep_doubt_secs))
            .lease(seconds(settings.lease_secs))
            .settle_after(seconds(settings.settle_after_secs)),
    });

    tokio::spawn(shop.keys.clone().keep_gauges());
    tokio::spawn(common::keep_up(prometheus.clone()));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening on {url}");
    let server = axum::serve(listener, api::router(shop, prometheus));
    if let Some(pretend) = pretend.filter(|_| !env::args().any(|arg| arg == "serve")) {
        tokio::spawn(server.into_future());
        timeout(seconds(60), tour::run(&url, &pretend)).await.context("the tour is stuck")??;
    } else {
        let order = r#"{"product": 1, "cents": 2499}"#;
        println!("curl -i {url}/orders -H 'Account: ada' -H 'Idempotency-Key: 1' --json '{order}'");
        server.with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await }).await?;
    }
    // Handlers whose clients have left may still be running.
    timeout(seconds(20), staunch::shutdown()).await.context("some answers were not recorded")
}
