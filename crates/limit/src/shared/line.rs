//! The calls of this process that wait on one key, and the task that serves them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use staunch_core::{Deadline, Stop, events::Emitter, internal::saturating_later};
use staunch_redis::Redis;
use staunch_store::background;
use tokio::{
    sync::{Notify, oneshot},
    task::yield_now,
    time::{Instant, timeout},
};

use super::fleet::Fleet;
use crate::{
    Limits,
    queue::Wait,
    sharing::{SharedLimit, Sharing, Usage},
};

/// A kind of limit, and what this process has of it on one key.
pub(super) trait Book: Default + Send + Sized + 'static {
    /// Its word in Redis keys.
    const KIND: &str;
    type Settings: Clone + Send + Sync;
    /// What a waiting call is given.
    type Offer: Send;

    fn settings(limits: &Limits) -> Option<&Self::Settings>;

    fn sharing(settings: &Self::Settings) -> &Sharing;

    /// How long Redis counts a call after it last heard of it.
    fn counts_for(settings: &Self::Settings) -> Duration;

    /// Puts a call in the line, or refuses it.
    fn join(line: Arc<Line<Self>>, cost: u32) -> Result<Wait, Stop>;

    /// Does what can be done now for the line. Returns how soon to look again, if at all.
    fn serve(line: &Arc<Line<Self>>) -> impl Future<Output = Option<Duration>> + Send;

    /// Redis is back, or has lost what it was told from `lost_since` on. Returns whether there is
    /// anything to tell it.
    fn catch_up(&mut self, settings: &Self::Settings, lost_since: Option<Instant>) -> bool;

    /// See [`Usage::own`].
    fn own(&mut self) -> u64;
}

pub(super) struct Line<B: Book> {
    pub fleet: Arc<Fleet<B>>,
    pub key: String,
    /// The keys of each `for_key` that led here.
    path: Vec<String>,
    pub state: Mutex<State<B>>,
    woken: Notify,
}

pub(super) struct State<B: Book> {
    pub book: B,
    pub waiters: Waiters<B::Offer>,
    is_served: bool,
    /// Set when the line is woken. A shutdown waits until it has been served since.
    news: Option<Box<dyn Send>>,
}

impl<B: Book> Line<B> {
    pub(super) fn start(events: &Emitter, limits: &Limits) -> Option<Arc<dyn SharedLimit>> {
        let (settings, redis) = Self::shared_part(limits)?;
        Some(Self::new(Fleet::join(redis, events, settings.clone()), Vec::new()))
    }

    fn shared_part(limits: &Limits) -> Option<(&B::Settings, &Redis)> {
        let settings = B::settings(limits)?;
        Some((settings, B::sharing(settings).store.as_ref()?.redis.as_ref()?))
    }

    fn new(fleet: Arc<Fleet<B>>, path: Vec<String>) -> Arc<Self> {
        let parts: Vec<_> = ["used"].into_iter().chain(path.iter().map(String::as_str)).collect();
        let waiters = Waiters { list: VecDeque::new(), cost: 0 };
        let state = State { book: B::default(), waiters, is_served: false, news: None };
        let (key, state) = (fleet.key(&parts), Mutex::new(state));
        let line = Arc::new(Self { fleet, key, path, state, woken: Notify::new() });
        line.fleet.lines.lock().push(Arc::downgrade(&line));
        line
    }

    pub(super) fn catch_up(self: &Arc<Self>, lost_since: Option<Instant>) {
        let settings = self.fleet.settings.read().clone();
        let mut state = self.state.lock();
        if state.book.catch_up(&settings, lost_since) {
            self.wake(state);
        }
    }

    /// Has the line served soon. It has a task only while there is something to do.
    pub(super) fn wake(self: &Arc<Self>, mut state: MutexGuard<'_, State<B>>) {
        let had_news = state.news.is_some();
        state.news.get_or_insert_with(|| Box::new(background::unfinished_work()));
        let was_served = std::mem::replace(&mut state.is_served, true);
        drop(state);
        if !was_served {
            self.fleet.redis.runtime().spawn(Server(Some(self.clone())).run());
        } else if !had_news {
            self.woken.notify_one();
        }
    }
}

/// A line's task. If its runtime stops, the waiters are let go and the next call starts another.
struct Server<B: Book>(Option<Arc<Line<B>>>);

