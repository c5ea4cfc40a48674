//! A program of its own, because a process-wide listener added by another test would allocate.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, Waker},
};

use staunch::{Bulkhead, CancellationToken, Class, Deadline, Policy, PolicyLayer};
use tower::{Layer, Service};

/// Is pending once, so that the call has to arm its timer and watch its token.
fn work() -> impl Future<Output = Result<(), Class>> {
    let mut polled = false;
    poll_fn(
        move |_| {
            if std::mem::replace(&mut polled, true) { Poll::Ready(Ok(())) } else { Poll::Pending }
        },
    )
}

fn finish<T, E>(call: impl Future<Output = Result<T, E>>) {
    let (mut call, mut cx) = (pin!(call), Context::from_waker(Waker::noop()));
    assert!(call.as_mut().poll(&mut cx).is_pending());
    assert!(matches!(call.poll(&mut cx), Poll::Ready(Ok(_))));
}

#[tokio::test(start_paused = true)]
async fn a_million_calls_under_one_token_allocate_nothing_and_leave_nothing() {
    let policy = Policy::builder("test").standard().bulkhead(Bulkhead::new(1)).build().unwrap();
    let mut service = PolicyLayer::new(policy.clone()).layer(tower::service_fn(|()| work()));
    let shutdown = Deadline::never().with_token(CancellationToken::new());
    let mut calls = |count: u32| {
        for _ in 0..count / 2 {
            finish(shutdown.scope(policy.call(work)));
            finish(shutdown.scope(service.call(())));
        }
    };
    calls(1000);
    assert_eq!(allocation_counter::measure(|| calls(1_000_000)).count_total, 0);
}
