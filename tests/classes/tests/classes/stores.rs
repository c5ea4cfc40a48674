//! sqlx and redis.

use anyhow::Context;
use redis::{RedisResult, cmd};
use sqlx::{Connection, Executor, PgConnection, PgPool, query, query_scalar};
use staunch::{
    Class, Classify, Policy,
    cache::Cache,
    redis::Redis,
    sql::{Database, Errors},
    testing::Trial,
};
use testkit::{Postgres, RedisServer};

use crate::{loopback, passed, quick_check};

const INSERT: &str = "INSERT INTO charges DEFAULT VALUES";

#[tokio::test]
async fn sqlxs_classes_are_true() {
    let server = Postgres::start().await;
    let direct = PgPool::connect(&server.url()).await.unwrap();
    direct.execute("CREATE TABLE charges ()").await.unwrap();
    let count = || async {
        query_scalar::<_, i64>("SELECT count(*) FROM charges").fetch_one(&direct).await.unwrap()
            as u64
    };
    let url = |trial: Trial| server.url_via(trial.address.port());
    let insert = |trial| async move {
        query(INSERT).execute(&mut PgConnection::connect(&url(trial)).await?).await
    };
    let check = || quick_check(loopback(server.port()));
    passed(check().run(insert, count).await);
    passed(check().classify(Errors).run(insert, count).await);
    let in_transaction = |trial| async move {
        let mut tx = Database::new(PgPool::connect_lazy(&url(trial))?).begin();
        query(INSERT).execute(&mut tx).await?;
        tx.commit().await.context("committing")
    };
    passed(check().run(in_transaction, count).await);
}

#[tokio::test]
async fn a_missing_row_is_still_found_after_a_policy_or_a_cache() {
    let missing = || async { Err::<Option<u32>, _>(sqlx::Error::RowNotFound) };
    let is_missing = |cause: &(dyn std::error::Error + 'static)| {
        matches!(cause.downcast_ref(), Some(sqlx::Error::RowNotFound))
    };
    let report = Policy::standard("test").call(missing).anyhow().await.unwrap_err();
    assert!(matches!(report.downcast_ref(), Some(sqlx::Error::RowNotFound)));
    let cache =
        Cache::<u32>::builder("test", std::time::Duration::from_secs(60)).build().await.unwrap();
    let typed = cache.get_or_load("a", missing).await.context("reading");
    let by_anyhow =
        cache.get_or_load("b", || async { anyhow::Ok(missing().await?) }).await.context("reading");
    assert!([typed, by_anyhow].into_iter().all(|it| it.unwrap_err().chain().any(is_missing)));
}

#[tokio::test]
async fn redis_classes_are_true() {
    let server = RedisServer::start().await;
    let count = || async { server.query::<Option<u64>>(&["GET", "n"]).await.unwrap_or(0) };
    let url = |trial: Trial| server.url_via(trial.address.port());
    let check = || quick_check(loopback(server.port()));
    let by_driver = |trial| async move {
        let mut connection =
            redis::Client::open(url(trial))?.get_multiplexed_async_connection().await?;
        cmd("INCR").arg("n").query_async::<u64>(&mut connection).await
    };
    passed(check().run(by_driver, count).await);
    // staunch's own handle takes only commands that are safe to send twice.
    let count = || server.query::<u64>(&["SCARD", "ids"]);
    let by_handle = |trial: Trial| async move {
        Redis::connect(url(trial))
            .await?
            .command::<u64>(cmd("SADD").arg("ids").arg(trial.number))
            .await
    };
    passed(check().run(by_handle, count).await);
}

#[tokio::test]
async fn a_redis_reply_claims_no_effect_only_if_nothing_ran() {
    let server = RedisServer::start().await;
    let client = redis::Client::open(server.url()).unwrap();
    let mut connection = client.get_multiplexed_async_connection().await.unwrap();
    let failure = |result: RedisResult<()>| result.unwrap_err().failure();
    let script = |text| cmd("EVAL").arg(text).arg(0).clone();
    for text in [
        "redis.call('INCR', 'n') return redis.call('LPUSH', 'n', 1)",
        "redis.call('INCR', 'n') return redis.error_reply('SOLDOUT no stock')",
    ] {
        assert!(failure(script(text).query_async(&mut connection).await).may_have_taken_effect);
    }
    for pipeline in [&mut redis::pipe(), redis::pipe().atomic()] {
        let partly = pipeline.incr("n", 1).lpush("n", 1).query_async(&mut connection).await;
        assert!(failure(partly).may_have_taken_effect);
    }
    let filling = redis::pipe()
        .incr("n", 1)
        .cmd("CONFIG")
        .arg(&["SET", "maxmemory", "1"])
        .incr("n", 1)
        .clone();
    let partly = failure(filling.query_async(&mut connection).await);
    assert_eq!((partly.class, server.query::<u64>(&["GET", "n"]).await), (Class::Uncertain, 5));
    assert_eq!(
        failure(cmd("INCR").arg("n").query_async(&mut connection).await),
        Class::Transient.into()
    );
}
