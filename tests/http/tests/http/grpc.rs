use std::{pin::Pin, time::Duration};

use staunch::{
    Class, Deadline, Policy, Stop,
    http::{
        DeadlineLayer, IdempotencyKeyLayer, StoredResponse,
        grpc::{ChannelLayer, Statuses, may_have_taken_effect, send_deadline},
    },
    idempotency::{Idempotency, MemoryStore, Recovery},
};
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_client::HealthClient,
    health_server::{Health, HealthServer},
};
use tower::Layer;

use crate::support::*;

/// Does what the request's one field says. The health service needs no code generation.
struct Obedient(Counter);

#[tonic::async_trait]
impl Health for Obedient {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        self.0.bump();
        match request.get_ref().service.split(' ').collect::<Vec<_>>()[..] {
            ["remaining"] => {
                let status = Deadline::current().remaining().unwrap().as_secs() as i32;
                Ok(Response::new(HealthCheckResponse { status }))
            }
            ["slow"] => {
                tokio::time::sleep(ms(300)).await;
                Ok(Response::new(HealthCheckResponse { status: self.0.get() as i32 }))
            }
            ["hang"] => std::future::pending().await,
            ["limited"] => Err(Stop::rate_limited(ms(3)))?,
            ["forwarded"] => {
                Err(staunch::Error::failed(Status::aborted("inner"), Class::Conflict))?
            }
            ["open"] => {
                let policy = Policy::standard("inner");
                policy.circuit().force_open();
                Ok(policy.classify(Statuses).call(std::future::pending).await?)
            }
            [code, ref pushback @ ..] => {
                let mut status = Status::new(code.parse::<i32>().unwrap().into(), "asked for");
                for millis in pushback {
                    status.metadata_mut().insert("grpc-retry-pushback-ms", millis.parse().unwrap());
                }
                Err(status)
            }
            [] => unreachable!(),
        }
    }

    type WatchStream =
        Pin<Box<dyn futures_util::Stream<Item = Result<HealthCheckResponse, Status>> + Send>>;

    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("not needed"))
    }
}

fn start(longest: Duration) -> (Channel, Counter) {
    start_with(longest, keys(Idempotency::new("test", MemoryStore::new())))
}

fn keys(records: Idempotency) -> IdempotencyKeyLayer {
    IdempotencyKeyLayer::new(records, |_| Some("ada".into()))
}

fn start_with(longest: Duration, keys: IdempotencyKeyLayer) -> (Channel, Counter) {
    let (incoming, calls) =
        (TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap(), Counter::default());
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let server = Server::builder().layer(DeadlineLayer::new(longest)).layer(keys);
    tokio::spawn(server.serve_with_incoming(HealthServer::new(Obedient(calls.clone())), incoming));
    (Channel::from_shared(url).unwrap().connect_lazy(), calls)
}

async fn ask(channel: &Channel, what: &str) -> Result<i32, Status> {
    let mut client = HealthClient::with_interceptor(channel.clone(), send_deadline);
    Ok(client.check(HealthCheckRequest { service: what.into() }).await?.get_ref().status)
}

#[tokio::test]
async fn the_code_and_the_pushback_decide_what_is_retried() {
    let ((channel, calls), policy) = (start(ms(60_000)), quick().build().unwrap());
    let code = |code: Code, pushback: &str| format!("{} {pushback}", code as i32).trim().to_owned();
    for (what, plain, idempotent) in [
        (code(Code::Unavailable, ""), 1, 3),
        (code(Code::Unavailable, "2"), 1, 3),
        (code(Code::Unavailable, "-1"), 1, 1),
        (code(Code::Unavailable, "3600000"), 1, 1),
        (code(Code::ResourceExhausted, ""), 1, 3),
        (code(Code::ResourceExhausted, "2"), 3, 3),
        (code(Code::Aborted, ""), 1, 1),
        (code(Code::Internal, ""), 1, 3),
        (code(Code::InvalidArgument, ""), 1, 1),
        (code(Code::DataLoss, ""), 1, 1),
        ("limited".into(), 1, 3),
        ("forwarded".into(), 1, 1),
    ] {
        let call = policy.classify(Statuses);
        call.call(|| ask(&channel, &what)).await.unwrap_err();
        assert_eq!(calls.take(), plain, "{what}");
        call.idempotent().call(|| ask(&channel, &what)).await.unwrap_err();
        assert_eq!(calls.take(), idempotent, "{what}");
    }
}

