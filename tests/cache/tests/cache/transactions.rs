//! The cache beside transactions.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sqlx::{Executor, PgPool, postgres::PgPoolOptions, query, query_scalar};
use staunch_cache::Cache;
use staunch_core::Deadline;
use staunch_policy::Policy;
use staunch_sql::{Database, Isolation};
use testkit::{Postgres, RedisServer};
use tokio::time::{sleep, timeout};

use crate::{HOUR, on_redis};

const READ: &str = "SELECT version FROM items WHERE id = $1";
const BUMP: &str = "UPDATE items SET version = version + 1 WHERE id = $1 RETURNING version";
const KEYS: usize = 12;
const LEVELS: [Isolation; 3] =
    [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

async fn start() -> (Postgres, PgPool) {
    let server = Postgres::start().await;
    let pool = PgPoolOptions::new().max_connections(30).connect(&server.url()).await.unwrap();
    let create =
        "CREATE TABLE items AS SELECT id, 0::int8 AS version FROM generate_series(0, 99) id";
    pool.execute(create).await.unwrap();
    (server, pool)
}

async fn read<'c>(cache: &Cache<i64>, id: i32, on: impl sqlx::PgExecutor<'c>) -> i64 {
    let load = || query_scalar(READ).bind(id).fetch_optional(on);
    cache.get_or_load(&id.to_string(), load).await.unwrap().unwrap()
}

#[tokio::test]
async fn a_load_is_kept_only_if_its_transaction_could_see_nothing_but_current_commits() {
    let (_server, pool) = start().await;
    let function =
        "CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS 'UPDATE items SET version = 9'";
    pool.execute(function).await.unwrap();
    let db = Database::new(pool.clone());
    for (level, earlier, is_kept) in [
        (Isolation::Serializable, None, true),
        (Isolation::ReadCommitted, Some("SELECT count(*) FROM items"), true),
        (Isolation::RepeatableRead, Some("SELECT 1"), false),
        (Isolation::ReadCommitted, Some("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"), false),
        (Isolation::ReadCommitted, Some("UPDATE items SET version = 9"), false),
        (Isolation::ReadCommitted, Some("SELECT bump()"), false),
    ] {
        let (cache, mut tx) =
            (Cache::builder("test", HOUR).build().await.unwrap(), db.isolation(level).begin());
        if let Some(sql) = earlier {
            tx.execute(sql).await.unwrap();
        }
        read(&cache, 1, &mut tx).await;
        tx.rollback().await.unwrap();
        assert_eq!(
            (read(&cache, 1, &pool).await, cache.stats().loads == 1),
            (0, is_kept),
            "{earlier:?}"
        );
    }
    let (cache, mut tx) = (Cache::builder("test", HOUR).build().await.unwrap(), db.begin());
    let lent = tx.connection().await.unwrap();
    lent.execute("SELECT bump()").await.unwrap();
    assert_eq!((read(&cache, 1, lent).await, read(&cache, 1, &pool).await), (9, 0));
}

#[tokio::test]
async fn a_value_from_a_savepoint_that_was_rolled_back_is_not_kept() {
    let (_server, pool) = start().await;
    let (db, cache) =
        (Database::new(pool.clone()), Cache::builder("test", HOUR).build().await.unwrap());
    let load = || async {
        let mut tx = db.begin();
        let bumped = query_scalar(BUMP).bind(1).fetch_optional(&mut tx.savepoint().await?).await?;
        tx.commit().await.map(|()| bumped)
    };
    assert_eq!(cache.get_or_load("1", load).await.unwrap(), Some(1));
    assert_eq!(read(&cache, 1, &pool).await, 0);
}

#[tokio::test]
async fn a_snapshot_is_noticed_when_the_default_isolation_has_changed() {
    let (server, pool) = start().await;
    let one = PgPoolOptions::new().max_connections(1).connect_lazy(&server.url()).unwrap();
    let (db, cache) = (Database::new(one), Cache::builder("test", HOUR).build().await.unwrap());
    let mut first = db.begin();
    first.execute("SET default_transaction_isolation = 'repeatable read'").await.unwrap();
    first.commit().await.unwrap();
    let mut tx = db.begin();
    tx.execute("SELECT 1").await.unwrap();
    query(BUMP).bind(1).execute(&pool).await.unwrap();
    assert_eq!((read(&cache, 1, &mut tx).await, read(&cache, 1, &pool).await), (0, 1));
}

#[tokio::test]
async fn a_transaction_that_changes_tasks_still_invalidates_at_its_commit() {
    let (_server, pool) = start().await;
    let cache = Cache::builder("test", HOUR).build().await.unwrap();
    let mut tx = Database::new(pool.clone()).begin();
    let written = tokio::spawn(async { query(BUMP).bind(1).execute(&mut tx).await.map(|_| tx) });
    let tx = written.await.unwrap().unwrap();
    cache.invalidate("1").await.unwrap();
    assert_eq!(read(&cache, 1, &pool).await, 0);
    tx.commit().await.unwrap();
    assert_eq!(read(&cache, 1, &pool).await, 1);
}

