use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use futures_util::future::join_all;
use staunch_redis::{ErrorKind, Notice, Redis, driver};
use testkit::{Cluster, RedisConfig, RedisServer, Sentinel, wait_for, wait_until};

use crate::{KEEP_FIRST, exercise, keep_first, patient};

fn secured() -> RedisConfig {
    RedisConfig::new().tls().password("p@ss/w:rd,#")
}

async fn scan_all(redis: &Redis, prefix: &str) -> BTreeSet<String> {
    let (mut keys, mut cursor) = (BTreeSet::new(), None);
    loop {
        let page = redis.scan(prefix, cursor.as_deref(), 30).await.unwrap();
        keys.extend(page.keys);
        cursor = page.next;
        if cursor.is_none() {
            return keys;
        }
    }
}

/// Steps, scanning and pub/sub all work.
async fn serves(redis: &Redis) {
    exercise(redis, "[a]*").await;
    exercise(redis, "a").await;
    assert_eq!(scan_all(redis, "[a]*").await.len(), 200);
    let mut subscription = redis.subscribe("news").await.unwrap();
    redis.command::<()>(driver::cmd("PUBLISH").arg("news").arg("hello")).await.unwrap();
    assert_eq!(subscription.next().await, Some(Notice::Message(b"hello".into())));
}

#[tokio::test]
async fn tls_and_a_password_work_and_an_unknown_certificate_is_refused() {
    let server = secured().start().await;
    let redis = patient().root_certificate(server.certificate()).connect(server.url()).await;
    serves(&redis.unwrap()).await;
    let refused = patient().connect(server.url()).await.unwrap_err();
    assert!(refused.to_string().contains("certificate"), "{refused}");
}

#[tokio::test]
async fn valkey_serves_alone_and_as_a_cluster() {
    if testkit::valkey_is_left_out() {
        return;
    }
    let config = RedisConfig::new().valkey();
    let (server, cluster) = tokio::join!(config.clone().start(), Cluster::start(config));
    serves(&patient().connect(server.url()).await.unwrap()).await;
    serves(&patient().connect(cluster.url()).await.unwrap()).await;
}

#[tokio::test]
async fn the_users_own_connection_runs_steps() {
    let server = RedisServer::start().await;
    let client = driver::Client::open(server.url()).unwrap();
    let config = driver::AsyncConnectionConfig::new().set_response_timeout(None);
    let connection = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    let redis = patient().from_connection(connection).await.unwrap();
    exercise(&redis, "key").await;
    assert_eq!(redis.subscribe("news").await.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn a_sentinel_failover_is_followed_whether_the_primary_dies_or_lives() {
    let mut servers = Sentinel::start(secured()).await;
    let builder = patient().root_certificate(servers.primary.certificate());
    let redis = builder.connect(servers.url()).await.unwrap();
    serves(&redis).await;
    let mut subscription = redis.subscribe("news").await.unwrap();
    redis.step(&KEEP_FIRST).arg("key").arg("first").wait_for_replicas(1).run::<()>().await.unwrap();

    servers.fail_over().await;
    let kept = wait_for("a reply", || async { keep_first(&redis, "key", "second").await.ok() });
    assert_eq!(kept.await, "first");
    assert_eq!(subscription.next().await, Some(Notice::Gap));

    servers.promote().await;
    let promoted = format!("run_id:{}", servers.primary.info("run_id").await);
    wait_until("the handle to follow", || async {
        redis.command::<String>(&driver::cmd("INFO")).await.is_ok_and(|i| i.contains(&promoted))
    })
    .await;
}

#[tokio::test]
async fn a_cluster_is_found_from_one_node_and_every_primary_is_checked() {
    let cluster = Cluster::start(secured().set("appendonly", "yes")).await;
    let builder = patient().root_certificate(cluster.nodes[0].certificate());
    let redis = builder.connect(cluster.url()).await.unwrap();
    assert!(redis.is_cluster());
    serves(&redis).await;
    let steps = [("{x}a", "1"), ("{x}b", "2"), ("{x}c", "raise"), ("{x}d", "4")];
    let replies = join_all(steps.map(|(key, value)| keep_first(&redis, key, value))).await;
    assert_eq!(Vec::from_iter(replies.iter().map(Result::is_ok)), [true, true, false, true]);

    assert_eq!(redis.why_forgetful().await.unwrap(), None);
    cluster.nodes[2].execute(&["CONFIG", "SET", "appendonly", "no"]).await;
    let reason = redis.why_forgetful().await.unwrap().unwrap().to_string();
    assert!(reason.contains(&cluster.nodes[2].port().to_string()), "{reason}");
}

#[tokio::test]
async fn steps_go_on_while_their_slot_moves() {
    let mut cluster = Cluster::start(RedisConfig::new()).await;
    cluster.add_replicas().await;
    let redis = &patient().connect(cluster.url()).await.unwrap();
    exercise(redis, "{x}").await;
    let moved = &AtomicBool::new(false);
    let moving = async {
        for _ in 0..3 {
            cluster.move_slot(cluster.slot_of("x").await).await;
        }
        moved.store(true, SeqCst);
    };
    let asking = join_all((0..20).map(|n| async move {
        while !moved.load(SeqCst) {
            let step = redis.step(&KEEP_FIRST).arg(format!("{{x}}{n}")).arg("other");
            let kept: String = step.wait_for_replicas(n % 2).run().await.unwrap();
            assert_eq!(kept, format!("value {n}"));
        }
    }));
    tokio::join!(moving, asking);

    let client = driver::cluster::ClusterClient::new([cluster.url()]).unwrap();
    let own =
        patient().from_connection(client.get_async_connection().await.unwrap()).await.unwrap();
    exercise(&own, "own").await;
    assert_eq!(scan_all(&own, "own").await.len(), 200);
}

#[tokio::test]
async fn a_cluster_failover_is_followed_when_the_node_in_the_url_dies() {
    let mut cluster = Cluster::start(RedisConfig::new()).await;
    cluster.add_replicas().await;
    let redis = Redis::connect(cluster.url()).await.unwrap();
    assert_eq!(cluster.owner_of(cluster.slot_of("b").await).await, 0);
    redis.step(&KEEP_FIRST).arg("b").arg("first").wait_for_replicas(1).run::<()>().await.unwrap();
    cluster.nodes[0].kill();
    cluster.nodes[3].execute(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await;
    let kept = wait_for("a reply", || async { keep_first(&redis, "b", "second").await.ok() });
    assert_eq!(kept.await, "first");
}

#[tokio::test]
async fn a_cluster_primary_that_falls_silent_is_left_though_the_others_answer() {
    let mut cluster = Cluster::start(RedisConfig::new()).await;
    cluster.add_replicas().await;
    let second = std::time::Duration::from_secs(1);
    let redis = Redis::builder().timeout(second).connect_timeout(second);
    let redis =
        wait_for("a connection", || async { redis.clone().connect(cluster.url()).await.ok() })
            .await;
    assert_eq!(cluster.owner_of(cluster.slot_of("b").await).await, 0);
    assert_ne!(cluster.owner_of(cluster.slot_of("a").await).await, 0);
    cluster.nodes[0].pause();
    cluster.nodes[3].execute(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await;
    wait_until("a reply for a hasty caller", || async {
        let _ = keep_first(&redis, "a", "x").await;
        matches!(tokio::time::timeout(second / 5, keep_first(&redis, "b", "x")).await, Ok(Ok(_)))
    })
    .await;
}
