use futures_util::future::join_all;
use staunch_idempotency::{
    MachineError, MemoryStore, Move, RedisStore, StateMachine, machine::MachineBuilder,
};
use staunch_redis::Redis;
use testkit::{Proxy, RedisServer};

use crate::support::*;

fn orders() -> MachineBuilder {
    StateMachine::builder("order", "pending")
        .allow("pending", ["paid", "cancelled"])
        .allow("paid", ["shipped", "refunded"])
        .allow("shipped", ["delivered"])
}

#[tokio::test(start_paused = true)]
async fn a_thing_expires_its_ttl_after_its_last_move_and_cannot_then_be_moved() {
    let orders = orders().ttl(secs(60)).build(MemoryStore::new()).unwrap();
    for id in ["brief", "kept"] {
        orders.start(id).await.unwrap();
    }
    tokio::time::sleep(secs(59)).await;
    orders.advance("brief", "paid").await.unwrap();
    orders.advance_with_ttl("kept", "paid", None).await.unwrap();
    tokio::time::sleep(secs(59)).await;
    assert_eq!(orders.state("brief").await.unwrap().as_deref(), Some("paid"));
    tokio::time::sleep(secs(1)).await;
    assert_eq!(orders.advance("brief", "paid").await.unwrap(), Move::Refused { current: None });
    assert_eq!(orders.advance("kept", "shipped").await.unwrap(), Move::Applied);
}

#[tokio::test]
async fn a_mistyped_state_is_an_error_that_names_it() {
    let error = orders().allow("payed", ["refunded"]).build(MemoryStore::new()).unwrap_err();
    assert!(error.to_string().contains("\"payed\""));
    for (machine, named) in
        [(orders().allow("paid", ["paid"]), "paid"), (orders().ttl(ms(0)), "ttl")]
    {
        let error = machine.build(MemoryStore::new()).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
    let orders = orders().build(MemoryStore::new()).unwrap();
    assert!(matches!(orders.advance("17", "payed").await, Err(MachineError::UnknownState(_))));
    assert!(matches!(orders.start("").await, Err(MachineError::Key(_))));
}

#[tokio::test]
async fn of_racing_payers_and_a_cancel_one_applies_though_every_script_is_sent_twice() {
    let server = RedisServer::start().await;
    let (mut proxies, mut clients) = (Vec::new(), Vec::new());
    for seed in 0..3 {
        let proxy = Proxy::start(server.port(), seed).await;
        let redis = Redis::connect(server.url_via(proxy.port())).await.unwrap();
        clients.push(orders().build(RedisStore::allow_forgetful(redis)).unwrap());
        proxies.push(proxy);
    }
    for id in (0..10).map(|n| n.to_string()) {
        clients[0].start(&id).await.unwrap();
        proxies.iter().for_each(Proxy::drop_next_reply);
        let moves = clients
            .iter()
            .zip(["paid", "cancelled", "paid"])
            .map(|(client, to)| client.advance(&id, to));
        let answers: Vec<_> = join_all(moves).await.into_iter().map(Result::unwrap).collect();
        assert_eq!(
            answers.iter().filter(|answer| **answer == Move::Applied).count(),
            1,
            "{answers:?}"
        );
    }
    assert_eq!(proxies.iter().map(Proxy::dropped_replies).sum::<u64>(), 30);
    assert_eq!(server.query::<i64>(&["PTTL", "staunch:state:order:0"]).await, -1);
}
