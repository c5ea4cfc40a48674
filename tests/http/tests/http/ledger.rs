//! Handlers, clients and network faults drawn at random, checked against a ledger of effects.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::{Path, State},
    response::{IntoResponse, Redirect, Response},
    routing::{any, post},
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reqwest_middleware::ClientBuilder;
use staunch::{
    Class, Error, Stop,
    http::{ClientLayer, Problem, RequireSuccess, Responses},
    idempotency::{Claim, Idempotency, Key, MemoryStore, Status},
};
use testkit::Proxy;
use tower::{Layer, ServiceExt};

use crate::support::*;

const CASES: u64 = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Succeeds,
    Status(u16),
    /// A 429 or a 503 that reads as a refusal. With no key layer to correct it, a handler may give
    /// it only before its effects.
    Refusal(u16),
    OpenBreaker,
    Forwarded429,
    Panics,
    Slow,
    RedirectsTo(&'static str),
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Middleware,
    Layer,
    Closure,
    ErrorForStatus,
    RequireSuccess,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    effects: u8,
    /// What the handler does after `ends_after` effects, in its first `bad_runs` runs.
    ending: Ending,
    ends_after: u8,
    bad_runs: u8,
    in_steps: bool,
    keyed: bool,
    form: Form,
    reports_redirects: bool,
}

impl Case {
    fn draw(seed: u64) -> Self {
        use Ending::*;
        let dice = &mut StdRng::seed_from_u64(seed);
        let (effects, keyed) = (dice.random_range(0..=3), dice.random_bool(0.6));
        let endings = [
            [Succeeds, OpenBreaker, Forwarded429, Panics, Slow],
            [Status(408), Status(500), Status(503), Refusal(429), Refusal(503)],
            ["/busy", "/done", "/dead", "myapp://done", "/busy"].map(RedirectsTo),
        ];
        let ending = *endings.as_flattened().choose(dice).unwrap();
        let ends_after = match ending {
            Refusal(_) if !keyed => 0,
            _ => dice.random_range(0..=effects),
        };
        let forms = [
            Form::Middleware,
            Form::Layer,
            Form::Closure,
            Form::ErrorForStatus,
            Form::RequireSuccess,
        ];
        let (form, bad_runs) = (*forms.choose(dice).unwrap(), dice.random_range(1..=3));
        let (in_steps, reports_redirects) = (keyed && dice.random(), dice.random());
        Self { effects, ending, ends_after, bad_runs, in_steps, keyed, form, reports_redirects }
    }
}

struct Shop {
    records: Idempotency,
    /// How often each case has had each of its effects.
    ledger: Mutex<HashMap<u64, [u8; 3]>>,
    runs: Mutex<HashMap<u64, u8>>,
}

async fn handle(State(shop): State<Arc<Shop>>, Path(seed): Path<u64>) -> Result<Response, Problem> {
    let case = Case::draw(seed);
    let run = *shop.runs.lock().unwrap().entry(seed).and_modify(|it| *it += 1).or_default();
    let key = match Claim::current().filter(|_| case.in_steps) {
        Some(claim) => Some(claim.key_for_steps().await?),
        None => None,
    };
    for done in 0..=case.effects {
        match case.ending {
            _ if done != case.ends_after || run >= case.bad_runs => {}
            Ending::Succeeds => {}
            Ending::Slow => tokio::time::sleep(ms(400)).await,
            Ending::Status(status) => {
                return Ok(StatusCode::from_u16(status).unwrap().into_response());
            }
            Ending::Refusal(status) => {
                let status = StatusCode::from_u16(status).unwrap();
                return Ok((status, [("retry-after", 0)]).into_response());
            }
            Ending::OpenBreaker => Err(Stop::circuit_open(ms(0)))?,
            Ending::Forwarded429 => {
                return Ok(
                    Error::failed(StatusCode::TOO_MANY_REQUESTS, Class::Permanent).into_response()
                );
            }
            Ending::Panics => std::panic::resume_unwind(Box::new(())),
            Ending::RedirectsTo(target) => return Ok(Redirect::to(target).into_response()),
        }
        let effect = async || {
            shop.ledger.lock().unwrap().entry(seed).or_default()[usize::from(done)] += 1;
            Ok::<_, Class>(())
        };
        match &key {
            _ if done == case.effects => {}
            Some(key) => shop.records.step(&done.to_string()).run(key, effect).await?.value,
            None => effect().await.unwrap(),
        }
    }
    Ok(().into_response())
}

