//! Couriers in real processes are killed, paused and cut off while messages flow.

use std::collections::{HashMap, HashSet};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use sqlx::{AssertSqlSafe, Executor, FromRow, MySql, Pool, Postgres, pool::PoolOptions};
use staunch_core::Class;
use staunch_outbox::{Backend, DeliveryError, Outbox, Pile};
use staunch_policy::Policy;
use staunch_sql::Database;
use testkit::{Flavor, Proxy, Worker, worker};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::support::*;

const TEST: &str =
    "outbox_proof::through_kills_pauses_and_cuts_each_message_takes_effect_once_in_order";
const ORDER_KEYS: i32 = 2000;
const IN_TRANSACTION: u32 = 50;

/// Its number, and perhaps its order key and its place in that key's commits.
type Numbered = (u32, Option<(i32, i32)>);

/// Each line that it prints is an effect. A pipe keeps those that were written before a kill.
async fn be_a_courier<DB: Backend>(orders: &str) {
    let (repeats, url) = orders.split_once(' ').unwrap();
    let pool = PoolOptions::new().max_connections(4).connect_lazy(url).unwrap();
    let open = || async { Outbox::<Numbered, DB>::new("test", pool.clone()).await.ok() };
    let outbox = testkit::wait_for("the database", open).await;
    let courier = outbox.deliver(&Policy::builder("test").build().unwrap(), async |delivery| {
        let (number, is_first) = (delivery.message().0, delivery.attempts() == 0);
        if is_first && number % 997 == 0 {
            return Err(DeliveryError::new(Class::Transient, "refused"));
        }
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos();
        worker::say(format!("{now} {number}"));
        sleep(ms(2)).await;
        Ok(())
    });
    let courier = if repeats == "true" { courier.idempotent() } else { courier };
    tokio::spawn(courier.lease(ms(3000)).run().unwrap());
    worker::listen().await;
}

/// Gives what it committed. Transactions overlap, and one in ten rolls back.
async fn produce<DB>(pool: Pool<DB>, first: u32, count: u32) -> Vec<Numbered>
where
    DB: Backend + staunch_sql::Backend,
    (i32,): for<'r> FromRow<'r, DB::Row>,
{
    let db = Database::new(pool.clone());
    let outbox = Outbox::<Numbered, _>::new("test", pool.clone()).await.unwrap();
    let (mut random, mut committed, mut numbers) =
        (StdRng::seed_from_u64(first.into()), vec![], first..);
    while committed.len() < count as usize {
        let (mut tx, mut messages) = (db.begin(), vec![]);
        let key = random.random_range(0..ORDER_KEYS);
        let next = format!(
            "UPDATE places SET place = place + 10 WHERE id = {key}; SELECT place FROM places WHERE id = {key}"
        );
        let (place,) =
            <(i32,)>::from_row(&tx.fetch_one(AssertSqlSafe(next)).await.unwrap()).unwrap();
        for (index, number) in (0..IN_TRANSACTION as i32).zip(&mut numbers) {
            let message = (number, (index < 10).then_some((key, place + index)));
            let enqueue = outbox.enqueue(&mut tx, &message);
            if index < 10 { enqueue.order_key(key) } else { enqueue }.await.unwrap();
            messages.push(message);
        }
        sleep(ms(if random.random_ratio(1, 100) { 1000 } else { random.random_range(0..10) }))
            .await;
        if random.random_ratio(9, 10) {
            tx.commit().await.unwrap();
            committed.extend(messages);
        }
    }
    committed
}

#[derive(Debug, Default, PartialEq)]
struct Faults {
    lost: usize,
    rolled_back: usize,
    out_of_order: usize,
    repeated: usize,
}

struct Run {
    committed: HashMap<u32, Option<(i32, i32)>>,
    /// When each effect happened, and its message's number.
    effects: Vec<(u128, u32)>,
    doubts: usize,
}

impl Run {
    fn hear(&mut self, lines: Vec<String>) {
        let effect = |line: &String| {
            let (time, number) = line.split_once(' ').unwrap();
            (time.parse::<u128>().unwrap(), number.parse::<u32>().unwrap())
        };
        self.effects.extend(lines.iter().map(effect));
    }

    fn faults(&mut self) -> Faults {
        let (mut faults, mut seen, mut places) =
            (Faults::default(), HashSet::new(), HashMap::new());
        self.effects.sort_unstable();
        for (_, number) in &self.effects {
            match self.committed.get(number) {
                None => faults.rolled_back += 1,
                Some(_) if !seen.insert(number) => faults.repeated += 1,
                Some(None) => {}
                Some(Some((key, place))) => {
                    faults.out_of_order += usize::from(places.insert(key, place) > Some(place));
                }
            }
        }
        Faults { lost: self.committed.len() - seen.len(), ..faults }
    }
}

async fn run_on_postgres(messages: u32, claims_to_be_idempotent: bool) -> Run {
    let server = testkit::Postgres::start().await;
    run::<Postgres>(server.port(), |port| server.url_via(port), messages, claims_to_be_idempotent)
        .await
}

