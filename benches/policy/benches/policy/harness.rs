//! Drives calls on one or two threads: flat out, or in bursts at an ordinary rate.

use std::{
    cell::Cell,
    fmt,
    future::poll_fn,
    hint::black_box,
    pin::Pin,
    sync::Barrier,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use benchkit::Contender;
use staunch::{Class, Classify};
use tokio::{
    runtime::{Builder, Handle},
    task::coop::unconstrained,
};
use tower::Service;

/// About how long each contender runs in a round.
const ROUND: Duration = Duration::from_millis(15);

/// At 1,000 calls a second, a burst of this many comes after each pause, and finds the caches cold.
const BURST: u32 = 100;
const PAUSE: Duration = Duration::from_millis(100);
const BURSTS_A_ROUND: u32 = 3;

#[derive(Clone, Copy)]
pub struct Load {
    pub pace: Pace,
    pub yields: bool,
    pub errors: bool,
    pub threads: u32,
    pub in_flight: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Flat out, with callers polled in turn and no scheduler in the way.
    Polled,
    /// Flat out, on tokio's scheduler.
    Scheduled,
    /// 1,000 calls a second, on tokio's scheduler.
    Ordinary,
}

impl Load {
    /// A ready future is never in flight, so it is timed one at a time only.
    pub fn all() -> impl Iterator<Item = Self> {
        let shapes = [(false, 1), (true, 1), (true, 10_000 * benchkit::scale())].into_iter();
        let polled = shapes.flat_map(|(yields, in_flight)| {
            let mixes = [(1, false), (1, true), (2, false), (2, true)];
            mixes.map(|(threads, errors)| Self {
                pace: Pace::Polled,
                yields,
                errors,
                threads,
                in_flight,
            })
        });
        let scheduled = [Pace::Scheduled, Pace::Ordinary].into_iter().flat_map(|pace| {
            [1, 2].map(|threads| Self { pace, yields: true, errors: false, threads, in_flight: 1 })
        });
        polled.chain(scheduled)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pace = match self.pace {
            Pace::Polled => "polled",
            Pace::Scheduled => "scheduled",
            Pace::Ordinary => "1,000 a second",
        };
        let future = if self.yields { "yields" } else { "ready" };
        let errors = if self.errors { 2 } else { 0 };
        write!(
            f,
            "{pace}, {future}, {} in flight, {} thread, {errors}% errors",
            self.in_flight, self.threads
        )
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("down")]
pub struct Down;

impl Classify for Down {
    fn class(&self) -> Class {
        Class::Transient
    }
}

pub type Reply = Result<u64, Down>;

/// The call that is being protected. With errors on, every 50th fails.
pub struct Work {
    yields: bool,
    errors: bool,
}

pub fn work(load: Load) -> Work {
    Work { yields: load.yields, errors: load.errors }
}

impl Future for Work {
    type Output = Reply;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
        if std::mem::take(&mut self.yields) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let number = CALLS.replace(CALLS.get() + 1);
        Poll::Ready(if self.errors && number.is_multiple_of(50) { Err(Down) } else { Ok(number) })
    }
}

pub fn closure<'a, F: Future>(
    name: &str,
    load: Load,
    call: impl Fn() -> F + Sync + 'a,
) -> Contender<'a> {
    Contender::new(name, move |operations| {
        let call = &call;
        time(load, operations, |calls| async move {
            for _ in 0..calls {
                black_box(call().await);
            }
        })
    })
}

/// Each caller has its own clone of the service.
pub fn service<'a, S>(name: &str, load: Load, service: S) -> Contender<'a>
where
    S: Service<Load> + Clone + Send + 'a,
{
    let service = std::sync::Mutex::new(service);
    services(name, load, move || service.lock().unwrap().clone())
}

/// Each caller has its own service from `make`.
pub fn services<'a, S: Service<Load>>(
    name: &str,
    load: Load,
    make: impl Fn() -> S + Sync + 'a,
) -> Contender<'a> {
    Contender::new(name, move |operations| {
        time(load, operations, |calls| {
            let mut service = make();
            async move {
                for _ in 0..calls {
                    assert!(poll_fn(|cx| service.poll_ready(cx)).await.is_ok());
                    black_box(&service.call(load).await);
                }
            }
        })
    })
}

/// The time that one thread takes for `operations` calls, scaled from a round of fixed length so
/// that slow peers do not hold up the run. `caller` makes the given number of calls.
fn time<F: Future<Output = ()>>(
    load: Load,
    operations: u64,
    caller: impl Fn(u32) -> F + Sync,
) -> Duration {
    let (runtime, together) = (Handle::current(), Barrier::new(load.threads as usize));
    let on_one_thread = || match load.pace {
        Pace::Polled => time_polled(load, &runtime, &together, &caller),
        _ => time_scheduled(load, &together, &caller),
    };
    let each: f64 = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..load.threads).map(|_| scope.spawn(on_one_thread)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    Duration::from_secs_f64(each.max(0.0) / f64::from(load.threads) * operations as f64)
}

/// The seconds that a call takes.
fn time_polled<F: Future<Output = ()>>(
    load: Load,
    runtime: &Handle,
    together: &Barrier,
    caller: impl Fn(u32) -> F,
) -> f64 {
    let _entered = runtime.enter();
    let callers = load.in_flight.div_ceil(load.threads);
    let pass = |calls: u32| {
        let mut running: Vec<_> = (0..callers).map(|_| Box::pin(caller(calls))).collect();
        together.wait();
        let started = Instant::now();
        runtime.block_on(unconstrained(poll_fn(|cx| {
            while !running.is_empty() {
                running.retain_mut(|caller| caller.as_mut().poll(cx).is_pending());
            }
            Poll::Ready(())
        })));
        started.elapsed().as_secs_f64() / f64::from(calls * callers)
    };
    let estimate = pass(1000u32.div_ceil(callers));
    pass((ROUND.as_secs_f64() / estimate / f64::from(callers)).max(4.0) as u32)
}

/// The seconds that a call takes on a scheduler, less those of the bare work there. Each
/// thread has a runtime of its own.
fn time_scheduled<F: Future<Output = ()>>(
    load: Load,
    together: &Barrier,
    caller: impl Fn(u32) -> F,
) -> f64 {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let (calls, passes, pause) = match load.pace {
        Pace::Ordinary => (BURST, BURSTS_A_ROUND, PAUSE),
        _ => (20_000, 1, Duration::ZERO),
    };
    let bare = || async {
        for _ in 0..calls {
            let _ = black_box(work(load).await);
        }
    };
    runtime.block_on(async {
        caller(BURST).await;
        let mut added = 0.0;
        for _ in 0..passes {
            let protected = caller(calls);
            tokio::time::sleep(pause).await;
            together.wait();
            added += seconds(protected).await - seconds(bare()).await;
        }
        added / f64::from(calls * passes)
    })
}

async fn seconds(work: impl Future<Output = ()>) -> f64 {
    let started = Instant::now();
    work.await;
    started.elapsed().as_secs_f64()
}
