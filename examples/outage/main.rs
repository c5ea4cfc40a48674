//! Runs a 10 s outage in virtual time with no retry, with plain retry and with staunch, and draws
//! the load on the server and the calls that succeed.
//!
//! `cargo run --release --example outage -- [--svg PATH] [POLICY_FILE [NAME]]`
//!
//! The server takes 1,000 calls a second and queues 3,000. Callers make 700 idempotent calls a
//! second. Without a file, each waits 1 s for an attempt, and staunch's other settings are standard.

mod chart;
mod server;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use server::{OUTAGE, Server};
use staunch::{Policies, Policy, PolicyBuilder, Retry};
use tokio::time::sleep_until;

const SECONDS: usize = 60;
const RATE: u32 = 700;

/// Counts for each second.
pub struct Run {
    name: String,
    load: [u32; SECONDS],
    goodput: [u32; SECONDS],
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn simulate(name: &str, settings: PolicyBuilder) -> anyhow::Result<Run> {
    let (policy, server) = (settings.build()?, Arc::new(Server::new()));
    let counts = Arc::new(Mutex::new([[0; SECONDS]; 2]));
    for call in 0..=RATE * SECONDS as u32 {
        sleep_until(server.started + Duration::from_secs(call.into()) / RATE).await;
        let (policy, server, counts) = (policy.clone(), server.clone(), counts.clone());
        tokio::spawn(async move {
            let count = |series: usize| {
                let second = server.started.elapsed().as_secs() as usize;
                counts.lock().unwrap()[series].get_mut(second).into_iter().for_each(|it| *it += 1);
            };
            let attempt = || {
                count(0);
                server.call()
            };
            if policy.idempotent().call(attempt).await.is_ok() {
                count(1);
            }
        });
    }
    let [load, goodput] = *counts.lock().unwrap();
    Ok(Run { name: name.into(), load, goodput })
}

fn from_file(path: &str, name: Option<&String>) -> anyhow::Result<Policy> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let policies = Policies::new(toml::from_str(&text)?);
    match name {
        Some(name) => Ok(policies.get(name)?),
        None => policies.all().into_iter().next().context("the file has no policy"),
    }
}

fn main() -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args().skip(1).collect();
    let mut svg = "outage.svg".to_owned();
    if let Some(at) = args.iter().position(|arg| arg == "--svg") {
        args.remove(at);
        anyhow::ensure!(at < args.len(), "--svg needs a path");
        svg = args.remove(at);
    }

    let patient = || Policy::builder("client").attempt_timeout(Duration::from_secs(1));
    let staunch = match args.first() {
        Some(path) => from_file(path, args.get(1))?.settings(),
        None => patient().standard(),
    };
    println!("{staunch}\n");
    let runs = [
        simulate("no retry", patient())?,
        simulate("plain retry, 3 attempts", patient().retry(Retry::new().without_budget()))?,
        simulate("staunch", staunch)?,
    ];

    let outage = OUTAGE.start.as_secs() as usize..OUTAGE.end.as_secs() as usize;
    println!("{:25}{:>24}{:>20}", "", "attempts in the outage", "back to normal");
    for run in &runs {
        let last_bad = run.goodput.iter().rposition(|good| *good < RATE * 9 / 10);
        let recovery = match last_bad.map_or(0, |second| second + 1) {
            SECONDS => "not by the end".to_owned(),
            second => format!("{} s after it", second.saturating_sub(outage.end)),
        };
        println!(
            "{:25}{:>24}{recovery:>20}",
            run.name,
            run.load[outage.clone()].iter().sum::<u32>()
        );
    }
    chart::draw(&svg, &runs)?;
    println!("\nDrew {svg}");
    Ok(())
}
