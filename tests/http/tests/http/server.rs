use std::sync::Arc;

use axum::{Extension, Router, body::Body, response::AppendHeaders, routing::post};
use bytes::Bytes;
use http::StatusCode;
use reqwest::{RequestBuilder, Response};
use staunch::{
    http::{IdempotencyKeyLayer, Problem, StoredResponse},
    idempotency::{Fingerprint, Idempotency, MemoryStore, Recovery, RedisStore},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
};

use crate::support::*;

/// Checks the response's form, and gives its status and the last part of its type.
async fn problem(response: Response) -> (u16, String) {
    assert_eq!(response.headers()["content-type"], "application/problem+json");
    let (status, body) =
        (response.status().as_u16(), response.json::<serde_json::Value>().await.unwrap());
    assert!(body["status"] == status && body["title"].is_string() && body["detail"].is_string());
    (status, body["type"].as_str().unwrap().rsplit(':').next().unwrap().into())
}

async fn refusal(request: RequestBuilder) -> (u16, String) {
    problem(request.send().await.unwrap()).await
}

#[tokio::test]
async fn a_replay_has_the_status_headers_and_body_but_no_cookie() {
    let handler = async |runs: Runs| {
        let headers = [
            ("set-cookie", "session=1"),
            ("cache-control", "no-store"),
            ("connection", "X-Hop"),
            ("x-hop", "1"),
            ("link", "</a>"),
            ("link", "</b>"),
        ];
        (StatusCode::CREATED, AppendHeaders(headers), runs.bump().to_string())
    };
    let (url, _) = behind(keyed(), handler).await;
    let first = pay(&url, "k").send().await.unwrap();
    let again = pay(&url, "\"k\"").send().await.unwrap();
    for (name, counts) in [
        ("set-cookie", [1, 0]),
        ("x-hop", [1, 0]),
        ("link", [2, 2]),
        ("idempotent-replayed", [0, 1]),
    ] {
        assert_eq!(
            [&first, &again].map(|it| it.headers().get_all(name).iter().count()),
            counts,
            "{name}"
        );
    }
    assert_eq!((again.status().as_u16(), again.text().await.unwrap()), (201, "1".into()));
}

#[tokio::test]
async fn two_accounts_with_one_key_never_see_each_others_reply() {
    let (url, _) = behind(keyed(), counting).await;
    let bob = || plain().post(&url).header("account", "bob").header("idempotency-key", "k");
    assert_eq!(send(pay(&url, "k")).await, (200, false, "1".into()));
    assert_eq!(send(bob()).await, (200, false, "2".into()));
    assert_eq!(send(pay(&url, "k")).await, (200, true, "1".into()));
    assert_eq!(send(bob()).await, (200, true, "2".into()));
}

