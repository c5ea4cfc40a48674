//! The breaker against a plain model that keeps every call in a list.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Breaker, Class, breaker::State};
use tokio::time::advance;

use crate::support::*;

/// Time moves in steps of a time window's bucket, so that the model needs no buckets.
const TICK: u64 = 500;
const OPEN_FOR: u64 = 3000;

#[derive(Debug, Default)]
struct Model {
    count_window: Option<usize>,
    min_calls: usize,
    in_a_row: usize,
    min_span: u64,
    probes: usize,

    era: u32,
    /// When each call of this era ended, and whether it failed.
    calls: Vec<(u64, bool)>,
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

    fn admit(&mut self, now: u64) -> Option<u32> {
        match self.state(now) {
            State::Closed => {}
            State::HalfOpen if self.probing + self.passed < self.probes => self.probing += 1,
            _ => return None,
        }
        Some(self.era)
    }

    /// `failed` is `None` for a call that was dropped.
    fn end(&mut self, era: u32, failed: Option<bool>, now: u64) {
        if era != self.era {
            return;
        }
        if self.opened.is_some() {
            self.probing -= 1;
            self.passed += usize::from(failed == Some(false));
            if failed == Some(true) || self.passed == self.probes {
                self.begin_era((failed == Some(true)).then_some(now));
            }
        } else if let Some(failed) = failed {
            self.calls.push((now, failed));
            if failed && self.is_unwell(now) {
                self.begin_era(Some(now));
            }
        }
    }

    fn is_unwell(&self, now: u64) -> bool {
        let spans = |failures: &[u64]| failures.iter().any(|at| now - at >= self.min_span);
        let newest_first = || self.calls.iter().rev();
        let streak: Vec<_> = newest_first().take_while(|call| call.1).map(|call| call.0).collect();
        let window: Vec<_> = match self.count_window {
            Some(size) => newest_first().take(size).collect(),
            None => newest_first().filter(|call| now - call.0 < 10_000).collect(),
        };
        let failures: Vec<_> = window.iter().filter(|call| call.1).map(|call| call.0).collect();
        (streak.len() >= self.in_a_row && spans(&streak))
            || (window.len() >= self.min_calls
                && failures.len() * 2 >= window.len()
                && spans(&failures))
    }

    fn begin_era(&mut self, opened: Option<u64>) {
        (self.era, self.opened, self.probing, self.passed) = (self.era + 1, opened, 0, 0);
        self.calls.clear();
    }
}

#[tokio::test(start_paused = true)]
async fn the_breaker_agrees_with_the_model_at_every_step() {
    let mut eras = 0;
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let count_window = rng.random_bool(0.5).then(|| rng.random_range(12..40));
        let mut model = Model {
            count_window,
            min_calls: rng.random_range(1..12),
            in_a_row: rng.random_range(2..12),
            min_span: if count_window.is_some() { 0 } else { rng.random_range(0..4) * TICK },
            probes: rng.random_range(1..4),
            ..Model::default()
        };
        let settings = Breaker::new()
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
                    let index = if overdue { 0 } else { rng.random_range(0..running.len()) };
                    let (permit, era, since) = running.remove(index);
                    let dropped = since == now && rng.random_bool(0.1);
                    let failed = (!dropped).then(|| rng.random_bool(failure_rate));
                    match failed {
                        Some(true) => permit.failure(&Class::Transient),
                        Some(false) => permit.success(),
                        None => drop(permit),
                    }
                    model.end(era, failed, now);
                }
            }
            assert_eq!(circuit.state(), model.state(now), "seed {seed}, step {step}: {model:?}");
        }
        eras += model.era;
    }
    assert!(eras > 1500, "the runs must reach many moves, but reached {eras}");
}
