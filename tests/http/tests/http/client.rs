use std::sync::{Arc, Mutex};

use axum::{Router, extract::Path, response::AppendHeaders, routing::any};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::Full;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use staunch::{
    Breaker, Class, Policy, Stop,
    http::{Problem, Responses},
    testing::Recorder,
};
use tower::{Layer, ServiceExt};

use crate::support::*;

/// Answers `/STATUS` with that status, with each `echo-NAME` header as `NAME`, and with the count
/// of requests as its body.
async fn echoing(hits: &Counter) -> String {
    let hits = hits.clone();
    let answer = async move |Path(status): Path<u16>, headers: HeaderMap, _: Bytes| {
        let echoed = headers.iter().filter_map(|(name, value)| {
            Some((name.as_str().strip_prefix("echo-")?.to_owned(), value.clone()))
        });
        let echoed = AppendHeaders(echoed.collect::<Vec<_>>());
        (StatusCode::from_u16(status).unwrap(), echoed, hits.bump().to_string())
    };
    serve(Router::new().route("/{status}", any(answer))).await
}

const HINT: (&str, &str) = ("echo-retry-after", "0");
const KEY: (&str, &str) = ("idempotency-key", "k");

#[tokio::test]
async fn method_status_and_key_decide_what_is_sent_again_on_every_client() {
    let hits = Counter::default();
    let url = echoing(&hits).await;
    let mut table = vec![
        (Method::POST, 429, vec![], 3),
        (Method::POST, 503, vec![HINT], 3),
        (Method::POST, 503, vec![HINT, ("echo-x-effect", "unknown")], 1),
        (Method::POST, 500, vec![("idempotency-key", "")], 1),
        (Method::POST, 409, vec![KEY, HINT], 3),
        (Method::POST, 409, vec![KEY], 3),
        (Method::POST, 409, vec![KEY, ("echo-stripe-should-retry", "false")], 1),
        (Method::POST, 400, vec![KEY, ("echo-stripe-should-retry", "true")], 3),
        (Method::POST, 410, vec![KEY], 1),
        (Method::POST, 421, vec![], 3),
        (Method::POST, 425, vec![], 3),
        (Method::GET, 503, vec![("echo-x-gave-up", "true")], 1),
        (Method::POST, 409, vec![KEY, HINT, ("echo-x-effect", "in-progress")], 63),
        (Method::PUT, 409, vec![HINT], 1),
        (Method::POST, 503, vec![KEY, HINT, ("echo-idempotent-replayed", "true")], 1),
        (Method::POST, 500, vec![KEY, ("echo-x-effect", "in-doubt")], 1),
        (Method::GET, 429, vec![("echo-retry-after", "3600")], 1),
        (Method::GET, 429, vec![("echo-retry-after", "-1")], 3),
        (Method::POST, 429, vec![("echo-retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")], 3),
    ];
    for status in [408, 500, 502, 503, 504, 520, 524, 529] {
        table.extend([Method::GET, Method::PUT, Method::DELETE].map(|it| (it, status, vec![], 3)));
        table.extend([Method::POST, Method::PATCH].map(|it| (it, status, vec![], 1)));
        table.push((Method::POST, status, vec![KEY], 3));
    }
    table.extend([200, 400, 401, 404, 422, 501].map(|status| (Method::GET, status, vec![], 1)));

    let (middleware, reqwest) = (client(layer(quick())), layer(quick()).layer(reporting()));
    let hyper = layer(quick()).layer(Client::builder(TokioExecutor::new()).build_http());
    for (method, status, headers, attempts) in table {
        let request = http::Request::builder().method(&method).uri(format!("{url}/{status}"));
        let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        let request = request.body(Bytes::from("order")).unwrap();
        let for_reqwest = || reqwest::Request::try_from(request.clone()).unwrap();
        let row = format!("{method} {status} {headers:?}");

        // The caller gets the last response, with its body.
        let response = middleware.execute(for_reqwest()).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(
            (response.text().await.unwrap(), hits.take()),
            (attempts.to_string(), attempts),
            "{row}"
        );
        reqwest.clone().oneshot(for_reqwest()).await.unwrap();
        assert_eq!(hits.take(), attempts, "{row}");
        hyper.clone().oneshot(request.map(Full::new)).await.unwrap();
        assert_eq!(hits.take(), attempts, "{row}");
    }
}

