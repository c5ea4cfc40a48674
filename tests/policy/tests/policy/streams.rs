//! Streams that are opened again when they break.

use std::{
    cell::{Cell, RefCell},
    future::ready,
};

use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Class, Deadline, Policy, Stop, breaker::State};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

type Items = stream::BoxStream<'static, Reply>;

/// Gives `items`, and then fails with `end`, or hangs.
fn broken(items: std::ops::Range<u32>, end: Option<Class>) -> Items {
    stream::iter(items.map(Ok).chain(end.map(Err))).chain(stream::pending()).boxed()
}

#[tokio::test(start_paused = true)]
async fn every_item_comes_once_and_in_order_however_it_is_cut() {
    for seed in 0..50 {
        let (policy, mut dice) = (Policy::standard("test"), StdRng::seed_from_u64(seed));
        let mut may_fail = true;
        let mut items = policy.stream().resume(move |last: Option<u32>| {
            let from = last.map_or(0, |last| last + 1);
            let until = from + dice.random_range(1..5);
            let end =
                [None, Some(Class::Uncertain), Some(hinted(ms(300)))][dice.random_range(0..3)];
            let fails = may_fail && dice.random_bool(0.2);
            may_fail = !fails;
            ready(match () {
                () if fails && dice.random() => Err(Class::Transient),
                () if fails => Ok(broken(0..0, end)),
                () if until >= 300 => Ok(stream::iter((from..300).map(Ok)).boxed()),
                () => Ok(broken(from..until, end)),
            })
        });
        // A reader that keeps dropping its `next` must lose nothing.
        let mut got = Vec::new();
        loop {
            match timeout(ms(seed * 20 + 7), items.next()).await {
                Ok(Some(item)) => got.push(item.unwrap()),
                Ok(None) => break,
                Err(_) => {}
            }
        }
        assert_eq!((got, policy.circuit().state()), (Vec::from_iter(0..300), State::Closed));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_progress_it_gives_one_error_after_its_attempts() {
    let late = || stream::once(sleep(secs(5))).map(|()| Err(Class::Uncertain)).boxed();
    let ways: [(&dyn Fn() -> Result<Items, Class>, _, _); 5] = [
        (&|| Err(Class::Transient), Some(Stop::AttemptsExhausted), 3),
        (&|| Ok(broken(0..0, Some(Class::Uncertain))), Some(Stop::AttemptsExhausted), 3),
        (&|| Ok(late()), Some(Stop::AttemptsExhausted), 3),
        (&|| Ok(broken(0..0, None)), Some(Stop::AttemptTimedOut), 3),
        (&|| Ok(broken(0..0, Some(Class::Permanent))), None, 1),
    ];
    for (open, reason, attempts) in ways {
        let opens = Cell::new(0);
        let items = Policy::standard("test").stream().resume(|_| {
            opens.update(|it| it + 1);
            ready(open())
        });
        let items = Vec::from_iter(
            items.collect::<Vec<_>>().await.into_iter().map(|it| it.unwrap_err().reason()),
        );
        assert_eq!((items, opens.get()), (vec![reason], attempts));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_in_mid_stream_is_obeyed() {
    let (began, opens) = (Instant::now(), RefCell::new(Vec::new()));
    let items = Policy::standard("test").stream().resume(|last: Option<u32>| {
        opens.borrow_mut().push(began.elapsed());
        ready(Ok(if last.is_none() {
            broken(0..1, Some(hinted(secs(9))))
        } else {
            stream::empty().boxed()
        }))
    });
    assert_eq!(items.try_collect::<Vec<_>>().await.unwrap(), [0]);
    assert!(opens.borrow()[1] >= secs(9));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_not_idle_and_the_stream_outlives_the_attempts_limit() {
    let mut items = Policy::standard("test").stream().idle_timeout(secs(2)).resume(|last| {
        assert_eq!((last, Deadline::current().remaining()), (None, None));
        ready(Ok::<_, Class>(stream::iter(0..3).then(|item| async move {
            sleep(ms(1500)).await;
            Ok(item)
        })))
    });
    for item in 0..3 {
        assert_eq!(items.next().await.unwrap().unwrap(), item);
        sleep(secs(100)).await;
    }
    assert!(items.next().await.is_none() && items.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn subscribers_outlast_any_outage_and_do_not_flood_it() {
    let ways: [fn() -> Result<Items, Class>; 3] = [
        || Err(Class::Transient),
        || Ok(stream::empty().boxed()),
        || Ok(broken(0..0, Some(Class::Uncertain))),
    ];
    for in_outage in ways {
        let (policy, began, opens) = (Policy::standard("test"), Instant::now(), Cell::new(0));
        let subscriber = |_| async {
            let mut items = policy.stream().forever().resume_by(
                |_| (),
                |last| {
                    opens.update(|it| it + 1);
                    ready(match last {
                        None => Ok(broken(0..1, Some(Class::Uncertain))),
                        Some(()) if began.elapsed() < secs(3600) => in_outage(),
                        Some(()) => Ok(broken(1..2, None)),
                    })
                },
            );
            assert_eq!(items.next().await.unwrap().unwrap(), 0);
            assert_eq!(items.next().await.unwrap().unwrap(), 1);
            assert!(began.elapsed() < secs(3700), "{:?}", began.elapsed());
            // Quiet is no reason to reconnect.
            timeout(secs(1000), items.next()).await.unwrap_err();
        };
        join_all((0..100).map(subscriber)).await;
        assert!(opens.get() < 100 * 3600 / 15, "{}", opens.get());
    }
}

#[tokio::test(start_paused = true)]
async fn a_subscription_ends_at_a_refusal_or_a_deadline() {
    let policy = Policy::standard("test");
    let subscribe =
        |class| policy.stream().forever().resume(move |_| ready(Err::<Items, _>(class)));
    assert_eq!(
        subscribe(Class::Permanent).next().await.unwrap().unwrap_err().class(),
        Class::Permanent
    );
    let (began, mut items) = (Instant::now(), subscribe(Class::Transient));
    let error = Deadline::after(secs(100)).scope(items.next()).await.unwrap().unwrap_err();
    assert_eq!((error.reason(), began.elapsed()), (Some(Stop::DeadlineExceeded), secs(100)));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_greets_and_then_fails_is_not_flooded() {
    for (is_endless, end, most) in
        [(true, Some(Class::Uncertain), 50), (true, None, 50), (false, Some(Class::Uncertain), 900)]
    {
        let (streaming, opens) = (Policy::standard("test").stream(), Cell::new(0));
        let items = if is_endless { streaming.forever() } else { streaming }.resume(|_| {
            opens.update(|it| it + 1);
            ready(Ok(stream::iter([Ok(0)].into_iter().chain(end.map(Err)))))
        });
        timeout(secs(600), items.try_for_each(|_| ready(Ok(())))).await.unwrap_err();
        assert!(opens.get() < most, "{}", opens.get());
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_is_away_during_an_opening_loses_nothing() {
    let mut items = Policy::standard("test").stream().resume(|_| async {
        sleep(ms(100)).await;
        sleep(ms(100)).await;
        Ok(broken(7..8, None))
    });
    timeout(ms(10), items.next()).await.unwrap_err();
    sleep(secs(40)).await;
    assert_eq!(items.next().await.unwrap().unwrap(), 7);
}
