//! Runs a 10 s outage in virtual time with no retry, with plain retry and with staunch, and draws
//! the load on the server and the calls that succeed.
//!
//! `cargo run --release --example outage -- [--svg PATH] [POLICY_FILE [NAME]]`
//!
//! The server takes 1,000 calls a second and queues 3,000. Callers make 700 idempotent calls a
//! second. Without a file, each waits 1 s for an attempt, and staunch's other settings are standard.

mod chart;

use std::time::Duration;

use anyhow::Context;
use simulator::{Capacity, Fault, Outage, Report, Scenario, simulate};
use staunch::{Policies, Policy, PolicyBuilder, Retry};

const SECONDS: usize = 60;
const RATE: u32 = 700;
const CAPACITY: u32 = 1000;
const OUTAGE: std::ops::Range<Duration> = Duration::from_secs(15)..Duration::from_secs(25);

fn run(name: &'static str, settings: PolicyBuilder) -> anyhow::Result<(&'static str, Report)> {
    let (latency, length) = (Duration::from_millis(20), Duration::from_secs(SECONDS as u64));
    let scenario = Scenario {
        outage: Some(Outage { during: OUTAGE, fault: Fault::Hang }),
        capacity: Capacity::Queue { per_second: CAPACITY, queue: 3000 },
        ..Scenario::steady(RATE.into(), latency, length)
    };
    Ok((name, simulate(&scenario, &settings.into())?))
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
        run("no retry", patient())?,
        run("plain retry, 3 attempts", patient().retry(Retry::new().without_budget()))?,
        run("staunch", staunch)?,
    ];

    println!("{:25}{:>24}{:>20}", "", "attempts in the outage", "back to normal");
    for (name, report) in &runs {
        let last_bad = report.goodput.iter().rposition(|good| *good < RATE * 9 / 10);
        let recovery = match last_bad.map_or(0, |second| second + 1) {
            SECONDS => "not by the end".to_owned(),
            second => {
                format!("{} s after it", second.saturating_sub(OUTAGE.end.as_secs() as usize))
            }
        };
        println!("{name:25}{:>24}{recovery:>20}", report.attempts_in_outage());
    }
    chart::draw(&svg, &runs)?;
    println!("\nDrew {svg}");
    Ok(())
}