#[tokio::test]
async fn the_refresh_of_a_hot_key_never_aborts_its_readers_transaction() {
    let (_server, pool) = start().await;
    let (db, cache) =
        (Database::new(pool.clone()), Cache::builder("test", ms(3000)).build().await.unwrap());
    for _ in 0..3000 {
        read(&cache, 1, &pool).await;
    }
    let has_loaded = AtomicBool::new(false);
    while !has_loaded.load(SeqCst) {
        let (mut tx, slow) = (db.begin(), "SELECT 0::int8 FROM pg_sleep(0.4)");
        let load = async {
            has_loaded.store(true, SeqCst);
            query_scalar(slow).fetch_optional(&mut tx).await
        };
        cache.get_or_load("1", || load).await.unwrap();
        tx.commit().await.unwrap();
        sleep(ms(1)).await;
    }
}

#[tokio::test]
async fn a_filter_is_not_built_from_an_old_snapshot() {
    let (_server, pool) = start().await;
    let cache = Cache::<i64>::builder("test", HOUR).filter(1000).build().await.unwrap();
    let mut tx = Database::new(pool).isolation(Isolation::RepeatableRead).begin();
    tx.execute("SELECT 1").await.unwrap();
    let keys = query_scalar::<_, String>("SELECT id::text FROM items").fetch(&mut tx);
    assert!(cache.build_filter(|| keys).await.unwrap_err().to_string().contains("every row"));
    assert!(!cache.filter_is_ready().await.unwrap());
}

