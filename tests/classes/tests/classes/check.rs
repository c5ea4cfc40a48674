//! The check itself, and `io::Error`, on a server that acts on each line that it reads.

use std::{collections::HashSet, io, net::SocketAddr, time::Duration};

use anyhow::Context;
use staunch::{
    BoxError, ByCauses, ByError, Class,
    testing::{CheckError, ClassCheck, Trial},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::{Effects, loopback, passed, quick_check};

/// A line that begins with `key` has its effect only once.
async fn serve() -> (SocketAddr, Effects) {
    let (listener, effects) = (TcpListener::bind(loopback(0)).await.unwrap(), Effects::default());
    let (address, counted) = (listener.local_addr().unwrap(), effects.clone());
    tokio::spawn(async move {
        let mut seen = HashSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let (mut socket, mut line) = (BufReader::new(socket), String::new());
            if socket.read_line(&mut line).await.is_ok() && line.ends_with('\n') {
                if !line.starts_with("key") || seen.insert(line) {
                    counted.add();
                }
                _ = socket.write_all(b"done").await;
            }
        }
    });
    (address, effects)
}

async fn send(address: SocketAddr, line: String) -> io::Result<()> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(line.as_bytes()).await?;
    socket.read_exact(&mut [0; 4]).await.map(drop)
}

async fn charge(trial: Trial) -> io::Result<()> {
    send(trial.address, "charge\n".into()).await
}

#[tokio::test]
async fn io_errors_are_true_by_themselves_and_in_any_chain() {
    let (server, effects) = serve().await;
    let (check, count) = (|| quick_check(server), || effects.count());
    passed(check().run(charge, count).await);
    passed(check().classify(ByCauses).run(charge, count).await);
    passed(check().run(|trial| async move { charge(trial).await.context("paying") }, count).await);
    let in_time = |trial| async move {
        Ok::<_, BoxError>(timeout(Duration::from_millis(200), charge(trial)).await??)
    };
    passed(check().run(in_time, count).await);
}

#[tokio::test]
async fn a_false_no_effect_is_found() {
    let (server, effects) = serve().await;
    let all_transient = quick_check(server).classify(ByError(|_: &io::Error| Class::Transient));
    assert_eq!(
        all_transient.run(charge, || effects.count()).await.unwrap_err().to_string(),
        "when message 2, from the server, was cut off after 0%, the failure was classed as transient with no effect, but it had one"
    );
    let two_steps = |trial| async move { charge(trial).await.and(charge(trial).await) };
    let outcome = quick_check(server).run(two_steps, || effects.count()).await;
    assert!(matches!(outcome, Err(CheckError::FalseNoEffect { .. })), "{outcome:?}");
}

#[tokio::test]
async fn a_false_idempotent_is_found_and_a_true_one_passes() {
    let (server, effects) = serve().await;
    let (check, count) = (|| quick_check(server).idempotent(), || effects.count());
    assert!(matches!(check().run(charge, count).await, Err(CheckError::NotIdempotent { .. })));
    passed(
        check().run(|trial| send(trial.address, format!("key {}\n", trial.number)), count).await,
    );
}

#[tokio::test]
async fn a_client_that_retries_by_itself_is_found() {
    let (server, effects) = serve().await;
    let insist = |trial| async move {
        if charge(trial).await.is_ok() {
            Ok(())
        } else {
            Box::pin(charge(trial)).await.map_err(io::Error::other)
        }
    };
    let outcome = quick_check(server).run(insist, || effects.count()).await;
    assert!(matches!(outcome, Err(CheckError::RepeatsByItself { .. })), "{outcome:?}");
}

#[tokio::test]
async fn a_check_that_could_not_fail_is_an_error() {
    let (server, effects) = serve().await;
    let (check, count) = (|| quick_check(server), || effects.count());
    for outcome in [
        check().run(charge, || async { 0 }).await,
        check().run(|_| send(server, "past the proxy\n".into()), count).await,
        check().run(|_| async { Err::<(), _>(Class::Transient) }, count).await,
    ] {
        assert!(matches!(outcome, Err(CheckError::Unchecked(_))), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_slow_timeout_that_claims_no_effect_is_found() {
    let (server, effects) = serve().await;
    let lie = |trial| async move {
        let timed_out = Err(io::ErrorKind::ConnectionRefused.into());
        timeout(Duration::from_secs(2), charge(trial)).await.unwrap_or(timed_out)
    };
    let outcome = ClassCheck::new(server).run(lie, || effects.count()).await;
    assert!(matches!(outcome, Err(CheckError::FalseNoEffect { .. })), "{outcome:?}");
}
