//! Batches whose items fail separately.

use std::cell::RefCell;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use staunch::{Class, ItemOutcome, Policy, Stop, breaker::State};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn each_outcome_is_true_and_no_effect_is_repeated() {
    let classes = [
        Class::Transient,
        Class::Uncertain,
        Class::Permanent,
        Class::Conflict,
        Class::Broken,
        hinted(ms(50)),
    ];
    let mut seen = [0; 3];
    for seed in 0..2000 {
        let (dice, idempotent) = (&RefCell::new(StdRng::seed_from_u64(seed)), seed % 2 == 0);
        let (effects, ended) = (&RefCell::new([0; 8]), &RefCell::new([false; 8]));
        let send = |items: Vec<usize>| async move {
            assert!(!items.is_empty() && items.iter().all(|item| !ended.borrow()[*item]));
            let way = dice.borrow_mut().random_range(0..12);
            if way == 0 {
                return Err(Class::Transient);
            }
            let results = Vec::from_iter(items.into_iter().map(|item| {
                let dice = &mut *dice.borrow_mut();
                let failure = classes.choose(dice).copied().filter(|_| dice.random());
                let acts = failure.is_none_or(|it| it.may_have_taken_effect() && dice.random());
                effects.borrow_mut()[item] += u32::from(acts);
                ended.borrow_mut()[item] =
                    way > 2 && matches!(failure, None | Some(Class::Permanent | Class::Broken));
                failure.map_or(Ok(item), Err)
            }));
            if way == 1 {
                sleep(NEVER).await;
            }
            if way == 2 { Err(Class::Uncertain) } else { Ok(results) }
        };
        let outcomes =
            Policy::standard("test").idempotent().idempotent_if(idempotent).batch(0..8, send).await;
        assert_eq!(outcomes.len(), 8);
        for (item, (outcome, effects)) in outcomes.into_iter().zip(effects.take()).enumerate() {
            assert!(idempotent || effects <= 1, "seed {seed}");
            let (kind, is_true) = match outcome {
                ItemOutcome::Done(value) => (0, value == item && effects > 0),
                ItemOutcome::Failed(error)
                    if error.last().is_some_and(|it| **it != error.class()) =>
                {
                    (1, false)
                }
                ItemOutcome::Failed(error) => (1, effects == 0 && !error.may_have_taken_effect()),
                ItemOutcome::InDoubt(error) => (2, error.may_have_taken_effect()),
            };
            assert!(is_true, "seed {seed}, item {item}");
            seen[kind] += 1;
        }
    }
    assert!(seen.iter().all(|count| *count > 500), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn only_what_may_be_retried_is_sent_again_after_the_longest_hint() {
    let (began, mut sent) = (Instant::now(), Vec::new());
    let first = [
        Ok(0),
        Err(Class::Uncertain),
        Err(hinted(secs(2))),
        Err(Class::Permanent),
        Err(Class::Transient),
    ];
    let outcomes = Policy::standard("test")
        .batch(0..5, |items: Vec<usize>| {
            sent.push((items.clone(), began.elapsed() >= secs(2)));
            let answer = |item: usize| if sent.len() == 1 { first[item] } else { Ok(item) };
            std::future::ready(Ok(items.into_iter().map(answer).collect()))
        })
        .await;
    use ItemOutcome::*;
    assert!(matches!(outcomes[..], [Done(0), InDoubt(_), Done(2), Failed(_), Done(4)]));
    assert_eq!(sent, [(vec![0, 1, 2, 3, 4], false), (vec![2, 4], true)]);
}

#[tokio::test(start_paused = true)]
async fn a_reply_of_the_wrong_length_leaves_all_in_doubt_and_an_empty_batch_is_not_sent() {
    let policy = Policy::standard("test");
    let short = |_| async { Ok::<_, Class>(vec![Ok(())]) };
    let reasons =
        policy.idempotent().batch([1, 2], short).await.into_iter().map(|outcome| match outcome {
            ItemOutcome::InDoubt(error) => error.reason(),
            _ => None,
        });
    assert_eq!(Vec::from_iter(reasons), [Some(Stop::WrongResultCount); 2]);
    let backend = Backend::instant([Ok(1)]);
    assert!(policy.batch([0; 0], |_| async { Ok(vec![backend.call().await]) }).await.is_empty());
    assert_eq!(backend.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn one_bad_item_in_every_batch_costs_the_others_nothing() {
    let policy = Policy::standard("test");
    for _ in 0..300 {
        let send = |items: Vec<u32>| async {
            Ok(items
                .into_iter()
                .map(|item| if item == 0 { Err(Class::Transient) } else { Ok(item) })
                .collect())
        };
        let outcomes = policy.batch(0..10, send).await;
        assert!(outcomes[1..].iter().all(|it| matches!(it, ItemOutcome::Done(_))));
    }
    assert_eq!(policy.circuit().state(), State::Closed);
}
