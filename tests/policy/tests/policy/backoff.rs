use std::{collections::HashSet, time::Duration};

use ::backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff as _};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Backoff, Jitter, Retry, Stop};

use crate::support::*;

const JITTERS: [Jitter; 5] =
    [Jitter::Full, Jitter::Equal, Jitter::Decorrelated, Jitter::Proportional, Jitter::Upward];
const SHAPES: [fn(Duration) -> Backoff; 4] =
    [Backoff::exponential, Backoff::linear, Backoff::fibonacci, Backoff::constant];

fn millis(backoff: Backoff, count: usize) -> Vec<u128> {
    backoff.jitter(Jitter::None).delays().take(count).map(|delay| delay.as_millis()).collect()
}

#[test]
fn each_shape_gives_its_sequence() {
    assert_eq!(millis(Backoff::exponential(ms(50)), 4), [50, 100, 200, 400]);
    let capped = Backoff::exponential(ms(500)).max(secs(5));
    assert_eq!(millis(capped, 6), [500, 1000, 2000, 4000, 5000, 5000]);
    assert_eq!(millis(Backoff::exponential(ms(100)).factor(1.5), 3), [100, 150, 225]);
    assert_eq!(millis(Backoff::linear(ms(10)), 3), [10, 20, 30]);
    assert_eq!(millis(Backoff::fibonacci(ms(10)), 6), [10, 10, 20, 30, 50, 80]);
    assert_eq!(millis(Backoff::constant(secs(30)), 2), [30_000, 30_000]);
    assert_eq!(millis(Backoff::from_delays([ms(1), secs(60)]), 5), [1, 60_000]);
    assert_eq!(millis(Backoff::default(), 9)[6..], [6400, 10_000, 10_000]);
}

#[test]
fn huge_attempt_numbers_and_settings_stay_within_the_cap() {
    for (shape, jitter) in SHAPES.iter().flat_map(|shape| JITTERS.map(|jitter| (shape, jitter))) {
        for first in [Duration::ZERO, ms(1), Duration::MAX] {
            for max in [Duration::ZERO, secs(5), Duration::MAX] {
                // Each decorrelated delay depends on the one before, so it cannot skip ahead.
                let far = if jitter == Jitter::Decorrelated { 2000 } else { u32::MAX as usize };
                for attempt in [0, 64, 1024, far] {
                    let mut delays = shape(first).max(max).jitter(jitter).delays();
                    assert!(delays.nth(attempt).unwrap() <= max);
                    assert!(delays.next().unwrap() <= max);
                }
            }
        }
    }
    let mut delays = Backoff::default().jitter(Jitter::None).delays();
    assert_eq!(delays.nth(u32::MAX as usize), Some(secs(10)));
}

#[test]
fn jitter_at_the_cap_stays_under_it_and_spread_out() {
    for jitter in JITTERS {
        let backoff = Backoff::exponential(secs(1)).max(secs(5)).jitter(jitter).seed(1);
        let delays: Vec<_> = backoff.delays().skip(10).take(1000).collect();
        assert!(delays.iter().all(|delay| *delay <= secs(5)), "{jitter:?}");
        assert!(delays.iter().filter(|delay| **delay > ms(4950)).count() < 100, "{jitter:?}");
        assert!(delays.iter().any(|delay| *delay < ms(4200)), "{jitter:?}");
    }
}

#[test]
fn each_jitter_fills_its_range() {
    let ranges = [(0, 1000), (500, 1000), (1000, 3000), (750, 1250), (1000, 1250)];
    for (jitter, (shortest, longest)) in JITTERS.into_iter().zip(ranges) {
        let backoff = Backoff::exponential(secs(1)).jitter(jitter).seed(2);
        let firsts: Vec<_> = (0..2000).map(|_| backoff.delays().next().unwrap()).collect();
        let (low, high) = (*firsts.iter().min().unwrap(), *firsts.iter().max().unwrap());
        assert!((ms(shortest)..ms(shortest + 10)).contains(&low), "{jitter:?} {low:?}");
        assert!((ms(longest - 10)..=ms(longest)).contains(&high), "{jitter:?} {high:?}");
    }
}

#[test]
fn a_seed_repeats_across_runs_but_not_across_calls() {
    let run = |seed| {
        let backoff = Backoff::default().seed(seed);
        (0..1000).map(|_| backoff.clone().delays().next().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7)[1], run(8)[0]);
    assert!(run(7).iter().collect::<HashSet<_>>().len() > 990);
}

