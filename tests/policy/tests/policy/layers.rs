use std::task::{Context, Poll};

use staunch::{
    Breaker, BreakerLayer, Bulkhead, Class, Error, FallbackLayer, IdempotencyLayer, LiftLayer,
    LimitLayer, Policy, PolicyLayer, RetryLayer, Stop, TimeoutLayer,
    idempotency::{Idempotency, Key, MemoryStore},
};
use tower::{
    Layer, Service, ServiceBuilder, ServiceExt, service_fn,
    util::{BoxCloneService, BoxCloneServiceLayer},
};

use crate::support::*;

type Stack = BoxCloneService<u32, u32, Error<Class>>;

fn lifted(backend: &Backend) -> Stack {
    let backend = backend.clone();
    BoxCloneService::new(LiftLayer::new().layer(service_fn(move |_| backend.call())))
}

fn retry_layer() -> RetryLayer {
    RetryLayer::new(every(ms(10)).build("test").unwrap())
}

/// The four layers over `backend`, in each of their 24 orders.
fn in_every_order(backend: impl Fn() -> Backend) -> impl Iterator<Item = (Stack, Backend)> {
    let orders = (0..256).map(|code| [code & 3, code >> 2 & 3, code >> 4 & 3, code >> 6]);
    orders.filter(|order| (0..4).all(|layer| order.contains(&layer))).map(move |order| {
        let (charges, backend) = (Idempotency::new("charge", MemoryStore::new()), backend());
        let key = |order: &u32| Key::once_per_id(order.to_string(), &());
        let layers = [
            BoxCloneServiceLayer::new(retry_layer()),
            BoxCloneServiceLayer::new(BreakerLayer::new(Breaker::new().build("test").unwrap())),
            BoxCloneServiceLayer::new(TimeoutLayer::new(secs(1))),
            BoxCloneServiceLayer::new(IdempotencyLayer::new(charges, key).all_or_nothing()),
        ];
        (order.iter().fold(lifted(&backend), |inner, index| layers[*index].layer(inner)), backend)
    })
}

