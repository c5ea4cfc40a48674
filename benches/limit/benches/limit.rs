//! Decisions of the shared limits, beside one script call for each on the same Redis.

use std::time::{Duration, Instant};

use benchkit::{Contender, Table};
use redis::{Script, aio::MultiplexedConnection};
use staunch::{Bulkhead, Limiter, RateLimit, redis::Redis};
use testkit::RedisServer;
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
};

/// High enough that nothing is refused, which would cost staunch no trip to Redis.
const LIMIT: u32 = 100_000_000;

/// The generic cell rate algorithm. ARGV: the period and the burst's length, in microseconds.
const GCRA: &str = "
    local time = redis.call('TIME')
    local now = time[1] * 1000000 + time[2]
    local next = math.max(tonumber(redis.call('GET', KEYS[1])) or 0, now) + ARGV[1]
    if next - now > tonumber(ARGV[2]) then return 0 end
    redis.call('SET', KEYS[1], next, 'PX', math.ceil((next - now) / 1000))
    return 1";

/// A sorted set of the holders, by the end of their leases. ARGV: the holder and the limit.
const SEMAPHORE: &str = "
    local now = tonumber(redis.call('TIME')[1])
    redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
    if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
    return redis.call('ZADD', KEYS[1], now + 10, ARGV[1])";

#[derive(Clone, Copy)]
struct Load<'a> {
    runtime: &'a Runtime,
    callers: u64,
    keys: u64,
}

impl<'a> Load<'a> {
    /// `once` is given a key, and the number of its caller.
    fn contender<F: Future<Output = ()> + Send>(
        self,
        name: &str,
        once: impl Fn(String, u64) -> F + Copy + Send + 'static,
    ) -> Contender<'a> {
        let Self { runtime, callers, keys } = self;
        Contender::new(name, move |operations| {
            runtime.block_on(async {
                let (started, mut tasks) = (Instant::now(), JoinSet::new());
                for caller in 0..callers {
                    tasks.spawn(async move {
                        for n in (caller..operations).step_by(callers as usize) {
                            once(format!("tenant-{}", n % keys), caller).await;
                        }
                    });
                }
                tasks.join_all().await;
                started.elapsed()
            })
        })
    }

    fn ours(self, limiter: Limiter) -> Contender<'a> {
        let limiter = leak(limiter);
        self.contender("staunch", move |key, _| async move {
            limiter.for_key(&key).acquire().await.unwrap().success();
        })
    }
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

async fn run(script: &Script, mut redis: MultiplexedConnection, key: &str, arguments: [u64; 2]) {
    assert!(script.key(key).arg(&arguments).invoke_async::<bool>(&mut redis).await.unwrap());
}

fn main() {
    let mut table = Table::new("Shared limits");
    let one_thread = Builder::new_current_thread().enable_all().build().unwrap();
    let two_threads = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let server = one_thread.block_on(RedisServer::start());
    let (gcra, semaphore) = (leak(Script::new(GCRA)), leak(Script::new(SEMAPHORE)));

    for (row, runtime, callers, keys, operations, target) in [
        ("256 callers, 1 key", &one_thread, 256, 1, 51_200, Some(5.0)),
        ("256 callers, 1 key, two threads", &two_threads, 256, 1, 51_200, Some(5.0)),
        ("256 callers, 16 keys", &one_thread, 256, 16, 51_200, None),
        ("256 callers, 10,000 keys", &one_thread, 256, 10_000, 30_000, Some(0.95)),
        ("256 callers, 10,000 keys, two threads", &two_threads, 256, 10_000, 30_000, Some(0.95)),
        ("1 caller", &one_thread, 1, 1, 2_000, None),
    ] {
        let load = Load { runtime, callers, keys };
        let redis = runtime.block_on(Redis::connect(server.url())).unwrap();
        let client = redis::Client::open(server.url()).unwrap();
        let plain = leak(runtime.block_on(client.get_multiplexed_async_connection()).unwrap());

        let limit = RateLimit::new(LIMIT, Duration::from_secs(60)).strict().shared(&redis);
        let theirs = load.contender("GCRA script", move |key, _| async move {
            run(gcra, plain.clone(), &key, [1_000_000, u64::from(LIMIT) * 1_000_000]).await;
        });
        let contenders = vec![load.ours(limit.build(row).unwrap()), theirs];
        table.row(&format!("Rate, {row}"), operations, target, contenders);

        let theirs = load.contender("semaphore script", move |key, caller| async move {
            let (key, mut plain) = (key + ":slots", plain.clone());
            run(semaphore, plain.clone(), &key, [caller, LIMIT.into()]).await;
            redis::cmd("ZREM").arg(key).arg(caller).exec_async(&mut plain).await.unwrap();
        });
        let contenders =
            vec![load.ours(Bulkhead::new(LIMIT).shared(&redis).build(row).unwrap()), theirs];
        table.row(&format!("Bulkhead, {row}"), operations, None, contenders);
    }
}