#[test]
fn exponential_delays_match_the_backoff_crate() {
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..200 {
        let first = ms(rng.random_range(1..2000));
        let (max, factor) = (first + ms(rng.random_range(0..60_000)), rng.random_range(1.0..4.0));
        let mut oracle = ExponentialBackoffBuilder::new()
            .with_initial_interval(first)
            .with_multiplier(factor)
            .with_max_interval(max)
            .with_randomization_factor(0.0)
            .build();
        let ours = Backoff::exponential(first).factor(factor).max(max).jitter(Jitter::None);
        let wrapped = Backoff::from_backoff(oracle.clone());
        for (ours, wrapped) in ours.delays().zip(wrapped.delays()).take(20) {
            // That crate rounds at each step, and the error is then multiplied.
            let expected = oracle.next_backoff().unwrap();
            assert!(ours.abs_diff(expected) <= expected / 100_000, "{ours:?} {expected:?}");
            assert!(wrapped.abs_diff(expected) <= Duration::from_nanos(1));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_backoff_crates_errors_keep_their_meaning() {
    use ::backoff::Error;
    let policy = retrying(Retry::from(ExponentialBackoff::default()));
    let started = tokio::time::Instant::now();
    let outcome = policy.call_with(|attempt| async move {
        Err::<(), _>(match attempt.number() {
            1..=4 => Error::transient("busy"),
            5 => Error::retry_after("slow down", secs(50)),
            _ => Error::permanent("no"),
        })
    });
    let error = outcome.await.unwrap_err();
    assert!(matches!(error, staunch::Error::Failed { error: Error::Permanent("no"), .. }));
    assert!(started.elapsed() > secs(50));
}

#[tokio::test(start_paused = true)]
async fn retries_end_when_the_delays_run_out() {
    let backend = Backend::failing(staunch::Class::Transient);
    let retry = Retry::new().max_attempts(10).backoff(Backoff::from_delays([ms(5), ms(7)]));
    let error = retrying(retry).call(|| backend.call()).await.unwrap_err();
    assert_eq!((error.reason(), backend.calls()), (Some(Stop::AttemptsExhausted), vec![0, 5, 12]));
}

/// The model of "Exponential Backoff And Jitter" (AWS Architecture Blog): 100 clients each read a
/// row, then write it if its version is unchanged. Returns the mean writes of 100 runs.
fn contended_writes(jitter: Jitter) -> f64 {
    use std::{cmp::Reverse, collections::BinaryHeap};
    let backoff = Backoff::exponential(ms(10)).max(ms(2000)).jitter(jitter).seed(4);
    let mut rng = StdRng::seed_from_u64(5);
    let mut hop = || {
        let normal = (0..12).map(|_| rng.random::<f64>()).sum::<f64>() - 6.0;
        Duration::from_secs_f64((10.0 + 2.0 * normal).abs() / 1000.0)
    };
    let mut writes = 0;
    for _ in 0..100 {
        let mut delays: Vec<_> = (0..100).map(|_| backoff.delays()).collect();
        // Arrivals at the server: when, from whom, and for a write the version that was read.
        let mut arrivals: BinaryHeap<_> =
            (0..100).map(|client| Reverse((hop(), client, None))).collect();
        let mut version = 0;
        while let Some(Reverse((now, client, read))) = arrivals.pop() {
            let back_again = now + hop() + hop();
            writes += u32::from(read.is_some());
            match read {
                None => arrivals.push(Reverse((back_again, client, Some(version)))),
                Some(read) if read == version => version += 1,
                Some(_) => {
                    arrivals.push(Reverse((
                        back_again + delays[client].next().unwrap(),
                        client,
                        None,
                    )));
                }
            }
        }
        assert_eq!(version, 100);
    }
    f64::from(writes) / 100.0
}

#[test]
fn jitter_cuts_contention_as_the_published_model_says() {
    for (jitter, expected) in
        [(Jitter::None, 1857.0), (Jitter::Equal, 813.0), (Jitter::Full, 797.0)]
    {
        let writes = contended_writes(jitter);
        println!("{jitter:?}: {writes} writes");
        assert!((writes / expected - 1.0).abs() < 0.03, "{jitter:?}: {writes}");
    }
}
