//! Four processes make duplicate requests while they and their store are mistreated. A ledger on a
//! server of its own counts the effects, and removes no duplicates.
//!
//! `CHAOS_OPERATIONS` sets the least number of keys for each store, and `CHAOS_SEED` the faults.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use redis::{AsyncTypedCommands, aio::MultiplexedConnection};
use staunch_idempotency::{
    Claim, Doubt, Error, Idempotency, MySqlStore, Outcome, PostgresStore, Recovery, RedisStore,
    Status, Store, StoreError,
    store::{Action, Page, Record, RecordId, Reply, Step, async_trait},
};
use testkit::{
    Cluster, Flavor, MySql, Postgres, Proxy, RedisConfig, RedisServer, Sentinel, Worker, wait_for,
    worker,
};
use tokio::time::{Instant, sleep};

use crate::support::{key_of, ms};

const PROCESSES: usize = 4;
const CALLERS: u64 = 48;
const REQUESTS_PER_KEY: u64 = 3;
/// The worker's role is in the test that every run starts.
const WORKER: &str = "chaos::no_effect_doubles_on_one_redis";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// Each key is asked for by several callers, again and again.
    Duplicates,
    /// Each key is asked for once, so only the reconcilers can settle it.
    Reconcilers,
    /// As `Duplicates`, on a broken store. It shows that the test can fail.
    NoOwnerCheck,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// The system of record. Like a real gateway it can void the attempts made so far, which is what
/// lets a recover hook say that one will never happen.
#[derive(Clone)]
struct Ledger(MultiplexedConnection);

impl Ledger {
    async fn connect(url: &str) -> Self {
        let patient = redis::AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(None);
        let client = redis::Client::open(url).unwrap();
        Self(client.get_multiplexed_async_connection_with_config(&patient).await.unwrap())
    }

    async fn eval<T: redis::FromRedisValue>(&self, script: &str, args: &[u64]) -> T {
        let mut eval = redis::cmd("EVAL");
        eval.arg(script).arg(0).arg(args).query_async(&mut self.0.clone()).await.unwrap()
    }

    async fn next_key(&self, mode: Mode) -> u64 {
        let requests = if mode == Mode::Reconcilers { REQUESTS_PER_KEY } else { 1 };
        self.0.clone().incr("requests", requests).await.unwrap() as u64 / REQUESTS_PER_KEY
    }

    /// How often the key's attempts have been voided.
    async fn generation(&self, key: u64) -> u64 {
        self.eval("return redis.call('HINCRBY', 'generation', ARGV[1], 0)", &[key]).await
    }

    /// The effect. False if the attempt has been voided.
    async fn charge(&self, key: u64, generation: u64, receipt: u64) -> bool {
        let script = "if redis.call('HGET', 'generation', ARGV[1]) ~= ARGV[2] then return 0 end
            redis.call('HSETNX', 'receipt', ARGV[1], ARGV[3])
            redis.call('HINCRBY', 'effects', ARGV[1], 1)
            return 1";
        self.eval(script, &[key, generation, receipt]).await
    }

    /// The new generation, and the receipt of any charge made before it.
    async fn void(&self, key: u64) -> (u64, Option<u64>) {
        let script = "return { redis.call('HINCRBY', 'generation', ARGV[1], 1),
            redis.call('HGET', 'receipt', ARGV[1]) }";
        self.eval(script, &[key]).await
    }
}

/// A store as it would be without its owner check: anyone's step counts as the owner's.
struct NoOwnerCheck(Arc<dyn Store>);

#[async_trait]
impl Store for NoOwnerCheck {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        match (&step.action, self.0.apply(id, step).await?) {
            (
                Action::Renew { .. } | Action::Complete(_) | Action::Release,
                Reply::Refused(Some(record)),
            ) => self.0.apply(id, &Step { owner: record.owner, ..step.clone() }).await,
            (_, reply) => Ok(reply),
        }
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        self.0.in_doubt(prefix, cursor, limit).await
    }
}

async fn connect(url: &str, mode: Mode) -> Idempotency {
    let store = wait_for("the store", || async {
        Some(if url.starts_with("postgres") {
            Arc::new(PostgresStore::connect(url).await.ok()?) as Arc<dyn Store>
        } else if url.starts_with("mysql") {
            Arc::new(MySqlStore::connect(url).await.ok()?) as Arc<dyn Store>
        } else {
            let replicas = usize::from(url.contains("sentinel"));
            let redis = staunch_redis::Redis::connect(url).await.ok()?;
            let store = RedisStore::with_managed_failover(redis).await.ok()?;
            Arc::new(store.wait_for_replicas(replicas))
        })
    });
    let store =
        if mode == Mode::NoOwnerCheck { Arc::new(NoOwnerCheck(store.await)) } else { store.await };
    Idempotency::new("charge", store).lease(ms(300)).settle_after(ms(20))
}

