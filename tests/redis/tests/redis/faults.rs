use std::time::Duration;

use staunch_redis::{ErrorKind, Forgetful, Notice, Redis};
use testkit::{Proxy, RedisConfig, RedisServer, wait_for, wait_until};

use crate::{KEEP_FIRST, exercise, keep_first, patient};

#[tokio::test]
async fn the_first_call_after_a_restart_works() {
    let mut server = RedisConfig::new().durable().start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    keep_first(&redis, "key", "first").await.unwrap();
    server.restart().await;
    assert_eq!(keep_first(&redis, "key", "second").await.unwrap(), "first");
}

#[tokio::test]
async fn a_step_whose_reply_is_lost_is_sent_again() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let redis = patient().connect(server.url_via(proxy.port())).await.unwrap();
    exercise(&redis, "load").await;
    proxy.drop_next_reply();
    exercise(&redis, "key").await;
    assert_eq!(proxy.dropped_replies(), 1);
}

#[tokio::test]
async fn a_server_that_is_down_sees_few_connections_and_callers_learn_that_nothing_was_sent() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let redis = patient().connect(server.url_via(proxy.port())).await.unwrap();
    proxy.cut();
    assert!(keep_first(&redis, "key", "x").await.unwrap_err().may_have_applied());
    let (before, started) = (proxy.connections(), std::time::Instant::now());
    for _ in 0..500 {
        let error = keep_first(&redis, "key", "x").await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Unreachable, false));
        tokio::task::yield_now().await;
    }
    assert!(u128::from(proxy.connections() - before) <= started.elapsed().as_millis() / 100 + 1);
    proxy.restore();
    wait_for("a reconnect", || async { keep_first(&redis, "key", "x").await.ok() }).await;
}

#[tokio::test]
async fn a_silent_connection_times_out_and_is_replaced_even_if_callers_leave_early() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let builder = Redis::builder().timeout(Duration::from_millis(700));
    let redis = builder.connect(server.url_via(proxy.port())).await.unwrap();
    proxy.silence_open_connections();
    assert_eq!(keep_first(&redis, "key", "x").await.unwrap_err().kind(), ErrorKind::Timeout);
    wait_for("a reconnect", || async { keep_first(&redis, "key", "x").await.ok() }).await;

    proxy.silence_open_connections();
    wait_until("a reconnect for hasty callers", || async {
        let hasty = tokio::time::timeout(Duration::from_millis(50), keep_first(&redis, "key", "x"));
        matches!(hasty.await, Ok(Ok(_)))
    })
    .await;
}

#[tokio::test]
async fn no_error_shows_the_password() {
    let mut server = RedisConfig::new().password("right").start().await;
    let at = format!("127.0.0.1:{}", server.port());
    let wrong = Redis::connect(format!("redis://:hunter2@{at}")).await.unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::Config);
    assert_eq!(
        Redis::connect(format!("redis://{at}")).await.unwrap_err().kind(),
        ErrorKind::Config
    );
    server.kill();
    let mut errors = vec![wrong];
    for url in [
        format!("redis://:hunter2@{at}"),
        format!("redis://:hunter2@{at}/db"),
        format!("redis://:hunter2/x@{at}"),
        format!("http://:hunter2@{at}"),
        format!("redis+sentinel://:hunter2@{at}"),
        format!("redis+sentinel://:hunter2@{at}/main"),
        "hunter2".to_owned(),
    ] {
        errors.push(Redis::connect(url).await.unwrap_err());
    }
    let shown = format!("{errors:?} {:?}", Redis::builder().sentinel_login("me", "hunter2"));
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[tokio::test]
async fn a_server_that_would_forget_says_why() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    assert!(matches!(redis.why_forgetful().await, Ok(Some(Forgetful::Unpersisted { .. }))));
    let _replica = server.start_replica().await;
    assert!(matches!(redis.why_forgetful().await, Ok(Some(Forgetful::OnlyReplicated { .. }))));
    server
        .execute(&["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "volatile-lru"])
        .await;
    let reason = redis.why_forgetful().await.unwrap().unwrap().to_string();
    assert!(reason.contains("volatile-lru") && reason.contains("noeviction"), "{reason}");

    let logged = RedisConfig::new().durable().set("rename-command", "CONFIG \"\"").start().await;
    let redis = patient().connect(logged.url()).await.unwrap();
    assert_eq!(redis.why_forgetful().await.unwrap(), None);
}

async fn replicas_are_awaited(config: RedisConfig) {
    let primary = config.start().await;
    let mut replica = primary.start_replica().await;
    let redis =
        Redis::builder().timeout(Duration::from_secs(4)).connect(primary.url()).await.unwrap();
    let replicated =
        |key: &str| redis.step(&KEEP_FIRST).arg(key).arg("x").wait_for_replicas(1).run::<String>();
    replicated("a").await.unwrap();
    assert_eq!(replica.query::<String>(&["GET", "a"]).await, "x");

    replica.pause();
    // The step that waits finds this write made, and must wait for it all the same.
    keep_first(&redis, "b", "x").await.unwrap();
    let others = async {
        wait_until("WAIT to block", || async { primary.info("blocked_clients").await == "1" })
            .await;
        exercise(&redis, "other").await;
        assert_eq!(primary.info("blocked_clients").await, "1");
    };
    let (waited, ()) = tokio::join!(replicated("b"), others);
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::NotReplicated);
    assert_eq!(primary.query::<i64>(&["TTL", "b"]).await, -1);
}

#[tokio::test]
async fn a_wait_for_replicas_covers_a_repeat_and_stalls_no_one_else() {
    replicas_are_awaited(RedisConfig::new()).await;
}

#[tokio::test]
async fn a_wait_for_replicas_does_the_same_on_valkey() {
    if !testkit::valkey_is_left_out() {
        replicas_are_awaited(RedisConfig::new().valkey()).await;
    }
}

#[tokio::test]
async fn a_subscription_comes_back_and_reports_the_gap() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let redis = Redis::connect(server.url_via(proxy.port())).await.unwrap();
    let mut subscription = redis.subscribe("news").await.unwrap();
    let silence = || proxy.silence_open_connections();
    let cut = || {
        proxy.cut();
        proxy.restore();
    };
    for fault in [&cut as &dyn Fn(), &silence] {
        server.execute(&["PUBLISH", "news", "hello"]).await;
        assert_eq!(subscription.next().await, Some(Notice::Message(b"hello".into())));
        fault();
        assert_eq!(subscription.next().await, Some(Notice::Gap));
    }
}

#[tokio::test]
async fn dropping_the_handle_closes_its_connections() {
    let server = RedisServer::start().await;
    let redis = patient().connect(server.url()).await.unwrap();
    exercise(&redis, "key").await;
    drop((redis.subscribe("news").await.unwrap(), redis));
    wait_until("only the asking client", || async {
        server.info("connected_clients").await == "1"
    })
    .await;
}
