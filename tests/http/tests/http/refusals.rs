//! What a client may take for a refusal, and what it may not.

use axum::{Router, response::Redirect, routing::any};
use http::StatusCode;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use reqwest_middleware::ClientBuilder;
use staunch::{
    Class, Classifier, Policy,
    http::{DeadlineLayer, Problem, RequestError, RequireSuccess, Responses},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tower::{Layer, ServiceExt};

use crate::support::*;

#[tokio::test]
async fn a_post_that_was_answered_with_a_redirect_is_not_sent_again() {
    let ((dead, _socket), posts, policy) =
        (refusing(), Counter::default(), quick().build().unwrap());
    for target in [dead, "/busy".into(), "/".into(), "myapp://done".into()] {
        let counted = posts.clone();
        let redirect = async move || (counted.bump(), Redirect::to(&target)).1;
        let busy = async || StatusCode::TOO_MANY_REQUESTS;
        let app = Router::new().route("/", axum::routing::post(redirect).get(busy));
        let url = serve(app.route("/busy", any(busy))).await;
        for http in [plain(), reporting()] {
            match ClientBuilder::new(http.clone())
                .with(layer(quick()))
                .build()
                .post(&url)
                .send()
                .await
            {
                Ok(response) => assert_eq!(response.headers()["x-effect"], "unknown"),
                Err(error) => assert!(unwrapped(&error).may_have_taken_effect()),
            }
            let checked = || async { http.post(&url).send().await?.require_success() };
            assert!(policy.call(checked).await.unwrap_err().may_have_taken_effect());
            drop(policy.classify(Responses).call(|| http.post(&url).send()).await);
            assert_eq!(posts.take(), 3);
        }
    }
}

#[tokio::test]
async fn refusals_are_exact_only_on_a_client_that_reports_its_redirects() {
    let ((dead, _socket), policy) = (refusing(), quick().build().unwrap());
    let busy = serve(Router::new().route("/", any(async || StatusCode::TOO_MANY_REQUESTS))).await;
    for url in [&dead, &busy] {
        for (http, expected) in [(plain(), (1, true)), (reporting(), (3, false))] {
            let attempts = Counter::default();
            let post =
                || async { (attempts.bump(), http.post(url).send().await?.require_success()).1 };
            let error = policy.call(post).await.unwrap_err();
            assert_eq!((attempts.get(), error.may_have_taken_effect()), expected, "{url}");
        }
    }
}

#[tokio::test]
async fn a_status_without_its_headers_is_in_doubt_and_require_success_keeps_them() {
    let (hits, http, policy) = (Counter::default(), reporting(), quick().build().unwrap());
    let counted = hits.clone();
    let busy =
        async move || (counted.bump(), (StatusCode::TOO_MANY_REQUESTS, [("retry-after", 3600)])).1;
    let url = serve(Router::new().route("/", any(busy))).await;

    let stripped = || async { http.post(&url).send().await?.error_for_status() };
    let error = policy.classify(Responses).call(stripped).await.unwrap_err();
    assert_eq!((error.may_have_taken_effect(), hits.take()), (true, 1));

    let error = policy.call(|| async { http.post(&url).send().await?.require_success() }).await;
    let error = error.unwrap_err();
    assert_eq!(error.class(), Class::Throttled { retry_after: Some(ms(3_600_000)) });
    assert_eq!(error.last().and_then(RequestError::status), Some(StatusCode::TOO_MANY_REQUESTS));
}

#[test]
fn the_key_layers_409_and_410_may_have_taken_effect() {
    for status in [409, 410] {
        let response = http::Response::builder().status(status).body(()).unwrap();
        let failure = Responses.keyed().classify(&Ok::<_, std::convert::Infallible>(response));
        assert!(failure.unwrap().may_have_taken_effect);
    }
}

/// An HTTP/2 server that answers each request with what `frame` makes of its stream's number.
async fn answering_with(frame: fn([u8; 4]) -> Vec<u8>) -> (String, Counter) {
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const HEADERS: u8 = 1;
    let (listener, requests) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Counter::default());
    let (url, counted) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    let converse = async move |mut socket: tokio::net::TcpStream| {
        socket.read_exact(&mut [0; 24]).await?;
        socket.write_all(&SETTINGS).await?;
        let mut head = [0; 9];
        while socket.read_exact(&mut head).await.is_ok() {
            let [a, b, c, kind, _, stream @ ..] = head;
            socket.read_exact(&mut vec![0; u32::from_be_bytes([0, a, b, c]) as usize]).await?;
            if kind == HEADERS {
                counted.bump();
                socket.write_all(&frame(stream)).await?;
            }
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let converse = converse.clone();
            tokio::spawn(async move { converse(socket).await });
        }
    });
    (url, requests)
}

