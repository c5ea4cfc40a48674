//! reqwest, hyper and tonic.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{
    Router,
    body::Body,
    http::StatusCode,
    response::Redirect,
    routing::{get, post},
};
use hyper_util::{client::legacy, rt::TokioExecutor};
use reqwest::Client;
use staunch::{
    BoxError, Class, Classify, Policy, Refresh, Stop,
    http::{ClientLayer, ReportRedirects, RequestError, RequireSuccess, Responses, grpc::Statuses},
    testing::Trial,
};
use tokio::net::TcpListener;
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{Effects, loopback, passed, quick_check};

/// `/redirected` has its effect too, and then sends the client to a new connection.
async fn serve() -> (SocketAddr, Effects) {
    let (listener, effects) = (TcpListener::bind(loopback(0)).await.unwrap(), Effects::default());
    let (plain, redirected) = (effects.clone(), effects.clone());
    let charge = async move |_: String| {
        plain.add();
        "a receipt that is long enough to be cut in its body. ".repeat(20)
    };
    let redirect = async move |_: String| {
        redirected.add();
        ([("connection", "close")], Redirect::to("/receipt"))
    };
    let by_token = async |token: String| {
        if token == "new" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    };
    let router = Router::new().route("/plain", post(charge)).route("/redirected", post(redirect));
    let router = router.route("/receipt", get("paid")).route("/private", post(by_token));
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    (address, effects)
}

fn clients() -> [Client; 2] {
    let builder = || Client::builder().no_proxy().pool_max_idle_per_host(0);
    [builder().build().unwrap(), builder().report_redirects().build().unwrap()]
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Hidden(reqwest::Error);

async fn check_reqwest(path: &str) {
    let (server, effects) = serve().await;
    let (check, count) = (|| quick_check(server), || effects.count());
    for http in clients() {
        let url = |trial: Trial| format!("http://{}{path}", trial.address);
        let send = |trial| http.post(url(trial)).body("250").send();
        let read = |trial| async move { send(trial).await?.error_for_status()?.text().await };
        passed(check().run(read, count).await);
        passed(check().classify(Responses).run(send, count).await);
        passed(
            check().run(|trial| async move { read(trial).await.context("paying") }, count).await,
        );
        passed(check().run(|trial| async move { read(trial).await.map_err(|it| BoxError::from(Hidden(it))) }, count).await);
        let required = |trial| async move {
            Ok::<_, RequestError>(send(trial).await?.require_success()?.text().await?)
        };
        passed(check().run(required, count).await);
    }
}

#[tokio::test]
async fn reqwests_classes_are_true() {
    check_reqwest("/plain").await;
}

#[tokio::test]
async fn reqwests_classes_are_true_after_a_redirect() {
    check_reqwest("/redirected").await;
}

#[tokio::test]
async fn the_classes_of_hyper_and_of_middleware_are_true() {
    let (server, effects) = serve().await;
    let (check, count) = (|| quick_check(server), || effects.count());
    let hyper = legacy::Client::builder(TokioExecutor::new()).build_http();
    let request = |trial: Trial| {
        axum::http::Request::post(format!("http://{}/plain", trial.address)).body(Body::from("250"))
    };
    passed(check().run(|trial| hyper.request(request(trial).unwrap()), count).await);
    for http in clients() {
        let layer = ClientLayer::new(Policy::standard("test"));
        let http = reqwest_middleware::ClientBuilder::new(http).with(layer).build();
        passed(
            check()
                .run(
                    |trial| http.post(format!("http://{}/redirected", trial.address)).send(),
                    count,
                )
                .await,
        );
    }
}

#[tokio::test]
async fn what_was_never_sent_is_retried_with_no_classifier() {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(loopback(0)).unwrap();
    let [_, http] = clients();
    let url = format!("http://{}", closed.local_addr().unwrap());
    let policy = || Policy::standard("test");
    let error = policy().call(|| http.post(&url).send()).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::AttemptsExhausted), false)
    );
    let error = policy()
        .call(|| async { http.post(&url).send().await.context("paying") })
        .await
        .unwrap_err();
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::AttemptsExhausted), false)
    );
    let error = Endpoint::new(url).unwrap().connect().await.context("connecting").unwrap_err();
    assert_eq!((error.class(), error.failure().may_have_taken_effect), (Class::Transient, false));
}

#[tokio::test]
async fn a_request_that_went_through_is_not_repeated_for_a_later_step() {
    let ((server, effects), [_, http]) = (serve().await, clients());
    let both = || async {
        http.post(format!("http://{server}/plain")).send().await?;
        Err::<(), _>(anyhow::Error::from(sqlx::Error::PoolTimedOut))
    };
    assert!(Policy::standard("test").call(both).await.unwrap_err().may_have_taken_effect());
    assert_eq!(effects.count().await, 1);
}

#[tokio::test]
async fn a_401_refreshes_the_token() {
    let ((server, _), [_, http], policy) = (serve().await, clients(), Policy::standard("test"));
    let token = || Refresh::new(|| async { anyhow::Ok("new") }).starting_with("old");
    let send =
        |token: &'static str| http.post(format!("http://{server}/private")).body(token).send();
    let required = |token| async move { anyhow::Ok(send(token).await?.require_success()?) };
    assert_eq!(policy.refreshing(&token()).call(required).await.unwrap().status(), 200);
    assert_eq!(
        policy.classify(Responses).refreshing(&token()).call(send).await.unwrap().status(),
        200
    );
    assert_eq!(policy.refreshing(&token()).call(send).await.unwrap().status(), 200);
    assert!(tonic::Status::unauthenticated("").kind().unwrap().is_unauthenticated());
}

#[tokio::test]
async fn tonics_classes_are_true() {
    let (listener, effects) = (TcpListener::bind(loopback(0)).await.unwrap(), Effects::default());
    let (server, counted) = (listener.local_addr().unwrap(), effects.clone());
    let count_requests = tower::util::MapRequestLayer::new(move |request| {
        counted.add();
        request
    });
    let (_reporter, health) = tonic_health::server::health_reporter();
    let serving = Server::builder().layer(count_requests).add_service(health);
    tokio::spawn(serving.serve_with_incoming(TcpIncoming::from(listener)));
    let ask = |trial: Trial| async move {
        let channel = Endpoint::new(format!("http://{}", trial.address)).unwrap().connect_lazy();
        HealthClient::new(channel).check(HealthCheckRequest::default()).await
    };
    passed(quick_check(server).run(ask, || effects.count()).await);
    passed(quick_check(server).classify(Statuses.starts_over()).run(ask, || effects.count()).await);
}