/// Makes the call, and says whether the caller was told that it had no effect.
async fn is_told_no_effect(seed: u64, url: &str, clients: &[reqwest::Client; 2]) -> bool {
    let (case, policy) = (Case::draw(seed), quick().attempt_timeout(ms(300)).build().unwrap());
    let http = &clients[usize::from(case.reports_redirects)];
    let request = || {
        let request = http.post(format!("{url}/{seed}")).header("account", "ada");
        if case.keyed { request.header("idempotency-key", seed) } else { request }
    };
    let is_refusal =
        |it: reqwest::Response| !it.status().is_success() && !it.headers().contains_key("x-effect");
    let (layer, call) = (ClientLayer::new(policy.clone()), policy.classify(Responses));
    let call = call.idempotent_if(case.keyed);
    let error = match case.form {
        Form::Middleware => {
            let client = ClientBuilder::new(http.clone()).with(layer).build();
            let result = client.execute(request().build().unwrap()).await;
            return result.map_or_else(|it| !unwrapped(&it).may_have_taken_effect(), is_refusal);
        }
        Form::Layer => {
            let result = layer.layer(http.clone()).oneshot(request().build().unwrap()).await;
            return result.map_or_else(|it| !it.may_have_taken_effect(), is_refusal);
        }
        Form::Closure => call.call(|| request().send()).await.err(),
        Form::ErrorForStatus => {
            call.call(|| async { request().send().await?.error_for_status() }).await.err()
        }
        Form::RequireSuccess => {
            let result = call.call(|| async { request().send().await?.require_success() }).await;
            return result.is_err_and(|it| !it.may_have_taken_effect());
        }
    };
    error.is_some_and(|it| !it.may_have_taken_effect())
}

#[tokio::test]
async fn no_effect_doubles_no_refusal_is_false_and_no_key_is_lost() {
    let records = Idempotency::new("shop", MemoryStore::new());
    let shop = Arc::new(Shop {
        records: records.clone(),
        ledger: Mutex::default(),
        runs: Mutex::default(),
    });
    let (dead, _socket) = refusing();
    let app = Router::new()
        .route("/{seed}", post(handle).layer(keyed_by(records.clone()).in_steps()))
        .route("/done", any(async || ()))
        .route("/busy", any(async || StatusCode::TOO_MANY_REQUESTS))
        .route("/dead", any(async move || Redirect::to(&dead)));
    let url = serve(app.with_state(shop.clone())).await;
    let proxy = Proxy::start(url.rsplit(':').next().unwrap().parse().unwrap(), 1).await;
    proxy.drop_replies(0.15);

    let (url, clients) = (&format!("http://127.0.0.1:{}", proxy.port()), &[plain(), reporting()]);
    let calls = stream::iter(0..CASES).map(|seed| is_told_no_effect(seed, url, clients));
    let told: Vec<_> = calls.buffered(100).collect().await;
    records.shutdown().await;

    let listed = records.in_doubt(None, 10_000).await.unwrap().items;
    let ledger = shop.ledger.lock().unwrap().clone();
    for (seed, &told_no_effect) in (0..).zip(&told) {
        let (case, effects) = (Case::draw(seed), ledger.get(&seed).copied().unwrap_or_default());
        assert!(effects.iter().all(|count| *count <= 1), "doubled: {seed} {case:?}");
        assert!(!told_no_effect || effects == [0; 3], "a false refusal: {seed} {case:?}");
        let key = Key::once_per_id(seed.to_string(), &()).unwrap().scope("ada");
        match records.inspect(&key).await.unwrap().map(|it| it.status) {
            None => assert!(!case.keyed || effects == [0; 3], "freed: {seed} {case:?}"),
            Some(Status::Done { .. }) => {}
            Some(_) => assert!(listed.iter().any(|it| it.key().id() == key.id()), "lost: {case:?}"),
        }
    }
    assert!(told.contains(&true) && !listed.is_empty());
}