#[tokio::test]
async fn the_fingerprint_covers_method_path_query_and_body() {
    let (url, runs) = behind(keyed(), counting).await;
    let json = |path: &str, body: &'static str| {
        pay(&format!("{url}{path}"), "k")
            .header("content-type", "Application/JSON; charset=utf-8")
            .body(body)
    };
    send(json("/pay", r#"{"a":1,"b":1234567890123456789}"#)).await;
    let same = r#" { "b": 1234567890123456789, "a": 1 }"#;
    assert!(send(json("/pay", same)).await.1);

    let mut patch = json("/pay", same).build().unwrap();
    *patch.method_mut() = http::Method::PATCH;
    for other in [
        json("/refund", same),
        json("/pay?to=bob", same),
        json("/pay", r#"{"a":1,"b":1234567890123456790}"#),
        json("/pay", r#"{"a":2,"a":1,"b":1234567890123456789}"#),
        json("/pay", "{broken"),
        pay(&format!("{url}/pay"), "k").body(same),
        RequestBuilder::from_parts(plain(), patch),
    ] {
        assert_eq!(refusal(other).await, (422, "key_mismatch".into()));
    }
    assert_eq!(runs.get(), 1);

    let broken = || pay(&url, "other").header("content-type", "application/json").body("{broken");
    assert_eq!((send(broken()).await.1, send(broken()).await.1), (false, true));
}

#[tokio::test]
async fn nested_routers_keep_their_prefixes_apart() {
    let shop = Router::new().route("/pay", post(async || "paid")).layer(keyed());
    let url = serve(Router::new().nest("/eu", shop.clone()).nest("/us", shop)).await;
    assert_eq!(send(pay(&format!("{url}/eu/pay"), "k")).await.0, 200);
    assert_eq!(send(pay(&format!("{url}/us/pay"), "k")).await.0, 422);
}

#[tokio::test]
async fn bad_requests_are_refused_and_safe_methods_pass() {
    let (url, runs) = behind(keyed().required(), counting).await;
    assert_eq!(
        refusal(plain().post(&url).header("account", "ada")).await,
        (400, "missing_key".into())
    );
    for request in
        [pay(&url, ""), pay(&url, &"k".repeat(256)), pay(&url, "a").header("idempotency-key", "b")]
    {
        assert_eq!(refusal(request).await, (400, "invalid_key".into()));
    }
    let from = |account: &str| {
        plain().post(&url).header("idempotency-key", "k").header("account", account)
    };
    for nobody in [plain().post(&url).header("idempotency-key", "k"), from("")] {
        assert_eq!(refusal(nobody).await, (401, "unknown_caller".into()));
    }
    assert_eq!(refusal(from(&"a".repeat(300))).await, (500, "misconfigured".into()));
    assert_eq!(runs.get(), 0);

    for count in ["1", "2"] {
        assert_eq!(
            send(plain().get(&url).header("idempotency-key", "k")).await,
            (200, false, count.into())
        );
    }
    let (optional, _) = behind(keyed(), counting).await;
    assert_eq!(send(plain().post(&optional)).await.0, 200);
}

/// Serves a handler that waits for a permit of the semaphore.
async fn gated(layer: IdempotencyKeyLayer) -> (String, Counter, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let waits_at = gate.clone();
    let handler = async move |runs: Runs| {
        let run = runs.bump();
        let _ = waits_at.acquire().await;
        run.to_string()
    };
    let (url, runs) = behind(layer, handler).await;
    (url, runs, gate)
}

#[tokio::test]
async fn a_handler_whose_client_left_finishes_and_the_retry_gets_its_response() {
    let (url, runs, gate) = gated(keyed()).await;
    tokio::select! { _ = pay(&url, "k").send() => unreachable!(), () = runs.reaches(1) => {} }

    let early = pay(&url, "k").send().await.unwrap();
    assert_eq!(early.headers()["retry-after"], "1");
    assert_eq!(problem(early).await, (409, "key_in_progress".into()));
    assert_eq!(refusal(pay(&url, "k").body("other")).await.0, 422);

    gate.add_permits(1);
    let retrying = client(layer(quick()));
    let response = retrying.execute(pay(&url, "k").build().unwrap()).await.unwrap();
    assert_eq!((response.text().await.unwrap(), runs.get()), ("1".into(), 1));
}

#[tokio::test]
async fn duplicates_can_wait_instead() {
    let (url, runs, gate) = gated(keyed().wait()).await;
    let release = async {
        runs.reaches(1).await;
        tokio::time::sleep(ms(100)).await;
        gate.add_permits(1);
    };
    let (replies, ()) = tokio::join!(
        futures_util::future::join_all((0..20).map(|_| send(pay(&url, "k")))),
        release
    );
    assert!(replies.iter().all(|(status, _, body)| (*status, &**body) == (200, "1")));
    assert_eq!(replies.iter().filter(|reply| !reply.1).count(), 1);
}

#[tokio::test]
async fn a_panic_leaves_doubt_that_our_client_does_not_retry_and_an_operator_can_settle() {
    let records = Idempotency::new("test", MemoryStore::new());
    let handler = async |runs: Runs| assert!(runs.bump() == 0, "on purpose");
    let (url, runs) = behind(keyed_by(records.clone()), handler).await;
    pay(&url, "k").send().await.unwrap_err();
    let doubt = testkit::wait_for("doubt", || async {
        records.in_doubt(None, 1).await.unwrap().items.pop()
    })
    .await;

    let events = staunch::testing::Recorder::new();
    let response = client(layer(quick().listener(events.listener())))
        .execute(pay(&url, "k").build().unwrap())
        .await;
    assert_eq!(problem(response.unwrap()).await, (500, "key_in_doubt".into()));
    assert_eq!(events.events().len(), 1);

    let found = StoredResponse::from(http::Response::new("paid after all"));
    records.resolve(&doubt, Recovery::Found(found)).await.unwrap();
    assert_eq!((send(pay(&url, "k")).await, runs.get()), ((200, true, "paid after all".into()), 1));
}

#[tokio::test]
async fn a_store_outage_is_a_503_and_the_handler_does_not_run() {
    let mut redis = testkit::RedisConfig::new().durable().start().await;
    let records = Idempotency::new("test", RedisStore::connect(redis.url()).await.unwrap());
    let (url, runs) = behind(keyed_by(records), counting).await;
    redis.kill();
    assert_eq!((refusal(pay(&url, "k")).await, runs.get()), ((503, "key_store".into()), 0));
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_before_it_has_all_arrived() {
    let (url, runs) = behind(keyed(), counting).await;
    let chunk = format!("{:x}\r\n{}\r\n", 2 * 1024 * 1024 + 1, "x".repeat(2 * 1024 * 1024 + 1));
    // Neither body ever ends.
    for (framing, start) in
        [("content-length: 2097153", ""), ("transfer-encoding: chunked", &chunk)]
    {
        let mut socket = tokio::net::TcpStream::connect(&url["http://".len()..]).await.unwrap();
        let head = format!(
            "POST / HTTP/1.1\r\nhost: x\r\naccount: a\r\nidempotency-key: k\r\n{framing}\r\n\r\n"
        );
        socket.write_all((head + start).as_bytes()).await.unwrap();
        let mut status = [0; 12];
        socket.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
    assert_eq!(runs.get(), 0);
    assert_eq!(send(pay(&url, "k").body(vec![0; 2 * 1024 * 1024])).await.0, 200);
}

#[tokio::test]
async fn a_large_or_streamed_response_reaches_its_client_and_its_key_never_runs_again() {
    use futures_util::{StreamExt, stream};
    let handler = async |runs: Runs, uri: http::Uri| {
        runs.bump();
        match uri.path() {
            "/large" => Body::from(vec![b'x'; 3 << 20]),
            _ => Body::from_stream(
                stream::iter([std::io::Result::Ok("first")]).chain(stream::pending()),
            ),
        }
    };
    let (url, runs) = behind(keyed(), handler).await;
    let (large, endless) = (|| pay(&format!("{url}/large"), "a"), || pay(&url, "b"));
    assert_eq!(send(large()).await.2.len(), 3 << 20);
    assert_eq!(endless().send().await.unwrap().chunk().await.unwrap().unwrap(), "first");
    for again in [large(), endless()] {
        assert_eq!(refusal(again).await, (410, "key_unreplayable".into()));
    }
    assert_eq!(runs.get(), 2);
}

#[tokio::test]
async fn the_stored_form_of_requests_and_responses_is_fixed() {
    use staunch::idempotency::{Key, codec::Raw};
    let records = Idempotency::new("test", MemoryStore::new());
    let (url, _) =
        behind(keyed_by(records.clone()), async || ([("content-type", "a/b")], "hi")).await;
    send(pay(&format!("{url}/pay?x=1"), "k").body("order")).await;

    let request =
        Fingerprint::of_bytes(format!("POST /pay?x=1 {}", Fingerprint::of_bytes("order")));
    let key = Key::once_per_id_with("k", request).unwrap().scope("ada");
    let stored =
        records.call().codec(Raw).run(&key, || async { Err::<Bytes, _>(()) }).await.unwrap();
    let expected = b"\x01\x0c\t\x06status\xd8\t\x07headers\x0b\x0b\n\x0ccontent-type\n\x03a/b\r\
                     \x0b\n\x0econtent-length\n\x012\r\r\t\x04body\n\x02hi\r";
    assert_eq!(stored.value, &expected[..]);
}

#[tokio::test]
async fn the_question_mark_works_on_idempotency_errors_in_a_handler() {
    use staunch::idempotency::Key;
    let records = Idempotency::new("test", MemoryStore::new());
    let handler = async move |uri: http::Uri, body: String| {
        let key = Key::once_per_id(&uri.path()[1..], &body)?;
        let work = || async { if body == "fail" { Err("secret") } else { Ok("done".to_owned()) } };
        Ok::<_, Problem>(records.run(&key, work).await?.value)
    };
    let url = serve(Router::new().fallback(handler)).await;
    for (id, body, status) in
        [("a", "1", 200), ("a", "2", 422), ("", "1", 400), ("b", "fail", 502), ("b", "fail", 500)]
    {
        let (got, _, text) = send(plain().post(format!("{url}/{id}")).body(body)).await;
        assert!(got == status && !text.contains("secret"), "{got} {text}");
    }
}

#[tokio::test]
async fn the_layer_twice_acts_once() {
    let (layer, runs) = (keyed(), Counter::default());
    let app = Router::new().route("/", post(counting).layer(layer.clone())).layer(layer);
    let url = serve(app.layer(Extension(runs))).await;
    assert_eq!(send(pay(&url, "k")).await, (200, false, "1".into()));
    assert_eq!(send(pay(&url, "k")).await, (200, true, "1".into()));
}

#[tokio::test]
async fn a_handler_that_is_safe_to_rerun_runs_again_after_a_panic() {
    let handler = async |runs: Runs| assert!(runs.bump() > 1, "on purpose");
    let (url, runs) = behind(keyed().safe_to_rerun().wait(), handler).await;
    pay(&url, "k").send().await.unwrap_err();
    assert_eq!(
        (send(pay(&url, "k")).await.1, send(pay(&url, "k")).await.1, runs.get()),
        (false, true, 2)
    );
}

#[tokio::test]
async fn a_request_that_matched_no_route_stores_nothing() {
    let layer = keyed();
    let old =
        serve(Router::new().route("/get", axum::routing::get(async || ())).layer(layer.clone()));
    let new = Router::new().route("/{any}", post(async || StatusCode::NOT_FOUND)).layer(layer);
    let (old, new) = (old.await, serve(new).await);
    for (path, status) in [("/pay", 404), ("/get", 405)] {
        assert_eq!(send(pay(&format!("{old}{path}"), path)).await.0, status);
        // The handler's own 404 is a result.
        let again = || send(pay(&format!("{new}{path}"), path));
        assert_eq!((again().await.1, again().await.1), (false, true));
    }
}

#[tokio::test]
async fn a_small_response_of_unknown_length_is_stored() {
    let chunks = || futures_util::stream::iter(["one", "two"].map(std::io::Result::Ok));
    let (url, _) = behind(keyed(), async move || Body::from_stream(chunks())).await;
    assert_eq!(send(pay(&url, "k")).await, (200, false, "onetwo".into()));
    assert_eq!(send(pay(&url, "k")).await, (200, true, "onetwo".into()));
}

#[tokio::test]
async fn a_form_with_a_new_boundary_is_the_same_request() {
    let (url, runs) = behind(keyed(), counting).await;
    let form = |boundary: &str, cents: &str| {
        let part = format!("Content-Disposition: form-data; name=\"cents\"\r\n\r\n{cents}");
        let body = format!("--{boundary}\r\n{part}\r\n--{boundary}--\r\n");
        let kind = format!("multipart/form-data; boundary=\"{boundary}\"");
        send(pay(&url, "k").header("content-type", kind).body(body))
    };
    form("first", "250").await;
    assert!(form("another", "250").await.1);
    assert_eq!((form("another", "999").await.0, runs.get()), (422, 1));
}

#[tokio::test]
async fn a_limit_outside_the_layer_counts_a_handler_until_it_ends() {
    let (gate, runs) = (Arc::new(Semaphore::new(0)), Counter::default());
    let (waits_at, counted) = (gate.clone(), runs.clone());
    let handler = async move || {
        counted.bump();
        drop(waits_at.acquire().await);
    };
    let limit = staunch::Bulkhead::new(2).queue(0).build("api").unwrap();
    let limited = tower::ServiceBuilder::new()
        .layer(axum::error_handling::HandleErrorLayer::new(
            async |error: staunch::Error<std::convert::Infallible>| Problem::from(error),
        ))
        .layer(staunch::LimitLayer::new(limit))
        .layer(staunch::LiftLayer::new());
    let url = serve(Router::new().route("/", post(handler)).layer(keyed()).layer(limited)).await;
    for key in 0..10 {
        drop(pay(&url, &key.to_string()).timeout(ms(200)).send().await);
    }
    assert_eq!(runs.get(), 2);
    gate.add_permits(1);
    testkit::wait_until("room", || async { send(pay(&url, "last")).await.0 == 200 }).await;
}

#[tokio::test]
async fn responses_are_stored_through_the_codec() {
    use staunch::idempotency::codec::{Codec, CodecError, Serde};
    struct Inverted(Counter);
    let invert = |bytes: Bytes| bytes.iter().map(|byte| !byte).collect::<Bytes>();
    impl Codec<StoredResponse> for Inverted {
        fn encode(&self, response: &StoredResponse) -> Result<Bytes, CodecError> {
            self.0.bump();
            Ok(Serde.encode(response)?.iter().map(|byte| !byte).collect())
        }

        fn decode(&self, bytes: Bytes) -> Result<StoredResponse, CodecError> {
            Serde.decode(bytes.iter().map(|byte| !byte).collect())
        }
    }
    let (records, encoded) = (Idempotency::new("test", MemoryStore::new()), Counter::default());
    let handler = async |status: String| (status.parse::<StatusCode>().unwrap(), "secret");
    let (url, _) =
        behind(keyed_by(records.clone()).codec(Inverted(encoded.clone())), handler).await;
    for status in ["200", "200", "500", "500"] {
        assert_eq!(send(pay(&url, status).body(status)).await.2, "secret");
    }
    let kept = records.in_doubt(None, 1).await.unwrap().items[0].reply().unwrap().clone();
    assert!(encoded.get() == 2 && invert(kept).windows(6).any(|it| it == b"secret"));
}
