//! The breaker against a plain model that keeps every call in a list.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Breaker, Class, breaker::State};
use tokio::time::advance;

use crate::support::*;

/// Time moves in steps of a time window's bucket, so that the model needs no buckets.
const TICK: u64 = 500;
const OPEN_FOR: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Running,
    Succeeded,
    Failed,
    Dropped,
}

#[derive(Debug, Default)]
struct Model {
    count_window: Option<usize>,
    min_calls: usize,
    in_a_row: usize,
    min_span: u64,
    probes: usize,

    era: u32,
    /// The calls of this era in the order in which they started, and when each did.
    calls: Vec<(u64, Outcome)>,
    opened: Option<u64>,
    probing: usize,
    passed: usize,
}

impl Model {
    fn state(&self, now: u64) -> State {
        match self.opened {
            None => State::Closed,
            Some(opened) if now - opened < OPEN_FOR => State::Open,
            Some(_) => State::HalfOpen,
        }
    }

    /// Gives the call's era and its place in it.
    fn admit(&mut self, now: u64) -> Option<(u32, usize)> {
        match self.state(now) {
            State::Closed => self.calls.push((now, Outcome::Running)),
            State::HalfOpen if self.probing + self.passed < self.probes => self.probing += 1,
            _ => return None,
        }
        Some((self.era, self.calls.len().saturating_sub(1)))
    }

    fn end(&mut self, (era, index): (u32, usize), outcome: Outcome, now: u64) {
        if era != self.era {
            return;
        }
        let failed = outcome == Outcome::Failed;
        if self.opened.is_some() {
            self.probing -= 1;
            self.passed += usize::from(outcome == Outcome::Succeeded);
            if failed || self.passed == self.probes {
                self.begin_era(failed.then_some(now));
            }
        } else {
            self.calls[index].1 = outcome;
            if self.is_in_long_run(index) || (failed && self.is_over_rate(index)) {
                self.begin_era(Some(now));
            }
        }
    }

    fn is_in_long_run(&self, index: usize) -> bool {
        let is_gap =
            |call: &(u64, Outcome)| matches!(call.1, Outcome::Running | Outcome::Succeeded);
        let start = self.calls[..=index].iter().rposition(is_gap).map_or(0, |gap| gap + 1);
        let run = self.calls[start..].iter().take_while(|call| !is_gap(call));
        let failures: Vec<_> =
            run.filter(|call| call.1 == Outcome::Failed).map(|call| call.0).collect();
        failures.len() >= self.in_a_row
            && failures[failures.len() - 1] - failures[(self.in_a_row - 1) / 2] >= self.min_span
            && count(&self.calls[index..], Outcome::Succeeded) == 0
    }

    /// Over the calls up to this one, unless most of those since the next success have succeeded.
    fn is_over_rate(&self, index: usize) -> bool {
        let started = self.calls[index].0;
        let end = match self.count_window {
            Some(_) => index + 1,
            None => self.calls.partition_point(|call| call.0 <= started),
        };
        let (earlier, later) = self.calls.split_at(end);
        let newest_first = earlier.iter().rev().filter(|call| call.1 != Outcome::Dropped).copied();
        let window: Vec<_> = match self.count_window {
            Some(size) => newest_first.take(size).collect(),
            None => newest_first.filter(|call| started - call.0 < 10_000).collect(),
        };
        let first_good = later.iter().position(|call| call.1 == Outcome::Succeeded);
        let later = &later[first_good.map_or(later.len(), |index| match self.count_window {
            Some(_) => index,
            None => later.partition_point(|call| call.0 < later[index].0),
        })..];
        window.len() >= self.min_calls
            && 2 * count(&window, Outcome::Failed) >= window.len()
            && 2 * count(later, Outcome::Succeeded) <= later.len()
    }

    fn begin_era(&mut self, opened: Option<u64>) {
        (self.era, self.opened, self.probing, self.passed) = (self.era + 1, opened, 0, 0);
        self.calls.clear();
    }
}

fn count(calls: &[(u64, Outcome)], outcome: Outcome) -> usize {
    calls.iter().filter(|call| call.1 == outcome).count()
}

#[tokio::test(start_paused = true)]
async fn the_breaker_agrees_with_the_model_at_every_step() {
    let mut eras = 0;
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        // The model has no weights for bursts, so only the rule on runs is given a span. That span
        // is exact only for calls that end in order.
        let min_span = if rng.random_bool(0.3) { rng.random_range(1..4) * TICK } else { 0 };
        let count_window = (min_span == 0 && rng.random()).then(|| rng.random_range(12..40));
        let mut model = Model {
            count_window,
            min_calls: if min_span > 0 { 10_000 } else { rng.random_range(1..12) },
            in_a_row: rng.random_range(2..12),
            min_span,
            probes: rng.random_range(1..4),
            ..Model::default()
        };
        // A limit on slow calls has the breaker record every success, as the model does.
        let settings = Breaker::new()
            .slow_calls(NEVER, 1.0)
            .min_calls(model.min_calls as u32)
            .consecutive_failures(model.in_a_row as u32)
            .min_span(ms(model.min_span))
            .probes(model.probes as u32)
            .open_for(ms(OPEN_FOR))
            .max_open_for(ms(OPEN_FOR));
        let settings =
            count_window.into_iter().fold(settings, |it, size| it.count_window(size as u32));
        let circuit = settings.build("model").unwrap();

        let (mut now, mut running, mut failure_rate) = (0, Vec::new(), 0.3);
        for step in 0..1000 {
            // The oldest call ends before it could lose its slot or pass for a hang.
            let overdue = running.first().is_some_and(|(_, _, since)| now - since >= 8000);
            match if overdue { 19 } else { rng.random_range(0..20) } {
                0 | 1 => {
                    advance(ms(TICK)).await;
                    now += TICK;
                }
                2 => failure_rate = rng.random::<f64>().powi(2),
                3..=10 => {
                    let (permit, era) = (circuit.permit().ok(), model.admit(now));
                    assert_eq!(permit.is_some(), era.is_some(), "seed {seed}, step {step}");
                    running.extend(permit.zip(era).map(|(permit, era)| (permit, era, now)));
                }
                _ if running.is_empty() => {}
                _ => {
                    let in_order = overdue || min_span > 0;
                    let index = if in_order { 0 } else { rng.random_range(0..running.len()) };
                    let (permit, era, since) = running.remove(index);
                    let dropped = since == now && rng.random_bool(0.1);
                    let outcome = if dropped {
                        drop(permit);
                        Outcome::Dropped
                    } else if rng.random_bool(failure_rate) {
                        permit.failure(&Class::Transient);
                        Outcome::Failed
                    } else {
                        permit.success();
                        Outcome::Succeeded
                    };
                    model.end(era, outcome, now);
                }
            }
            assert_eq!(circuit.state(), model.state(now), "seed {seed}, step {step}: {model:?}");
        }
        eras += model.era;
    }
    assert!(eras > 1500, "the runs must reach many moves, but reached {eras}");
}