#[tokio::test]
async fn followers_that_hold_the_pool_do_not_wait_for_a_leader_that_needs_it() {
    let (server, _) = start().await;
    let db =
        Database::new(PgPoolOptions::new().max_connections(4).connect_lazy(&server.url()).unwrap());
    let cache = Cache::builder("test", HOUR).build().await.unwrap();
    let all_hold = Arc::new(tokio::sync::Barrier::new(5));
    let callers = (0..5).map(|number| {
        let (mut tx, cache, all_hold) = (db.begin(), cache.clone(), all_hold.clone());
        tokio::spawn(async move {
            if number > 0 {
                tx.execute("SELECT 1").await.unwrap();
            }
            all_hold.wait().await;
            sleep(ms(20 * number)).await;
            read(&cache, 1, &mut tx).await
        })
    });
    assert!(timeout(ms(10_000), join_all(callers)).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn every_caller_of_a_shared_load_that_failed_is_retried() {
    let (_server, pool) = start().await;
    let create = "CREATE SEQUENCE tries; CREATE FUNCTION flaky(code text) RETURNS int8 LANGUAGE plpgsql AS $$
        BEGIN PERFORM pg_sleep(0.3); IF nextval('tries') = 1 THEN RAISE USING errcode = code; END IF;
        RETURN 7; END $$";
    pool.execute(create).await.unwrap();
    for code in ["40001", "57P03"] {
        pool.execute("ALTER SEQUENCE tries RESTART").await.unwrap();
        let (db, policy) = (&Database::new(pool.clone()), &Policy::standard("db"));
        let cache = &Cache::<i64>::builder("test", HOUR).build().await.unwrap();
        let work = |mut tx| async move {
            let select = query_scalar("SELECT flaky($1)").bind(code);
            anyhow::Ok(cache.get_or_load("a", || select.fetch_optional(&mut tx)).await?)
        };
        let outcomes = join_all((0..20).map(|_| db.run(policy, work))).await;
        assert!(outcomes.iter().all(|it| matches!(it, Ok(Some(7)))), "{code}: {outcomes:?}");
    }
}

/// One of the processes of the random test. It has a cache and pools of its own.
#[derive(Clone)]
struct Process {
    cache: Cache<i64>,
    db: Database<sqlx::Postgres>,
    /// For each key, the latest version that this process has written and invalidated.
    written: Arc<[AtomicI64; KEYS]>,
    /// Whether it uses sqlx's transactions, which the cache cannot see. That shows that the test can fail.
    is_unseen: bool,
    wrong_reads: Arc<AtomicU64>,
}

impl Process {
    async fn write(self, id: i32, seed: u64) -> anyhow::Result<()> {
        let (mut dice, key, Self { cache, db, .. }) =
            (StdRng::seed_from_u64(seed), id.to_string(), &self);
        let (bump, pause) =
            (|| query_scalar::<_, i64>(BUMP).bind(id), ms(dice.random_range(0..300)));
        let spoil = query("UPDATE items SET version = -1 WHERE id = $1").bind(id);
        let mut tx = db.isolation(*LEVELS.choose(&mut dice).unwrap()).begin();
        sleep(pause / 3).await;
        let version = match dice.random_range(0..4) {
            0 if self.is_unseen => {
                let mut tx = db.pool().begin().await?;
                cache.write(&key, || spoil.execute(&mut *tx)).await?;
                read(cache, id, &mut *tx).await;
                return Ok(());
            }
            0 => {
                cache.write(&key, || spoil.execute(&mut tx)).await?;
                cache
                    .get_or_load(&key, || query_scalar(READ).bind(id).fetch_optional(&mut tx))
                    .await?;
                return Ok(());
            }
            1 => {
                let late = query(
                    "UPDATE items SET version = version + 1 FROM pg_sleep(0.3) WHERE id = $1",
                );
                drop(
                    cache.write(&key, || timeout(ms(100), late.bind(id).execute(db.pool()))).await,
                );
                return Ok(());
            }
            2 => cache.write(&key, || bump().fetch_one(&mut tx)).await?,
            _ => (bump().fetch_one(&mut tx).await?, cache.invalidate(&key).await).0,
        };
        sleep(pause).await;
        tx.commit().await?;
        self.written[id as usize].store(version, SeqCst);
        Ok(())
    }

    async fn read_at_random(&self, dice: &mut StdRng) -> anyhow::Result<()> {
        let id = dice.random_range(0..KEYS as i32);
        let (key, select) = (id.to_string(), query_scalar(READ).bind(id));
        let oldest = self.written[id as usize].load(SeqCst);
        let mut tx = self.db.isolation(*LEVELS.choose(dice).unwrap()).begin();
        match dice.random_range(0..3) {
            0 => tx = self.db.read_only().begin(),
            // Its snapshot is then older than the writes that end meanwhile.
            1 => _ = tx.execute("SELECT pg_sleep(0.03)").await?,
            _ => {}
        }
        let reading = self.cache.get_or_load(&key, || select.fetch_optional(&mut tx));
        let patience = if dice.random_bool(0.2) { ms(dice.random_range(0..5)) } else { HOUR };
        let version = Deadline::after(patience).scope(reading).await?.unwrap();
        // A load with no time to ask the primary may read the replica as it is.
        let is_wrong = version < if patience == HOUR { oldest } else { 0 };
        self.wrong_reads.fetch_add(is_wrong.into(), SeqCst);
        Ok(())
    }
}

/// Gives the number of reads whose value was never committed, or was older than the stated bound.
async fn wrong_reads(is_unseen: bool) -> u64 {
    let ((primary, pool), mut redis) = tokio::join!(start(), RedisServer::start());
    let standby = primary.standby().await;
    let replica = PgPool::connect(&standby.url()).await.unwrap();
    let (wrong_reads, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
    let (mut dice, mut processes, mut readers) = (StdRng::seed_from_u64(1), Vec::new(), Vec::new());
    for _ in 0..3 {
        let cache =
            on_redis(redis.url()).await.local_ttl(ms(100)).lease(ms(1000)).build().await.unwrap();
        let connect = |server: &Postgres| {
            PgPoolOptions::new().max_connections(20).connect_lazy(&server.url()).unwrap()
        };
        let db = Database::new(connect(&primary)).replica(connect(&standby));
        let process = Process {
            cache,
            db,
            written: Arc::default(),
            is_unseen,
            wrong_reads: wrong_reads.clone(),
        };
        for _ in 0..4 {
            let (process, stop, mut dice) =
                (process.clone(), stop.clone(), StdRng::from_rng(&mut dice));
            readers.push(tokio::spawn(async move {
                while !stop.load(SeqCst) {
                    drop(process.read_at_random(&mut dice).await);
                    sleep(ms(2)).await;
                }
            }));
        }
        processes.push(process);
    }
    for round in 0..12 {
        let replay = ["SELECT pg_wal_replay_pause()", "SELECT pg_wal_replay_resume()"];
        replica.execute(replay[round / 2 % 2]).await.unwrap();
        redis.execute(&["SAVE"]).await;
        let write = |id| {
            tokio::spawn(
                processes
                    .choose(&mut dice)
                    .unwrap()
                    .clone()
                    .write(id, (round * KEYS) as u64 + id as u64),
            )
        };
        join_all((0..KEYS as i32).map(write)).await;
        if round % 3 == 2 {
            redis.restart().await;
        }
        // Late writes land, their short entries end, and then `local_ttl` passes.
        sleep(ms(1200)).await;
        for (process, id) in
            processes.iter().flat_map(|it| (0..KEYS as i32).map(move |id| (it, id)))
        {
            let committed: i64 = query_scalar(READ).bind(id).fetch_one(&pool).await.unwrap();
            wrong_reads
                .fetch_add((read(&process.cache, id, &pool).await != committed).into(), SeqCst);
        }
        if is_unseen && wrong_reads.load(SeqCst) > 0 {
            break;
        }
    }
    stop.store(true, SeqCst);
    join_all(readers).await.into_iter().for_each(Result::unwrap);
    let stats = Vec::from_iter(processes.iter().map(|it| it.cache.stats()));
    assert!(stats.iter().all(|it| it.local_hits + it.redis_hits > it.loads), "{stats:?}");
    wrong_reads.load(SeqCst)
}

#[tokio::test(flavor = "multi_thread")]
async fn no_read_is_uncommitted_or_stale_under_any_mix_of_transactions() {
    assert_eq!(wrong_reads(false).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_mix_finds_wrong_reads_when_the_cache_cannot_see_transactions() {
    assert!(wrong_reads(true).await > 0);
}
