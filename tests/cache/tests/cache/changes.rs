use std::{sync::Mutex, time::Duration};

use futures_util::stream;
use sqlx::{AssertSqlSafe, PgPool};
use staunch_cache::{Affected, Cache, PostgresChanges};
use staunch_core::events::What;
use testkit::{Postgres, Proxy, RedisServer, wait_until};
use tokio::task::JoinHandle;

use crate::{Events, HOUR, Source, on_redis};

#[tokio::test]
async fn a_change_is_acknowledged_only_once_it_is_applied() {
    let (server, source, events) =
        (RedisServer::start().await, Source::default(), Events::default());
    let proxy = Proxy::start(server.port(), 0).await;
    let cache = on_redis(server.url_via(proxy.port())).await.listener(events.listener());
    let cache = cache.build().await.unwrap();
    source.read(&cache, "a").await;
    proxy.cut();
    let acknowledged = Mutex::new(Vec::new());
    let acknowledge = |key| {
        acknowledged.lock().unwrap().push(key);
        async {
            assert_eq!(server.query::<u32>(&["DBSIZE"]).await, 0);
            anyhow::Ok(())
        }
    };
    let following = cache.follow(stream::iter(["a", "b"]), |key| Affected::key(*key), acknowledge);
    let (followed, ()) = tokio::join!(following, async {
        let failures = || events.count(What::StoreFailed { operation: "invalidate" });
        wait_until("several tries", || async { failures() > 3 }).await;
        assert!(acknowledged.lock().unwrap().is_empty());
        proxy.restore();
    });
    followed.unwrap();
    assert_eq!(*acknowledged.lock().unwrap(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_from_a_queue_that_is_ahead_of_readers_ends_on_the_new_value() {
    let (cache, source) = (Cache::builder("test", HOUR).build().await.unwrap(), Source::default());
    let following = cache.clone();
    let follow = async move {
        following
            .follow(stream::iter([1]), |_| Affected::key("a"), |_| async { anyhow::Ok(()) })
            .await
    };
    tokio::spawn(follow).await.unwrap().unwrap();
    assert_eq!(source.read(&cache, "a").await, 0);
    source.set(1);
    tokio::time::sleep(Duration::from_millis(501)).await;
    assert_eq!(source.read(&cache, "a").await, 1);
}

/// A table of prices, and a cache of it by one of its columns.
struct Shop {
    server: Postgres,
    pool: PgPool,
    cache: Cache<i32>,
    events: Events,
    column: &'static str,
}

impl Shop {
    async fn open(column: &'static str) -> Self {
        let settings =
            ["wal_level=logical", "synchronous_standby_names=absent", "synchronous_commit=local"];
        Self::on(Postgres::start_with(&settings).await, column).await
    }

    async fn on(server: Postgres, column: &'static str) -> Self {
        let events = Events::default();
        let pool = PgPool::connect(&server.url()).await.unwrap();
        let cache = Cache::builder("test", HOUR).listener(events.listener()).build().await.unwrap();
        let shop = Self { server, pool, cache, events, column };
        shop.run(
            "CREATE TABLE product (id text PRIMARY KEY, sku text, price int);
             CREATE TABLE unwatched (n int);
             CREATE PUBLICATION products FOR TABLE product;
             INSERT INTO product VALUES ('1', 'a', 10), ('2', 'b', 20)",
        )
        .await;
        shop
    }

    async fn follow(&self) -> JoinHandle<std::convert::Infallible> {
        let changes =
            PostgresChanges::connect(&self.server.url(), "cache", "products").await.unwrap();
        let (cache, column) = (self.cache.clone(), self.column);
        let task = tokio::spawn(async move {
            cache
                .follow_postgres(changes, |row| {
                    row.get(column).map_or(Affected::nothing(), Affected::key)
                })
                .await
        });
        self.until("SELECT bool_and(active) FROM pg_replication_slots").await;
        task
    }

    async fn run(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&self.pool).await.unwrap();
    }

    async fn until(&self, sql: &str) {
        let holds = || sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&self.pool);
        wait_until(sql, || async { holds().await.unwrap_or(false) }).await;
    }

    async fn price(&self, key: &str) -> Option<i32> {
        let sql = AssertSqlSafe(format!("SELECT price FROM product WHERE {} = $1", self.column));
        let load = || sqlx::query_scalar(sql).bind(key).fetch_optional(&self.pool);
        self.cache.get_or_load(key, load).await.unwrap()
    }

    async fn until_price(&self, key: &str, price: Option<i32>) {
        wait_until("the new price", || async { self.price(key).await == price }).await;
    }
}

#[tokio::test]
async fn every_kind_of_change_invalidates_even_across_a_stop_and_a_restart() {
    let mut shop = Shop::open("id").await;
    assert_eq!(shop.price("1").await, Some(10));
    shop.run("UPDATE product SET price = 11 WHERE id = '1'").await;
    let following = shop.follow().await;
    shop.until_price("1", Some(11)).await;

    assert_eq!((shop.price("2").await, shop.price("3").await), (Some(20), None));
    shop.run("UPDATE product SET id = '3' WHERE id = '1'").await;
    shop.until_price("1", None).await;
    shop.until_price("3", Some(11)).await;
    let loads = shop.cache.stats().loads;
    assert_eq!((shop.price("2").await, shop.cache.stats().loads), (Some(20), loads));

    following.abort();
    shop.until("SELECT NOT active FROM pg_replication_slots").await;
    shop.run("DELETE FROM product WHERE id = '3'").await;
    let _following = shop.follow().await;
    shop.until_price("3", None).await;

    shop.server.restart().await;
    shop.run("INSERT INTO product SELECT n, n, n FROM generate_series(3000, 3, -1) n").await;
    shop.until_price("3", Some(3)).await;
    shop.run("TRUNCATE product").await;
    shop.until_price("2", None).await;
}

#[tokio::test]
async fn a_change_streamed_before_it_is_visible_ends_on_the_new_value() {
    let shop = Shop::open("id").await;
    let _following = shop.follow().await;
    let stalled = shop.run("SET LOCAL synchronous_commit = on; UPDATE product SET price = 11");
    tokio::join!(stalled, async {
        shop.until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
        // The follower has the change once it starts asking for snapshots.
        shop.until("SELECT count(*) = 1 FROM pg_stat_activity WHERE query = 'SELECT pg_current_snapshot()'").await;
        assert_eq!(shop.price("1").await, Some(10));
        shop.run(
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        )
        .await;
    });
    shop.until_price("1", Some(11)).await;
}

#[tokio::test]
async fn the_slot_advances_when_only_unwatched_tables_are_written() {
    let shop = Shop::open("id").await;
    let _following = shop.follow().await;
    shop.run("INSERT INTO unwatched SELECT generate_series(1, 10000)").await;
    let written = sqlx::query_scalar("SELECT pg_current_wal_lsn()::text").fetch_one(&shop.pool);
    let written: String = written.await.unwrap();
    shop.until(&format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots"))
        .await;
}

#[tokio::test]
async fn a_key_that_the_log_omits_clears_the_cache_until_the_identity_is_full() {
    let shop = Shop::open("sku").await;
    let _following = shop.follow().await;
    let warnings = || shop.events.count(What::StoreFailed { operation: "replica identity" });
    assert_eq!(shop.price("a").await, Some(10));
    shop.run("UPDATE product SET sku = 'c' WHERE id = '1'").await;
    shop.until_price("a", None).await;
    assert_eq!((warnings(), shop.price("c").await), (1, Some(10)));

    shop.run(
        "ALTER TABLE product REPLICA IDENTITY FULL; UPDATE product SET sku = NULL WHERE id = '1'",
    )
    .await;
    shop.until_price("c", None).await;
    assert_eq!(warnings(), 1);

    let url = shop.server.url().replace('@', ":hunter2@");
    for (slot, publication, cause) in
        [("x'y", "products", "`slot`"), ("other", "none", "CREATE PUBLICATION")]
    {
        let error =
            PostgresChanges::connect(&url, slot, publication).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn the_feed_never_stands_in_for_a_synchronous_standby() {
    let server = Postgres::start_with(&[
        "wal_level=logical",
        "synchronous_standby_names=*",
        "synchronous_commit=local",
    ]);
    let shop = Shop::on(server.await, "id").await;
    let _following = shop.follow().await;
    shop.run("UPDATE product SET price = 11").await;
    shop.until("SELECT write_lsn IS NOT NULL FROM pg_stat_replication WHERE state = 'streaming'")
        .await;

    // The standby comes second, so the server would prefer the feed if it could.
    let _standby = shop.server.standby().await;
    shop.until("SELECT sync_state = 'sync' FROM pg_stat_replication WHERE application_name = 'walreceiver'").await;
    shop.run("SET LOCAL synchronous_commit = on; UPDATE product SET price = 12").await;
    shop.until_price("1", Some(12)).await;
}

#[tokio::test]
async fn the_feed_recovers_when_its_publication_is_made_again() {
    let shop = Shop::open("id").await;
    let _following = shop.follow().await;
    assert_eq!(shop.price("1").await, Some(10));
    shop.run("DROP PUBLICATION products").await;
    shop.run("UPDATE product SET price = 11").await;
    shop.run("CREATE PUBLICATION products FOR TABLE product").await;
    shop.until_price("1", Some(11)).await;
    shop.run("UPDATE product SET price = 12").await;
    shop.until_price("1", Some(12)).await;
}

#[tokio::test]
async fn a_change_made_while_the_publication_left_it_out_clears_the_cache() {
    let shop = Shop::open("id").await;
    let _following = shop.follow().await;
    for (price, sql) in [
        (
            11,
            "ALTER PUBLICATION products DROP TABLE product; UPDATE product SET price = 11;
              ALTER PUBLICATION products ADD TABLE product",
        ),
        (
            12,
            "ALTER PUBLICATION products SET (publish = 'insert'); UPDATE product SET price = 12;
              ALTER PUBLICATION products SET (publish = 'insert, update, delete, truncate')",
        ),
    ] {
        assert_eq!(shop.price("1").await, Some(price - 1));
        shop.run(sql).await;
        shop.until_price("1", Some(price)).await;
    }
}

#[tokio::test]
async fn each_process_without_redis_hears_every_change_though_they_name_one_slot() {
    let mut shop = Shop::open("id").await;
    let first = (shop.follow().await, shop.cache.clone());
    shop.cache = Cache::builder("test", HOUR).build().await.unwrap();
    let _second = shop.follow().await;
    shop.until("SELECT count(*) = 2 FROM pg_stat_replication WHERE state = 'streaming'").await;
    for (price, sql) in
        [(11, "UPDATE product SET price = 11"), (12, "UPDATE product SET price = 12")]
    {
        shop.price("1").await;
        shop.run(sql).await;
        shop.until_price("1", Some(price)).await;
        first.0.abort();
    }
    // It takes the named slot over, which would otherwise keep the log for ever.
    shop.until("SELECT bool_and(active AND NOT temporary) FROM pg_replication_slots").await;
}

#[tokio::test]
async fn partitions_are_named_for_their_table_and_may_not_be_hidden() {
    let shop = Shop::open("id").await;
    shop.run(
        "DROP TABLE product; CREATE TABLE product (id text PRIMARY KEY, price int) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF product FOR VALUES IN ('1'); CREATE TABLE rest PARTITION OF product DEFAULT;
         ALTER PUBLICATION products ADD TABLE product; INSERT INTO product VALUES ('1', 10), ('2', 20)",
    )
    .await;
    let connect = async || PostgresChanges::connect(&shop.server.url(), "cache", "products").await;
    let follow = shop.cache.follow_postgres(connect().await.unwrap(), |row| {
        row.get("id")
            .filter(|_| row.table() == "product")
            .map_or(Affected::nothing(), Affected::key)
    });
    let change = async {
        shop.until("SELECT active FROM pg_replication_slots").await;
        for (sql, key, price) in [
            ("UPDATE product SET price = 11", "1", Some(11)),
            ("UPDATE product SET price = 12", "1", Some(12)),
            ("TRUNCATE one", "1", None),
            ("DROP TABLE rest", "2", None),
        ] {
            shop.price(key).await;
            shop.run(sql).await;
            shop.until_price(key, price).await;
        }
    };
    tokio::select! { _ = follow => {}, () = change => {} }
    shop.run("ALTER PUBLICATION products SET (publish_via_partition_root = true)").await;
    assert!(
        connect().await.unwrap_err().to_string().contains("publish_via_partition_root = false")
    );
    shop.run(
        "ALTER PUBLICATION products SET (publish_via_partition_root = false, publish = 'insert')",
    )
    .await;
    assert!(connect().await.unwrap_err().to_string().contains("leaves out some changes"));
}
