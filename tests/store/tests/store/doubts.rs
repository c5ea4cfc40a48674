//! Listing the doubts on Redis without reading every record.

use futures_util::future::join_all;
use staunch::idempotency::{Idempotency, Recovery, Status};
use testkit::{Cluster, RedisServer, wait_until};

use crate::support::*;

async fn calls_on(servers: &[RedisServer], command: &str) -> u64 {
    join_all(servers.iter().map(|server| server.calls(command))).await.iter().sum()
}

async fn entries(servers: &[RedisServer]) -> u64 {
    let each = servers.iter().map(|server| server.try_query(&["ZCARD", "staunch:pending"]));
    join_all(each).await.into_iter().find_map(Result::ok).unwrap()
}

async fn settle(calls: &Idempotency, number: u64, answer: Recovery<u64>) {
    let Status::InDoubt(doubt) = calls.inspect(&key(number)).await.unwrap().unwrap().status else {
        panic!()
    };
    calls.resolve(&doubt, answer).await.unwrap();
}

#[tokio::test]
async fn after_the_first_listing_only_pending_records_are_read() {
    let (server, cluster) = tokio::join!(logged().start(), Cluster::start(logged()));
    for servers in [&[server][..], &cluster.nodes] {
        let calls = charges(servers[0].url()).await;
        assert!(doubts(&calls).await.is_empty());
        let scans = calls_on(servers, "scan").await;
        for _first_calls_and_replays in 0..2 {
            let outcomes = join_all((1000..3000).map(|number| charge(&calls, number))).await;
            assert!(outcomes.iter().all(Result::is_ok));
        }
        join_all((0..300).map(|number| fail(&calls, number))).await;
        settle(&calls, 0, Recovery::NeverHappened).await;
        settle(&calls, 1, Recovery::Found(1)).await;
        wait_until("the index to hold only doubts", || async { entries(servers).await == 298 })
            .await;

        assert_eq!(doubts(&calls).await, Vec::from_iter(2..300));
        assert_eq!(
            (calls_on(servers, "scan").await, calls_on(servers, "getrange").await),
            (scans, 298)
        );
    }
}

#[tokio::test]
async fn a_doubt_that_the_first_release_left_is_listed_and_settled() {
    let server = logged().start().await;
    let fingerprint = key(7).fingerprint();
    let record = [&b"\x01p"[..], &[9; 16], fingerprint.digest(), b"86400000"].concat();
    let set = staunch::redis::driver::Cmd::set_ex("staunch:idem:charge::7", record, 80_000);
    staunch::redis::Redis::connect(server.url()).await.unwrap().command::<()>(&set).await.unwrap();

    let calls = charges(server.url()).await;
    assert_eq!([doubts(&calls).await, doubts(&calls).await], [[7], [7]]);
    assert_eq!(server.calls("scan").await, 1);
    settle(&calls, 7, Recovery::Found(70)).await;
    assert_eq!((charge(&calls, 7).await.unwrap().value, entries(&[server]).await), (70, 0));
}

#[tokio::test]
async fn the_entries_of_records_that_expired_in_doubt_go_though_nobody_lists_them() {
    let servers = [logged().start().await];
    let calls = charges(servers[0].url()).await.keep_doubt_for(ms(100));
    join_all((0..50).map(|number| fail(&calls, number))).await;
    assert!(entries(&servers).await > 0);
    wait_until("the index to empty", || async {
        charge(&calls, rand::random()).await.unwrap();
        entries(&servers).await == 0
    })
    .await;
}

#[tokio::test]
async fn a_doubt_that_the_index_refused_is_soon_listed() {
    let cluster = Cluster::start(logged()).await;
    let calls = charges(cluster.url()).await;
    assert!(doubts(&calls).await.is_empty());
    let on_any_node = async |command: &[&str]| {
        join_all(cluster.nodes.iter().map(|node| node.try_query::<()>(command))).await
    };
    on_any_node(&["SET", "staunch:pending", "of the wrong type"]).await;
    fail(&calls, 7).await;
    on_any_node(&["DEL", "staunch:pending"]).await;
    wait_until("the doubt", || async { doubts(&calls).await == [7] }).await;
}
