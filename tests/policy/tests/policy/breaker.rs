use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Breaker, Circuit, Class, Deadline, Policy, Stop, breaker::State};
use tokio::time::{Instant, advance, sleep, timeout};

use crate::support::*;

fn circuit() -> Circuit {
    Breaker::new().build("test").unwrap()
}

/// Makes instant calls at `rate` for `length`. Says how long it took for one to be refused.
async fn drive(
    circuit: &Circuit,
    rate: u64,
    length: Duration,
    mut failure: impl FnMut() -> Option<Class>,
) -> Option<Duration> {
    let start = Instant::now();
    for number in 0..rate * length.as_millis() as u64 / 1000 {
        let due = start + ms(number * 1000 / rate);
        if due > Instant::now() {
            advance(due - Instant::now()).await;
        }
        match (circuit.permit(), failure()) {
            (Err(_), _) => return Some(start.elapsed()),
            (Ok(permit), None) => permit.success(),
            (Ok(permit), Some(class)) => permit.failure(&class),
        }
    }
    None
}

async fn trip(circuit: &Circuit) {
    drive(circuit, 100, secs(5), || Some(Class::Transient)).await.unwrap();
}

async fn half_open(settings: Breaker) -> Circuit {
    let circuit = settings.build("test").unwrap();
    trip(&circuit).await;
    advance(secs(5)).await;
    assert_eq!(circuit.state(), State::HalfOpen);
    circuit
}

