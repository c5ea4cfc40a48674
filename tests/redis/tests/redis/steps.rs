use futures_util::future::join_all;
use staunch_redis::{ErrorKind, Script, driver::cmd};
use testkit::{Proxy, RedisServer};

use crate::{KEEP_FIRST, exercise, keep_first, patient};

#[tokio::test]
async fn waiting_steps_share_script_calls() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    keep_first(&redis, "load", "it").await.unwrap();
    exercise(&redis, "key").await;
    assert!(server.calls("evalsha").await < 20);
}

#[tokio::test]
async fn pipelined_commands_get_their_own_replies_and_errors() {
    let server = RedisServer::start().await;
    let redis = &patient().connect(server.url()).await.unwrap();
    join_all((0..200u32).map(|n| async move {
        let fails = n % 9 == 0;
        let reply =
            redis.pipelined::<u32>(cmd(if fails { "NOSUCH" } else { "ECHO" }).arg(n).take());
        assert_eq!(reply.await.ok(), (!fails).then_some(n));
    }))
    .await;
}

#[tokio::test]
async fn a_lone_step_is_one_round_trip() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let redis = patient().connect(server.url_via(proxy.port())).await.unwrap();
    keep_first(&redis, "load", "it").await.unwrap();
    let before = proxy.round_trips();
    keep_first(&redis, "key", "value").await.unwrap();
    assert_eq!(proxy.round_trips() - before, 1);
}

#[tokio::test]
async fn a_failing_step_leaves_its_neighbours_alone() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    server.execute(&["LPUSH", "list", "x"]).await;
    let steps = [("a", "1"), ("b", "2"), ("c", "raise"), ("list", "3"), ("d", "4")];
    let replies = join_all(steps.map(|(key, value)| keep_first(&redis, key, value))).await;
    let values: Vec<_> = replies.iter().map(|reply| reply.as_deref().ok()).collect();
    assert_eq!(values, [Some("1"), Some("2"), None, None, Some("4")]);
    assert!(replies[2].as_ref().unwrap_err().to_string().contains("asked to"));
    assert!(replies[3].as_ref().unwrap_err().to_string().contains("WRONGTYPE"));
}

#[tokio::test]
async fn steps_of_any_shape_get_their_own_keys_arguments_and_nils() {
    static ECHO: Script =
        Script::new(2, "return function(a, b, ...) if ... then return { a, b, ... } end end");
    let server = RedisServer::start().await;
    let redis = &patient().connect(server.url()).await.unwrap();
    join_all((0..60u8).map(|n| async move {
        let length = if n % 7 == 0 { 100_000 } else { n.into() };
        let words: Vec<_> = (0..2 + n % 4).map(|i| vec![n.wrapping_mul(13) ^ i; length]).collect();
        let step = words.iter().fold(redis.step(&ECHO), |step, word| step.arg(&word[..]));
        let reply: Option<Vec<Vec<u8>>> = step.run().await.unwrap();
        assert_eq!(reply, (words.len() > 2).then_some(words));
    }))
    .await;
    let keyless = redis.step(&ECHO).arg("one").run::<()>().await;
    assert_eq!(keyless.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn steps_survive_a_script_flush() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    exercise(&redis, "before").await;
    server.execute(&["SCRIPT", "FLUSH"]).await;
    exercise(&redis, "after").await;
}

#[tokio::test]
async fn with_memory_full_reads_work_and_only_marked_scripts_write() {
    static FINISH: Script =
        Script::new(1, "return function(key) redis.call('SET', key, 'done') end").even_when_full();
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    keep_first(&redis, "old", "kept").await.unwrap();
    server.execute(&["CONFIG", "SET", "maxmemory", "1"]).await;
    let (_, new, old, finished) = tokio::join!(
        keep_first(&redis, "old", "x"),
        keep_first(&redis, "new", "x"),
        keep_first(&redis, "old", "x"),
        redis.step(&FINISH).arg("record").run::<()>(),
    );
    assert_eq!(new.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(old.unwrap(), "kept");
    finished.unwrap();
    assert_eq!(server.query::<String>(&["GET", "record"]).await, "done");
}

#[tokio::test]
async fn calls_past_the_limit_are_refused_unsent_and_dropped_ones_free_their_places() {
    let server = RedisServer::start().await;
    let redis = patient().max_waiting(10).connect(server.url()).await.unwrap();
    let step = |n: u32| redis.step(&KEEP_FIRST).arg(n).arg("x").run::<String>();
    let refused: Vec<_> =
        join_all((0..25).map(step)).await.into_iter().filter_map(Result::err).collect();
    assert_eq!(refused.len(), 15);
    assert!(refused.iter().all(|e| e.kind() == ErrorKind::Overloaded && !e.may_have_applied()));
    assert_eq!(server.query::<u32>(&["DBSIZE"]).await, 10);

    assert!(futures_util::FutureExt::now_or_never(join_all((0..10).map(step))).is_none());
    testkit::wait_until("the places to be free", || async {
        join_all((0..10).map(step)).await.iter().all(Result::is_ok)
    })
    .await;
}

#[tokio::test]
async fn a_reply_of_the_wrong_type_is_not_quoted() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    let error = redis.command::<u32>(cmd("ECHO").arg("secret")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnexpectedReply);
    let unknown = redis.command::<()>(cmd("NOSUCH").arg("secret")).await.unwrap_err();
    assert!(!format!("{error:?} {unknown:?}").contains("secret"));
}
