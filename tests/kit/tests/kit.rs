//! The kit leaves nothing behind.

use std::net::TcpListener;

use testkit::{Postgres, RedisServer, Worker, wait_until, worker};

#[tokio::test]
async fn servers_end_when_the_process_that_started_them_is_killed() {
    if worker::orders().is_some() {
        let (redis, mut postgres) = tokio::join!(RedisServer::start(), Postgres::start());
        postgres.restart().await;
        let (_, directory): (String, String) = redis.query(&["CONFIG", "GET", "dir"]).await;
        worker::say(format!("{} {} {directory}", redis.port(), postgres.port()));
        worker::listen().await;
        return;
    }
    let mut owner = Worker::spawn("servers_end_when_the_process_that_started_them_is_killed", "");
    let line = owner.hear().await.unwrap();
    let [redis, postgres, directory] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    let is_free = |port| TcpListener::bind(format!("127.0.0.1:{port}")).is_ok();
    assert!(!is_free(redis) && !is_free(postgres));
    owner.kill();
    wait_until("the servers and their files to go", || async {
        is_free(redis) && is_free(postgres) && !std::path::Path::new(directory).exists()
    })
    .await;
}