async fn request(
    calls: &Idempotency,
    ledger: &Ledger,
    key: u64,
    rng: &mut StdRng,
) -> Result<Outcome<u64>, Error<()>> {
    // Read before the claim, so that whoever later finds this attempt in doubt can void it.
    let generation = &AtomicU64::new(ledger.generation(key).await);
    let hook = |_| async move {
        let (new, receipt) = ledger.void(key).await;
        generation.store(new, SeqCst);
        receipt.map_or(Recovery::NeverHappened, Recovery::Found)
    };
    let work = |claim: Claim| async move {
        let (receipt, luck) = (rng.random(), rng.random_range(0..100));
        sleep(ms(rng.random_range(0..if luck < 80 { 20 } else { 400 }))).await;
        if luck < 3 || !ledger.charge(key, generation.load(SeqCst), receipt).await {
            claim.nothing_happened();
            return Err(());
        }
        // Now and then the gateway's reply is lost.
        if luck < 6 { Err(()) } else { Ok(receipt) }
    };
    calls.recover(hook).run_with(&key_of(key), work).await
}

async fn reconcile(calls: &Idempotency, ledger: &Ledger) {
    let hook = |doubt: Doubt| async move {
        let (_, receipt) = ledger.void(doubt.key().id().parse().unwrap()).await;
        receipt.map_or(Recovery::NeverHappened, Recovery::Found)
    };
    match calls.recover(hook).reconcile().await {}
}

async fn work_until_killed(orders: &str) {
    let [url, ledger, seed, mode] = orders.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let mut modes = [Mode::Duplicates, Mode::Reconcilers, Mode::NoOwnerCheck].into_iter();
    let mode = modes.find(|it| format!("{it:?}") == mode).unwrap();
    let (calls, ledger) = (&connect(url, mode).await, &Ledger::connect(ledger).await);
    let caller = |number| async move {
        let mut rng = StdRng::seed_from_u64(seed.parse::<u64>().unwrap() ^ number);
        loop {
            let key = ledger.next_key(mode).await;
            for _ in 0..if mode == Mode::Reconcilers { 1 } else { 5 } {
                match request(calls, ledger, key, &mut rng).await {
                    Ok(outcome) => {
                        worker::say(format!("{key} {} {}", outcome.value, outcome.recorded));
                        break;
                    }
                    Err(Error::Store(_)) => sleep(ms(100)).await,
                    Err(Error::Failed { .. } | Error::InDoubt | Error::InProgress) => {}
                    Err(other) => worker::say(format!("unexpected {other:?}")),
                }
            }
        }
    };
    let reconciler = (mode == Mode::Reconcilers).then(|| reconcile(calls, ledger));
    tokio::join!(join_all((0..CALLERS).map(caller)), join_all(reconciler));
}

enum Deployment {
    Single(RedisServer, Proxy),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
    Postgres(Postgres, Proxy),
    MySql(MySql, Proxy),
}

impl Deployment {
    async fn single() -> Self {
        let server = RedisConfig::new().durable().start().await;
        let proxy = Proxy::start(server.port(), setting("CHAOS_SEED", 1)).await;
        Self::Single(server, proxy)
    }

    async fn postgres() -> Self {
        let server = Postgres::start().await;
        let proxy = Proxy::start(server.port(), setting("CHAOS_SEED", 1)).await;
        Self::Postgres(server, proxy)
    }

    async fn mysql(flavor: Flavor) -> Self {
        let server = MySql::start(flavor).await;
        let proxy = Proxy::start(server.port(), setting("CHAOS_SEED", 1)).await;
        Self::MySql(server, proxy)
    }

    fn proxy(&self) -> Option<&Proxy> {
        match self {
            Self::Single(_, proxy) | Self::Postgres(_, proxy) | Self::MySql(_, proxy) => {
                Some(proxy)
            }
            Self::Sentinel(_) | Self::Cluster(_) => None,
        }
    }

    fn url(&self) -> String {
        match self {
            Self::Single(server, proxy) => server.url_via(proxy.port()),
            Self::Sentinel(sentinel) => sentinel.url(),
            Self::Cluster(cluster) => cluster.url(),
            Self::Postgres(server, proxy) => server.url_via(proxy.port()),
            Self::MySql(server, proxy) => server.url_via(proxy.port()),
        }
    }

    fn servers(&self) -> Vec<&RedisServer> {
        match self {
            Self::Single(server, _) => vec![server],
            Self::Sentinel(sentinel) => vec![&sentinel.primary],
            Self::Cluster(cluster) => cluster.nodes.iter().collect(),
            Self::Postgres(..) | Self::MySql(..) => vec![],
        }
    }

