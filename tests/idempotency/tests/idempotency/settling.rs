//! What a doubt says of itself, the reconciler, steps, and an operator's corrections.

use std::sync::Arc;

use staunch_idempotency::{
    Claim, Doubt, DoubtCause, Error, Idempotency, MemoryStore, PostgresStore, Recovery, RedisStore,
    Store,
};
use testkit::{Postgres, RedisConfig, wait_until};
use tokio::time::{sleep, timeout};

use crate::support::*;

async fn on_every_store(check: impl AsyncFn(Idempotency)) {
    let (redis, postgres) = tokio::join!(RedisConfig::new().durable().start(), Postgres::start());
    let stores: [Arc<dyn Store>; 3] = [
        Arc::new(MemoryStore::new()),
        Arc::new(RedisStore::connect(redis.url()).await.unwrap()),
        Arc::new(PostgresStore::connect(postgres.url()).await.unwrap()),
    ];
    for store in stores {
        check(Idempotency::new("charge", store)).await;
    }
}

#[tokio::test]
async fn a_doubt_says_why_and_keeps_its_note_through_renewals() {
    on_every_store(async |calls| {
        let noted = async |claim: Claim, hangs: bool| {
            claim.note("ch_17").await.unwrap();
            sleep(if hangs { secs(3600) } else { ms(700) }).await;
            refused::<u32>().await
        };
        let (calls, keys) = (calls.lease(ms(1500)), ["failed", "dropped", "died"].map(key_of));
        calls.run_with(&keys[0], |claim| noted(claim, false)).await.unwrap_err();
        timeout(ms(700), calls.run_with(&keys[1], |claim| noted(claim, true))).await.unwrap_err();
        let mut dying = Box::pin(calls.run_with(&keys[2], |claim| noted(claim, true)));
        timeout(ms(700), &mut dying).await.unwrap_err();
        std::mem::forget(dying);

        let causes = [DoubtCause::Failed, DoubtCause::Dropped, DoubtCause::OwnerLost];
        for (key, cause) in keys.iter().zip(causes) {
            wait_until("doubt", || is_in_doubt(&calls, key)).await;
            let doubt = doubt_of(&calls, key).await;
            assert_eq!((doubt.cause(), doubt.note()), (cause, Some("ch_17")));
        }
    })
    .await;
}

#[tokio::test]
async fn an_operator_can_correct_a_result_or_forget_it() {
    on_every_store(async |calls| {
        let key = key();
        put_in_doubt(&calls, &key).await;
        calls
            .resolve(&doubt_of(&calls, &key).await, Recovery::Found("seven".to_owned()))
            .await
            .unwrap();
        assert!(matches!(replayed(&calls, &key).await, Err(Error::Unreplayable(_))));

        let doubt = calls.reopen(&key).await.unwrap().unwrap();
        let hooked =
            calls.clone().settle_after(ms(0)).recover(async |_| Recovery::<u32>::NeverHappened);
        timeout(ms(300), hooked.clone().reconcile()).await.unwrap_err();
        assert!(matches!(hooked.run(&key, forbidden).await, Err(Error::InDoubt)));
        calls.resolve(&doubt, Recovery::Found(7)).await.unwrap();
        assert_eq!(replayed(&calls, &key).await.unwrap(), 7);

        assert_eq!(
            (calls.forget(&key).await.unwrap(), calls.forget(&key).await.unwrap()),
            (true, false)
        );
        assert!(!calls.run(&key, || async { Ok::<_, ()>(8) }).await.unwrap().replayed);
    })
    .await;
}

#[tokio::test]
async fn a_retry_replays_the_steps_that_finished_and_carries_on() {
    on_every_store(async |calls| {
        let (charges, shipments) = (Runs::default(), Runs::default());
        let order = async |claim: Claim| {
            let key = claim.key_for_steps().await?;
            let receipt = calls.step("charge").run(&key, || charges.run()).await?.value;
            let ship = async || if shipments.run().await? < 3 { refused().await } else { Ok(()) };
            calls.step("ship").all_or_nothing().run(&key, ship).await?;
            Ok::<_, staunch_core::BoxError>(receipt)
        };
        for _ in 0..2 {
            calls.in_steps().run_with(&key(), order).await.unwrap_err();
            // Code that knows of no steps, as after a deploy is rolled back, must not run.
            assert!(matches!(replayed(&calls, &key()).await, Err(Error::InDoubt)));
        }
        let outcome = calls.in_steps().run_with(&key(), order).await.unwrap();
        assert_eq!((outcome.value, charges.count(), shipments.count()), (1, 1, 3));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_step_in_doubt_is_not_run_again() {
    let (calls, charges) = (in_memory(), Runs::default());
    let order = async |claim: Claim| {
        let key = claim.key_for_steps().await.unwrap();
        calls
            .step("charge")
            .run(&key, async || charges.run().await.and(refused::<()>().await))
            .await
            .map(drop)
    };
    for _ in 0..3 {
        calls.in_steps().run_with(&key(), order).await.unwrap_err();
    }
    assert_eq!(charges.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn reconcilers_share_their_turns_and_back_off_until_the_hook_knows() {
    let (store, asked) = (Arc::new(MemoryStore::new()), Runs::default());
    let process = || Idempotency::new("charge", store.clone());
    for key in ["unknown for a day", "panics", "voided"] {
        put_in_doubt(&process(), &key_of(key)).await;
    }
    for _ in 0..10 {
        let asked = asked.clone();
        let hook = move |doubt: Doubt| async move {
            match doubt.key().id() {
                "panics" => std::panic::resume_unwind(Box::new(())),
                "voided" => Recovery::NeverHappened,
                _ if doubt.age() > secs(86_400) => Recovery::Found(7u32),
                _ => (asked.run().await, Recovery::Unknown).1,
            }
        };
        tokio::spawn(process().recover(hook).reconcile());
    }
    sleep(secs(20)).await;
    assert_eq!(status(&process(), &key_of("voided")).await, None);
    sleep(secs(87_000)).await;
    assert_eq!(replayed(&process(), &key_of("unknown for a day")).await.unwrap(), 7);
    assert!((140..170).contains(&asked.count()), "{}", asked.count());
}

#[tokio::test(start_paused = true)]
async fn hooks_that_hang_keep_no_other_doubt_waiting_for_long() {
    let calls = in_memory();
    for key in (0..100).map(key_of).chain([key()]) {
        put_in_doubt(&calls, &key).await;
    }
    let hook = async |doubt: Doubt| match *doubt.key() == key() {
        true => Recovery::Found(7u32),
        false => std::future::pending().await,
    };
    timeout(secs(25), calls.recover(hook).reconcile()).await.unwrap_err();
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 7);
}
