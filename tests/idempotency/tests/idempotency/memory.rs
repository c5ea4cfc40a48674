use std::io;

use staunch_idempotency::{Error, Idempotency, MemoryStore, StoreError, testing};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn every_case_holds() {
    crate::cases::all(MemoryStore::new()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_suites_hold_across_threads() {
    testing::check_store(MemoryStore::new()).await;
    testing::check_machine_store(MemoryStore::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_store_refuses_new_keys_and_keeps_every_live_record() {
    let store = MemoryStore::new().max_records(100);
    let (calls, runs) =
        (Idempotency::new("charge", store.clone()).window(secs(60)), Runs::default());
    for n in 1..=100 {
        calls.run(&key_of(n), || runs.run()).await.unwrap();
    }
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(StoreError::Full))));
    for n in 1..=100 {
        assert_eq!(replayed(&calls, &key_of(n)).await.unwrap(), n);
    }
    sleep(secs(60)).await;
    calls.run(&key(), || runs.run()).await.unwrap();
    assert_eq!(store.len(), 1);
}

#[tokio::test]
async fn results_count_towards_a_full_store_and_begun_work_is_still_recorded() {
    let calls = Idempotency::new("charge", MemoryStore::new().max_bytes(10_000));
    let large = || async { io::Result::Ok("x".repeat(20_000)) };
    assert!(calls.run(&key_of(1), large).await.unwrap().recorded);
    assert!(matches!(calls.run(&key_of(2), large).await, Err(Error::Store(StoreError::Full))));
}

#[tokio::test(start_paused = true)]
async fn expired_results_are_freed_by_ordinary_use() {
    let (calls, runs) = (in_memory().window(secs(1)), Runs::default());
    let result = bytes::Bytes::from(vec![0; 100]);
    let work = || async { io::Result::Ok(result.clone()) };
    calls.call().codec(staunch_idempotency::codec::Raw).run(&key(), work).await.unwrap();
    assert!(!result.is_unique());
    sleep(secs(1)).await;
    for n in 0..2000 {
        calls.run(&key_of(n), || runs.run()).await.unwrap();
    }
    assert!(result.is_unique());
}

#[tokio::test(start_paused = true)]
async fn the_window_is_a_day_from_completion() {
    let (calls, runs) = (in_memory(), Runs::default());
    calls.run(&key(), || runs.run_for(secs(3600))).await.unwrap();
    sleep(secs(24 * 3600 - 1)).await;
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);
    sleep(secs(1)).await;
    assert_eq!(calls.run(&key(), || runs.run()).await.unwrap().value, 2);
}

#[tokio::test(start_paused = true)]
async fn a_senseless_setting_is_named_and_nothing_runs() {
    for (calls, name) in
        [(in_memory().window(ms(0)), "`window`"), (in_memory().lease(ms(0)), "`lease`")]
    {
        let error = replayed(&calls, &key()).await.unwrap_err();
        assert!(matches!(error, Error::Setting(_)) && error.to_string().contains(name));
    }
}

#[tokio::test(start_paused = true)]
async fn one_scope_cannot_fill_the_store_for_the_others() {
    for store in [MemoryStore::new().max_records(1000), MemoryStore::new().max_bytes(330_000)] {
        let (calls, runs) = (Idempotency::new("charge", store).window(secs(60)), Runs::default());
        let taken = async |scope: &str, count: u32| {
            let before = runs.count();
            for n in 0..count {
                let outcome = calls.run(&key_of(n).scope(scope), || runs.run()).await;
                assert!(matches!(outcome, Ok(_) | Err(Error::Store(StoreError::Full))));
            }
            runs.count() - before
        };
        let share = taken("greedy", 5000).await;
        assert!((700..1000).contains(&share), "{share}");
        assert_eq!(taken("modest", 50).await, 50);
        assert_eq!(taken("greedy", 5000).await, 0, "nothing runs twice");
        sleep(secs(60)).await;
        assert!(taken("greedy", 5000).await >= share - 60);
    }
}