#[tokio::test]
async fn a_refused_connection_had_no_effect() {
    let (url, _socket) = refusing();
    let channel = Channel::from_shared(url).unwrap().connect_lazy();
    let error =
        quick().build().unwrap().classify(Statuses).call(|| ask(&channel, "")).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::AttemptsExhausted), false)
    );
}

#[tokio::test]
async fn a_stop_on_the_server_reaches_the_client_with_its_hint() {
    let (channel, _) = start(ms(60_000));
    let once = Policy::builder("once").build().unwrap();
    let error = once.classify(Statuses).call(|| ask(&channel, "open")).await.unwrap_err();
    assert_eq!(error.last().unwrap().code(), Code::Unavailable);
    assert_eq!(error.class(), Class::Overloaded { retry_after: Some(ms(5000)) });
}

#[tokio::test]
async fn the_deadline_goes_out_as_grpc_timeout_and_the_server_obeys_it() {
    let (channel, _) = start(ms(1_000_000));
    let left = Deadline::after(ms(100_000)).scope(ask(&channel, "remaining")).await.unwrap();
    assert!((50..=100).contains(&left));
    assert!((500..=1000).contains(&ask(&channel, "remaining").await.unwrap()));
    assert_eq!(ask(&start(ms(50)).0, "hang").await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn aborted_is_retried_only_by_a_closure_that_starts_over() {
    let ((channel, calls), policy) = (start(ms(60_000)), quick().build().unwrap());
    policy.classify(Statuses.starts_over()).call(|| ask(&channel, "10")).await.unwrap_err();
    assert_eq!(calls.get(), 3);
}

async fn ask_through(
    layer: &ChannelLayer,
    channel: &Channel,
    what: &str,
    key: Option<&str>,
) -> Result<i32, Status> {
    let mut request = Request::new(HealthCheckRequest { service: what.into() });
    if let Some(key) = key {
        request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    }
    Ok(HealthClient::new(layer.layer(channel.clone())).check(request).await?.get_ref().status)
}

#[tokio::test]
async fn a_keyed_call_that_times_out_gets_the_first_runs_reply() {
    let (channel, calls) = start(ms(60_000));
    let layer = ChannelLayer::new(quick().attempt_timeout(ms(200)).build().unwrap());
    let keyed = layer.clone().add_idempotency_keys().send_deadline();
    assert_eq!(ask_through(&keyed, &channel, "slow", None).await.unwrap(), 1);

    let unkeyed = ask_through(&layer, &channel, "slow", None).await.unwrap_err();
    assert_eq!((may_have_taken_effect(&unkeyed), calls.get()), (true, 2));
}

#[tokio::test]
async fn the_channel_retries_only_what_is_safe() {
    let ((channel, calls), policy) = (start(ms(60_000)), quick().build().unwrap());
    let layer = ChannelLayer::new(policy);
    let idempotent = layer.clone().idempotent_if(|path| path.ends_with("/Check"));
    for (layer, what, attempts) in [(&layer, "14", 1), (&layer, "8 2", 3), (&idempotent, "14", 3)] {
        let status = ask_through(layer, &channel, what, None).await.unwrap_err();
        assert_eq!((status.message(), calls.take()), ("asked for", attempts));
    }
    let (url, _socket) = refusing();
    let dead = Channel::from_shared(url).unwrap().connect_lazy();
    let status = ask_through(&layer, &dead, "", None).await.unwrap_err();
    assert_eq!((status.code(), may_have_taken_effect(&status)), (Code::Unavailable, false));
}

#[tokio::test]
async fn a_keyed_failure_is_in_doubt_until_the_hook_settles_it() {
    use prost::Message;
    let found = StoredResponse::grpc(&HealthCheckResponse { status: 7 }.encode_to_vec());
    let records = Idempotency::new("test", MemoryStore::new()).settle_after(ms(50));
    let hook = move |_| std::future::ready(Recovery::Found(found.clone()));
    let (channel, calls) = start_with(ms(60_000), keys(records.clone()).recover(hook));
    let layer = ChannelLayer::new(quick().build().unwrap());

    let status = ask_through(&layer, &channel, "14", Some("k")).await.unwrap_err();
    assert!(may_have_taken_effect(&status));
    assert_ne!(status.code(), Code::Unavailable, "other clients would retry it");
    let settled = || async { ask_through(&layer, &channel, "14", Some("k")).await.ok() };
    assert_eq!((testkit::wait_for("the hook's answer", settled).await, calls.get()), (7, 1));
}