#[tokio::test(start_paused = true)]
async fn every_order_of_layers_gives_the_same_flat_outcomes() {
    for (stack, backend) in in_every_order(|| Backend::instant([Err(Class::Transient), Ok(7)])) {
        assert_eq!(stack.clone().oneshot(1).await.unwrap(), 7);
        assert_eq!((stack.oneshot(1).await.unwrap(), backend.count()), (7, 2));
    }
    for (stack, _) in in_every_order(|| Backend::failing(Class::Permanent)) {
        assert!(matches!(
            stack.oneshot(1).await,
            Err(Error::Failed { error: Class::Permanent, .. })
        ));
    }
    for (stack, backend) in in_every_order(|| Backend::failing(Class::Transient)) {
        let error = stack.oneshot(1).await.unwrap_err();
        assert_eq!(
            (error.reason(), error.last()),
            (Some(Stop::AttemptsExhausted), Some(&Class::Transient))
        );
        assert_eq!((backend.count(), error.may_have_taken_effect()), (3, false));
    }
    for (stack, backend) in in_every_order(Backend::hanging) {
        assert!(stack.clone().oneshot(1).await.unwrap_err().may_have_taken_effect());
        assert_eq!(backend.age(), 1000);
        let reason = stack.oneshot(1).await.unwrap_err().reason();
        // A timeout outside the key's layer leaves the first request running, so this waits for it.
        let in_doubt = Stop::Idempotency(staunch::KeyRefusal::InDoubt);
        let expected =
            [in_doubt, Stop::AttemptTimedOut, Stop::DeadlineExceeded, Stop::NotIdempotent];
        assert!(expected.map(Some).contains(&reason), "{reason:?}");
        assert_eq!(backend.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_below_retry_limits_each_attempt_and_above_it_the_call() {
    let backend = Backend::new([(ms(0), Err(Class::Transient)), (NEVER, Ok(0))]);
    let stack =
        ServiceBuilder::new().layer(retry_layer().idempotent()).layer(TimeoutLayer::new(ms(100)));
    let error = stack.service(lifted(&backend)).oneshot(1).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.last()),
        (Some(Stop::AttemptTimedOut), Some(&Class::Transient))
    );
    assert_eq!(backend.calls(), [0, 10, 120]);

    let backend = Backend::new([(ms(0), Err(Class::Transient)), (NEVER, Ok(0))]);
    let stack =
        ServiceBuilder::new().layer(TimeoutLayer::new(ms(100))).layer(retry_layer().idempotent());
    let error = stack.service(lifted(&backend)).oneshot(1).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.last()),
        (Some(Stop::DeadlineExceeded), Some(&Class::Transient))
    );
    assert_eq!(backend.age(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_layers_timeout_counts_from_call() {
    let backend = Backend::hanging();
    let response = TimeoutLayer::new(secs(1)).layer(lifted(&backend)).call(1);
    tokio::time::sleep(ms(600)).await;
    response.await.unwrap_err();
    assert_eq!(backend.age(), 1000);

    // A request that is first polled after its time is up is never sent.
    let response = TimeoutLayer::new(secs(1)).layer(lifted(&backend)).call(1);
    tokio::time::sleep(secs(2)).await;
    assert_eq!((response.await.unwrap_err().may_have_taken_effect(), backend.count()), (false, 1));
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_ends_the_retries_and_the_last_error_is_kept() {
    let circuit = Breaker::new().consecutive_failures(1).min_span(ms(0)).build("test").unwrap();
    let backend = Backend::failing(Class::Transient);
    let stack = ServiceBuilder::new().layer(retry_layer()).layer(BreakerLayer::new(circuit));
    let error = stack.service(lifted(&backend)).oneshot(1).await.unwrap_err();
    assert!(matches!(error.reason(), Some(Stop::CircuitOpen { .. })));
    assert_eq!((error.last(), backend.count(), backend.age()), (Some(&Class::Transient), 1, 10));
}

#[tokio::test(start_paused = true)]
async fn each_attempt_follows_poll_ready_on_its_own_instance() {
    let backend = Backend::new([
        (ms(5), Err(Class::Transient)),
        (ms(5), Err(Class::Transient)),
        (ms(5), Ok(1)),
    ]);
    let inner = service_fn(move |()| {
        let call = backend.call();
        async { call.await.map_err(|class| std::io::Error::other(class.name())) }
    });
    let layer = PolicyLayer::new(Policy::standard("test"))
        .classify_err(|_: &tower::BoxError| Class::Transient);
    let service = ServiceBuilder::new().layer(layer).concurrency_limit(1).buffer(1).service(inner);
    let calls = (0..5).map(|_| service.clone().oneshot(()));
    assert!(futures_util::future::join_all(calls).await.iter().all(Result::is_ok));
}

/// Ready while its gate is open.
#[derive(Clone)]
struct Gated(tokio::sync::watch::Receiver<bool>);

impl Service<()> for Gated {
    type Response = u32;
    type Error = Class;
    type Future = std::future::Ready<Reply>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Class>> {
        if *self.0.borrow() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn call(&mut self, (): ()) -> Self::Future {
        std::future::ready(Ok(1))
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_ready_fails_the_request_and_stays_usable() {
    let builder = || Policy::builder("test");
    for settings in [builder().timeout(secs(1)), builder().attempt_timeout(secs(1))] {
        let ((gate, open), started) =
            (tokio::sync::watch::channel(false), tokio::time::Instant::now());
        let mut service = PolicyLayer::new(settings.build().unwrap()).layer(Gated(open));
        let error = (&mut service).oneshot(()).await.unwrap_err();
        assert_eq!((started.elapsed(), error.may_have_taken_effect()), (secs(1), false));
        gate.send(true).unwrap();
        assert_eq!(service.oneshot(()).await.unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_does_not_wait_for_the_service_to_be_ready() {
    let (circuit, (_gate, open)) =
        (Breaker::new().build("test").unwrap(), tokio::sync::watch::channel(false));
    circuit.force_open();
    let stack = ServiceBuilder::new().layer(BreakerLayer::new(circuit)).layer(LiftLayer::new());
    let error = stack.service(Gated(open)).oneshot(()).await.unwrap_err();
    assert!(matches!(error.reason(), Some(Stop::CircuitOpen { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_be_copied_is_sent_once() {
    struct Upload {
        streaming: bool,
    }
    let copy = |upload: &Upload| (!upload.streaming).then_some(Upload { streaming: false });
    let layer = PolicyLayer::new(Policy::standard("test")).copy_with(copy);
    for (streaming, calls, reason) in
        [(true, 1, Stop::NotRepeatable), (false, 3, Stop::AttemptsExhausted)]
    {
        let backend = Backend::failing(Class::Transient);
        let service = layer.layer(service_fn(|_: Upload| backend.call()));
        let error = service.oneshot(Upload { streaming }).await.unwrap_err();
        assert_eq!((backend.count(), error.reason()), (calls, Some(reason)));
    }
}

#[tokio::test(start_paused = true)]
async fn limits_fallbacks_and_policies_stack_too() {
    let backend = Backend::new([(ms(100), Ok(1))]);
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::new("test", |error: Error<Class>| async move {
            if let Some(Stop::AtCapacity { .. }) = error.reason() { Ok(0) } else { Err(error) }
        }))
        .layer(PolicyLayer::new(Policy::standard("test")).stacked())
        .layer(LimitLayer::new(Bulkhead::new(1).build("test").unwrap()))
        .service(lifted(&backend));
    let replies =
        futures_util::future::try_join_all((0..3).map(|_| service.clone().oneshot(1))).await;
    assert_eq!((replies.unwrap(), backend.calls()), (vec![1, 1, 0], vec![0, 100]));
}
