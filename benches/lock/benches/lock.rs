//! An uncontended lock and release, beside rslock on the same Redis.

use std::time::{Duration, Instant};

use benchkit::{Contender, Table};
use staunch_lock::Locks;
use staunch_redis::Redis;
use testkit::RedisServer;
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
};

const LEASE: Duration = Duration::from_secs(30);
/// rslock's default. It waits a random part of this between tries.
const RIVALS_PAUSE: Duration = Duration::from_millis(200);

/// Shares the operations among `callers` tasks. Each operation has a name of its own.
fn time<F>(
    runtime: &Runtime,
    callers: u64,
    operations: u64,
    once: impl Fn(String) -> F + Clone + Send + 'static,
) -> Duration
where
    F: Future<Output = ()> + Send,
{
    runtime.block_on(async {
        let (started, mut tasks) = (Instant::now(), JoinSet::new());
        for caller in 0..callers {
            let once = once.clone();
            tasks.spawn(async move {
                for n in (caller..operations).step_by(callers as usize) {
                    once(format!("order-{n}")).await;
                }
            });
        }
        tasks.join_all().await;
        started.elapsed()
    })
}

fn ours<'a>(
    runtime: &'a Runtime,
    locks: &Locks,
    callers: u64,
) -> impl Fn(u64) -> Duration + use<'a> {
    let locks: &'static _ = Box::leak(Box::new(locks.clone()));
    move |operations| {
        time(runtime, callers, operations, move |name| async move {
            locks.try_acquire(&name).await.unwrap().release().await.unwrap();
        })
    }
}

fn main() {
    let mut table = Table::new("Lock and release");
    let one_thread = Builder::new_current_thread().enable_all().build().unwrap();
    let two_threads = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let server = one_thread.block_on(RedisServer::start());

    for (row, runtime, callers, operations, target) in [
        ("256 callers, one thread", &one_thread, 256, 25_600, Some(2.0)),
        ("256 callers, two threads", &two_threads, 256, 25_600, Some(2.0)),
        ("16 callers, one thread", &one_thread, 16, 12_800, None),
        ("1 caller", &one_thread, 1, 2_000, Some(0.9)),
    ] {
        let locks = Locks::new(runtime.block_on(Redis::connect(server.url())).unwrap());
        let rival: &'static _ = Box::leak(Box::new(rslock::LockManager::new(vec![server.url()])));
        let theirs = move |operations| {
            time(runtime, callers, operations, move |name| async move {
                rival.unlock(&rival.lock(name.as_bytes(), LEASE).await.unwrap()).await;
            })
        };
        let contenders = vec![
            Contender::new("staunch", ours(runtime, &locks, callers)),
            Contender::new("rslock", theirs),
        ];
        table.row(row, operations, target, contenders);
    }

    // Each holder yields once, so that the others do come to wait.
    let locks: &'static _ =
        Box::leak(Box::new(Locks::new(one_thread.block_on(Redis::connect(server.url())).unwrap())));
    let mut rival = rslock::LockManager::new(vec![server.url()]);
    rival.set_retry(u32::MAX, RIVALS_PAUSE);
    let (rival, runtime): (&'static _, _) = (Box::leak(Box::new(rival)), &one_thread);
    let contenders = vec![
        Contender::new("staunch", move |operations| {
            time(runtime, 100, operations, move |_| async move {
                locks.run("store", LEASE, |_| tokio::task::yield_now()).await.unwrap();
            })
        }),
        Contender::new("rslock", move |operations| {
            time(runtime, 100, operations, move |_| async move {
                let held = rival.lock(b"store", LEASE).await.unwrap();
                tokio::task::yield_now().await;
                rival.unlock(&held).await;
            })
        }),
    ];
    table.row("100 waiters for one name", 2_000, Some(2.0), contenders);

    let in_process = Contender::new("staunch", ours(&one_thread, &Locks::in_process(), 1));
    table.row("In process, 1 caller", 200_000, None, vec![in_process]);

    let row = "A million names, each locked once";
    if table.wants(row) {
        let locks = Locks::new(one_thread.block_on(Redis::connect(server.url())).unwrap());
        let took = ours(&one_thread, &locks, 256)(1_000_000);
        let left: u64 = one_thread.block_on(server.query(&["DBSIZE"]));
        table.figure(row, &format!("{took:.1?}; keys left in Redis: {left}"), "");
    }
}
