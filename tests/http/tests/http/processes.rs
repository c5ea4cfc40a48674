//! Two server processes on one Redis, behind proxies that lose replies.

use std::{collections::HashSet, sync::Arc};

use axum::{Router, routing::post};
use futures_util::{StreamExt, stream};
use staunch::{
    Policy,
    http::Responses,
    idempotency::{Idempotency, RedisStore},
};
use testkit::{Proxy, RedisConfig, Worker, worker};

use crate::support::*;

const POSTS: usize = 10_000;

/// Reports each effect on its standard output, which is a ledger outside the store.
async fn run_server(redis: &str) {
    let records = Idempotency::new("charge", RedisStore::connect(redis).await.unwrap());
    let charge = async |order: String| {
        let receipt = format!("{order} {}", rand::random::<u64>());
        worker::say(&receipt);
        receipt
    };
    let url = serve(Router::new().route("/", post(charge)).layer(keyed_by(records).wait())).await;
    worker::say(url.rsplit(':').next().unwrap());
    worker::listen().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_posts_have_one_effect_each_though_a_tenth_of_replies_are_lost() {
    if let Some(redis) = worker::orders() {
        return run_server(&redis).await;
    }
    let redis = RedisConfig::new().set("appendonly", "yes").start().await;
    let test =
        "processes::ten_thousand_posts_have_one_effect_each_though_a_tenth_of_replies_are_lost";
    let (mut servers, mut proxies) = (Vec::new(), Vec::new());
    for seed in 0..2 {
        let mut server = Worker::spawn(test, redis.url());
        let proxy = Proxy::start(server.hear().await.unwrap().parse().unwrap(), seed).await;
        proxy.drop_replies(0.1);
        servers.push(server);
        proxies.push(proxy);
    }

    // Each attempt goes to the other server, as it might through a load balancer.
    let policy = Policy::builder("pay").retry(quick_retry().max_attempts(20)).build().unwrap();
    let (http, proxies) = (plain(), Arc::new(proxies));
    let place = async |order: usize| {
        let attempt = |attempt: staunch::Attempt| {
            let port = proxies[(order + attempt.number() as usize) % 2].port();
            let request = http.post(format!("http://127.0.0.1:{port}")).header("account", "shop");
            request.header("idempotency-key", order).body(order.to_string()).send()
        };
        let response = policy.idempotent().classify(Responses).call_with(attempt).await.unwrap();
        response.error_for_status().unwrap().text().await.unwrap()
    };
    let received: HashSet<_> =
        stream::iter(0..POSTS).map(place).buffer_unordered(32).collect().await;

    let mut effects = Vec::new();
    for mut server in servers {
        server.tell("stop");
        effects.extend(server.finish().await);
    }
    let lost: u64 = proxies.iter().map(Proxy::dropped_replies).sum();
    println!("{} effects, {lost} replies lost", effects.len());
    assert_eq!((effects.len(), received.len()), (POSTS, POSTS));
    assert!(effects.iter().all(|receipt| received.contains(receipt)) && lost > 900);
}
