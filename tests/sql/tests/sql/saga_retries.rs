//! Sagas through outages, and past steps that cannot be undone. In memory, on paused time.

use std::time::Duration;

use futures_util::future::join_all;
use staunch_core::{Class, Deadline};
use staunch_policy::Policy;
use staunch_saga::{Error, MemoryStore, ParkReason, Saga, Status};
use tokio::time::sleep;

use crate::sagas::{Fault, World};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);

fn down(call: &'static str) -> Vec<(&'static str, Fault)> {
    vec![(call, Fault::Fail(Class::Transient)); 2000]
}

#[tokio::test(start_paused = true)]
async fn undos_outlast_an_outage_and_hold_no_task_meanwhile() {
    let world =
        World::failing(&[down("-a"), vec![("b", Fault::Fail(Class::Permanent)); 100]].concat());
    let (saga, ids) = (world.in_memory(), Vec::from_iter((0..100).map(|id| id.to_string())));
    for outcome in join_all(ids.iter().map(|id| saga.run(id, &1))).await {
        assert!(matches!(outcome, Err(Error::Unfinished)));
    }
    sleep(SECOND * 90).await;
    assert!(tokio::runtime::Handle::current().metrics().num_alive_tasks() < 10);
    world.heal();
    sleep(SECOND * 3600).await;
    for id in &ids {
        assert_eq!(saga.status(id).await.unwrap(), Some(Status::Undone));
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_with_no_effect_is_waited_out_at_any_step_whatever_the_deadline() {
    for (step, deadline) in [("a", 60), ("b", 60), ("c", 60), ("c", 1)] {
        let world = World::failing(&down(step));
        let saga = world.in_memory();
        let heal = async {
            sleep(SECOND * 2).await;
            world.heal();
        };
        let (first, ()) =
            tokio::join!(Deadline::after(SECOND * deadline).scope(saga.run("x", &1)), heal);
        assert_eq!(first.is_ok(), deadline == 60);
        assert_eq!(saga.run("x", &1).await.unwrap(), (2, 20, "x".into()));
        assert!(!world.calls().contains('-'));
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_long_outage_a_saga_is_undone_and_its_id_is_free_if_nothing_happened() {
    for (step, is_free) in [("a", true), ("b", false)] {
        let world = World::failing(&down(step));
        let saga = world.in_memory();
        assert!(matches!(saga.run("x", &1).await, Err(Error::Unfinished)));
        sleep(SECOND * 3600).await;
        world.heal();
        assert_eq!(world.calls().contains("-a"), !is_free);
        assert_eq!(saga.run("x", &1).await.is_ok(), is_free);
    }
}

#[tokio::test(start_paused = true)]
async fn the_undo_of_a_step_in_doubt_is_repeated_once_that_has_had_time_to_land() {
    let world = World::failing(&[("c", Fault::Hang)]);
    let saga = world.in_memory();
    assert!(matches!(saga.run("x", &1).await, Err(Error::Undone { .. })));
    let first_pass = "a, b, c, -c None, -b Some(20), -a 1 Some(2)";
    sleep(SECOND * 290).await;
    assert_eq!(world.calls(), first_pass);
    sleep(DAY).await;
    assert_eq!(world.calls(), format!("{first_pass}, -c None"));
    assert!(matches!(saga.run("x", &1).await, Err(Error::Undone { step, .. }) if step == "c"));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_the_policys_own_limit_uses_up_no_tries() {
    let limit = staunch_limit::RateLimit::per_second(1);
    let policy = Policy::builder("test").standard().rate_limit(limit).build().unwrap();
    let saga = Saga::builder("slow", 1).step("a", &policy, async |_| Ok(()), async |_, _| Ok(()));
    let saga = saga.retry_for(SECOND * 10).build(MemoryStore::new()).unwrap();
    for id in 0..200 {
        saga.start(&id.to_string(), &()).await.unwrap();
    }
    sleep(SECOND * 300).await;
    for id in 0..200 {
        assert_eq!(saga.status(&id.to_string()).await.unwrap(), Some(Status::Done));
    }
}

/// `b` cannot be undone.
fn payout(world: &World) -> Saga<u32, (u32, u32, ())> {
    let (policy, [a, undo_a, b, c, undo_c]) =
        (Policy::standard("test"), std::array::from_fn(|_| world.clone()));
    Saga::builder("payout", 1)
        .step(
            "a",
            &policy,
            move |_| a.call("a".into(), 1),
            move |_, _| undo_a.call("-a".into(), ()),
        )
        .irreversible_step("b", &policy, move |_| b.call("b".into(), 2))
        .step(
            "c",
            &policy,
            move |_| c.call("c".into(), ()),
            move |_, _| undo_c.call("-c".into(), ()),
        )
        .build(MemoryStore::new())
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn past_a_step_that_cannot_be_undone_a_saga_only_goes_forward() {
    use Class::*;
    use Fault::*;
    use ParkReason::*;
    for (fault, calls, parked) in [
        (("b", Fail(Permanent)), "a, b, -a", None),
        (("b", Hang), "a, b", Some(StepInDoubt)),
        (("c", Fail(Permanent)), "a, b, c", Some(StepFailed)),
        (("c", Panic), "a, b, c", Some(StepInDoubt)),
    ] {
        let world = World::failing(&[fault]);
        let saga = payout(&world);
        Deadline::after(SECOND).scope(saga.run("x", &1)).await.unwrap_err();
        sleep(DAY).await;
        let listed = saga.parked(None, 9).await.unwrap().pop();
        assert_eq!((&*world.calls(), listed.as_ref().map(|it| it.reason)), (calls, parked));
        if let Some(listed) = listed {
            assert_eq!((listed.step.as_deref(), listed.is_undoing), (Some(fault.0), false));
            assert!(listed.cause.is_some() && listed.since.is_some() && listed.failures == 1);
            assert_eq!(saga.resume("x").await.unwrap(), (1, 2, ()));
        }
    }
    let world = World::failing(&down("c"));
    let saga = payout(&world);
    assert!(saga.start("x", &1).await.unwrap() && !saga.start("x", &1).await.unwrap());
    assert!(matches!(saga.start("x", &2).await, Err(Error::Mismatch)));
    sleep(DAY).await;
    world.heal();
    sleep(SECOND * 7200).await;
    assert_eq!(saga.status("x").await.unwrap(), Some(Status::Done));
}

#[tokio::test(start_paused = true)]
async fn an_operator_can_skip_a_step_or_abandon_the_saga() {
    let refused = Fault::Fail(Class::Permanent);
    let world = World::failing(&[("b", Fault::Hang), ("c", refused)]);
    let saga = payout(&world);
    saga.run("x", &1).await.unwrap_err();
    assert!(matches!(saga.skip("x").await, Err(Error::Invalid(_))));
    assert!(matches!(saga.skip_with("x", &7_u32).await, Err(Error::Parked { .. })));
    assert_eq!((saga.skip("x").await.unwrap(), &*world.calls()), ((1, 7, ()), "a, b, c"));

    let world = World::failing(&[("c", refused), ("-b", refused), ("-a", refused)]);
    let saga = world.in_memory();
    saga.run("x", &1).await.unwrap_err();
    assert!(matches!(saga.skip("x").await, Err(Error::Parked { .. })));
    saga.abandon("x").await.unwrap();
    sleep(DAY).await;
    assert!(matches!(saga.run("x", &1).await, Err(Error::Abandoned)));
    assert!(matches!(saga.abandon("x").await, Err(Error::NotParked)));
    assert_eq!(world.calls(), "a, b, c, -b Some(20), -a 1 Some(2)");
}
