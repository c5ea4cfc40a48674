//! Retry with nothing built or held.

use futures_util::future::join_all;
use staunch::{Class, Retry, Stop, retry, testing::Recorder};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn calls_from_one_place_share_a_budget_and_other_places_have_their_own() {
    let (plain, tuned) = (Backend::failing(Class::Transient), Backend::failing(Class::Transient));
    let calls = (0..1000).map(|number| {
        let (plain, tuned) = (&plain, &tuned);
        async move {
            sleep(ms(number * 10)).await;
            let tuned = async { every(ms(10)).here().call(|| tuned.call()).await };
            let plain = async { retry().call(|| plain.call()).await };
            let (tuned, plain) = tokio::join!(tuned, plain);
            for reason in [tuned, plain].map(|outcome| outcome.unwrap_err().reason()) {
                assert!(
                    matches!(reason, Some(Stop::AttemptsExhausted | Stop::BudgetExhausted)),
                    "{reason:?}"
                );
            }
        }
    });
    join_all(calls).await;
    assert!((1001..1040).contains(&plain.count()), "{}", plain.count());
    assert!((1001..1040).contains(&tuned.count()), "{}", tuned.count());

    let elsewhere = Backend::instant([Err(Class::Transient), Err(Class::Transient), Ok(7)]);
    assert_eq!(retry().call(|| elsewhere.call()).await.unwrap(), 7);
}

#[test]
fn each_runtime_has_budgets_of_its_own() {
    for _ in 0..10 {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let backend = Backend::failing(Class::Transient);
            let error = retry().call(|| backend.call()).await.unwrap_err();
            assert_eq!((error.reason(), backend.count()), (Some(Stop::AttemptsExhausted), 3));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_has_its_own_settings_and_the_name_of_its_place() {
    let events = Recorder::new();
    for attempts in [2, 5] {
        let backend = Backend::failing(Class::Transient);
        let settings = Retry::new().max_attempts(attempts).listener(events.listener());
        settings.here().call(|| backend.call()).await.unwrap_err();
        assert_eq!(backend.count(), attempts as usize);
    }
    assert!(events.events()[0].source.contains("one_off.rs:"));
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_is_named_and_nothing_runs() {
    let backend = Backend::instant([Ok(1)]);
    let error = Retry::new().max_attempts(0).here().call(|| backend.call()).await.unwrap_err();
    assert_eq!((error.reason(), backend.count()), (Some(Stop::Misconfigured), 0));
    assert!(!error.may_have_taken_effect());
    assert!(error.map(Class::name).to_string().contains("`retry.max_attempts` is 0"));
}