    async fn lose_replies(&self) {
        if let Some(proxy) = self.proxy() {
            proxy.drop_replies(0.05);
            sleep(ms(300)).await;
            return proxy.restore();
        }
        // Sentinel and Cluster send clients to the servers' own addresses, past any proxy.
        for server in self.servers().repeat(5) {
            server.execute(&["CLIENT", "KILL", "TYPE", "normal"]).await;
            sleep(ms(20)).await;
        }
    }

    /// Holds everything up for longer than a lease.
    async fn stall(&self) {
        match self.proxy() {
            Some(proxy) => {
                proxy.stall();
                sleep(ms(1000)).await;
                proxy.restore();
            }
            _ => {
                let pause =
                    self.servers().into_iter().map(|it| it.execute(&["CLIENT", "PAUSE", "700"]));
                join_all(pause).await;
                sleep(ms(700)).await;
            }
        }
    }

    /// The fault that is particular to this deployment.
    async fn upheaval(&mut self, next_key: u64) -> &'static str {
        match self {
            Self::Single(server, _) => server.restart().await,
            Self::Postgres(server, _) => server.restart().await,
            Self::MySql(server, _) => server.restart().await,
            Self::Sentinel(sentinel) => {
                sentinel.fail_over().await;
                return "failovers";
            }
            Self::Cluster(cluster) => {
                // The slots of keys that are in use now, or about to be.
                for key in (next_key.saturating_sub(50)..).step_by(10).take(20) {
                    let slot = cluster.slot_of(&format!("staunch:idem:charge::{key}")).await;
                    cluster.move_slot(slot).await;
                }
                return "moves of 20 slots";
            }
        }
        "restarts"
    }
}

/// Far more callers than can be served in time, who leave at any point of their calls.
async fn overload(calls: &Idempotency, ledger: &Ledger, mode: Mode, seed: u64) {
    let caller = async |number| {
        let (mut rng, key) = (StdRng::seed_from_u64(seed ^ number), ledger.next_key(mode).await);
        let patience = ms(rng.random_range(0..500));
        let _ = tokio::time::timeout(patience, request(calls, ledger, key, &mut rng)).await;
    };
    join_all((0..3000).map(caller)).await;
}

/// Returns how many keys had their effect more than once, having checked all else if none did.
async fn run(mut deployment: Deployment, mode: Mode) -> usize {
    let (ledger_server, url) = (RedisServer::start().await, deployment.url());
    let ledger = Ledger::connect(&ledger_server.url()).await;
    let effects = || ledger_server.query::<HashMap<u64, u64>>(&["HGETALL", "effects"]);
    let doubled = || async { effects().await.values().filter(|count| **count > 1).count() };
    let keys = || ledger_server.query::<u64>(&["HLEN", "effects"]);

    let mut rng = StdRng::seed_from_u64(setting("CHAOS_SEED", 1));
    let spawn =
        |seed: u64| Worker::spawn(WORKER, format!("{url} {} {seed} {mode:?}", ledger_server.url()));
    let mut workers: Vec<_> = (0..PROCESSES).map(|_| spawn(rng.random())).collect();
    let (mut faults, mut lines) = (BTreeMap::<&str, u64>::new(), Vec::new());

    for round in 0.. {
        // Each fault meets work in progress.
        let before = keys().await;
        testkit::wait_until("progress", || async { keys().await > before + 20 }).await;
        let victim = &mut workers[rng.random_range(0..PROCESSES)];
        assert!(!victim.has_exited(), "a worker crashed");
        let fault = match round % 11 {
            1 => {
                victim.kill();
                while let Some(line) = victim.hear().await {
                    lines.push(line);
                }
                *victim = spawn(rng.random());
                "kills"
            }
            3 => {
                deployment.lose_replies().await;
                "spells of lost replies"
            }
            4 if !deployment.servers().is_empty() => {
                join_all(
                    deployment.servers().iter().map(|server| server.execute(&["SCRIPT", "FLUSH"])),
                )
                .await;
                "script flushes"
            }
            6 => deployment.upheaval(ledger.next_key(mode).await).await,
            7 => {
                deployment.stall().await;
                "stalls"
            }
            8 if let Some(proxy) = deployment.proxy() => {
                proxy.silence_open_connections();
                "silences"
            }
            10 => {
                overload(&connect(&url, mode).await, &ledger, mode, rng.random()).await;
                "overloads"
            }
            _ => {
                victim.pause();
                sleep(ms(rng.random_range(350..700))).await;
                victim.resume();
                "pauses"
            }
        };
        *faults.entry(fault).or_default() += 1;
        let enough = match mode {
            Mode::NoOwnerCheck => round >= 200 || doubled().await > 0,
            _ => round >= 11 && keys().await >= setting("CHAOS_OPERATIONS", 1000),
        };
        if enough {
            break;
        }
    }
    for mut worker in workers {
        worker.kill();
        while let Some(line) = worker.hear().await {
            lines.push(line);
        }
    }
    if mode == Mode::Reconcilers {
        let receipts = ledger_server.query(&["HGETALL", "receipt"]);
        let calls = connect(&url, mode).await;
        tokio::select! {
            () = reconcile(&calls, &ledger) => {}
            () = all_doubt_is_settled(&calls, receipts) => {}
        }
    }
    let (keys, twice) = (keys().await, doubled().await);
    let recoveries: u64 =
        ledger_server.query::<Vec<u64>>(&["HVALS", "generation"]).await.iter().sum();
    println!(
        "{url}: {keys} effects, {twice} doubled, {} successes, {recoveries} recoveries, {faults:?}",
        lines.len()
    );
    if twice == 0 {
        assert!(recoveries > 0);
        check_replays(
            &connect(&url, mode).await,
            &ledger,
            ledger_server.query(&["HGETALL", "receipt"]).await,
            &lines,
        )
        .await;
    }
    doubled().await
}

