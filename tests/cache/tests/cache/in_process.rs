use std::{
    collections::HashMap,
    future::pending,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use staunch_cache::{Builder, Cache, Error};
use staunch_core::{Deadline, Stop, events::What};
use tokio::time::{advance, error::Elapsed, sleep, timeout};

use crate::{Events, HOUR, Source};

const SECOND: Duration = Duration::from_secs(1);

fn builder() -> Builder<u64> {
    Cache::builder("test", 100 * SECOND)
}

async fn fail() -> io::Result<Option<u64>> {
    Err(io::Error::other("down"))
}

#[tokio::test(start_paused = true)]
async fn entries_expire_spread_over_the_last_tenth_of_their_ttl() {
    let (cache, source) = (builder().build().await.unwrap(), Source::default());
    let mut reloaded = Vec::new();
    for wait in [0, 89, 6, 5] {
        advance(wait * SECOND).await;
        for key in 0..200 {
            source.read(&cache, &key.to_string()).await;
        }
        reloaded.push(source.loads() - 200);
    }
    assert!(matches!(reloaded[..], [0, 0, 40..160, 200]), "{reloaded:?}");
}

#[tokio::test(start_paused = true)]
async fn not_found_is_cached_for_less_time_and_errors_are_not_cached() {
    let (cache, source) = (builder().build().await.unwrap(), Source::default());
    assert!(matches!(cache.get_or_load("a", fail).await, Err(Error::Load(_))));
    assert_eq!(cache.get_or_load("a", || async { anyhow::Ok(None) }).await.unwrap(), None);
    advance(8 * SECOND).await;
    assert_eq!(cache.get_or_load("a", || source.load()).await.unwrap(), None);
    advance(2 * SECOND).await;
    assert_eq!(cache.get_or_load("a", || source.load()).await.unwrap(), Some(0));
}

#[tokio::test(start_paused = true)]
async fn concurrent_misses_share_one_load_and_its_error() {
    let cache = builder().build().await.unwrap();
    let slow = |outcome: io::Result<Option<u64>>| sleep(SECOND).map(|()| outcome);
    let failed =
        join_all((0..100).map(|_| cache.get_or_load("a", || slow(Err(io::Error::other("down"))))));
    assert!(failed.await.iter().all(|read| matches!(read, Err(Error::Load(_)))));
    let loaded = join_all((0..100).map(|n| cache.get_or_load("a", move || slow(Ok(Some(n))))));
    assert!(loaded.await.iter().all(|read| matches!(read, Ok(Some(0)))));
    let stats = cache.stats();
    assert_eq!((stats.loads, stats.failed_loads, stats.loaded, stats.coalesced), (2, 1, 1, 99));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_takes_over_from_a_loader_that_is_dropped_panics_or_runs_out_of_time() {
    let (cache, source) = (builder().build().await.unwrap(), Source::default());
    let stuck = pending::<io::Result<Option<u64>>>;
    let (dropped, value) =
        tokio::join!(timeout(SECOND, cache.get_or_load("a", stuck)), source.read(&cache, "a"));
    assert!(matches!(dropped, Err(Elapsed { .. })) && value == 0);

    let panics = || sleep(SECOND).map(|()| -> io::Result<_> { panic!("on purpose") });
    let panicking = std::panic::AssertUnwindSafe(cache.get_or_load("b", panics)).catch_unwind();
    let panic = tokio::join!(panicking, source.read(&cache, "b")).0.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));

    let obedient = || async { Err(io::Error::other(Deadline::current().ended().await)) };
    let hurried = Deadline::after(SECOND).scope(cache.get_or_load("c", obedient));
    let error = tokio::join!(hurried, source.read(&cache, "c")).0.unwrap_err();
    assert!(
        error.to_string().contains(&staunch_core::Stop::DeadlineExceeded.to_string()),
        "{error}"
    );

    let late = cache.get_or_load("d", stuck).await;
    assert!(matches!(late, Err(Error::Stopped(Stop::DeadlineExceeded))));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_an_invalidation_overtakes_is_neither_stored_nor_joined() {
    let (cache, source) = (builder().build().await.unwrap(), Source::default());
    let paused =
        cache.get_or_load("a", || source.load().then(|old| sleep(2 * SECOND).map(|()| old)));
    let writer = async {
        sleep(SECOND).await;
        source.set(1);
        cache.invalidate("a").await.unwrap();
        source.read(&cache, "a").await
    };
    let (old, new) = tokio::join!(paused, writer);
    assert_eq!((old.unwrap(), new, source.read(&cache, "a").await), (Some(0), 1, 1));
}

#[tokio::test(start_paused = true)]
async fn loads_are_limited_and_a_queue_that_is_too_long_is_refused() {
    let cache = builder().max_loads(5).timeout(HOUR).build().await.unwrap();
    let (running, most) = (&AtomicU64::new(0), &AtomicU64::new(0));
    let load = || async {
        most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(SECOND).await;
        anyhow::Ok(Some(running.fetch_sub(1, SeqCst)))
    };
    let keys: Vec<_> = (0..10_010).map(|key| key.to_string()).collect();
    let reads = join_all(keys.iter().map(|key| cache.get_or_load(key, load))).await;
    let refused =
        reads.iter().filter(|read| matches!(read, Err(Error::Stopped(Stop::AtCapacity { .. }))));
    assert_eq!((most.load(SeqCst), refused.count()), (5, 5));
}

#[tokio::test(start_paused = true)]
async fn stale_values_are_served_only_on_request_within_the_window_and_never_once_invalidated() {
    let (strict, source) = (builder().build().await.unwrap(), Source::default());
    let lenient = builder().serve_stale(50 * SECOND).build().await.unwrap();
    for (cache, key) in [(&strict, "a"), (&lenient, "a"), (&lenient, "b")] {
        source.read(cache, key).await;
    }
    advance(120 * SECOND).await;
    lenient.invalidate("b").await.unwrap();
    assert!(matches!(strict.get_or_load("a", fail).await, Err(staunch_cache::Error::Load(_))));
    assert_eq!(lenient.get_or_load("a", fail).await.unwrap(), Some(0));
    assert!(matches!(lenient.get_or_load("b", fail).await, Err(staunch_cache::Error::Load(_))));
    advance(30 * SECOND).await;
    assert!(matches!(lenient.get_or_load("a", fail).await, Err(staunch_cache::Error::Load(_))));
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_is_listed_and_refreshed_before_it_expires() {
    let events = Events::default();
    let cache = builder().listener(events.listener()).build().await.unwrap();
    let (hot, cold) = (Source::default(), Source::default());
    for _ in 0..150 {
        for _ in 0..25 {
            hot.read(&cache, "hot").await;
        }
        for _ in 0..10 {
            cold.read(&cache, "cold").await;
        }
        advance(SECOND).await;
    }
    let [listed] = &cache.hot_keys()[..] else { panic!("{:?}", cache.hot_keys()) };
    assert!(listed.key == "hot" && (1450..1550).contains(&listed.reads_per_minute), "{listed:?}");
    // The only misses are the two first reads and the cold key's expiry.
    assert!(hot.loads() >= 2 && cache.stats().loaded == 3);
    assert_eq!(events.count(What::HotKey), 1);
    assert_eq!(events.count(What::CacheRead { tier: "local" }) as u64, cache.stats().local_hits);
    assert!(cache.stats().local_hit_rate() > 0.99);
}

#[tokio::test]
async fn keys_that_are_read_often_keep_their_own_values_and_are_invalidated_like_any_other() {
    let (cache, source) = (builder().hot_threshold(1).build().await.unwrap(), Source::default());
    for round in 0..3 {
        // Enough keys that many share a shortcut.
        for key in (0..1000).cycle().take(4000) {
            source.set(round * 1000 + key);
            assert_eq!(source.read(&cache, &key.to_string()).await, round * 1000 + key);
        }
        let keys: Vec<_> = (0..1000).map(|key| key.to_string()).collect();
        if round == 0 { cache.clear().await } else { cache.invalidate_many(&keys).await }.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_fails_fails_no_read() {
    let cache = builder().hot_threshold(10).build().await.unwrap();
    Source::default().read(&cache, "a").await;
    advance(85 * SECOND).await;
    for _ in 0..100 {
        assert_eq!(cache.get_or_load("a", fail).await.unwrap(), Some(0));
    }
    assert_eq!(cache.stats().failed_loads, 1);
}

#[tokio::test(start_paused = true)]
async fn a_write_invalidates_even_if_it_fails_or_commits_after_it_was_dropped() {
    let (cache, source) = (builder().build().await.unwrap(), Source::default());
    let update = || async {
        source.read(&cache, "a").await;
        source.set(1);
        Err::<(), _>("the reply was lost")
    };
    assert_eq!(cache.write("a", update).await, Err("the reply was lost"));
    assert_eq!(source.read(&cache, "a").await, 1);

    assert!(matches!(timeout(SECOND, cache.write("a", pending::<()>)).await, Err(Elapsed { .. })));
    sleep(SECOND / 10).await;
    assert_eq!(source.read(&cache, "a").await, 1);
    source.set(2);
    cache.flush().await;
    assert_eq!(source.read(&cache, "a").await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_second_invalidation_removes_what_a_lagging_replica_gave() {
    let (cache, replica) = (builder().invalidate_twice().build().await.unwrap(), Source::default());
    cache.invalidate("a").await.unwrap();
    assert_eq!(replica.read(&cache, "a").await, 0);
    replica.set(1);
    sleep(Duration::from_millis(499)).await;
    assert_eq!(replica.read(&cache, "a").await, 0);
    sleep(Duration::from_millis(2)).await;
    assert_eq!(replica.read(&cache, "a").await, 1);
}

#[tokio::test(start_paused = true)]
async fn warming_is_bounded_reports_progress_and_outlasts_failures() {
    let cache = builder().build().await.unwrap();
    let (started, warming) = (tokio::time::Instant::now(), cache.clone());
    let warmed = tokio::spawn(async move {
        let load = |key: String| sleep(SECOND).map(move |()| key.parse().map(Some));
        let mut reports = 0;
        let progress =
            warming.warm(["1", "2", "x", "4", "5", "6"], 2, load, |_| reports += 1).await;
        (progress.warmed, progress.failed, reports)
    });
    assert_eq!((warmed.await.unwrap(), started.elapsed()), ((5, 1, 6), 3 * SECOND));
    assert_eq!(cache.get_or_load("6", fail).await.unwrap(), Some(6));
}

#[tokio::test(start_paused = true)]
async fn overlapping_batches_load_each_key_once() {
    let (cache, loaded) = (builder().build().await.unwrap(), Arc::new(AtomicU64::new(0)));
    let batches = [vec!["1", "2", "1", "none"], vec!["3", "2", "1"], vec![]].map(|keys| {
        let (cache, loaded) = (cache.clone(), Arc::clone(&loaded));
        tokio::spawn(async move {
            let load = |keys: Vec<String>| {
                loaded.fetch_add(keys.len() as u64, SeqCst);
                let found = keys.into_iter().filter_map(|key| key.parse().ok().map(|n| (key, n)));
                sleep(SECOND).map(|()| anyhow::Ok(found.collect::<HashMap<_, _>>()))
            };
            cache.get_many_or_load(&keys, load).await.unwrap()
        })
    });
    let values: Vec<_> = join_all(batches).await.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!(values, [Some(1), Some(2), Some(1), None, Some(3), Some(2), Some(1)]);
    assert_eq!(loaded.load(SeqCst), 4);
}

#[tokio::test]
async fn bad_settings_and_keys_are_named_and_question_marks_work() -> anyhow::Result<()> {
    for (name, builder) in [
        ("ttl", Cache::builder("test", Duration::ZERO)),
        ("ttl", Cache::builder("test", Duration::MAX)),
        ("name.len()", Cache::builder("", HOUR)),
        ("jitter", builder().jitter(f64::NAN)),
        ("not_found_ttl", Cache::builder("test", HOUR).not_found_ttl(301 * SECOND)),
        ("max_loads", builder().max_loads(0)),
        ("serve_stale", builder().serve_stale(Duration::MAX)),
        ("filter", builder().filter(0)),
    ] {
        assert_eq!(builder.build().await.unwrap_err().setting(), name);
    }
    let cache = builder().build().await?;
    assert!(matches!(cache.get_or_load(&"x".repeat(1025), fail).await, Err(Error::Invalid(_))));
    cache.get_or_load("", || async { anyhow::Ok(None) }).await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn loaders_that_read_their_own_cache_do_not_fill_its_seats() {
    let cache = Cache::<u64>::builder("nested", HOUR).max_loads(4).build().await.unwrap();
    let seats = tokio::sync::Semaphore::new(4);
    let query = async |value: u64| {
        let _seat = seats.try_acquire().expect("at most 4 at once");
        tokio::time::sleep(Duration::from_millis(10)).await;
        io::Result::Ok(Some(value))
    };
    let parent = async |key: &str| cache.get_or_load(key, || query(100)).await.unwrap().unwrap();
    let child = async |number: u64| {
        let load = async || {
            query(0).await?;
            let (one, other) = tokio::join!(parent("one"), parent("other"));
            query(one + other + number).await
        };
        cache.get_or_load(&number.to_string(), load).await.unwrap().unwrap()
    };
    // The parent's load is led by a caller that is itself queueing for a seat.
    let (children, _) =
        tokio::join!(biased; futures_util::future::join_all((0..20).map(child)), parent("one"));
    assert_eq!(children, Vec::from_iter(200..220));
}
