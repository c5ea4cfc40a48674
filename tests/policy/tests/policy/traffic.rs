//! The standard policy in the simulator: on random cells of the grid, and on named kinds of traffic.

use std::{cell::LazyCell, time::Duration};

use simulator::{
    Arrivals, Capacity, Client, Fault, Outage, Report, Scenario,
    grid::{self, Property},
    simulate,
};

use crate::support::*;

fn standard(scenario: &Scenario) -> Report {
    simulate(scenario, &Client::standard()).unwrap()
}

/// The properties that `client` breaks in `cell`, with their measures.
fn broken(cell: &Scenario, client: &Client) -> Vec<(Property, f64)> {
    let report = simulate(cell, client).unwrap();
    let no_policy = LazyCell::new(|| simulate(cell, &Client::no_policy()).unwrap());
    let measures = Property::ALL.map(|it| Some((it, it.measure(cell, &report, || &no_policy)?)));
    measures.into_iter().flatten().filter(|(it, measure)| *measure > it.limit()).collect()
}

#[test]
fn every_property_holds_in_random_cells_of_the_grid() {
    // The hardest of the long run: two with scouts from before the outage, and a fragile service.
    let hard = [3193, 8914, 3873].map(|seed| (seed, grid::MOST_CALLS));
    for (seed, most_calls) in (0..300).map(|seed| (seed, 30_000)).chain(hard) {
        let cell = grid::cell(seed, most_calls);
        assert_eq!(broken(&cell, &Client::standard()), [], "cell {seed}: {cell}");
    }
}

fn with_outage(scenario: Scenario, start: Duration, lasts: Duration, fault: Fault) -> Scenario {
    Scenario { outage: Some(Outage { during: start..start + lasts, fault }), ..scenario }
}

#[test]
fn each_property_can_be_broken() {
    let steady = Scenario::steady(100.0, ms(10), secs(30));
    let eager = staunch::Breaker::new().failure_rate(0.1).min_calls(5);
    let eager = staunch::Policy::builder("eager").breaker(eager).into();
    let brownout = Scenario { failures: Some((0.3, Fault::Fast)), ..steady.clone() };
    assert!(matches!(broken(&brownout, &eager)[..], [(Property::SuccessLost, _)]));

    let fragile = Scenario { capacity: Capacity::Cliff(150), ..steady };
    let outage = with_outage(fragile, secs(5), secs(5), Fault::Fast);
    let by_plain_retry = broken(&outage, &Client::plain_retry());
    assert!(matches!(by_plain_retry[..], [(Property::Retries, _), (Property::Recovery, _)]));
}

#[test]
fn retries_hide_fast_failures_beside_slow_successes() {
    for (rate, latency, share) in
        [(200.0, 50, 0.1), (100.0, 3000, 0.1), (30.0, 8000, 0.1), (1000.0, 3000, 0.01)]
    {
        let steady = Scenario::steady(rate, ms(latency), Duration::from_secs_f64(20_000.0 / rate));
        let failures = Some((share, Fault::Fast));
        let success =
            standard(&Scenario { arrivals: Arrivals::Open, failures, ..steady }).success();
        println!("{share} fail fast beside successes of {latency} ms: {success:.1}% succeed");
        assert!(success > 99.0);
    }
}

#[test]
fn a_batch_survives_a_blip() {
    let told = Fault::Throttled(secs(1));
    for (blip, fault) in [
        (50, Fault::Fast),
        (500, Fault::Fast),
        (900, Fault::Slow),
        (1000, told),
        (500, Fault::Hang),
    ] {
        for (size, latency) in [(1000, 5), (1000, 3000), (20_000, 50)] {
            let one_batch = Scenario::steady(size.into(), ms(latency), ms(1));
            let one_batch = Scenario { arrivals: Arrivals::Batches(size), ..one_batch };
            let success = standard(&with_outage(one_batch, ms(0), ms(blip), fault)).success();
            println!(
                "{size} calls of {latency} ms; for {blip} ms, all {fault}: {success:.1}% succeed"
            );
            assert!(success >= 99.0);
        }
    }
}

#[test]
fn a_pool_survives_a_blip() {
    for (latency, blip) in [(2, 50), (20, 500), (100, 50), (100, 500)] {
        let steady = Scenario::steady(100_000.0 / latency as f64, ms(latency), ms(300 * latency));
        let pool = Scenario { arrivals: Arrivals::Pool(100), ..steady };
        let report = standard(&with_outage(pool, ms(10 * latency), ms(blip), Fault::Fast));
        assert!(
            report.calls - report.successes <= 2,
            "{latency} ms, {blip} ms: {}",
            report.success()
        );
    }
}

#[test]
fn the_retries_from_a_blip_do_not_push_a_busy_server_over() {
    for blip in [50, 100, 300, 900] {
        let busy =
            Scenario { capacity: Capacity::Cliff(300), ..Scenario::steady(280.0, ms(5), secs(20)) };
        let report = standard(&with_outage(busy, secs(5), ms(blip), Fault::Fast));
        assert_eq!(report.processes[0].last_failure_after, None, "{blip} ms: {:?}", report.load);
    }
}

#[test]
fn each_process_of_a_quiet_fleet_adds_three_retries_to_an_outage() {
    let fleet = Scenario {
        processes: 200,
        arrivals: Arrivals::Open,
        ..Scenario::steady(1.0, ms(20), secs(30))
    };
    let cell = with_outage(fleet, secs(10), secs(5), Fault::Fast);
    let report = standard(&cell);
    let calls: u64 = report.processes.iter().map(|process| process.calls).sum();
    println!("200 quiet processes: {} attempts for {calls} calls", report.attempts_in_outage());
    assert_eq!(report.processes.iter().map(|process| process.retries).max(), Some(3));
}

#[test]
fn the_breaker_stays_closed_for_as_long_as_retries_wait_out_a_blip() {
    for fault in [Fault::Fast, Fault::Overloaded(secs(1))] {
        for (size, lasts) in [(20, 1300), (100, 1500), (1000, 2000), (1000, 2800)] {
            let steady = Scenario::steady(f64::from(size) / 60.0, ms(20), secs(1));
            let batch = Scenario { arrivals: Arrivals::Batches(size), ..steady };
            let success = standard(&with_outage(batch, secs(0), ms(lasts), fault)).success();
            assert!(success >= 95.0, "{size} calls, {lasts} ms, {fault:?}: {success}");
        }
    }
}

#[test]
fn more_attempts_add_the_retries_of_one_call_however_heavy_the_traffic() {
    let settings = staunch::Policy::builder("test").retry(every(secs(1)).max_attempts(5));
    for rate in [1.0, 20.0, 200.0] {
        let steady = Scenario::steady(rate, ms(1), secs(100));
        let outage = with_outage(steady, secs(0), secs(100), Fault::Fast);
        let retries = simulate(&outage, &settings.clone().into()).unwrap().processes[0].retries;
        assert!((50..130).contains(&retries), "{rate} a second: {retries}");
    }
}
