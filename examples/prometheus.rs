//! Serves staunch's counters to Prometheus while calls go to a flaky service.
//!
//! It prints one scrape and ends. With the argument `serve`, it goes on until you stop it.

#[allow(dead_code, reason = "this example needs no store")]
mod common;

use std::{io, time::Duration};

use axum::{Router, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use staunch::{Policy, testing::Faults};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    staunch::events::record_metrics();
    tokio::spawn(common::keep_up(prometheus.clone()));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app = Router::new().route("/metrics", get(async move || prometheus.render()));
    tokio::spawn(axum::serve(listener, app).into_future());
    println!("Serving http://{address}/metrics\n");

    let inventory = Policy::standard("inventory");
    let faults = Faults::new(1).errors(0.2).lost_replies(0.05);
    let serve = std::env::args().any(|arg| arg == "serve");
    for _ in (0..).take_while(|round| serve || *round < 10) {
        let calls =
            (0..10).map(|_| inventory.call(|| faults.call(|| async { io::Result::Ok(()) })));
        futures_util::future::join_all(calls).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    let (mut scraper, mut scrape) = (TcpStream::connect(address).await?, String::new());
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    scraper.read_to_string(&mut scrape).await?;
    let mut counters: Vec<_> = scrape.lines().filter(|line| line.starts_with("staunch_")).collect();
    counters.sort_unstable();
    anyhow::ensure!(!counters.is_empty(), "the scrape has no counters:\n{scrape}");
    println!("{}", counters.join("\n"));
    Ok(())
}