#[tokio::test]
async fn responses_classes_calls_in_a_closure_and_keeps_the_query_out_of_events() {
    let (hits, events, http) = (Counter::default(), Recorder::new(), reporting());
    let (policy, url) =
        (quick().listener(events.listener()).build().unwrap(), echoing(&hits).await);
    let get = || http.get(format!("{url}/503")).send();
    let response = policy.idempotent().classify(Responses).call(get).await.unwrap();
    assert_eq!((response.status().as_u16(), hits.take()), (503, 3));

    let checked = || async { http.get(format!("{url}/404")).send().await?.error_for_status() };
    let error = policy.idempotent().classify(Responses).call(checked).await.unwrap_err();
    assert_eq!((error.class(), hits.take()), (Class::Permanent, 1));

    let error = policy.classify(Responses).call(|| http.get("not a url").send()).await.unwrap_err();
    assert_eq!((error.class(), error.may_have_taken_effect()), (Class::Permanent, false));

    let (dead, _socket) = refusing();
    let secret = || http.get(format!("{dead}/?token=secret")).send();
    policy.idempotent().classify(Responses).call(secret).await.unwrap_err();
    let events = format!("{:?}", events.events());
    assert!(
        events.contains("Status(503)")
            && events.contains("ConnectionRefused")
            && !events.contains("secret")
    );
}

#[tokio::test]
async fn a_post_with_no_key_that_times_out_is_sent_once() {
    let hits = Counter::default();
    let counted = hits.clone();
    let hang = async move || {
        counted.bump();
        std::future::pending::<()>().await
    };
    let url = serve(Router::new().route("/", any(hang))).await;
    let error =
        client(layer(quick().attempt_timeout(ms(500)))).post(&url).send().await.unwrap_err();
    assert_eq!(unwrapped(&error).reason(), Some(Stop::AttemptTimedOut));
    let error = client(layer(quick())).post(&url).timeout(ms(500)).send().await.unwrap_err();
    assert_eq!(unwrapped(&error).reason(), Some(Stop::NotIdempotent));
    hits.reaches(2).await;
    assert_eq!(hits.get(), 2);
}

#[tokio::test]
async fn a_post_that_is_known_never_to_have_been_sent_is_sent_again() {
    let (dead, _socket) = refusing();
    let error = client(layer(quick()).without_redirects()).post(&dead).send().await.unwrap_err();
    let error = unwrapped(&error);
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::AttemptsExhausted), false)
    );

    let hyper = layer(quick()).layer(Client::builder(TokioExecutor::new()).build_http());
    let error =
        hyper.oneshot(http::Request::post(dead).body(String::new()).unwrap()).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::AttemptsExhausted), false)
    );
}

#[tokio::test]
async fn a_certificate_that_fails_its_check_is_permanent() {
    let server = testkit::RedisConfig::new().tls().start().await;
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let tls = tls.with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    let connector = hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
    let hyper = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
    let request =
        http::Request::get(format!("https://127.0.0.1:{}", server.port())).body(String::new());
    let error = layer(quick()).layer(hyper).oneshot(request.unwrap()).await.unwrap_err();
    assert_eq!((error.class(), error.reason()), (Class::Permanent, None), "{error:?}");
}

#[tokio::test]
async fn a_streaming_body_is_sent_once_and_its_real_response_returned() {
    let hits = Counter::default();
    let url = echoing(&hits).await + "/503";
    let stream = || futures_util::stream::iter([std::io::Result::Ok("chunk")]);
    let response =
        client(layer(quick())).put(&url).body(reqwest::Body::wrap_stream(stream())).send().await;
    assert_eq!((response.unwrap().status().as_u16(), hits.take()), (503, 1));

    let never = |_: &http::Request<axum::body::Body>| None;
    let hyper =
        layer(quick()).copy_with(never).layer(Client::builder(TokioExecutor::new()).build_http());
    let request = http::Request::put(url).body(axum::body::Body::from_stream(stream())).unwrap();
    assert_eq!((hyper.oneshot(request).await.unwrap().status().as_u16(), hits.take()), (503, 1));
}

#[tokio::test]
async fn an_added_key_is_the_same_for_each_attempt_and_new_for_each_call() {
    let keys = Arc::new(Mutex::new(Vec::new()));
    let seen = keys.clone();
    let note = async move |headers: HeaderMap| {
        seen.lock().unwrap().push(headers.get("idempotency-key").cloned());
        StatusCode::BAD_GATEWAY
    };
    let url = serve(Router::new().route("/", any(note))).await;
    let http = client(layer(quick()).add_idempotency_keys());
    for request in
        [http.post(&url), http.post(&url), http.post(&url).header(KEY.0, KEY.1), http.get(&url)]
    {
        request.send().await.unwrap();
    }
    let mut keys = keys.lock().unwrap().clone();
    assert_eq!(keys.len(), 12);
    keys.dedup();
    assert_eq!(keys[2..], [Some(KEY.1.try_into().unwrap()), None]);
}

#[tokio::test]
async fn one_dead_host_does_not_stop_calls_to_another() {
    let breaker = Breaker::new().consecutive_failures(3).min_span(ms(0)).open_for(ms(600_000));
    let ((dead, _socket), http) = (refusing(), client(layer(quick().breaker(breaker))));
    http.get(&dead).send().await.unwrap_err();
    let error = http.get(format!("{dead}/other")).send().await.unwrap_err();
    assert!(matches!(unwrapped(&error).reason(), Some(Stop::CircuitOpen { .. })));
    assert!(http.get(echoing(&Counter::default()).await + "/200").send().await.is_ok());
}

