use std::io;

use futures_util::{StreamExt, stream};
use staunch_cache::Cache;
use testkit::{RedisConfig, RedisServer};

use crate::{HOUR, Source, on_redis};

async fn gets_through(cache: &Cache<u64>, key: &str) -> bool {
    let source = Source::default();
    cache.get_or_load(key, || source.load()).await.unwrap().is_some()
}

/// `writer` stands for another process, where there are any.
async fn contract(cache: Cache<u64>, writer: Cache<u64>) {
    assert!(!cache.filter_is_ready().await.unwrap() && gets_through(&cache, "before").await);
    let (building, adding) = (cache.clone(), writer.clone());
    let built = tokio::spawn(async move {
        let (cache, writer) = (&building, &adding);
        let listed = |n: u32| async move {
            if n == 1500 {
                assert!(gets_through(cache, "1999").await);
                writer.invalidate("added meanwhile").await.unwrap();
            }
            io::Result::Ok(n.to_string())
        };
        cache.build_filter(|| stream::iter(0..2000).then(listed)).await
    });
    assert!(built.await.unwrap().unwrap() && cache.filter_is_ready().await.unwrap());

    let mut let_through = 0;
    for n in 0..2000 {
        assert!(gets_through(&cache, &n.to_string()).await);
        let_through += u64::from(gets_through(&cache, &format!("absent {n}")).await);
    }
    assert!(let_through < 60 && cache.stats().filtered == 2000 - let_through, "{let_through}");
    writer.invalidate("absent 7").await.unwrap();
    assert!(
        gets_through(&cache, "absent 7").await && gets_through(&cache, "added meanwhile").await
    );

    // The row is committed after the listing, and read before the write has ended.
    let rebuild = async || {
        let second = || stream::iter([Err::<&str, _>("a second build must not list")]);
        let listing = || {
            stream::once(async { cache.build_filter(second).await.map(|built| built.to_string()) })
        };
        cache.build_filter(listing).await.unwrap() && gets_through(&cache, "new row").await
    };
    assert!(cache.write("new row", rebuild).await && gets_through(&cache, "false").await);

    let broken = || stream::iter([Ok("0"), Err("the query failed")]);
    let error = cache.build_filter(broken).await.unwrap_err();
    assert!(error.to_string().contains("the query failed"), "{error}");
    assert!(gets_through(&cache, "unlisted").await);
    testkit::wait_until("the next build", async || cache.build_filter(broken).await.is_err()).await;
    cache.clear().await.unwrap();
    let overtaken = || stream::once(async { writer.clear().await.map(|()| "0") });
    assert!(!cache.build_filter(overtaken).await.unwrap() && gets_through(&cache, "other").await);
}

#[tokio::test]
async fn the_filter_turns_away_absent_keys_and_never_one_that_exists_in_process() {
    let cache = Cache::builder("test", HOUR).filter(2000).build().await.unwrap();
    contract(cache.clone(), cache).await;
}

#[tokio::test]
async fn the_filter_turns_away_absent_keys_and_never_one_that_exists_on_redis() {
    let server = RedisServer::start().await;
    let cache = on_redis(server.url()).await.filter(2000).build().await.unwrap();
    contract(cache, on_redis(server.url()).await.build().await.unwrap()).await;
}

#[tokio::test]
async fn a_filter_that_is_lost_or_restored_from_a_snapshot_turns_nothing_away() {
    let mut server = RedisConfig::new().start().await;
    let cache = on_redis(server.url()).await.filter(100).build().await.unwrap();
    let build = || cache.build_filter(|| stream::iter([io::Result::Ok("old")]));
    assert!(build().await.unwrap() && !gets_through(&cache, "new").await);
    // Pinned, because processes of two releases share one filter.
    let bits: Vec<u8> =
        server.query(&["GETRANGE", "staunch:cache-filter:{test}", "128", "-1"]).await;
    let set: Vec<_> = (0..1001).filter(|bit| bits[bit / 8] & (0x80 >> (bit % 8)) != 0).collect();
    assert_eq!(set, [72, 106, 279, 486, 693, 866, 900]);

    server.execute(&["SAVE"]).await;
    cache.invalidate("new").await.unwrap();
    server.restart().await;
    assert!(gets_through(&cache, "new").await && !cache.filter_is_ready().await.unwrap());

    assert!(build().await.unwrap());
    server.execute(&["FLUSHALL"]).await;
    cache.invalidate("one").await.unwrap();
    assert!(gets_through(&cache, "two").await);
}

#[tokio::test(start_paused = true)]
async fn a_filter_in_process_lasts_only_as_long_as_not_found_does() {
    let cache = Cache::builder("test", HOUR).filter(100).build().await.unwrap();
    cache.build_filter(|| stream::iter([io::Result::Ok("old")])).await.unwrap();
    assert!(!gets_through(&cache, "made by another process").await);
    tokio::time::sleep(HOUR / 12).await;
    assert!(
        gets_through(&cache, "made by another process").await
            && !cache.filter_is_ready().await.unwrap()
    );
}
