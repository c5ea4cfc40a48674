//! Scenarios drawn at random, and the three things that must hold in each.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::{Arrivals, Capacity, Fault, Outage, Process, Report, Scenario};

/// The size of the largest cell in a long run.
pub const MOST_CALLS: u32 = 2_000_000;
/// A cell with more calls than this is kept with a chance that falls as its size grows, so that
/// large cells come up and yet take no more of the time than small ones.
const USUAL_CALLS: f64 = 10_000.0;

/// The cell of this seed. It makes at most `most_calls` calls.
pub fn cell(seed: u64, most_calls: u32) -> Scenario {
    let mut dice = SmallRng::seed_from_u64(seed);
    loop {
        let cell = draw(&mut dice);
        if cell.calls() <= most_calls.into() && dice.random::<f64>() * cell.calls() < USUAL_CALLS {
            return cell;
        }
    }
}

fn draw(dice: &mut SmallRng) -> Scenario {
    let (rate, latency) = (between(dice, 0.1, 50_000.0), seconds(between(dice, 0.001, 8.0)));
    let processes = if dice.random_bool(0.3) { 200 } else { 1 };
    let whole = |count: f64| count.ceil() as u32;
    let arrivals = match dice.random_range(0..3) {
        0 => Arrivals::Open,
        1 => Arrivals::Pool(whole(rate * latency.as_secs_f64())),
        _ => Arrivals::Batches(whole(rate * between(dice, 1.0, 30.0))),
    };
    // Enough time to see the service at work.
    let a_while = latency * 2 + seconds(2.0 + 30.0 / rate);
    let warm_up = if dice.random() { a_while } else { Duration::ZERO };
    let failures = Some((dice.random_range(0.0..=0.4), fault(dice)));
    let length = warm_up + a_while * 8;
    let cell = Scenario {
        seed: dice.random(),
        processes,
        arrivals,
        warm_up,
        failures,
        ..Scenario::steady(rate, latency, length)
    };
    if dice.random_bool(0.4) {
        return cell;
    }

    let (lasts, fault) = (seconds(between(dice, 0.05, 600.0)), fault(dice));
    let failures = failures.filter(|_| dice.random_bool(0.25));
    let start = warm_up + if failures.is_some() { a_while } else { Duration::ZERO };
    // Long enough to see a recovery that comes too late.
    let hung = if fault == Fault::Hang { 10.0 } else { 0.0 };
    let longest_open = (1.5 * lasts.as_secs_f64() + 5.0).min(60.0);
    let after =
        seconds(longest_open + hung + 5.0) + fault.hint() + latency * 2 + seconds(2.0 + 2.0 / rate);
    // With half to spare, random arrivals alone never reach the cliff, but retries can.
    let total_rate = rate * f64::from(processes);
    let is_fragile =
        arrivals == Arrivals::Open && failures.is_none() && total_rate >= 200.0 && dice.random();
    Scenario {
        failures,
        outage: Some(Outage { during: start..start + lasts, fault }),
        capacity: if is_fragile {
            Capacity::Cliff(whole(total_rate * 1.5))
        } else {
            Capacity::Unlimited
        },
        length: start + lasts + after,
        ..cell
    }
}

fn fault(dice: &mut SmallRng) -> Fault {
    let hint = seconds(between(dice, 0.1, 40.0));
    let faults = [
        Fault::Fast,
        Fault::Fast,
        Fault::Slow,
        Fault::Hang,
        Fault::Throttled(hint),
        Fault::Overloaded(hint),
    ];
    faults[dice.random_range(0..faults.len())]
}

/// Each order of magnitude is as likely as the others.
fn between(dice: &mut SmallRng, low: f64, high: f64) -> f64 {
    dice.random_range(low.ln()..=high.ln()).exp()
}

/// In whole milliseconds, as virtual time moves.
fn seconds(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1000.0).round() as u64)
}

/// Something that is measured in a cell, where more is worse.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Property {
    /// With partial failure: the points of success below no policy's.
    SuccessLost,
    /// In an outage: the worst process's retries, as a multiple of what it is allowed. That is 3% of
    /// its calls, plus 3, plus one every 30 s.
    Retries,
    /// After an outage: the seconds for which the worst process's calls still failed, beyond its
    /// breaker's open time. They count from when it could first know that the outage was over: its
    /// last attempt in the outage had ended, that attempt's hint had run out, and one more had had
    /// time to succeed.
    Recovery,
}

impl Property {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::SuccessLost, Self::Retries, Self::Recovery];

    /// The most that the standard policy may measure.
    pub fn limit(self) -> f64 {
        match self {
            Self::SuccessLost | Self::Retries => 1.0,
            Self::Recovery => 5.0,
        }
    }

    /// Its measure in `report`, if it applies to `cell`. `no_policy` gives the same cell's report
    /// with [`Client::no_policy`](crate::Client::no_policy).
    pub fn measure<'a>(
        self,
        cell: &Scenario,
        report: &Report,
        no_policy: impl FnOnce() -> &'a Report,
    ) -> Option<f64> {
        let worst = |of: &dyn Fn(&Process) -> f64| report.processes.iter().map(of).reduce(f64::max);
        match (self, &cell.outage) {
            (Self::SuccessLost, None) => Some(no_policy().success() - report.success()),
            (Self::Retries, Some(Outage { during, .. })) => worst(&|process| {
                let trickle = (during.end - during.start).as_secs_f64() / 30.0;
                process.retries as f64 / (0.03 * process.calls as f64 + 3.0 + trickle)
            }),
            (Self::Recovery, Some(Outage { during, fault })) => worst(&|process| {
                let told = during.end.max(process.last_attempt_ended + fault.hint());
                let could_know = told + cell.latency.mul_f64(1.2);
                let failed_until = process.last_failure_after.unwrap_or_default();
                failed_until.saturating_sub(could_know + open_time(process)).as_secs_f64()
            }),
            _ => None,
        }
    }
}

/// How long the default breaker was last open for.
fn open_time(process: &Process) -> Duration {
    Duration::from_secs(
        process.openings.checked_sub(1).map_or(0, |doublings| 60.min(5 << doublings.min(4))),
    )
}
