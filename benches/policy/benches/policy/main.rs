//! The cost that each step adds to a call, as a closure and as a tower service.

mod harness;
mod peers;
mod protection;

use std::time::Duration;

use benchkit::{Contender, Table};
use failsafe::futures::CircuitBreaker;
use futures_util::TryFutureExt;
use harness::{Load, Pace, closure, service, work};
use layered::{Execute, Service as _, Stack};
use peers::*;
use staunch::{Backoff, Breaker, BreakerLayer, LiftLayer, Policy, PolicyLayer, Retry, RetryLayer};
use tokio::time::timeout;
use tower::{ServiceBuilder, retry::budget::Budget, service_fn};

/// Rounds have a fixed length, so this only scales their times.
const CALLS: u64 = 1_000_000;

fn main() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build();
    let runtime = runtime.unwrap();
    let _entered = runtime.enter();

    let title = "Policy: budgeted retry, breaker and both timeouts";
    compare_to(policy_target, title, Load::all(), whole_policy);
    compare("Retry with a budget", Load::all(), retry);
    compare("Breaker on a time window, closed", Load::all(), breaker);
    unlike_work();
    protection::run();
}

/// Makes a row as a closure and as a service, and gives both to `show`.
type Rows = fn(Load, show: &mut dyn FnMut(&str, Vec<Contender<'_>>));

fn compare(title: &str, loads: impl Iterator<Item = Load>, rows: Rows) {
    compare_to(|_, _| 2.0, title, loads, rows);
}

fn policy_target(interface: &str, load: Load) -> f64 {
    match (interface, load.pace) {
        _ if load.threads > 1 => 2.0,
        ("closure", Pace::Ordinary) => 1.5,
        ("closure", _) => 2.0,
        (_, Pace::Ordinary) => 1.2,
        _ => 1.5,
    }
}

fn compare_to(
    target: fn(&str, Load) -> f64,
    title: &str,
    loads: impl Iterator<Item = Load>,
    rows: Rows,
) {
    let mut table = Table::new(title);
    for load in loads {
        rows(load, &mut |interface, contenders| {
            table.row(
                &format!("{interface}, {load}"),
                CALLS,
                Some(target(interface, load)),
                contenders,
            );
        });
    }
}

fn immediate_retry() -> Retry {
    Retry::new().backoff(Backoff::constant(Duration::ZERO))
}

/// Some peers sleep for a timer tick before each retry, so with errors their time is the tick's.
fn sleepers_fit(load: Load) -> bool {
    !load.errors
}

/// tower-resilience's breaker queues on an async mutex. The harness polls every caller in turn,
/// which makes a long queue take quadratic time, as it would not under a real scheduler.
fn async_mutexes_fit(load: Load) -> bool {
    load.threads == 1 || load.in_flight == 1
}

fn and_if<'a>(fits: bool, mut all: Vec<Contender<'a>>, peer: Contender<'a>) -> Vec<Contender<'a>> {
    all.extend(fits.then_some(peer));
    all
}

fn whole_policy(load: Load, show: &mut dyn FnMut(&str, Vec<Contender<'_>>)) {
    let policy = Policy::builder("bench").standard().retry(immediate_retry()).build().unwrap();
    let (recloser, belt) = (recloser(), Seatbelt::new());
    let belt_layers = || (belt.timeout(TOTAL), belt.retry(), belt.breaker(), belt.timeout(ATTEMPT));

    let (total, retry, breaker, attempt) = belt_layers();
    let seatbelt = (total, retry, breaker, attempt, Execute::new(work)).into_service();
    let guarded = || {
        recloser.call(async { timeout(ATTEMPT, work(load)).await.unwrap_or(Err(harness::Down)) })
    };
    show(
        "closure",
        vec![
            closure("staunch", load, || policy.call(|| work(load))),
            closure("backon + recloser + tokio", load, || {
                timeout(TOTAL, backon(guarded, |_| true))
            }),
            closure("seatbelt", load, || seatbelt.execute(load)),
        ],
    );

    let stack = ServiceBuilder::new;
    let (total, retry, breaker, attempt) = belt_layers();
    let seatbelt = stack().layer(total).layer(retry).layer(breaker).layer(attempt);
    let tower = stack().timeout(TOTAL).retry(Budgeted(None, 2));
    let tower = tower
        .map_future(|future| {
            recloser.call(future).map_err(|_| tower::BoxError::from(harness::Down))
        })
        .timeout(ATTEMPT);
    let resilience = stack().layer(resilience_timeout(TOTAL)).layer(resilience_retry());
    let resilience = resilience.layer(resilience_breaker()).layer(resilience_timeout(ATTEMPT));
    let contenders = vec![
        service("staunch", load, stack().layer(PolicyLayer::new(policy.clone())).service_fn(work)),
        service("tower + recloser", load, tower.service_fn(work)),
        service("seatbelt", load, seatbelt.service_fn(work)),
    ];
    let resilience = service("tower-resilience", load, resilience.service_fn(work));
    show("service", and_if(sleepers_fit(load) && async_mutexes_fit(load), contenders, resilience));
}

fn retry(load: Load, show: &mut dyn FnMut(&str, Vec<Contender<'_>>)) {
    let (retrier, budget) = (immediate_retry().build("bench").unwrap(), budget());
    let contenders = vec![
        closure("staunch", load, || retrier.call(|| work(load))),
        closure("backon + tower's budget", load, || async {
            backon(|| work(load), |_| budget.withdraw()).await.inspect(|_| budget.deposit())
        }),
    ];
    let tokio_retry = closure("tokio-retry + tower's budget", load, || async {
        let may_retry = |_: &_| budget.withdraw();
        let call = tokio_retry::RetryIf::start([Duration::ZERO; 2], || work(load), may_retry);
        call.await.inspect(|_| budget.deposit())
    });
    show("closure", and_if(sleepers_fit(load), contenders, tokio_retry));

    let stack = ServiceBuilder::new;
    let ours = stack().layer(RetryLayer::new(retrier.clone())).layer(LiftLayer::new());
    let contenders = vec![
        service("staunch", load, ours.service_fn(work)),
        service("tower", load, stack().retry(Budgeted(Some(&budget), 2)).service_fn(work)),
    ];
    let resilience =
        service("tower-resilience", load, stack().layer(resilience_retry()).service_fn(work));
    show("service", and_if(sleepers_fit(load), contenders, resilience));
}

fn breaker(load: Load, show: &mut dyn FnMut(&str, Vec<Contender<'_>>)) {
    let (circuit, failsafe, belt) =
        (Breaker::new().build("bench").unwrap(), failsafe(), Seatbelt::new());
    let seatbelt = (belt.breaker(), Execute::new(work)).into_service();
    show(
        "closure",
        vec![
            closure("staunch", load, || circuit.call(|| work(load))),
            closure("failsafe", load, || failsafe.call(work(load))),
            closure("seatbelt", load, || seatbelt.execute(load)),
        ],
    );

    let stack = ServiceBuilder::new;
    let ours = stack().layer(BreakerLayer::new(circuit.clone())).layer(LiftLayer::new());
    let contenders = vec![
        service("staunch", load, ours.service_fn(work)),
        service("failsafe", load, service_fn(|load| failsafe.call(work(load)))),
        service("seatbelt", load, stack().layer(belt.breaker()).service_fn(work)),
    ];
    let resilience = stack().layer(resilience_breaker()).service_fn(work);
    let resilience = service("tower-resilience's count window", load, resilience);
    show("service", and_if(async_mutexes_fit(load), contenders, resilience));
}

/// Peers that do less, and the call alone.
fn unlike_work() {
    let mut table = Table::new("Beside peers that do less");
    for load in
        Load::all().filter(|load| load.pace == Pace::Polled && !load.errors && load.in_flight == 1)
    {
        let (circuit, recloser) = (Breaker::new().build("bench").unwrap(), recloser());
        let breakers = vec![
            closure("staunch", load, || circuit.call(|| work(load))),
            closure("recloser's count window", load, || recloser.call(work(load))),
        ];
        table.row(&format!("breaker, {load}"), CALLS, (!load.yields).then_some(1.0), breakers);

        let retrier = Retry::new().build("bench").unwrap();
        let retries = vec![
            closure("staunch", load, || retrier.call(|| work(load))),
            closure("backon with no budget", load, || backon(|| work(load), |_| true)),
        ];
        table.row(&format!("retry, {load}"), CALLS, None, retries);
        let one_offs = vec![
            closure("staunch", load, || async { staunch::retry().call(|| work(load)).await }),
            closure("backon with no budget", load, || backon(|| work(load), |_| true)),
        ];
        table.row(&format!("a one-off retry, {load}"), CALLS, None, one_offs);
        let one_offs = vec![
            closure("staunch", load, || async { Retry::new().here().call(|| work(load)).await }),
            closure("backon with no budget", load, || backon(|| work(load), |_| true)),
        ];
        table.row(&format!("a one-off retry with settings, {load}"), CALLS, None, one_offs);
        table.row(
            &format!("the bare call, {load}"),
            CALLS,
            None,
            vec![closure("", load, || work(load))],
        );
    }
}
