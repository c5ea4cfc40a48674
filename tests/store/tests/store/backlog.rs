use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::future::join_all;
use staunch_store::Backlog;
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_failing_store_gets_one_try_at_a_time_and_then_every_step() {
    for (steps, answers_in) in [(1, 0), (5000, 0), (5000, 20), (5000, 2000)] {
        let (backlog, back) = (Backlog::default(), Instant::now() + ms(60_000));
        let failures = AtomicU32::new(0);
        let step = || async {
            let is_down = Instant::now() < back;
            failures.fetch_add(is_down.into(), Relaxed);
            sleep(ms(if is_down { answers_in } else { 1 })).await;
            if is_down { Err(()) } else { Ok(()) }
        };
        let replies = join_all((0..steps).map(|_| backlog.deliver(ms(900_000), step))).await;
        assert!(replies.iter().all(Option::is_some));
        assert!(failures.load(Relaxed) < steps + 500, "{steps} steps failed {failures:?} times");
        assert!(back.elapsed() < ms(answers_in + 500), "{:?}", back.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn steps_that_always_fail_hold_up_no_other_and_are_given_up() {
    let backlog = Backlog::default();
    let doomed = || backlog.deliver(ms(10_000), || async { Err::<(), _>(()) });
    let sound = async {
        sleep(ms(1000)).await;
        backlog.deliver(ms(1), || async { Ok::<_, ()>(7) }).await
    };
    let (doomed, sound) = tokio::join!(join_all((0..1000).map(|_| doomed())), sound);
    assert!(doomed.iter().all(Option::is_none));
    assert_eq!(sound, Some(7));
}
