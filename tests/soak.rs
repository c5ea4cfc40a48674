//! Soaks the example `orders` for `SOAK_SECONDS` (10 by default), on real Redis and Postgres behind
//! faulty proxies, and then crashes it. docs/benchmarks/soak.md has the method and the figures.

#[path = "../examples/orders/pretend_gateway.rs"]
mod pretend_gateway;

use std::{
    collections::HashMap,
    fs,
    path::Path,
    process::Stdio,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use pretend_gateway::{Mood, PretendGateway};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use sqlx::PgPool;
use testkit::{Postgres, Proxy, RedisConfig, RedisServer, wait_for, wait_until};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
    time::{Instant, interval, sleep, timeout},
};

const WINDOW: Duration = Duration::from_secs(20);
const BETWEEN_CUSTOMERS: Duration = Duration::from_millis(30);
/// From here on, each quarter of the run holds a whole round of faults.
const LONG_RUN: Duration = Duration::from_secs(240);
const CENTS: i64 = 2499;

/// What is sampled, and the factor and margin by which its median may grow.
const GAUGES: [(&str, f64, f64); 4] = [
    // Without the program's own pages, which the kernel may evict and so hide a leak.
    ("resident data, KiB", 1.05, 1024.0),
    ("tokio tasks", 1.25, 10.0),
    ("open sockets", 1.25, 10.0),
    ("Redis keys", 1.25, 10.0),
];

/// The example's own settings, with times short enough for records to expire during the run.
fn settings() -> String {
    let mut settings: toml::Table =
        include_str!("../examples/orders/settings.toml").parse().unwrap();
    let window = WINDOW.as_secs() as i64;
    let times = [("window", window), ("keep_doubt", 3 * window), ("lease", 2), ("price_ttl", 5)];
    for (name, seconds) in times {
        settings[&format!("{name}_secs")] = seconds.into();
    }
    settings.to_string()
}

/// Starts the service and gives its URL. `cargo test` builds the examples next to this test.
async fn start_service(variables: &[(&str, String)], log: &Path) -> (Child, String) {
    let examples = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    let mut command = Command::new(examples.join("orders"));
    command.arg("serve").envs(variables.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
    command.stdout(fs::File::create(log).unwrap());
    let mut service =
        command.spawn().expect("run `cargo build --example orders --features full` first");
    let url = wait_for("the service to listen", || {
        assert!(service.try_wait().unwrap().is_none(), "the service did not start");
        let printed = fs::read_to_string(log).unwrap();
        let line = printed.split_once("Listening on ").and_then(|(_, rest)| rest.split_once('\n'));
        std::future::ready(line.map(|(url, _)| url.to_owned()))
    });
    let url = url.await;
    (service, url)
}

fn moods() -> impl Iterator<Item = Mood> + Send {
    let mut dice = StdRng::seed_from_u64(1);
    std::iter::repeat_with(move || match dice.random_range(0..100) {
        0..5 => Mood::Busy,
        5..10 => Mood::LosesReply,
        10..13 => Mood::Declines,
        // Before the timeout, after it, or after the order has been settled.
        13..18 => Mood::Late(Duration::from_millis(dice.random_range(500..6000))),
        _ => Mood::Works,
    })
}

/// Loses replies throughout, and gives each proxy each kind of outage in turn.
async fn break_things(proxies: &[Proxy; 3], length: Duration) {
    let turn = (length / 9).min(Duration::from_secs(6));
    loop {
        for outage in [Proxy::cut, Proxy::stall, Proxy::stall_replies] {
            for proxy in proxies {
                proxies.iter().for_each(|proxy| proxy.drop_replies(0.005));
                sleep(turn * 7 / 12).await;
                outage(proxy);
                sleep(turn * 5 / 12).await;
                proxy.restore();
            }
        }
    }
}

/// Each customer has an account of its own and wants one order, so a second charge to an account
/// is a doubled effect whatever ID the service gave it.
struct Customers {
    http: reqwest::Client,
    url: Mutex<String>,
    requests: AtomicU64,
    hang_ups: AtomicU64,
    replays: AtomicU64,
}

impl Customers {
    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.url.lock().unwrap())
    }

    /// One request. `None` means "try again".
    async fn click(&self, account: &str) -> Option<Value> {
        self.requests.fetch_add(1, Relaxed);
        let request = self.http.post(self.url("/orders")).header("account", account);
        let request = request.header("idempotency-key", "basket-1");
        let response = request.json(&json!({ "product": 1, "cents": CENTS })).send().await.ok()?;
        let (status, headers) = (response.status(), response.headers());
        let replayed = headers.contains_key("idempotent-replayed");
        self.replays.fetch_add(replayed.into(), Relaxed);
        if status.is_success() {
            return response.json().await.ok();
        }
        assert!(status == 409 || status.is_server_error(), "{account} got {status}");
        assert!(!replayed, "{account} is stuck with a stored {status}");
        None
    }

    async fn insist(&self, account: &str) -> Value {
        let started = Instant::now();
        loop {
            if let Some(order) = self.click(account).await {
                return order;
            }
            assert!(started.elapsed() < Duration::from_secs(120), "{account} got no answer");
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Gives every answer that the customer got.
    async fn visit(self: Arc<Self>, number: u64, time_left: Duration) -> Vec<Value> {
        let (account, mut dice) = (format!("customer-{number}"), StdRng::seed_from_u64(number));
        self.requests.fetch_add(1, Relaxed);
        _ = self.http.get(self.url("/prices/1")).send().await;

        let mut answers = Vec::new();
        if dice.random_bool(0.2) {
            let patience = Duration::from_millis(dice.random_range(1..30));
            match timeout(patience, self.click(&account)).await {
                Ok(answer) => answers.extend(answer),
                Err(_) => _ = self.hang_ups.fetch_add(1, Relaxed),
            }
            // These never come back, so it is up to the service to finish what they began.
            if dice.random_bool(0.5) {
                return answers;
            }
        }
        if dice.random_bool(0.25) {
            answers
                .extend(<[_; 2]>::from(tokio::join!(self.insist(&account), self.insist(&account))));
        } else {
            answers.push(self.insist(&account).await);
        }
        // Some come back when their idempotency record has expired.
        let pause = if dice.random_bool(0.5) { WINDOW * 5 / 4 } else { WINDOW / 20 };
        if dice.random_bool(0.2) && pause < time_left {
            sleep(pause).await;
            answers.push(self.insist(&account).await);
        }
        answers
    }

    async fn scrape(&self) -> String {
        self.http.get(self.url("/metrics")).send().await.unwrap().text().await.unwrap()
    }
}

/// One value for each of `GAUGES`.
async fn sample(pid: u32, customers: &Customers, redis: &RedisServer) -> [u64; 4] {
    let number_after = |text: String, label: &str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(label)).expect(label);
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let (kib, sockets) = if cfg!(target_os = "linux") {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:"));
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        (number_after(status, "RssAnon:"), sockets.count())
    } else {
        eprintln!("memory and sockets are sampled only on Linux");
        (0, 0)
    };
    [
        kib,
        number_after(customers.scrape().await, "tokio_tasks "),
        sockets as u64,
        redis.query(&["DBSIZE"]).await,
    ]
}