fn wait(circuit: &Circuit) -> Duration {
    circuit.permit().unwrap_err().retry_after().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_total_outage_opens_it_as_soon_after_successes_as_when_fresh() {
    for rate in [100, 1000, 100_000] {
        for healthy in [secs(0), secs(1)] {
            let circuit = circuit();
            drive(&circuit, 100_000, healthy, || None).await;
            let opened = drive(&circuit, rate, secs(5), || Some(Class::Transient)).await.unwrap();
            assert!((secs(3)..=ms(3100)).contains(&opened), "{opened:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_does_not_open_it() {
    for settings in [Breaker::new(), Breaker::new().count_window(100)] {
        let circuit = settings.build("test").unwrap();
        for _ in 0..2 {
            assert_eq!(drive(&circuit, 10_000, ms(100), || Some(Class::Transient)).await, None);
            assert_eq!(drive(&circuit, 10_000, secs(2), || None).await, None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn strays_before_or_after_a_blip_do_not_make_it_an_outage() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..200 {
        let (circuit, rate) = (circuit(), rng.random_range(2..50));
        let (blip_at, blip) = (rng.random_range(0..5 * rate), rng.random_range(20..2000));
        let strays = [(); 2].map(|()| rng.random_range(0..8 * rate));
        for call in 0..8 * rate {
            for _ in 0..if call == blip_at { blip } else { 0 } {
                circuit.permit().unwrap().failure(&Class::Transient);
            }
            let permit = circuit.permit().unwrap();
            if strays.contains(&call) {
                permit.failure(&Class::Transient)
            } else {
                permit.success()
            }
            advance(secs(1) / rate).await;
        }
    }

    for settings in [Breaker::new(), Breaker::new().count_window(50)] {
        let circuit = settings.build("test").unwrap();
        circuit.permit().unwrap().failure(&Class::Transient);
        advance(ms(4500)).await;
        (0..60).for_each(|_| circuit.permit().unwrap().failure(&Class::Transient));
        assert_eq!(circuit.state(), State::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_service_opens_it_only_by_failing_more_than_chance_would() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut failing = |share| rng.random_bool(share).then_some(Class::Transient);
    for rate in [2, 5, 20] {
        assert_eq!(drive(&circuit(), rate, secs(3600), || failing(0.4)).await, None);
        assert!(drive(&circuit(), rate, secs(120), || failing(0.85)).await.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_comes_long_after_an_outage_waits_for_the_probe() {
    for (reply, sent) in [(Ok(1), 100), (Err(Class::Transient), 1)] {
        let policy = Policy::builder("test").breaker(Breaker::new()).build().unwrap();
        trip(policy.circuit()).await;
        advance(secs(3600)).await;
        let backend = Backend::new([(ms(300), reply)]);
        let outcomes = join_all((0..100).map(|_| policy.call(|| backend.call()))).await;
        let succeeded = outcomes.iter().flatten().count();
        assert_eq!((backend.count(), succeeded), (sent, if reply.is_ok() { 100 } else { 0 }));
        assert!(backend.calls()[1..].iter().all(|at| *at == 300));
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_probe_ends_at_the_deadline_or_after_ten_seconds() {
    let circuit = circuit();
    trip(&circuit).await;
    advance(secs(3600)).await;
    let (_probe, backend) = (circuit.permit().unwrap(), Backend::instant([Ok(1)]));
    assert!(matches!(circuit.permit(), Err(Stop::CircuitOpen { .. })));
    let hurried = Deadline::after(ms(100)).scope(circuit.call(|| backend.call())).await;
    assert_eq!((hurried.unwrap_err().reason(), backend.age()), (Some(Stop::DeadlineExceeded), 100));
    // By then the probe has lost its slot, and this call takes it.
    circuit.call(|| backend.call()).await.unwrap();
    assert_eq!((backend.calls(), circuit.state()), (vec![10_100], State::Closed));
}

#[tokio::test]
async fn a_loop_of_refused_calls_lets_other_tasks_run() {
    let policy = Policy::standard("test");
    let reset_in_another_task = || {
        let policy = policy.clone();
        policy.circuit().force_open();
        tokio::spawn(async move { policy.circuit().reset() });
    };
    let work = || async { Reply::Ok(1) };
    reset_in_another_task();
    while policy.call(work).await.is_err() {}
    reset_in_another_task();
    while policy.circuit().call(work).await.is_err() {}
    reset_in_another_task();
    while policy.attempts().run(work()).await.break_value().unwrap().is_err() {}
    assert_eq!(policy.circuit().state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn an_hour_of_one_failure_in_five_does_not_open_it_but_three_in_five_do() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut failing = |share| rng.random_bool(share).then_some(Class::Transient);
    assert_eq!(drive(&circuit(), 100, secs(3600), || failing(0.2)).await, None);
    for settings in [Breaker::new(), Breaker::new().count_window(2000)] {
        let circuit = settings.consecutive_failures(u32::MAX).build("test").unwrap();
        assert_eq!(drive(&circuit, 20_000, secs(2), || failing(0.4)).await, None);
        assert!(drive(&circuit, 20_000, secs(10), || failing(0.6)).await.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn successes_from_before_a_lull_do_not_hide_failures_after_it() {
    let circuit = Breaker::new().min_calls(20).build("test").unwrap();
    drive(&circuit, 100_000, secs(1), || None).await;
    advance(secs(60)).await;
    let mut turn = (0..).map(|call| (call % 3 != 0).then_some(Class::Transient));
    let opened = drive(&circuit, 10, secs(10), || turn.next().unwrap()).await;
    assert!(opened.unwrap() < ms(3300));
}

#[tokio::test(start_paused = true)]
async fn refusals_by_a_working_service_do_not_open_it() {
    for class in [Class::Permanent, hinted(secs(1)), Class::Conflict] {
        assert_eq!(drive(&circuit(), 100, secs(30), || Some(class)).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn it_stays_open_longer_after_each_failed_probe_up_to_a_minute() {
    let circuit = half_open(Breaker::new()).await;
    for longest in [10, 20, 40, 60, 60].map(secs) {
        circuit.permit().unwrap().failure(&Class::Uncertain);
        let wait = wait(&circuit);
        assert!((longest * 4 / 5..longest).contains(&wait), "{wait:?}");
        advance(wait).await;
    }
    circuit.permit().unwrap().success();
    assert_eq!(circuit.state(), State::Closed);
    trip(&circuit).await;
    assert!((ms(4900)..=secs(5)).contains(&wait(&circuit)));
}

#[tokio::test(start_paused = true)]
async fn only_the_allowed_probes_get_through_a_crowd() {
    for probes in [1, 3] {
        let circuit = half_open(Breaker::new().probes(probes)).await;
        let (runtime, admitted) = (tokio::runtime::Handle::current(), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let _clock = runtime.enter();
                    let permits: Vec<_> = (0..2500).filter_map(|_| circuit.permit().ok()).collect();
                    admitted.lock().unwrap().extend(permits);
                });
            }
        });
        let admitted = admitted.into_inner().unwrap();
        assert_eq!(admitted.len(), probes as usize);
        for permit in admitted {
            assert_eq!(circuit.state(), State::HalfOpen);
            permit.success();
        }
        assert_eq!(circuit.state(), State::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_is_dropped_panics_or_hangs_gives_back_its_slot() {
    let circuit = half_open(Breaker::new()).await;
    drop(circuit.permit().unwrap());

    let in_task = circuit.clone();
    let panics =
        async move { in_task.call::<(), Class, _>(|| async { panic!("on purpose") }).await };
    assert!(tokio::spawn(panics).await.unwrap_err().is_panic());

    let hung = circuit.permit().unwrap();
    assert!(matches!(circuit.permit(), Err(Stop::CircuitOpen { .. })));
    advance(secs(15)).await;
    let next = circuit.permit().unwrap();
    hung.success();
    assert_eq!(circuit.state(), State::HalfOpen);

    // The late answer showed how slow the service is, so this probe keeps its slot.
    advance(secs(15)).await;
    assert!(matches!(circuit.permit(), Err(Stop::CircuitOpen { .. })));
    next.success();
    assert_eq!(circuit.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn results_from_before_the_trip_change_nothing() {
    let circuit = Breaker::new().consecutive_failures(1).min_span(ms(0)).build("test").unwrap();
    let [good, bad, late] = [(); 3].map(|()| circuit.permit().unwrap());
    trip(&circuit).await;
    advance(secs(5)).await;
    let probe = circuit.permit().unwrap();
    good.success();
    bad.failure(&Class::Transient);
    assert_eq!(circuit.state(), State::HalfOpen);
    probe.success();
    late.failure(&Class::Transient);
    assert_eq!(circuit.state(), State::Closed);
}

/// Sends calls that take `latency()`, from callers who leave after `patience`, by dropping the
/// call or through a deadline. Says whether any was refused.
async fn impatient(
    policy: &Policy,
    (rate, length): (u64, Duration),
    (patience, by_deadline): (Duration, bool),
    mut latency: impl FnMut() -> Duration,
) -> bool {
    let outcomes = traffic(rate, length, || {
        let (policy, backend) = (policy.clone(), Backend::new([(latency(), Ok(1))]));
        async move {
            let call = policy.call(|| backend.call());
            match by_deadline {
                true => Deadline::after(patience).scope(call).await.err()?.reason(),
                false => timeout(patience, call).await.ok()?.err()?.reason(),
            }
        }
    });
    outcomes.await.iter().any(|reason| matches!(reason, Some(Stop::CircuitOpen { .. })))
}

#[tokio::test(start_paused = true)]
async fn hangs_that_callers_give_up_on_open_it() {
    for (rate, by_deadline) in [(100, false), (100, true), (5000, false)] {
        let (policy, leaving) = (Policy::standard("test"), (ms(500), by_deadline));
        assert!(!impatient(&policy, (rate, secs(2)), leaving, || ms(10)).await);
        let mut turn = (0..).map(|call| if call % 10 == 0 { ms(10) } else { NEVER });
        assert!(impatient(&policy, (rate, secs(5)), leaving, || turn.next().unwrap()).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_opens_it_for_callers_who_wait_little_longer_than_an_answer_takes() {
    for (usual, patience) in [(2, 5), (20, 50), (80, 200), (80, 100), (2000, 2500)] {
        for (rate, by_deadline) in [(10, false), (100, true), (5000, true)] {
            let (policy, leaving) = (Policy::standard("test"), (ms(patience), by_deadline));
            assert!(!impatient(&policy, (rate, secs(1)), leaving, || ms(usual)).await);
            let opened =
                impatient(&policy, (rate, secs(3) + ms(patience)), leaving, || NEVER).await;
            assert!(opened, "{usual} ms, {patience} ms, {rate} a second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn hangs_that_time_out_after_the_service_is_back_do_not_open_it() {
    for hang in [secs(2), secs(6), secs(9)] {
        let (policy, back) = (Policy::standard("test"), Instant::now() + hang);
        let latency = || if Instant::now() < back { NEVER } else { ms(10) };
        assert!(!impatient(&policy, (100, secs(25)), (NEVER, false), latency).await, "{hang:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_who_leave_before_a_healthy_call_ends_do_not_open_it() {
    for (patience, by_deadline) in [(ms(0), false), (ms(1500), false), (ms(1500), true)] {
        for warm_up in [secs(0), secs(1)] {
            let policy = Policy::standard("test");
            impatient(&policy, (100, warm_up), (NEVER, false), || secs(2)).await;
            assert!(
                !impatient(&policy, (100, secs(20)), (patience, by_deadline), || secs(2)).await
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_policys_own_timeouts_count_as_failures() {
    let builder = || Policy::builder("test").breaker(Breaker::new());
    for settings in [builder().timeout(ms(50)), builder().attempt_timeout(ms(50))] {
        assert!(
            impatient(&settings.build().unwrap(), (100, secs(4)), (NEVER, false), || NEVER).await
        );
    }
}

#[tokio::test(start_paused = true)]
async fn slow_calls_open_it_when_asked() {
    let policy = Policy::builder("test").breaker(Breaker::new().slow_calls(ms(200), 0.8));
    let policy = policy.build().unwrap();
    assert!(!impatient(&policy, (100, secs(3)), (NEVER, false), || ms(150)).await);
    assert!(impatient(&policy, (100, secs(12)), (NEVER, false), || ms(250)).await);
}

#[tokio::test(start_paused = true)]
async fn it_can_be_forced_disabled_reset_and_watched() {
    let circuit = circuit();
    let mut watch = circuit.watch();
    circuit.force_open();
    advance(secs(3600)).await;
    assert!(matches!(circuit.permit(), Err(Stop::CircuitOpen { .. })));
    assert_eq!(*watch.borrow_and_update(), State::ForcedOpen);

    circuit.disable();
    assert_eq!(drive(&circuit, 100, secs(5), || Some(Class::Transient)).await, None);
    circuit.reset();
    trip(&circuit).await;
    watch.wait_for(|state| *state == State::Open).await.unwrap();
    circuit.reset();
    assert!(circuit.permit().is_ok());
}

#[tokio::test(start_paused = true)]
async fn observing_moves_the_state_but_refuses_nothing() {
    let circuit = Breaker::new().observe_only().build("test").unwrap();
    assert_eq!(drive(&circuit, 100, secs(5), || Some(Class::Transient)).await, None);
    assert_eq!(circuit.state(), State::Open);
    assert_eq!(drive(&circuit, 100, secs(5), || None).await, None);
    assert_eq!(circuit.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_listener_can_use_the_policy() {
    let (handle, seen) = (Arc::new(OnceLock::<Policy>::new()), Arc::new(Mutex::new(Vec::new())));
    let (to_read, to_write) = (handle.clone(), seen.clone());
    let policy = Policy::builder("test").breaker(Breaker::new()).listener(move |event| {
        let policy = to_read.get().unwrap();
        let state = (policy.to_string(), policy.circuit().state()).1;
        if let staunch::events::What::Breaker { .. } = event.what {
            to_write.lock().unwrap().push(state);
        }
    });
    let policy = handle.get_or_init(|| policy.build().unwrap());
    trip(policy.circuit()).await;
    sleep(secs(5)).await;
    policy.circuit().permit().unwrap().success();
    policy.reconfigure(Policy::builder("test")).unwrap();
    assert_eq!(
        *seen.lock().unwrap(),
        [State::Open, State::HalfOpen, State::Closed, State::Disabled]
    );
}

#[tokio::test(start_paused = true)]
async fn new_settings_leave_an_open_breaker_its_time() {
    let settings = |open_for| Policy::builder("test").breaker(Breaker::new().open_for(open_for));
    let policy = settings(secs(30)).build().unwrap();
    trip(policy.circuit()).await;
    advance(wait(policy.circuit()) - secs(20)).await;
    policy.reconfigure(settings(secs(1)).timeout(secs(1))).unwrap();
    assert_eq!(wait(policy.circuit()), secs(20));
}

#[tokio::test(start_paused = true)]
async fn keys_are_bounded_and_idle_closed_ones_go_first() {
    let hosts = Breaker::new().build_by_key::<u32>("hosts", 1000).unwrap();
    trip(&hosts.get(&0)).await;
    let in_use = hosts.get(&1);
    for key in 2..100_000 {
        hosts.get(&key).permit().unwrap().success();
    }
    assert!((800..=1000).contains(&hosts.entries().len()));
    assert_eq!(hosts.get(&0).state(), State::Open);
    in_use.force_open();
    assert_eq!(hosts.get(&1).state(), State::ForcedOpen);

    // Even when none is idle.
    (100_000..105_000).for_each(|key| hosts.get(&key).force_open());
    assert!(hosts.entries().len() <= 1000);
}

#[tokio::test(start_paused = true)]
async fn policies_by_key_have_their_own_breakers_and_follow_new_settings() {
    let policy = Policy::standard("hosts");
    let hosts = policy.by_key::<String>(10);
    trip(hosts.get("dead").circuit()).await;
    assert_eq!(hosts.get("alive").circuit().state(), State::Closed);

    policy.reconfigure(policy.settings().timeout(secs(1))).unwrap();
    let backend = Backend::hanging();
    hosts.get("alive").call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.age(), hosts.get("dead").circuit().state()), (1000, State::Open));
}

#[tokio::test(start_paused = true)]
async fn what_is_forced_on_a_policy_reaches_its_keys_and_their_keys() {
    let policy = Policy::standard("test");
    let tenants = policy.by_key::<u32>(10);
    let hosts = tenants.get(&1).by_key::<String>(10);
    let (old, backend) = (hosts.get("old"), Backend::instant([Ok(1)]));
    let watch = old.circuit().watch();

    policy.circuit().force_open();
    for keyed in [tenants.get(&1), tenants.get(&2), old.clone(), hosts.get("new")] {
        let error = keyed.call(|| backend.call()).await.unwrap_err();
        assert!(matches!(error.reason(), Some(Stop::CircuitOpen { .. })));
    }
    assert_eq!((backend.count(), *watch.borrow()), (0, State::ForcedOpen));

    policy.circuit().disable();
    assert_eq!(hosts.get("newer").circuit().state(), State::Disabled);
    policy.circuit().reset();
    assert_eq!(old.circuit().state(), State::Closed);

    trip(tenants.get(&2).circuit()).await;
    let mut states = policy.states_by_key::<u32>();
    states.sort_by_key(|(tenant, _)| *tenant);
    assert_eq!(states, [(1, State::Closed), (2, State::Open)]);
    assert_eq!(
        (policy.circuit().state(), policy.states_by_key::<String>()),
        (State::Closed, vec![])
    );
}