#[tokio::test]
async fn forcing_the_policys_breaker_open_stops_every_host() {
    let (policy, requests) = (Policy::standard("test"), Counter::default());
    let (http, known, new) = (
        client(staunch::http::ClientLayer::new(policy.clone())),
        echoing(&requests).await,
        echoing(&requests).await,
    );
    http.post(format!("{known}/200")).send().await.unwrap();
    policy.circuit().force_open();
    for host in [&known, &new] {
        let error = http.post(format!("{host}/200")).send().await.unwrap_err();
        assert!(matches!(unwrapped(&error).reason(), Some(Stop::CircuitOpen { .. })));
        let state = (host.replace("http://", ""), staunch::breaker::State::ForcedOpen);
        assert!(policy.states_by_key::<String>().contains(&state));
    }
    assert_eq!(requests.get(), 1);
}

#[tokio::test]
async fn a_refusal_that_follows_a_charge_does_not_invite_a_keyless_post_again() {
    let (charges, shipping) = (Counter::default(), Policy::standard("shipping"));
    shipping.circuit().force_open();
    let counted = charges.clone();
    let handler = async move || {
        counted.bump();
        shipping.call(|| async { std::io::Result::Ok(()) }).await?;
        Ok::<_, Problem>(())
    };
    let url = serve(Router::new().route("/", any(handler))).await;
    let response = client(layer(quick())).post(url).send().await.unwrap();
    assert_eq!((response.status().as_u16(), charges.get()), (503, 1));
    assert_eq!(response.headers()["retry-after"], "5");
}

#[tokio::test]
async fn a_forwarded_429_after_a_charge_does_not_invite_a_keyless_post_again() {
    let charges = Counter::default();
    let counted = charges.clone();
    let handler = async move || {
        counted.bump();
        staunch::Error::failed(StatusCode::TOO_MANY_REQUESTS, Class::Permanent)
    };
    let url = serve(Router::new().route("/", any(handler))).await;
    let response = client(layer(quick())).post(url).send().await.unwrap();
    assert_eq!((response.status().as_u16(), charges.get()), (429, 1));
}

#[tokio::test]
async fn the_last_response_shows_earlier_doubt_and_the_key_that_was_added() {
    for (first, in_doubt) in
        [(StatusCode::BAD_GATEWAY, true), (StatusCode::TOO_MANY_REQUESTS, false)]
    {
        let hits = Counter::default();
        let handler = async move |headers: HeaderMap| {
            let status = if hits.bump() == 1 { first } else { StatusCode::TOO_MANY_REQUESTS };
            (status, [("seen", headers["idempotency-key"].clone())])
        };
        let url = serve(Router::new().route("/", any(handler))).await;
        let response =
            client(layer(quick()).add_idempotency_keys()).post(url).send().await.unwrap();
        assert_eq!(response.headers().contains_key("x-effect"), in_doubt);
        assert_eq!(response.headers()["idempotency-key"], response.headers()["seen"]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_retried_status_undercuts_its_hint() {
    for status in [408, 429, 500, 502, 503, 504] {
        for hint in [("retry-after", "4.5"), ("retry-after-ms", "4500")] {
            let (began, sent) = (tokio::time::Instant::now(), Counter::default());
            let server = tower::service_fn(|_| {
                let response = match sent.bump() {
                    1 => http::Response::builder().status(status).header(hint.0, hint.1),
                    _ => http::Response::builder(),
                };
                std::future::ready(Ok::<_, std::convert::Infallible>(response.body(()).unwrap()))
            });
            let request = http::Request::get("http://shop.test").body(()).unwrap();
            let client = layer(Policy::builder("test").standard()).layer(server);
            assert_eq!(client.oneshot(request).await.unwrap().status(), 200);
            assert!(began.elapsed().as_millis() >= 4500, "{status} {hint:?}");
        }
    }
}

#[tokio::test]
async fn layers_on_one_policy_share_a_hosts_breaker_however_it_is_spelled() {
    let policy = Policy::standard("test");
    let server =
        tower::service_fn(|_| async { Ok::<_, std::convert::Infallible>(http::Response::new(())) });
    let urls = ["http://shop.test", "http://SHOP.test:80", "https://shop.test:443/"];
    let clients = urls.map(|_| staunch::http::ClientLayer::new(policy.clone()).layer(server));
    for (client, url) in clients.iter().zip(urls) {
        client.clone().oneshot(http::Request::get(url).body(()).unwrap()).await.unwrap();
    }
    assert_eq!(policy.states_by_key::<String>().len(), 1);
}
