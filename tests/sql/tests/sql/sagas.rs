//! Sagas in memory, on paused time.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use staunch_core::{Class, Deadline};
use staunch_policy::Policy;
use staunch_saga::{
    Context, Error, MemoryStore, ParkReason, Saga, SagaBuilder, Status, StepError, StepKey,
    store::{Claim, Lease, Owner, Store},
};
use tokio::time::sleep;

pub type Trip = (u32, u32, String);
const SECOND: Duration = Duration::from_secs(1);

/// Three services. It lists the calls that they get, and fails those that it is told to.
#[derive(Clone, Default)]
pub struct World {
    calls: Arc<Mutex<Vec<String>>>,
    faults: Arc<Mutex<Vec<(&'static str, Fault)>>>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Fail(Class),
    Hang,
    Panic,
}

impl World {
    pub fn failing(faults: &[(&'static str, Fault)]) -> Self {
        Self { calls: Arc::default(), faults: Arc::new(Mutex::new(faults.into())) }
    }

    pub fn calls(&self) -> String {
        self.calls.lock().unwrap().join(", ")
    }

    pub fn heal(&self) {
        self.faults.lock().unwrap().clear();
    }

    pub fn call<T>(
        &self,
        call: String,
        output: T,
    ) -> impl Future<Output = Result<T, StepError>> + use<T> {
        let mut faults = self.faults.lock().unwrap();
        let fault = faults.iter().position(|(start, _)| call.starts_with(start));
        let fault = fault.map(|index| faults.remove(index).1);
        self.calls.lock().unwrap().push(call);
        async move {
            tokio::task::yield_now().await;
            match fault {
                None => Ok(output),
                Some(Fault::Fail(class)) => Err(StepError::new(class, anyhow::anyhow!("no"))),
                Some(Fault::Hang) => std::future::pending().await,
                Some(Fault::Panic) => panic!("a step panics"),
            }
        }
    }

    /// `a` and `c` are never repeated, and `b` is idempotent.
    pub fn saga(&self, version: u32) -> SagaBuilder<u32, Trip> {
        let (policy, [a, undo_a, b, undo_b, c, undo_c]) =
            (Policy::standard("test"), std::array::from_fn(|_| self.clone()));
        Saga::<u32>::builder("trip", version)
            .step(
                "a",
                &policy,
                move |step| a.call("a".into(), step.input() + 1),
                move |step, out| undo_a.call(format!("-a {} {out:?}", step.input()), ()),
            )
            .idempotent_step(
                "b",
                &policy,
                move |step| b.call("b".into(), step.earlier().0 * 10),
                move |_, out| undo_b.call(format!("-b {out:?}"), ()),
            )
            .step(
                "c",
                &policy,
                move |step| c.call("c".into(), step.id().to_owned()),
                move |_, out| undo_c.call(format!("-c {out:?}"), ()),
            )
    }

    pub fn in_memory(&self) -> Saga<u32, Trip> {
        self.saga(1).build(MemoryStore::new()).unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn one_id_runs_once_until_its_window_ends_and_only_with_its_own_input() {
    let world = World::default();
    let saga = world.in_memory();
    let spawn = |saga: Saga<u32, Trip>| tokio::spawn(async move { saga.run("x", &1).await });
    for outputs in join_all(vec![saga.clone(); 20].into_iter().map(spawn)).await {
        assert_eq!(outputs.unwrap().unwrap(), (2, 20, "x".into()));
    }
    assert!(matches!(saga.run("x", &2).await, Err(Error::Mismatch)));
    assert_eq!(world.calls(), "a, b, c");
    sleep(SECOND * 8 * 86_400).await;
    saga.recover().await.unwrap();
    assert_eq!(saga.status("x").await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn undo_runs_in_reverse_and_includes_a_step_that_may_have_taken_effect() {
    use Class::*;
    use Fault::*;
    let all = "a, b, c, -c None, -b Some(20), -a 1 Some(2)";
    for (faults, failed, expected) in [
        (&[("a", Fail(Permanent))][..], "a", "a"),
        (&[("c", Fail(Permanent))], "c", "a, b, c, -b Some(20), -a 1 Some(2)"),
        (&[("c", Fail(Uncertain))], "c", all),
        (&[("c", Hang)], "c", all),
        (&[("c", Panic)], "c", all),
        (&[("b", Fail(Uncertain)), ("b", Fail(Permanent))], "b", "a, b, b, -b None, -a 1 Some(2)"),
    ] {
        let world = World::failing(faults);
        let saga = world.in_memory();
        for first in [true, false] {
            let Err(Error::Undone { step, source, .. }) = saga.run("x", &1).await else { panic!() };
            assert_eq!((&*step, source.is_some(), &*world.calls()), (failed, first, expected));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_keeps_failing_is_parked_reported_listed_and_resumed() {
    let mut faults = vec![("-b", Fault::Fail(Class::Uncertain)); 1000];
    faults.push(("c", Fault::Fail(Class::Permanent)));
    let (world, heard) = (World::failing(&faults), Arc::new(Mutex::new(vec![])));
    let hear = heard.clone();
    let saga = world.saga(1).listener(move |event| hear.lock().unwrap().push(event.to_string()));
    let saga = saga.build(MemoryStore::new()).unwrap();
    assert!(matches!(saga.run("x", &1).await, Err(Error::Unfinished)));
    sleep(SECOND * 2 * 86_400).await;
    assert_eq!(saga.status("x").await.unwrap(), Some(Status::Active));
    sleep(SECOND * 2 * 86_400).await;
    let outcome = saga.run("x", &1).await;
    assert!(matches!(outcome, Err(Error::Parked { reason: ParkReason::UndoFailed, .. })));
    assert!((80..300).contains(&world.calls().matches("-b").count()), "{}", world.calls());
    assert_eq!(saga.recover().await.unwrap(), 0);
    assert_eq!(saga.parked(None, 10).await.unwrap()[0].id, "x");
    assert!(!world.calls().contains("-a"));

    world.heal();
    assert!(matches!(saga.resume("x").await, Err(Error::Undone { .. })));
    assert!(matches!(saga.resume("x").await, Err(Error::NotParked)));
    assert!(world.calls().ends_with("-b Some(20), -a 1 Some(2)"));
    heard.lock().unwrap().dedup();
    let [waiting, parked, undone] = heard.lock().unwrap().clone().try_into().unwrap();
    assert_eq!([waiting, undone], ["trip: saga: waiting", "trip: saga: undone"]);
    let cause = "trip: saga: parked (ID 1587109061df842d): an undo failed; at the step b; ";
    assert!(parked.starts_with(cause), "{parked}");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_the_actions_but_not_the_undos() {
    let world = World::failing(&[("c", Fault::Hang)]);
    let (saga, deadline) = (world.in_memory(), Deadline::after(SECOND));
    deadline.scope(saga.run("x", &1)).await.unwrap_err();
    assert!(matches!(deadline.scope(saga.run("y", &1)).await, Err(Error::NotStarted(_))));
    sleep(SECOND).await;
    assert_eq!(saga.status("x").await.unwrap(), Some(Status::Undone));
    assert_eq!(world.calls(), "a, b, c, -c None, -b Some(20), -a 1 Some(2)");
}

#[tokio::test(start_paused = true)]
async fn a_slow_saga_keeps_its_lease_and_goes_on_when_its_caller_leaves() {
    let world = World::failing(&[("b", Fault::Hang)]);
    let saga = world.saga(1).lease(SECOND).build(MemoryStore::new()).unwrap();
    tokio::spawn(saga.work());
    tokio::time::timeout(SECOND, saga.run("x", &1)).await.unwrap_err();
    sleep(SECOND * 8).await;
    assert_eq!(world.calls(), "a, b");
    sleep(SECOND * 8).await;
    assert_eq!(saga.status("x").await.unwrap(), Some(Status::Done));
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_lost_its_lease_takes_no_further_step() {
    let (world, store) = (World::failing(&[("b", Fault::Hang)]), MemoryStore::new());
    let saga = world.saga(1).lease(SECOND * 3).build(store.clone()).unwrap();
    let (outcome, ()) = tokio::join!(saga.run("x", &1), async {
        sleep(SECOND / 2).await;
        // The clock jumps, as it does for a process that was frozen, and another takes over first.
        let _ = tokio::time::advance(SECOND * 15).now_or_never();
        let lease = Lease { owner: Owner::random(), length: SECOND };
        assert_eq!(store.claim("trip", Claim::IfDue("x"), lease).await.unwrap().len(), 1);
    });
    assert!(matches!(outcome, Err(Error::Unfinished)));
    assert_eq!(world.calls(), "a, b");
    // A second caller finds it abandoned again, and finishes it.
    assert_eq!(saga.run("x", &1).await.unwrap(), (2, 20, "x".into()));
    assert_eq!(world.calls(), "a, b, b, c");
}

#[tokio::test(start_paused = true)]
async fn each_step_and_direction_has_one_key_in_every_attempt() {
    let (keys, policy) = (Arc::new(Mutex::new(vec![])), Policy::standard("test"));
    let seen = keys.clone();
    let call = move |step: Context<()>| {
        seen.lock().unwrap().push(step.key());
        async move {
            let timed_out = io::Error::from(io::ErrorKind::TimedOut);
            if step.key().is_undo() { Ok(()) } else { Err(timed_out)? }
        }
    };
    let saga = Saga::builder("s", 1)
        .idempotent_step("a", &policy, call.clone(), move |step, _| call(step));
    let saga = saga.retry_for(SECOND).build(MemoryStore::new()).unwrap();
    saga.run("x", &()).await.unwrap_err();
    let key = keys.lock().unwrap()[0].action();
    assert!(keys.lock().unwrap().len() > 4);
    keys.lock().unwrap().dedup();
    assert_eq!(*keys.lock().unwrap(), [key, key.undo()]);
    assert_ne!(StepKey::new("s", "x", "a"), StepKey::new("sx", "", "a"));
    assert_eq!(key.undo().to_string().parse(), Ok(key.undo()));
    assert!(matches!("é-do".parse::<StepKey>(), Err(staunch_saga::InvalidStepKey { .. })));
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_logged_is_refused_or_undone() {
    let (world, policy) = (World::default(), Policy::standard("test"));
    let echo = |name, builder: SagaBuilder<String>| {
        let world = world.clone();
        let twice = |step: Context<String>| async move { Ok(step.input().repeat(2)) };
        builder.step(name, &policy, twice, move |_, out| world.call(format!("-a {out:?}"), ()))
    };
    let saga = echo("a", Saga::builder("s", 1)).build(MemoryStore::with_capacity(1)).unwrap();
    for (id, bytes) in [("", 1), ("a\0", 1), (&"i".repeat(256), 1), ("x", 2 << 20)] {
        assert!(matches!(saga.run(id, &"x".repeat(bytes)).await, Err(Error::Invalid(_))));
    }
    assert!(matches!(saga.run("x", &"x".repeat(600_000)).await, Err(Error::Undone { .. })));
    assert!(matches!(saga.run("y", &String::new()).await, Err(Error::Store(_))));
    assert_eq!(world.calls(), "-a None");

    let twins = world.saga(1).step("a", &policy, |_| async { Ok(()) }, |_, _| async { Ok(()) });
    assert_eq!(twins.build(MemoryStore::new()).unwrap_err().setting(), "step");
    let no_lease = world.saga(1).lease(Duration::ZERO).build(MemoryStore::new());
    assert_eq!(no_lease.unwrap_err().setting(), "lease");
}
