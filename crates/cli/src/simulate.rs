//! `staunch simulate`: a policy in an outage, beside no retry and plain retry.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Args;
use simulator::{Capacity, Fault, Outage, Report, Scenario, simulate};
use staunch::{Policies, Policy, Retry};

use crate::{
    Exit, chart,
    output::{self, Output},
    policies,
};

/// Each takes a few microseconds, and a little memory while it is under way.
const MOST_CALLS: f64 = 2e7;
const HEALTHY_AT_FIRST: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Options {
    /// As for `check`.
    file: PathBuf,
    /// The policy's name.
    name: String,
    /// As for `check`.
    #[arg(long)]
    field: Option<String>,
    /// The calls a second, from all the processes together.
    #[arg(long, default_value_t = 700, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// How long the service takes when it is healthy.
    #[arg(long, default_value = "20ms", value_parser = humantime::parse_duration)]
    latency: Duration,
    /// How many processes make the calls.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    fleet: u32,
    /// How long the service hangs for.
    #[arg(long, default_value = "10s", value_parser = crate::select::some_time)]
    outage: Duration,
    /// Where to draw the chart.
    #[arg(long, default_value = "outage.svg")]
    svg: PathBuf,
}

pub fn run(options: Options, out: Output) -> Result<()> {
    let Options { rate, latency, fleet, outage, .. } = options;
    let file = policies::read(&options.file, options.field.as_deref())?.divided_among(fleet);
    let policy = Policies::new(file).get(&options.name);
    let policy = policy.map_err(|error| Exit::Found(error.to_string()))?;
    let is_sensible = outage.max(latency) <= Duration::from_secs(3600);
    anyhow::ensure!(
        is_sensible,
        Exit::Usage("the outage and the latency can be up to an hour".into())
    );

    // The service runs at 70% of its capacity, and queues 3 s of work.
    let capacity = rate.saturating_mul(10).div_ceil(7);
    let during = HEALTHY_AT_FIRST..HEALTHY_AT_FIRST + outage;
    let length = during.end
        + (outage * 2).clamp(Duration::from_secs(35), Duration::from_secs(120))
        + latency * 4;
    let scenario = Scenario {
        processes: fleet,
        outage: Some(Outage { during, fault: Fault::Hang }),
        capacity: Capacity::Queue { per_second: capacity, queue: capacity.saturating_mul(3) },
        ..Scenario::steady(
            f64::from(rate) / f64::from(fleet),
            latency,
            Duration::from_secs(length.as_secs()),
        )
    };
    anyhow::ensure!(
        scenario.calls() <= MOST_CALLS,
        Exit::Usage("that is over 20 million calls; lower the rate".into())
    );

    let patient =
        || Policy::builder("peer").attempt_timeout(Duration::from_secs(1).max(latency * 5));
    let clients = [
        ("no retry", patient()),
        ("plain retry, 3 attempts", patient().retry(Retry::new().without_budget())),
        (policy.name(), policy.settings()),
    ];
    let mut runs = Vec::new();
    for (name, settings) in clients {
        output::progress(&format!("Running {} of 3…", runs.len() + 1));
        runs.push((name, simulate(&scenario, &settings.into())?));
    }
    output::progress("");
    chart::draw(&options.svg, &scenario, &runs)?;

    let rows = runs.iter().map(|(name, report)| {
        vec![
            ("client", (*name).into()),
            ("attempts_in_outage", report.attempts_in_outage().into()),
            ("percent_succeeded", (report.success().round() as u32).into()),
            ("back_to_normal_after_seconds", recovery(&scenario, report).into()),
        ]
    });
    out.table(&Vec::from_iter(rows))?;
    let (baseline, own) = (runs[0].1.attempts_in_outage(), &runs[2].1);
    // The standard policy's bound: 3% more, and 3 and one every 30 s for each process.
    let allowed = baseline + baseline * 3 / 100 + u64::from(fleet) * (4 + outage.as_secs() / 30);
    let problem = match recovery(&scenario, own) {
        None if own.goodput[..HEALTHY_AT_FIRST.as_secs() as usize].iter().sum::<u32>()
            < rate * 13 =>
        {
            "This policy refuses calls even before the outage; its limits are below --rate."
        }
        None => "The service does not recover under this policy.",
        Some(_) if own.attempts_in_outage() > allowed => "This policy makes the outage worse.",
        Some(_) => {
            output::complain("This policy adds next to no load, and the service recovers.");
            return Ok(());
        }
    };
    Err(Exit::Found(problem.into()).into())
}

/// The seconds from the outage's end until 90% of calls go on succeeding, if they ever do.
fn recovery(scenario: &Scenario, report: &Report) -> Option<u64> {
    let (ended, rate) = (
        scenario.outage.as_ref()?.during.end.as_secs() as usize,
        scenario.rate * f64::from(scenario.processes),
    );
    // With few calls a second, one second says little.
    let span = if rate < 100.0 || scenario.processes > 1 { 5 } else { 1 };
    let is_bad =
        |seconds: &[u32]| f64::from(seconds.iter().sum::<u32>()) < 0.9 * rate * span as f64;
    let spans = report.goodput[ended..].windows(span);
    let bad = spans.clone().rposition(is_bad).map_or(0, |last| last + 1);
    (bad < spans.len()).then_some(bad as u64)
}