impl<B: Book> Server<B> {
    async fn run(mut self) {
        let Some(line) = self.0.clone() else { return };
        line.fleet.keep_beating();
        loop {
            let news = line.state.lock().news.take();
            let pause = B::serve(&line).await;
            drop(news);
            let pause = {
                let mut state = line.state.lock();
                match pause {
                    _ if state.news.is_some() => Duration::ZERO,
                    Some(pause) => pause,
                    None => break (state.is_served, self.0) = (false, None),
                }
            };
            match pause {
                // The callers who have just been answered may come straight back, and share a trip.
                Duration::ZERO => yield_now().await,
                pause => _ = timeout(pause, line.woken.notified()).await,
            }
        }
    }
}

impl<B: Book> Drop for Server<B> {
    fn drop(&mut self) {
        if let Some(line) = self.0.take() {
            let mut state = line.state.lock();
            (state.is_served, state.news) = (false, None);
            state.waiters.refuse(|_| Some(Stop::Cancelled));
        }
    }
}

impl<B: Book> SharedLimit for Line<B> {
    fn take(self: Arc<Self>, cost: u32) -> Result<Wait, Stop> {
        B::join(self, cost)
    }

    fn for_key(&self, key: &str) -> Arc<dyn SharedLimit> {
        Self::new(self.fleet.clone(), self.path.iter().cloned().chain([key.into()]).collect())
    }

    fn configure(&self, limits: &Limits) -> bool {
        let kept = Self::shared_part(limits).filter(|(_, redis)| redis.is_same(&self.fleet.redis));
        kept.inspect(|(settings, _)| self.fleet.settings.write().clone_from(settings)).is_some()
    }

    fn usage(&self) -> Usage {
        let mut state = self.state.lock();
        Usage { own: state.book.own(), waiting: state.waiters.len() as u32 }
    }
}

/// First come, first served.
pub(super) struct Waiters<T> {
    list: VecDeque<Waiter<T>>,
    cost: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub cost: u64,
    pub since: Instant,
    /// It waits for Redis's answer even after this, but for nothing else.
    pub until: Instant,
}

pub(super) struct Waiter<T> {
    pub request: Request,
    pub reply: oneshot::Sender<Result<T, Stop>>,
}

pub(super) type Answer<T> = oneshot::Receiver<Result<T, Stop>>;

impl Request {
    /// A request that waits for up to `max_wait`, within the current deadline.
    pub(super) fn new(cost: u32, max_wait: Duration) -> Self {
        let since = Instant::now();
        let until = saturating_later(since, max_wait);
        let until = Deadline::current().instant().map_or(until, |deadline| deadline.min(until));
        Self { cost: cost.into(), since, until }
    }
}

impl<T> Waiters<T> {
    pub(super) fn len(&self) -> usize {
        self.list.len()
    }

    /// The cost of them all.
    pub(super) fn cost(&self) -> u64 {
        self.cost
    }

    pub(super) fn first(&self) -> Option<Request> {
        self.list.front().map(|waiter| waiter.request)
    }

    /// Puts a request in its place by age, which is last unless it has been here before.
    pub(super) fn add(&mut self, request: Request) -> Answer<T> {
        let (reply, answer) = oneshot::channel();
        let older = self.list.iter().rposition(|other| other.request.since <= request.since);
        self.list.insert(older.map_or(0, |at| at + 1), Waiter { request, reply });
        self.cost += request.cost;
        answer
    }

    /// Takes from the front those whom `granted` pays for, and leaves in it what is over.
    pub(super) fn take(&mut self, granted: &mut u64) -> Vec<Waiter<T>> {
        let mut served = Vec::new();
        while self
            .list
            .front()
            .is_some_and(|it| it.reply.is_closed() || it.request.cost <= *granted)
            && let Some(waiter) = self.list.pop_front()
        {
            self.cost -= waiter.request.cost;
            if !waiter.reply.is_closed() {
                *granted -= waiter.request.cost;
                served.push(waiter);
            }
        }
        served
    }

    /// Forgets those at the front who have left.
    pub(super) fn tidy(&mut self) {
        self.take(&mut 0);
    }

    /// Goes through those who are still there in order, and refuses each that is given a reason.
    pub(super) fn refuse(&mut self, mut reason: impl FnMut(Request) -> Option<Stop>) {
        for waiter in std::mem::take(&mut self.list) {
            let request = waiter.request;
            match (!waiter.reply.is_closed()).then(|| reason(request)) {
                Some(None) => {
                    self.list.push_back(waiter);
                    continue;
                }
                Some(Some(reason)) => _ = waiter.reply.send(Err(reason)),
                None => {}
            }
            self.cost -= request.cost;
        }
    }
}
