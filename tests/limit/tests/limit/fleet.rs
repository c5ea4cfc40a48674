//! Eight processes press on one limit. One is killed, and Redis is restarted with nothing in it.

use std::{
    ops::Range,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::join_all;
use staunch::{Bulkhead, Limiter, RateLimit};
use testkit::{RedisServer, Worker, worker};
use tokio::time::sleep;

use crate::{SECOND, busiest, connect};

const QUOTA: u32 = 200;
const WINDOW: Duration = Duration::from_secs(2);
const SLOTS: u32 = 24;
const CALL: Duration = Duration::from_millis(200);

/// The clock that all the processes share.
fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

/// Says when each call started and ended.
async fn press(limiter: Limiter, call: Duration) {
    worker::say("ready");
    worker::listen().await;
    let caller = async |_| loop {
        if let Ok(_permit) = limiter.acquire().await {
            let start = now();
            sleep(call).await;
            worker::say(format_args!("{} {}", start.as_micros(), now().as_micros()));
        } else {
            sleep(Duration::from_millis(10)).await;
        }
    };
    join_all((0..8).map(caller)).await;
}

struct Run {
    /// In order of their start.
    calls: Vec<Range<Duration>>,
    before: Range<Duration>,
    outage: Range<Duration>,
    after: Range<Duration>,
}

async fn run(test: &str, kills_after: Duration) -> Run {
    let mut server = RedisServer::start().await;
    let mut workers = [(); 8].map(|()| Worker::spawn(test, server.url()));
    for worker in &mut workers {
        assert_eq!(worker.hear().await.unwrap(), "ready");
    }
    workers.iter_mut().for_each(|worker| worker.tell("go"));
    // These sleeps are the lengths of the faults, and of the spans that are measured.
    let began = now();
    sleep(kills_after).await;
    workers[0].kill();
    sleep(SECOND * 9 - kills_after).await;
    let stopped = now();
    server.kill();
    sleep(SECOND * 6).await;
    let restarted = now();
    server.restart().await;
    sleep(SECOND * 7).await;
    let recovered = now();
    sleep(SECOND * 9).await;
    let ended = now();

    let mut calls = Vec::new();
    for worker in &mut workers {
        worker.kill();
        while let Some(line) = worker.hear().await {
            let time = |micros: &str| Duration::from_micros(micros.parse().unwrap());
            calls.extend(line.split_once(' ').map(|(start, end)| time(start)..time(end)));
        }
    }
    calls.sort_by_key(|call| call.start);
    Run { calls, before: began..stopped, outage: stopped..restarted, after: recovered..ended }
}

impl Run {
    fn starts_in(&self, span: &Range<Duration>) -> Vec<Duration> {
        self.calls.iter().map(|call| call.start).filter(|start| span.contains(start)).collect()
    }
}

#[tokio::test]
async fn eight_processes_never_exceed_a_quota_and_nearly_use_it_up() {
    if let Some(url) = worker::orders() {
        let limit = RateLimit::new(QUOTA, WINDOW).strict().max_wait(WINDOW * 2);
        return press(limit.shared(&connect(url).await).build("api").unwrap(), Duration::ZERO)
            .await;
    }
    let run =
        run("fleet::eight_processes_never_exceed_a_quota_and_nearly_use_it_up", SECOND * 3).await;
    let calls: Vec<_> = run.calls.iter().map(|call| (call.start, 1)).collect();
    assert_eq!(busiest(&calls, WINDOW), QUOTA);
    assert!(run.starts_in(&run.outage).len() >= QUOTA as usize * 7 / 8);
    for span in [&run.before, &run.after] {
        // Calls come in bursts, so this times three whole quotas, from each call in turn.
        let starts = run.starts_in(span);
        let mut times: Vec<_> =
            starts.windows(3 * QUOTA as usize + 1).map(|it| it[it.len() - 1] - it[0]).collect();
        times.sort();
        let used = (WINDOW * 3).div_duration_f64(times[times.len() / 2]);
        println!("{:.1}% of the quota was used", used * 100.0);
        assert!(used >= 0.95, "{used}");
    }
}

#[tokio::test]
async fn eight_processes_never_exceed_a_bulkhead_and_nearly_fill_it() {
    if let Some(url) = worker::orders() {
        return press(Bulkhead::new(SLOTS).shared(&connect(url).await).build("api").unwrap(), CALL)
            .await;
    }
    let run =
        run("fleet::eight_processes_never_exceed_a_bulkhead_and_nearly_fill_it", SECOND * 8).await;
    let in_flight = |at| run.calls.iter().filter(|call| call.contains(&at)).count() as u32;
    assert_eq!(run.calls.iter().map(|call| in_flight(call.start)).max(), Some(SLOTS));
    assert!(run.starts_in(&run.outage).len() >= 5 * SLOTS as usize);
    for span in [&run.before, &run.after] {
        let samples = (1..=100).map(|n| in_flight(span.start + Duration::from_millis(73) * n));
        let used = f64::from(samples.sum::<u32>()) / f64::from(100 * SLOTS);
        println!("{:.1}% of the slots were used", used * 100.0);
        assert!(used >= 0.9, "{used}");
    }
}
