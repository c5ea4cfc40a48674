//! Refreshing a token between attempts.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use staunch::{Bulkhead, Class, Classify, Failure, Kind, Policy, Refresh, Stop, breaker::State};
use tokio::time::{sleep, timeout};

use crate::support::*;

#[derive(Debug, thiserror::Error)]
#[error("401")]
struct Unauthorized {
    in_doubt: bool,
}

impl Classify for Unauthorized {
    fn class(&self) -> Class {
        Class::Permanent
    }

    fn failure(&self) -> Failure {
        Failure::from(Class::Permanent).in_doubt(self.in_doubt)
    }

    fn kind(&self) -> Option<Kind> {
        Some(Kind::Status(401))
    }
}

/// Tokens are 1, 2, 3 and so on, after a first of 0. `outcome` says how each fetch ends.
fn tokens(outcome: fn(u32) -> io::Result<u32>) -> (Refresh<u32>, Arc<AtomicU32>) {
    let fetches = Arc::new(AtomicU32::new(0));
    let counted = fetches.clone();
    let fetch = move || {
        let number = counted.fetch_add(1, SeqCst) + 1;
        async move {
            sleep(ms(100)).await;
            outcome(number)
        }
    };
    (Refresh::new(fetch).starting_with(0), fetches)
}

async fn needs(least: u32, token: u32) -> Result<u32, Unauthorized> {
    if token >= least { Ok(token) } else { Err(Unauthorized { in_doubt: false }) }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_refused_calls_cause_one_refresh() {
    let (policy, (token, fetches)) = (Policy::standard("test"), tokens(Ok));
    let calls = (0..1000).map(|number| {
        let (policy, token) = (policy.clone(), token.clone());
        // Some refusals come back during the refresh, and most only after it.
        let work = move |token| async move {
            sleep(ms(number)).await;
            needs(1, token).await
        };
        tokio::spawn(async move { policy.refreshing(&token).call(work).await.unwrap() })
    });
    assert!(join_all(calls).await.into_iter().all(|token| token.unwrap() == 1));
    assert_eq!((fetches.load(SeqCst), policy.circuit().state()), (1, State::Closed));
}

#[tokio::test(start_paused = true)]
async fn credentials_that_are_always_refused_are_tried_once_more_and_seldom_fetched() {
    let (policy, (token, fetches)) = (Policy::standard("test"), tokens(Ok));
    let began = tokio::time::Instant::now();
    for _ in 0..1000 {
        let mut attempts = 0;
        let call = policy.refreshing(&token).call(|token| {
            attempts += 1;
            needs(u32::MAX, token)
        });
        assert_eq!(call.await.unwrap_err().class(), Class::Permanent);
        assert!(attempts <= 2);
        sleep(ms(10)).await;
    }
    assert!((3..=3 + began.elapsed().as_secs() as u32 / 2).contains(&fetches.load(SeqCst)));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_fails_or_panics_is_reported_and_a_later_one_works() {
    let (token, _) = tokens(|number| match number {
        1 => Err(io::Error::other("wrong password")),
        2 => panic!("in the hook"),
        _ => Ok(number),
    });
    let policy = Policy::standard("test");
    let call = || policy.refreshing(&token).call(|token| needs(1, token));
    for text in [
        "the refresh failed: wrong password; last error: 401",
        "the refresh failed: it was stopped; last error: 401",
    ] {
        let error = call().await.unwrap_err();
        assert_eq!((error.reason(), &*error.to_string()), (Some(Stop::RefreshFailed), text));
    }
    assert_eq!(call().await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_outlives_its_caller() {
    let (policy, (token, fetches)) = (Policy::standard("test"), tokens(Ok));
    let call = || policy.refreshing(&token).call(|token| needs(1, token));
    timeout(ms(50), call()).await.unwrap_err();
    sleep(secs(1)).await;
    assert_eq!((call().await.unwrap(), fetches.load(SeqCst)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_in_doubt_is_not_repeated_but_the_next_call_has_a_new_token() {
    let (policy, (token, _)) = (Policy::standard("test"), tokens(Ok));
    let redirected =
        |token| async move { needs(1, token).await.map_err(|_| Unauthorized { in_doubt: true }) };
    let error = policy.refreshing(&token).call(redirected).await.unwrap_err();
    assert_eq!((error.reason(), error.may_have_taken_effect()), (Some(Stop::NotIdempotent), true));
    assert_eq!(policy.refreshing(&token).call(redirected).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_first_value_is_fetched_once_even_through_the_same_full_bulkhead() {
    let policy = Policy::builder("test").standard().bulkhead(Bulkhead::new(1)).build().unwrap();
    let (login, logins) = (policy.clone(), Backend::instant([Ok(1), Ok(2)]));
    let counted = logins.clone();
    let token = Refresh::new(move || {
        let (login, logins) = (login.clone(), counted.clone());
        async move { login.call(|| logins.call()).await.map_err(|_| "no token") }
    });
    let is_stale = |class: &Class| *class == Class::Permanent;
    let work = |token| async move { if token < 2 { Err(Class::Permanent) } else { Ok(token) } };
    let calls = (0..2).map(|_| policy.refreshing(&token).when(is_stale).call(work));
    assert!(join_all(calls).await.into_iter().all(|token| token.unwrap() == 2));
    assert_eq!(logins.count(), 2);
}