/// Fails unless within a minute no doubt is left, and each effect's record is done.
async fn all_doubt_is_settled(
    calls: &Idempotency,
    receipts: impl Future<Output = HashMap<u64, u64>>,
) {
    // By now the leases of the workers that were killed have ended.
    sleep(ms(1000)).await;
    let (began, keys) = (Instant::now(), Vec::from_iter(receipts.await.into_keys()));
    let is_done = async |key: &u64| {
        let found = calls.inspect(&key_of(key)).await;
        matches!(found, Ok(Some(found)) if matches!(found.status, Status::Done { .. }))
    };
    let is_settled = async || {
        let page = calls.in_doubt(None, 10_000).await;
        let mut is_settled = page.is_ok_and(|page| page.items.is_empty() && page.next.is_none());
        for batch in keys.chunks(100) {
            is_settled = is_settled && !join_all(batch.iter().map(is_done)).await.contains(&false);
        }
        is_settled
    };
    testkit::wait_until("all doubt to be settled", is_settled).await;
    println!("settled and checked {:.1?} after the last lease", began.elapsed());
}

async fn check_replays(
    calls: &Idempotency,
    ledger: &Ledger,
    receipts: HashMap<u64, u64>,
    successes: &[String],
) {
    let mut seen = BTreeMap::<u64, bool>::new();
    for line in successes {
        let [key, value, recorded] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let key = key.parse().unwrap();
        assert_eq!(receipts.get(&key), value.parse().ok().as_ref(), "a caller saw another receipt");
        *seen.entry(key).or_default() |= recorded == "true";
    }
    let receipts = &receipts;
    let replay = |&(key, recorded): &(u64, bool)| async move {
        // A result whose owner died before the store came back is known only to the ledger.
        let hook = |_| async move {
            assert!(!recorded, "the store lost the result of key {key}");
            ledger.void(key).await.1.map_or(Recovery::Unknown, Recovery::Found)
        };
        let work = || async { panic!("key {key} ran again") };
        let outcome = wait_for("a replay", || async {
            let outcome: Result<Outcome<u64>, Error<()>> =
                calls.recover(hook).run(&key_of(key), work).await;
            outcome.ok()
        });
        assert_eq!(outcome.await.value, receipts[&key]);
    };
    for batch in Vec::from_iter(seen).chunks(100) {
        join_all(batch.iter().map(replay)).await;
    }
}

#[tokio::test]
async fn no_effect_doubles_on_one_redis() {
    if let Some(orders) = worker::orders() {
        return work_until_killed(&orders).await;
    }
    assert_eq!(run(Deployment::single().await, Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn no_effect_doubles_behind_sentinel() {
    let sentinel = Sentinel::start(RedisConfig::new()).await;
    assert_eq!(run(Deployment::Sentinel(Box::new(sentinel)), Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn no_effect_doubles_on_a_cluster() {
    let cluster = Cluster::start(RedisConfig::new().set("appendonly", "yes")).await;
    assert_eq!(run(Deployment::Cluster(cluster), Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn no_effect_doubles_on_postgres() {
    assert_eq!(run(Deployment::postgres().await, Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn no_effect_doubles_on_mariadb() {
    assert_eq!(run(Deployment::mysql(Flavor::MariaDb).await, Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn no_effect_doubles_on_mysql() {
    assert_eq!(run(Deployment::mysql(Flavor::MySql).await, Mode::Duplicates).await, 0);
}

#[tokio::test]
async fn reconcilers_settle_all_doubt_with_no_duplicates() {
    assert_eq!(run(Deployment::single().await, Mode::Reconcilers).await, 0);
    assert_eq!(run(Deployment::postgres().await, Mode::Reconcilers).await, 0);
}

#[tokio::test]
async fn effects_double_without_the_owner_check() {
    assert!(run(Deployment::single().await, Mode::NoOwnerCheck).await > 0);
}