/// The index also holds steps and reconcilers' turns, which are left to expire.
async fn pending_requests(redis: &RedisServer) -> usize {
    let index: Vec<Vec<u8>> = redis.query(&["ZRANGE", "staunch:pending", "0", "-1"]).await;
    index.iter().filter(|entry| entry.starts_with(b"staunch:idem:shop-order:")).count()
}

/// Prints each gauge's median in each quarter, and names those that grew after the first.
fn growing(samples: &[[u64; 4]]) -> Vec<&'static str> {
    let mut growing = Vec::new();
    for (index, (name, factor, margin)) in GAUGES.into_iter().enumerate() {
        let values: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
        let medians = [0, 1, 2, 3].map(|quarter| {
            let start = values.len() * quarter / 4;
            let mut part = values[start..][..values.len().div_ceil(4)].to_vec();
            part.sort_unstable();
            part[part.len() / 2]
        });
        println!("{name}: medians {medians:?}, peak {}", values.iter().max().unwrap());
        if medians[3] as f64 > medians[1] as f64 * factor + margin {
            growing.push(name);
        }
    }
    growing
}

/// Checks the gateway's ledger against the database, and the database against what was answered.
async fn audit(gateway: &PretendGateway, database: &PgPool, answers: &[(u64, Vec<Value>)]) {
    let rows: Vec<(String, String, String)> =
        sqlx::query_as("SELECT account, id, status FROM shop_orders")
            .fetch_all(database)
            .await
            .unwrap();
    let mut charges = HashMap::<_, Vec<_>>::new();
    for charge in gateway.charges() {
        charges.entry(charge.account).or_default().push(charge.cents);
    }
    assert!(!charges.is_empty(), "no one was charged");
    let (mut orders, mut totals) = (HashMap::new(), HashMap::<_, u64>::new());
    for (account, id, status) in &rows {
        let owed = Vec::from_iter((status == "paid").then_some(CENTS));
        assert_eq!(charges.remove(account).unwrap_or_default(), owed, "{account} is {status}");
        assert!(orders.insert(&**account, (id, status)).is_none(), "{account} has two orders");
        *totals.entry(status).or_default() += 1;
    }
    assert!(charges.is_empty(), "charged with no order: {charges:?}");
    for (number, answers) in answers {
        for answer in answers {
            let (id, status) = orders[&*format!("customer-{number}")];
            assert_eq!(*answer, json!({ "id": id, "status": status }));
        }
    }
    let unattended = rows.len() - answers.iter().filter(|(_, answers)| !answers.is_empty()).count();
    println!("{} orders: {totals:?}; {unattended} had customers who left for good", rows.len());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_order_service_charges_once_and_levels_off() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(10, |text| text.parse().expect("seconds"));
    let length = Duration::from_secs(u64::max(seconds, 1));
    let redis = RedisConfig::new().set("appendonly", "yes").start();
    let (redis, postgres) = tokio::join!(redis, Postgres::start());
    let gateway = PretendGateway::start(moods()).await.unwrap();
    let proxies = [
        Proxy::start(redis.port(), 1).await,
        Proxy::start(postgres.port(), 2).await,
        Proxy::start(gateway.port, 3).await,
    ];

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("soak-{}", redis.port()));
    fs::create_dir_all(&folder).unwrap();
    let (file, log) = (folder.join("settings.toml"), folder.join("log"));
    fs::write(&file, settings()).unwrap();
    let variables = [
        ("REDIS_URL", redis.url_via(proxies[0].port())),
        ("DATABASE_URL", postgres.url_via(proxies[1].port())),
        ("GATEWAY_URL", format!("http://127.0.0.1:{}", proxies[2].port())),
        ("ORDERS_SETTINGS", file.display().to_string()),
    ];
    let (mut service, url) = start_service(&variables, &log).await;
    // A few idle connections at most, so that the sockets counted are the service's doing.
    let http = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(4);
    let customers = Arc::new(Customers {
        http: http.timeout(Duration::from_secs(60)).build().unwrap(),
        url: Mutex::new(url),
        requests: 0.into(),
        hang_ups: 0.into(),
        replays: 0.into(),
    });

    let (mut visits, mut samples, end) = (JoinSet::new(), Vec::new(), Instant::now() + length);
    let arrive = async {
        let mut ticks = interval(BETWEEN_CUSTOMERS);
        loop {
            let time_left = end.saturating_duration_since(ticks.tick().await);
            let number = visits.len() as u64;
            let visit = customers.clone().visit(number, time_left);
            visits.spawn(async move { (number, visit.await) });
        }
    };
    let watch_and_crash = async {
        loop {
            samples.push(sample(service.id().unwrap(), &customers, &redis).await);
            sleep(Duration::from_secs(1)).await;
            if Instant::now() >= end {
                break;
            }
        }
        let scrape = customers.scrape().await;
        wait_until("a request to crash in", || async { pending_requests(&redis).await > 0 }).await;
        service.kill().await.unwrap();
        scrape
    };
    let scrape = tokio::select! {
        scrape = watch_and_crash => scrape,
        () = arrive => unreachable!(),
        () = break_things(&proxies, length) => unreachable!(),
    };
    let rate = customers.requests.load(Relaxed) / length.as_secs();

    // A new process must finish what the old one left.
    proxies.iter().for_each(Proxy::restore);
    let (_service, url) = start_service(&variables, &log).await;
    *customers.url.lock().unwrap() = url;
    let answers = visits.join_all().await;
    let database = PgPool::connect(&postgres.url()).await.unwrap();
    // The leases of the old process must have ended, and the latest charges had time to land.
    sleep(Duration::from_secs(3)).await;
    wait_until("every request to be settled", || async { pending_requests(&redis).await == 0 })
        .await;

    let mut counters: Vec<_> = scrape.lines().filter(|line| line.starts_with("staunch_")).collect();
    counters.sort_unstable();
    println!("{}", counters.join("\n"));
    let Customers { requests, hang_ups, replays, .. } = &*customers;
    println!("{requests:?} requests, {rate} a second: {hang_ups:?} hang-ups, {replays:?} replays");
    let lost = proxies.each_ref().map(Proxy::dropped_replies);
    println!("replies lost from Redis, Postgres and the gateway: {lost:?}");
    let growing = growing(&samples);
    audit(&gateway, &database, &answers).await;
    assert!(length < LONG_RUN || growing.is_empty(), "still growing: {growing:?}");
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn a_steady_leak_counts_as_growth() {
    let samples: Vec<_> = (0..600).map(|second| [30_000 + 10 * second, 40, second, 700]).collect();
    assert_eq!(growing(&samples), ["resident data, KiB", "open sockets"]);
}