async fn run<DB>(
    port: u16,
    url_via: impl Fn(u16) -> String,
    messages: u32,
    claims_to_be_idempotent: bool,
) -> Run
where
    DB: Backend + staunch_sql::Backend,
    (i32,): for<'r> FromRow<'r, DB::Row>,
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
{
    let direct = Pool::<DB>::connect(&url_via(port)).await.unwrap();
    let rows = Vec::from_iter((0..ORDER_KEYS).map(|key| format!("({key}, 0)"))).join(",");
    let places = format!(
        "CREATE TABLE places (id int PRIMARY KEY, place int); INSERT INTO places VALUES {rows}"
    );
    direct.execute(AssertSqlSafe(places)).await.unwrap();
    let outbox = Outbox::<Numbered, _>::new("test", direct.clone()).await.unwrap();
    let proxies = [Proxy::start(port, 1).await, Proxy::start(port, 2).await];
    let spawn = |index: usize| {
        Worker::spawn(TEST, format!("{claims_to_be_idempotent} {}", url_via(proxies[index].port())))
    };
    let mut couriers = [spawn(0), spawn(1)];
    let mut producers =
        JoinSet::from_iter((0..4).map(|it| produce(direct.clone(), it << 24, messages / 4)));
    let mut run = Run { committed: HashMap::new(), effects: Vec::new(), doubts: 0 };

    let mut faults = 0;
    while !producers.is_empty() {
        // Each fault comes while its courier is at work.
        let (index, courier) = (faults % 2, &mut couriers[faults % 2]);
        run.hear(courier.heard());
        run.hear(
            tokio::time::timeout(ms(2000), courier.hear()).await.into_iter().flatten().collect(),
        );
        match faults % 3 {
            0 => {
                courier.kill();
                while let Some(line) = courier.hear().await {
                    run.hear(vec![line]);
                }
                *courier = spawn(index);
            }
            1 => {
                courier.pause();
                sleep(ms(3500)).await;
                courier.resume();
            }
            _ => {
                if faults % 4 < 2 {
                    proxies[index].cut()
                } else {
                    proxies[index].stall()
                }
                sleep(ms(3500)).await;
                proxies[index].restore();
            }
        }
        faults += 1;
        sleep(ms(300)).await;
        run.committed
            .extend(std::iter::from_fn(|| producers.try_join_next()).flat_map(Result::unwrap));
    }

    // An operator looks each doubt up among the effects, once no courier can be in the middle of it.
    let began = Instant::now();
    loop {
        let counts = outbox.count().await.unwrap();
        let doubts = outbox.parked(Pile::InDoubt, None, 1000).await.unwrap();
        sleep(ms(500)).await;
        couriers.iter_mut().for_each(|courier| run.hear(courier.heard()));
        let happened: HashSet<u32> = run.effects.iter().map(|it| it.1).collect();
        for doubt in &doubts {
            match happened.contains(&doubt.message.unwrap().0) {
                true => outbox.discard(doubt.id).await.unwrap(),
                false => outbox.replay(doubt.id).await.unwrap(),
            };
        }
        run.doubts += doubts.len();
        assert!(counts.no_effect == 0 && began.elapsed() < ms(180_000), "{counts:?}");
        if counts.waiting + counts.in_doubt == 0 {
            println!("{} messages, {faults} faults, {} doubts", run.committed.len(), run.doubts);
            return run;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn through_kills_pauses_and_cuts_each_message_takes_effect_once_in_order() {
    if let Some(orders) = worker::orders() {
        return match orders.contains("mysql:") {
            true => be_a_courier::<MySql>(&orders).await,
            false => be_a_courier::<Postgres>(&orders).await,
        };
    }
    let mut run = run_on_postgres(100_000, false).await;
    assert_eq!(run.faults(), Faults::default());
    assert!(run.committed.len() >= 100_000 && run.doubts > 0);

    // The check sees each of the other faults when it is there.
    let keyed = run.effects.iter().position(|it| run.committed[&it.1].is_some()).unwrap();
    run.effects[keyed].0 = u128::MAX;
    run.effects[keyed + 1].1 = u32::MAX;
    assert_eq!(run.faults(), Faults { lost: 1, rolled_back: 1, out_of_order: 1, repeated: 0 });
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_holds_on_mysql_and_mariadb() {
    for flavor in Flavor::ALL {
        let database = flavor.database().await;
        let mut run =
            run::<MySql>(database.port(), |port| database.url_via(port), 20_000, false).await;
        assert_eq!(run.faults(), Faults::default(), "{flavor:?}");
    }
}

/// The control: the same faults do repeat effects when the courier is told that they may.
#[tokio::test(flavor = "multi_thread")]
async fn a_courier_that_is_called_idempotent_repeats_effects_and_loses_none() {
    let faults = run_on_postgres(20_000, true).await.faults();
    assert!(faults.repeated > 0);
    assert_eq!(faults, Faults { repeated: faults.repeated, ..Faults::default() });
}
