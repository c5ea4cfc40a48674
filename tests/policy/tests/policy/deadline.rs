use std::{future::pending, io, pin::pin, sync::Arc, task::Wake};

use futures_util::{FutureExt, StreamExt, stream};
use staunch::{CancellationToken, Class, Deadline, Policy, Stop};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::yield_now,
    time::{Instant, sleep},
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_child_is_never_later_than_its_parent() {
    let parent = Deadline::after(secs(1));
    assert_eq!(parent.child(ms(10)).remaining(), Some(ms(10)));
    assert_eq!(parent.until(Instant::now() + secs(9)).instant(), parent.instant());
    let nested = Deadline::after(secs(5)).scope(async { Deadline::current().remaining() });
    assert_eq!(parent.scope(nested).await, Some(secs(1)));
    sleep(secs(2)).await;
    assert_eq!(parent.child(secs(5)).check(), Err(Stop::DeadlineExceeded));
    assert_eq!(Deadline::current().remaining(), None);
}

#[tokio::test(start_paused = true)]
async fn any_ancestors_token_cancels_and_a_childs_does_not_reach_up() {
    for cancelled in 0..3 {
        let tokens = [(); 3].map(|()| CancellationToken::new());
        let parent = Deadline::never().with_token(tokens[0].clone());
        let child = parent.child(secs(9)).with_token(tokens[1].clone());
        let innermost = Deadline::never().with_token(tokens[2].clone());
        let task = tokio::spawn(child.scope(innermost.run(pending::<()>())));
        sleep(ms(1)).await;
        tokens[cancelled].cancel();
        assert_eq!(task.await.unwrap(), Err(Stop::Cancelled));
        assert_eq!(parent.is_cancelled(), cancelled == 0);
    }
}

#[tokio::test(start_paused = true)]
async fn work_under_an_ended_deadline_never_starts() {
    let (deadline, backend) = (Deadline::after(ms(0)), Backend::instant([Ok(1)]));
    assert_eq!(deadline.run(async { backend.call().await }).await, Err(Stop::DeadlineExceeded));
    let error = deadline.scope(Policy::standard("test").call(|| backend.call())).await.unwrap_err();
    assert_eq!((backend.count(), error.may_have_taken_effect()), (0, false));
    assert_eq!(
        deadline.scope(Deadline::never().detach(Deadline::never().run(async {}))).await,
        Ok(())
    );
}

#[tokio::test(start_paused = true)]
async fn spawn_carries_the_deadline() {
    let read = || async { Deadline::current().remaining() };
    let remaining = Deadline::after(secs(1)).scope(async {
        (Deadline::after(secs(5)).spawn(read()).await.unwrap(), tokio::spawn(read()).await.unwrap())
    });
    assert_eq!(remaining.await, (Some(secs(1)), None));
}

#[tokio::test(start_paused = true)]
async fn a_policy_inside_run_ends_first_and_keeps_its_last_error() {
    let backend = Backend::new([(ms(0), Err(Class::Transient)), (NEVER, Ok(0))]);
    let policy = Policy::standard("test");
    let outcome = Deadline::after(secs(1)).run(policy.call(|| backend.call())).await;
    assert_eq!(outcome.unwrap().unwrap_err().last(), Some(&Class::Transient));
}

#[tokio::test]
async fn work_that_is_always_ready_still_times_out() {
    let busy = async {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    };
    assert_eq!(Deadline::after(ms(5)).run(busy).await, Err::<(), _>(Stop::DeadlineExceeded));
}

#[tokio::test]
async fn a_panic_does_not_leave_its_deadline_behind() {
    let deadline = Deadline::after(secs(1)).with_token(CancellationToken::new());
    assert!(
        tokio::spawn(deadline.scope(async { panic!("on purpose") })).await.unwrap_err().is_panic()
    );
    assert!(!Deadline::current().can_end());
}

#[tokio::test(start_paused = true)]
async fn readers_writers_and_streams_end_at_the_deadline() {
    let (near, mut far) = tokio::io::duplex(4);
    let (mut reader, mut writer) = tokio::io::split(Deadline::after(secs(1)).bound(near));
    far.write_all(b"hi").await.unwrap();
    let reading = tokio::spawn(async move {
        let mut got = Vec::new();
        (reader.read_to_end(&mut got).await.unwrap_err().kind(), got)
    });
    assert_eq!(writer.write_all(&[0; 9]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(reading.await.unwrap(), (io::ErrorKind::TimedOut, b"hi".to_vec()));

    let token = CancellationToken::new();
    let mut endless = Deadline::never().with_token(token.clone()).bound(tokio::io::repeat(0));
    endless.read_u8().await.unwrap();
    token.cancel();
    let error = endless.read_u8().await.unwrap_err();
    assert_eq!(error.downcast::<Stop>().unwrap(), Stop::Cancelled);

    let items = Deadline::after(secs(1)).bound(stream::iter([1, 2]).chain(stream::pending()));
    assert_eq!(items.collect::<Vec<_>>().await, [Ok(1), Ok(2), Err(Stop::DeadlineExceeded)]);
}

async fn yielding() -> Reply {
    yield_now().await;
    Ok(1)
}

#[test]
fn a_policy_works_on_one_runtime_after_another() {
    let policy = Policy::standard("test");
    for _ in 0..3 {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap().block_on(async {
            policy.call(yielding).await.unwrap();
            let backend = Backend::hanging();
            policy.call(|| backend.call()).await.unwrap_err();
            assert_eq!(backend.age(), 10_000);
            policy.call(yielding).await.unwrap();
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_reused_timer_fires_at_its_new_time_whether_earlier_or_later() {
    for (before, after) in [(100, 5000), (5000, 100), (100, 100)] {
        Deadline::after(ms(before)).run(yield_now()).await.unwrap();
        let started = Instant::now();
        Deadline::after(ms(after)).run(pending::<()>()).await.unwrap_err();
        assert_eq!(started.elapsed(), ms(after));
    }
}

#[tokio::test]
async fn a_finished_call_holds_no_waker() {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let (task, (send, receive)) = (Arc::new(Task), tokio::sync::oneshot::channel());
    let deadline = Deadline::after(secs(60)).with_token(CancellationToken::new());
    let mut run = pin!(deadline.run(receive));
    assert!(run.poll_unpin(&mut std::task::Context::from_waker(&task.clone().into())).is_pending());
    assert!(Arc::strong_count(&task) > 2);
    send.send(()).unwrap();
    assert!(run.poll_unpin(&mut std::task::Context::from_waker(&task.clone().into())).is_ready());
    assert_eq!(Arc::strong_count(&task), 1);
}
