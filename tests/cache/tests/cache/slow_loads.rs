//! Loads that are slower than their callers' patience. Time is paused.

use std::{collections::HashMap, future::pending, io, sync::Arc, time::Duration};

use staunch_cache::{Cache, Error};
use staunch_core::Deadline;
use tokio::time::{Instant, sleep};

use crate::{HOUR, Source};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

async fn slowly(source: Arc<Source>) -> io::Result<Option<u64>> {
    let value = source.load().await;
    sleep(ms(1200)).await;
    value
}

#[tokio::test(start_paused = true)]
async fn a_spawned_load_finishes_when_its_callers_have_left() {
    let (cache, source) =
        (Cache::builder("test", HOUR).build().await.unwrap(), Arc::<Source>::default());
    let read = || {
        let source = source.clone();
        Deadline::after(ms(1000)).scope(cache.get_or_spawn("a", || slowly(source)))
    };
    assert!(matches!(read().await, Err(Error::Stopped(_))));
    assert_eq!((read().await.unwrap(), source.loads()), (Some(0), 1));
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_stands_in_after_the_soft_timeout_while_the_load_goes_on() {
    let cache = Cache::builder("test", ms(10_000)).serve_stale(HOUR).soft_timeout(ms(100));
    let (cache, source) = (cache.build().await.unwrap(), Arc::<Source>::default());
    let read = async || {
        let (source, began) = (source.clone(), Instant::now());
        (cache.get_or_spawn("a", || slowly(source)).await.unwrap().unwrap(), began.elapsed())
    };
    assert_eq!(read().await, (0, ms(1200)));
    source.set(1);
    sleep(ms(10_000)).await;
    assert_eq!([read().await, read().await], [(0, ms(100)); 2]);
    sleep(ms(1100)).await;
    assert_eq!((read().await, source.loads()), ((1, ms(0)), 2));
}

#[tokio::test(start_paused = true)]
async fn the_loader_can_choose_each_entrys_ttl() {
    let cache = Cache::builder("test", HOUR).ttl_of(|seconds| Duration::from_secs(*seconds));
    let (cache, source) = (cache.jitter(0.0).build().await.unwrap(), Source::default());
    source.set(60);
    for (pause, loads) in [(0, 1), (59_000, 1), (1000, 2)] {
        sleep(ms(pause)).await;
        source.read(&cache, "token").await;
        assert_eq!(source.loads(), loads);
    }
}

#[tokio::test(start_paused = true)]
async fn one_callers_deadline_is_not_anothers_error() {
    let cache = Cache::<u64>::builder("test", HOUR).build().await.unwrap();
    // Like a policy, it gives up once the time left would not do.
    let load = async |gives_up_after| {
        let is_hurried = Deadline::current().remaining().unwrap() < ms(1000);
        sleep(if is_hurried { gives_up_after } else { ms(1000) }).await;
        if is_hurried { Err("no time") } else { Ok(Some(1)) }
    };
    for (key, after) in [("at once", ms(1)), ("just in time", ms(99))] {
        let hurried = Deadline::after(ms(100)).scope(cache.get_or_load(key, || load(after)));
        let (hurried, patient) =
            tokio::join!(biased; hurried, cache.get_or_load(key, || load(after)));
        assert_eq!((hurried.ok(), patient.ok()), (None, Some(Some(1))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_hangs_fails_no_read() {
    let cache =
        Cache::builder("test", ms(100_000)).jitter(0.0).hot_threshold(5).build().await.unwrap();
    Source::default().read(&cache, "a").await;
    sleep(ms(90_000)).await;
    let began = Instant::now();
    for _ in 0..100 {
        assert_eq!(cache.get_or_load("a", pending::<io::Result<_>>).await.unwrap(), Some(0));
    }
    assert_eq!(began.elapsed(), ms(250));
}

#[tokio::test(start_paused = true)]
async fn batches_whose_loaders_read_each_others_keys_do_not_deadlock() {
    let (cache, source) =
        (&Cache::builder("test", HOUR).build().await.unwrap(), &Source::default());
    let batch = async |keys: [&str; 2], parent| {
        let load = |missing: Vec<String>| async move {
            sleep(ms(5)).await;
            let value = source.read(cache, parent).await;
            io::Result::Ok(missing.into_iter().map(|key| (key, value)).collect::<HashMap<_, _>>())
        };
        cache.get_many_or_load(&keys, load).await.unwrap()
    };
    let began = Instant::now();
    tokio::join!(
        batch(["child 1", "parent 2"], "parent 1"),
        batch(["child 2", "parent 1"], "parent 2")
    );
    assert!(began.elapsed() < ms(200));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_fails_and_lands_later_is_soon_read() {
    for late in [100, 900, 5000, 60_000].map(ms) {
        let (cache, source) =
            (Cache::builder("test", HOUR).build().await.unwrap(), Source::default());
        cache.write("a", async || Err::<(), _>("timed out")).await.unwrap_err();
        sleep(late).await;
        source.read(&cache, "a").await;
        source.set(1);
        sleep((late / 8).max(ms(250))).await;
        assert_eq!(source.read(&cache, "a").await, 1);

        cache.write("b", async || Ok::<_, ()>(())).await.unwrap();
        source.read(&cache, "b").await;
        sleep(HOUR / 2).await;
        source.read(&cache, "b").await;
        assert_eq!(source.loads(), 3);
    }
}
