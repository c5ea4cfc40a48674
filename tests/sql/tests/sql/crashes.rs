//! A process is killed with one saga at each boundary, and two workers race to finish them all.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgPool, query, query_as, raw_sql};
use staunch_core::Class;
use staunch_policy::Policy;
use staunch_retry::Retry;
use staunch_saga::{
    Context, MySqlStore, Outputs, PostgresStore, Saga, Status, StepError,
    barrier::{self, Passage},
};
use testkit::{Worker, wait_for, worker};

use crate::support::*;

const TEST: &str = "crashes::killed_at_every_boundary_each_saga_ends_wholly_done_or_wholly_undone";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum LastStep {
    Succeeds,
    Refuses,
    TakesEffectAndTimesOut,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Case {
    idempotent: bool,
    last: LastStep,
    /// The step, whether it is its undo, and whether it is after its effect. Before the effect is
    /// just after one log entry, and after it is just before the next.
    boundary: (i32, bool, bool),
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let endings =
        [(LastStep::Succeeds, 0), (LastStep::Refuses, 2), (LastStep::TakesEffectAndTimesOut, 3)];
    for (last, undos) in endings {
        let calls = (0..3).map(|step| (step, false)).chain((0..undos).map(|step| (step, true)));
        for (step, undo) in calls {
            for (idempotent, after) in [(false, false), (false, true), (true, false), (true, true)]
            {
                cases.push(Case { idempotent, last, boundary: (step, undo, after) });
            }
        }
    }
    cases
}

/// A service that records every call, and has an effect on those that pass its barrier.
async fn service<O>(
    pool: PgPool,
    doomed: bool,
    step: i32,
    call: Context<Case, O>,
) -> Result<(), StepError> {
    let (case, undo) = (*call.input(), call.key().is_undo());
    let reach = |after: bool| async move {
        if doomed && case.boundary == (step, undo, after) {
            worker::say("at a boundary");
            std::future::pending::<()>().await;
        }
    };
    let ending = if step == 2 && !undo { case.last } else { LastStep::Succeeds };
    reach(false).await;
    let mut tx = pool.begin().await.unwrap();
    let works = ending != LastStep::Refuses
        && barrier::enter(&mut *tx, call.key()).await.unwrap() == Passage::Proceed;
    let record = query("INSERT INTO calls (saga, step, undo, effect) VALUES ($1, $2, $3, $4)");
    record.bind(call.id()).bind(step).bind(undo).bind(works).execute(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();
    reach(true).await;
    match ending {
        LastStep::Succeeds => Ok(()),
        LastStep::Refuses => Err(StepError::new(Class::Permanent, "refused")),
        LastStep::TakesEffectAndTimesOut => Err(StepError::new(Class::Uncertain, "timed out")),
    }
}

/// `urls` has the services' Postgres, and then the log's server.
async fn define(urls: &str, idempotent: bool, doomed: bool) -> Saga<Case, impl Outputs + use<>> {
    let (url, log) = urls.split_once(' ').unwrap();
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(4).connect(url).await.unwrap();
    let policy = Policy::builder("test").retry(Retry::new()).build().unwrap();
    macro_rules! steps {
        ($method:ident, $name:literal) => {
            steps!($method, Saga::builder($name, 1), 0 1 2)
        };
        ($method:ident, $builder:expr, $($step:literal)*) => {
            $builder$(.$method(
                stringify!($step),
                &policy,
                { let pool = pool.clone(); move |call| service(pool.clone(), doomed, $step, call) },
                { let pool = pool.clone(); move |call, _| service(pool.clone(), doomed, $step, call) },
            ))*
        };
    }
    let saga = if idempotent { steps!(idempotent_step, "again") } else { steps!(step, "once") };
    // However busy the machine, the doomed process keeps its leases until it is killed.
    let saga = saga.lease(ms(if doomed { 600_000 } else { 6000 }));
    let saga = saga.retry_for(Duration::ZERO).settle_for(ms(10));
    match log.starts_with("mysql") {
        true => saga.build(MySqlStore::connect(log).await.unwrap()).unwrap(),
        false => saga.build(PostgresStore::new(pool).await.unwrap()).unwrap(),
    }
}

async fn be_a_worker(role: &str, url: &str) {
    let doomed = role == "doomed";
    for idempotent in [false, true] {
        let saga = define(url, idempotent, doomed).await;
        tokio::spawn(saga.work());
        for (id, case) in cases().into_iter().enumerate() {
            if doomed && case.idempotent == idempotent {
                let saga = saga.clone();
                tokio::spawn(async move { saga.run(&id.to_string(), &case).await.map(drop) });
            }
        }
    }
    if !doomed {
        worker::say("working");
    }
    worker::listen().await;
}

#[tokio::test]
async fn killed_at_every_boundary_each_saga_ends_wholly_done_or_wholly_undone() {
    if let Some(orders) = worker::orders() {
        let (role, url) = orders.split_once(' ').unwrap();
        return be_a_worker(role, url).await;
    }
    kill_at_every_boundary(None).await;
}

#[tokio::test]
async fn the_same_holds_with_the_log_on_mysql_and_mariadb() {
    for flavor in testkit::Flavor::ALL {
        kill_at_every_boundary(Some(MySqlRig::start(flavor, 1).await)).await;
    }
}

async fn kill_at_every_boundary(mysql: Option<MySqlRig>) {
    let (rig, cases) = (Rig::start(1).await, cases());
    let log = mysql.as_ref().map_or_else(|| rig.server.url(), |it| it.database.url());
    let urls = format!("{} {log}", rig.server.url());
    let calls = "CREATE TABLE calls (number serial, saga text, step int, undo bool, effect bool)";
    for sql in [calls, barrier::MIGRATION] {
        raw_sql(sql).execute(&rig.direct).await.unwrap();
    }
    let spawn = |role| Worker::spawn(TEST, format!("{role} {urls}"));
    let (mut doomed, mut workers) = (spawn("doomed"), [spawn("worker"), spawn("worker")]);
    for _ in &cases {
        assert_eq!(doomed.hear().await.unwrap(), "at a boundary");
    }
    for worker in &mut workers {
        assert_eq!(worker.hear().await.unwrap(), "working");
    }
    doomed.kill();
    let expire = |time| {
        AssertSqlSafe(format!("UPDATE staunch_sagas SET due = {time} WHERE status = 'active'"))
    };
    let expired = match &mysql {
        Some(mysql) => query(expire("unix_timestamp() * 1000000"))
            .execute(&mysql.direct)
            .await
            .unwrap()
            .rows_affected(),
        None => query(expire("now()")).execute(&rig.direct).await.unwrap().rows_affected(),
    };
    assert_eq!(expired, 56);

    let sagas = [define(&urls, false, false).await, define(&urls, true, false).await];
    for (id, case) in cases.iter().enumerate() {
        let status = wait_for("the saga to end", || async {
            let status = sagas[usize::from(case.idempotent)].status(&id.to_string()).await;
            status.unwrap().filter(|status| *status != Status::Active)
        });
        let status = status.await.name();
        let calls =
            query_as("SELECT step, undo, effect FROM calls WHERE saga = $1 ORDER BY number");
        let calls: Vec<(i32, bool, bool)> =
            calls.bind(id.to_string()).fetch_all(&rig.direct).await.unwrap();
        let effects: Vec<_> = calls.iter().filter(|call| call.2).map(|c| (c.0, c.1)).collect();

        let finishes = case.idempotent && case.last == LastStep::Succeeds;
        assert_eq!(status, if finishes { "done" } else { "undone" }, "{case:?}");
        let steps = if finishes { 3 } else { effects.len() as i32 / 2 };
        let back = (0..steps).rev().filter(|_| !finishes).map(|step| (step, true));
        let expected: Vec<_> = (0..steps).map(|step| (step, false)).chain(back).collect();
        assert_eq!(effects, expected, "{case:?}");
        for step in (0..3).filter(|_| !case.idempotent) {
            let actions = calls.iter().filter(|call| (call.0, call.1) == (step, false));
            assert!(actions.count() <= 1, "{case:?}: {calls:?}");
        }
    }
}
