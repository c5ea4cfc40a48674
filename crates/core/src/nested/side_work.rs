//! Work that a caller does on the side, such as refreshing a cache, and that may be cut off.
//!
//! A statement that is cut off aborts its transaction. So such work ends before it touches a
//! transaction that is not its own.

use std::{
    cell::Cell,
    future::{pending, poll_fn},
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::Poll,
};

static NEXT: AtomicU64 = AtomicU64::new(1);

tokio::task_local! {
    /// The work that is running, and whether it must end.
    static CURRENT: (SideWork, Cell<bool>);
}

/// Tells one piece of such work from another, and from none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SideWork(u64);

impl SideWork {
    /// Runs `work`, or as much of it as touches nothing of its caller's.
    pub async fn run(work: impl Future<Output = ()>) {
        let mut work = pin!(work);
        let unless_ended = poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if !CURRENT.with(|(_, must_end)| must_end.get()) => Poll::Pending,
            _ => Poll::Ready(()),
        });
        CURRENT.scope((Self(NEXT.fetch_add(1, Relaxed)), Cell::new(false)), unless_ended).await;
    }

    /// The work that this code runs in.
    pub fn current() -> Self {
        CURRENT.try_with(|(work, _)| *work).unwrap_or(Self(0))
    }

    /// Ends the work that this code runs in, if there is any and it is not this.
    pub async fn end_any_other(self) {
        let end = |(work, must_end): &(Self, Cell<bool>)| {
            must_end.set(must_end.get() || *work != self);
            *work != self
        };
        if CURRENT.try_with(end) == Ok(true) {
            pending().await
        }
    }
}
