//! Every interleaving of the breaker's atomics and its lock. `tests/run` builds this with
//! `--cfg staunch_loom`.
#![cfg(staunch_loom)]

use std::time::Duration;

use loom::thread;
use staunch_breaker::{Breaker, Circuit, Class, State};
use tokio::runtime::Builder;

/// Runs `check` under every schedule, with time standing still.
fn model(check: fn()) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let _clock = runtime.enter();
    let mut model = loom::model::Builder::new();
    model.max_branches = 100_000;
    model.check(check);
}

/// A breaker that two failures in a row open, past the first call, which is sampled under its lock.
fn busy_circuit() -> Circuit {
    let settings = Breaker::new().consecutive_failures(2).min_span(Duration::ZERO);
    let circuit = settings.min_calls(u32::MAX).build("model").unwrap();
    circuit.permit().unwrap().success();
    circuit
}

fn fail(circuit: &Circuit) {
    if let Ok(permit) = circuit.permit() {
        permit.failure(&Class::Transient);
    }
}

fn beside<T: 'static>(circuit: &Circuit, step: fn(&Circuit) -> T) -> thread::JoinHandle<T> {
    let circuit = circuit.clone();
    thread::spawn(move || step(&circuit))
}

#[test]
fn racing_failures_open_it_and_watchers_see_that() {
    model(|| {
        let circuit = busy_circuit();
        let other = beside(&circuit, fail);
        fail(&circuit);
        other.join().unwrap();
        assert!(matches!(circuit.permit(), Err(staunch_core::Stop::CircuitOpen { .. })));
        assert_eq!(*circuit.watch().borrow(), State::Open);
    });
}

#[test]
fn a_success_on_another_thread_breaks_a_run_of_failures() {
    model(|| {
        let circuit = busy_circuit();
        fail(&circuit);
        beside(&circuit, |circuit| circuit.permit().unwrap().success()).join().unwrap();
        fail(&circuit);
        assert_eq!(circuit.state(), State::Closed);
    });
}

#[test]
fn a_success_that_races_the_trip_never_undoes_it() {
    model(|| {
        let circuit = busy_circuit();
        fail(&circuit);
        let other = beside(&circuit, |circuit| circuit.permit().map(|it| it.success()).is_ok());
        fail(&circuit);
        let tripped = circuit.state();
        let admitted = other.join().unwrap();
        assert_eq!(circuit.state(), tripped);
        assert!(admitted || tripped == State::Open);
    });
}

#[test]
fn of_two_racing_moves_the_lock_free_path_and_watchers_follow_the_later() {
    model(|| {
        let circuit = busy_circuit();
        let other = beside(&circuit, Circuit::force_open);
        circuit.disable();
        other.join().unwrap();
        assert_eq!(circuit.permit().is_ok(), circuit.state() == State::Disabled);
        assert_eq!(*circuit.watch().borrow(), circuit.state());
    });
}

#[test]
fn a_key_that_is_added_while_its_breaker_is_forced_open_is_forced_too() {
    model(|| {
        let circuit = busy_circuit();
        let other = beside(&circuit, Circuit::for_key);
        circuit.force_open();
        assert_eq!(other.join().unwrap().state(), State::ForcedOpen);
    });
}
