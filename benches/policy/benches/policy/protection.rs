//! Limits, hedging and fallbacks, on calls that they let through.

use std::time::Duration;

use benchkit::Contender;
use staunch::{
    Adaptive, Bulkhead, Error, FallbackLayer, Hedge, LiftLayer, LimitLayer, Limiter, Policy,
    PolicyLayer, RateLimit, TimeoutLayer,
};
use tower::ServiceBuilder;
use tower_resilience::{adaptive, bulkhead, fallback, hedge, ratelimiter};

use crate::{
    compare,
    harness::{Down, Load, Reply, closure, service, work},
    peers::{ATTEMPT, Seatbelt, recovery, resilience_timeout},
};

const AMPLE: u32 = 1_000_000;

pub fn run() {
    let loads = || Load::all().filter(|load| load.yields && !load.errors);
    compare("Timeout", loads(), timeout);
    compare("Bulkhead", loads(), fixed_limit);
    compare("Adaptive limit", loads(), adaptive_limit);
    compare("Rate limit", loads(), rate_limit);
    compare("Hedge", loads(), hedge);
    compare("Fallback", loads(), fallback);
}

type Show<'a> = &'a mut dyn FnMut(&str, Vec<Contender<'_>>);

fn limited<'a>(load: Load, limiter: &Limiter) -> Contender<'a> {
    let layers =
        ServiceBuilder::new().layer(LimitLayer::new(limiter.clone())).layer(LiftLayer::new());
    service("staunch", load, layers.service_fn(work))
}

fn timeout(load: Load, show: Show<'_>) {
    let stack = ServiceBuilder::new;
    show(
        "service",
        vec![
            service(
                "staunch",
                load,
                stack().layer(TimeoutLayer::new(ATTEMPT)).layer(LiftLayer::new()).service_fn(work),
            ),
            service("tower", load, stack().timeout(ATTEMPT).service_fn(work)),
            service(
                "seatbelt",
                load,
                stack().layer(Seatbelt::new().timeout(ATTEMPT)).service_fn(work),
            ),
            service(
                "tower-resilience",
                load,
                stack().layer(resilience_timeout(ATTEMPT)).service_fn(work),
            ),
        ],
    );
}

fn fixed_limit(load: Load, show: Show<'_>) {
    let (stack, limiter) = (ServiceBuilder::new, Bulkhead::new(AMPLE).build("bench").unwrap());
    let semaphore = tokio::sync::Semaphore::new(AMPLE as usize);
    let by_hand = || async {
        let _permit = semaphore.acquire().await;
        work(load).await
    };
    let ours = closure("staunch", load, || limiter.call(|| work(load)));
    show("closure", vec![ours, closure("tokio's semaphore", load, by_hand)]);

    let theirs =
        bulkhead::BulkheadLayer::builder().max_concurrent_calls(AMPLE as usize).build().unwrap();
    show(
        "service",
        vec![
            limited(load, &limiter),
            service("tower", load, stack().concurrency_limit(AMPLE as usize).service_fn(work)),
            service("tower-resilience", load, stack().layer(theirs).service_fn(work)),
        ],
    );
}

fn adaptive_limit(load: Load, show: Show<'_>) {
    let limiter = Adaptive::new().min(AMPLE).max(2 * AMPLE).build("bench").unwrap();
    let ample = AMPLE as usize;
    let aimd = adaptive::Aimd::builder().min_limit(ample).initial_limit(ample).max_limit(2 * ample);
    let theirs =
        ServiceBuilder::new().layer(adaptive::AdaptiveLimiterLayer::new(aimd.build().unwrap()));
    show(
        "service",
        vec![limited(load, &limiter), service("tower-resilience", load, theirs.service_fn(work))],
    );
}

fn rate_limit(load: Load, show: Show<'_>) {
    const RATE: u32 = 1_000_000_000;
    let limiter = RateLimit::per_second(RATE).build("bench").unwrap();
    let theirs = ratelimiter::RateLimiterLayer::per_second(RATE as usize).build().unwrap();
    let theirs = ServiceBuilder::new().layer(theirs).service_fn(work);
    let mut contenders = vec![limited(load, &limiter), service("tower-resilience", load, theirs)];
    // tower's cannot be shared between callers, so it does the same work only for a single one.
    if (load.threads, load.in_flight) == (1, 1) {
        let alone = || {
            ServiceBuilder::new().rate_limit(RATE.into(), Duration::from_secs(1)).service_fn(work)
        };
        contenders.push(crate::harness::services("tower", load, alone));
    }
    show("service", contenders);
}

fn hedge(load: Load, show: Show<'_>) {
    let (stack, belt) = (ServiceBuilder::new, Seatbelt::new());
    let policy = Policy::builder("bench").hedge(Hedge::after(ATTEMPT)).build().unwrap();
    let seatbelt = seatbelt::hedging::Hedging::layer("bench", &belt.0).hedging_delay(ATTEMPT);
    let seatbelt = seatbelt.clone_input().recovery_with(|reply: &Reply, _| recovery(reply));
    let theirs = hedge::HedgeLayer::builder().delay(ATTEMPT).eligible_if(|_: &Load| true).build();
    show(
        "service",
        vec![
            service(
                "staunch",
                load,
                stack().layer(PolicyLayer::new(policy).idempotent()).service_fn(work),
            ),
            service("seatbelt", load, stack().layer(seatbelt).service_fn(work)),
            service("tower-resilience", load, stack().layer(theirs).service_fn(work)),
        ],
    );
}

fn fallback(load: Load, show: Show<'_>) {
    let (stack, belt) = (ServiceBuilder::new, Seatbelt::new());
    let ours = FallbackLayer::new("bench", |_: Error<Down>| std::future::ready(Ok(0)));
    let seatbelt = seatbelt::fallback::Fallback::layer("bench", &belt.0);
    let seatbelt = seatbelt.should_fallback(Reply::is_err).fallback_output(Ok(0));
    let theirs = fallback::FallbackLayer::<Load, u64, Down>::value(0);
    show(
        "service",
        vec![
            service("staunch", load, stack().layer(ours).layer(LiftLayer::new()).service_fn(work)),
            service("seatbelt", load, stack().layer(seatbelt).service_fn(work)),
            service("tower-resilience", load, stack().layer(theirs).service_fn(work)),
        ],
    );
}