#[tokio::test]
async fn a_stream_that_http2_promises_was_not_processed_is_sent_again() {
    fn reset(stream: [u8; 4], reason: u8) -> Vec<u8> {
        [&[0, 0, 4, 3, 0][..], &stream, &[0, 0, 0, reason]].concat()
    }
    fn go_away(last: [u8; 4]) -> Vec<u8> {
        [&[0, 0, 8, 7, 0, 0, 0, 0, 0][..], &last, &[0; 4]].concat()
    }
    let cases: [(fn(_) -> _, _); 4] = [
        (|stream| reset(stream, 7), (3, false)),
        (|_| go_away([0; 4]), (3, false)),
        (|stream| reset(stream, 2), (1, true)),
        (|stream| [go_away(stream), reset(stream, 0)].concat(), (1, true)),
    ];
    for (frame, expected) in cases {
        let (url, requests) = answering_with(frame).await;
        let hyper = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        let request = http::Request::post(url).body(String::new()).unwrap();
        let error = layer(quick()).layer(hyper).oneshot(request).await.unwrap_err();
        assert_eq!((requests.get(), error.may_have_taken_effect()), expected, "{error:?}");
    }
}

#[tokio::test]
async fn a_give_up_travels_through_a_chain_of_services() {
    for uses_problem in [true, false] {
        let attempts = Counter::default();
        let counted = attempts.clone();
        let dead = async move || (counted.bump(), StatusCode::SERVICE_UNAVAILABLE).1;
        let mut url = serve(Router::new().route("/", any(dead))).await;
        for _ in 0..2 {
            let (policy, http) = (quick().build().unwrap(), plain());
            let forward = async move || {
                let get = || async { http.get(&url).send().await?.require_success() };
                let error = policy.idempotent().call(get).await.unwrap_err();
                if uses_problem { Err(Problem::from(error)) } else { Ok(StatusCode::BAD_GATEWAY) }
            };
            let app = Router::new().route("/", any(forward));
            url = serve(if uses_problem { app } else { app.layer(DeadlineLayer::new(ms(60_000))) })
                .await;
        }
        client(layer(quick())).get(url).send().await.unwrap();
        assert_eq!(attempts.get(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_posts_to_a_hung_server_open_the_breaker() {
    let (requests, hung) = (Counter::default(), any(std::future::pending::<()>));
    let app = Router::new().route("/", hung).layer(keyed());
    let counted = requests.clone();
    let server = tower::service_fn(move |request: http::Request<String>| {
        counted.bump();
        app.clone().oneshot(request)
    });
    let client = staunch::http::ClientLayer::new(Policy::standard("shop")).layer(server);
    for key in 0..600 {
        let request = http::Request::post("http://shop.test/").header("account", "ada");
        let request = request.header("idempotency-key", key).body(String::new()).unwrap();
        tokio::spawn(client.clone().oneshot(request));
        tokio::time::sleep(ms(1000)).await;
    }
    assert!(requests.get() < 660, "{}", requests.get());
}

#[tokio::test]
async fn a_fallback_runs_when_attempts_end_on_a_failed_response() {
    let response = |status: u16| http::Response::builder().status(status).body(()).unwrap();
    let policy = quick().build().unwrap();
    for (status, expected) in [(500, 203), (200, 200)] {
        let call = policy.idempotent().classify(Responses);
        let call = call.call(|| async { Ok::<_, std::convert::Infallible>(response(status)) });
        let answer = call.fallback(|_| async { Ok(response(203)) });
        assert_eq!(answer.await.unwrap().status(), expected);
    }
}
