use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use redis::{Cmd, FromRedisValue, aio::ConnectionLike};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
    time::Instant,
};

use crate::{
    Builder, Error,
    batch::{Batcher, Waiting},
    connection::{Connection, Layout},
    link::{Link, Request},
    pending::PendingCalls,
    topology::Topology,
    wire::{decode, receive},
};

/// How often the Sentinels are asked who the primary is.
const SENTINEL_POLL: Duration = Duration::from_millis(250);

/// A handle to one Redis or Valkey deployment. Clones share its connections.
///
/// Its tasks end when the last clone is dropped. If their runtime stops, the next call starts them
/// again on its own.
///
/// ```no_run
/// use staunch::redis::{Redis, Script, key};
///
/// static RAISE: Script = Script::new(1, r"
///     return function(key, to)
///         local highest = math.max(tonumber(redis.call('GET', key) or 0), tonumber(to))
///         redis.call('SET', key, highest)
///         return highest
///     end
/// ");
///
/// # async fn demo() -> Result<(), staunch::redis::Error> {
/// let redis = Redis::connect("redis://127.0.0.1").await?;
/// let highest: u32 = redis.step(&RAISE).arg(key("bid", &["lot 7"], &[])).arg(120).run().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Redis(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub topology: Option<Arc<Topology>>,
    pub link: Arc<Link>,
    pub timeout: Duration,
    /// Changes each time that the Sentinels name another primary.
    pub failovers: watch::Sender<()>,
    pub layout: Arc<Layout>,
    pub pending_calls: Arc<PendingCalls>,
    /// The connection of the steps that wait for replicas.
    replicated_link: Arc<Link>,
    queues: RwLock<Option<Queues>>,
}

/// The ways in to the tasks that put steps in batches.
pub(crate) struct Queues {
    pub plain: mpsc::UnboundedSender<Waiting>,
    pub replicated: mpsc::UnboundedSender<Waiting>,
}

impl Redis {
    /// Connects with the default settings.
    ///
    /// | Deployment | URL |
    /// |---|---|
    /// | One server | `redis://[USER:PASSWORD@]HOST[:PORT][/DB]`, or `unix://PATH` |
    /// | Cluster | the same, with one or more of its nodes: `redis://HOST:PORT,HOST:PORT` |
    /// | Sentinel | `redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT]/SERVICE[/DB]` |
    /// | TLS | `rediss://…` or `rediss+sentinel://…` |
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder().connect(url).await
    }

    /// Checks the URL, and connects only when it is first used. A service whose cache has such a
    /// handle can start while Redis is down.
    pub fn connect_lazy(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder().connect_lazy(url)
    }

    /// Uses a connection of your own, such as a `ConnectionManager` or a `ClusterConnection`.
    ///
    /// Reconnecting is then that connection's job. [`subscribe`](Self::subscribe) and
    /// [`Step::wait_for_replicas`](crate::Step::wait_for_replicas) need connections of their own, so they fail on such a handle.
    pub async fn from_connection<C>(connection: C) -> Result<Self, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        Self::builder().from_connection(connection).await
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn start(
        settings: &Builder,
        layout: Arc<Layout>,
        topology: Option<Arc<Topology>>,
        connection: Option<Connection>,
    ) -> Self {
        let timeout = settings.timeout;
        let redis = Self(Arc::new(Inner {
            link: Link::new(topology.clone(), connection, timeout),
            replicated_link: Link::new(topology.clone(), None, timeout),
            queues: RwLock::default(),
            failovers: watch::Sender::new(()),
            pending_calls: PendingCalls::new(settings.max_waiting),
            topology,
            timeout,
            layout,
        }));
        if Handle::try_current().is_ok() {
            drop(redis.queues());
        }
        redis
    }

    /// Starts the handle's tasks unless they are running.
    pub(crate) fn queues(&self) -> MappedRwLockReadGuard<'_, Queues> {
        let inner = &self.0;
        fn running(queues: &Option<Queues>) -> Option<&Queues> {
            queues.as_ref().filter(|queues| !queues.plain.is_closed())
        }
        if let Ok(queues) = RwLockReadGuard::try_map(inner.queues.read(), running) {
            return queues;
        }
        let mut queues = inner.queues.write();
        if running(&queues).is_none() {
            let batcher = |link: &Arc<Link>, replica_wait| {
                Batcher { link: Arc::clone(link), layout: inner.layout.clone(), replica_wait }
                    .spawn()
            };
            let replicated = batcher(&inner.replicated_link, Some(inner.timeout / 2));
            *queues = Some(Queues { plain: batcher(&inner.link, None), replicated });
            if let Some(topology) = inner.topology.clone().filter(|it| it.has_sentinels()) {
                tokio::spawn(follow_sentinels(Arc::downgrade(inner), topology));
            }
        }
        RwLockReadGuard::map(RwLockWriteGuard::downgrade(queues), |queues| {
            queues.as_ref().expect("it has just been set")
        })
    }

    /// Waits until a [lazy](Self::connect_lazy) handle has connected once, and so knows how the keys
    /// are spread.
    pub async fn ready(&self) -> Result<(), Error> {
        if self.0.layout.is_cluster().is_none() {
            Box::pin(self.0.link.connection(Instant::now())).await?;
        }
        Ok(())
    }

    /// Whether the keys are spread over a Cluster.
    pub fn is_cluster(&self) -> bool {
        self.0.layout.is_cluster() == Some(true)
    }

    /// Whether a call's keys must share a slot: in a Cluster, and behind an endpoint that is sharded.
    pub fn is_sharded(&self) -> bool {
        self.0.layout.is_sharded()
    }

    /// The place for tasks that need this handle: the current runtime, or outside any, the one that
    /// connected.
    pub fn runtime(&self) -> Handle {
        self.0.link.runtime()
    }

    /// How long a call may take.
    pub fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// Whether `other` is a clone of this handle.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// How many times this handle has connected anew, perhaps to another server.
    pub fn connections(&self) -> u64 {
        self.0.link.generation() + self.0.replicated_link.generation()
    }

    /// Sends a plain command. It must be safe to send twice, and must not block.
    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let _pending = self.0.pending_calls.take(None)?;
        decode(self.0.link.call(Request::One(command)).await?)
    }

    /// Like [`command`](Self::command), but commands that wait at the same moment travel together.
    pub async fn pipelined<T: FromRedisValue>(&self, command: Cmd) -> Result<T, Error> {
        let (inner, pending) = (&*self.0, self.0.pending_calls.take(None)?);
        // A Cluster's pipeline goes to one node.
        if inner.layout.is_cluster() != Some(false) || pending.alone {
            return decode(Box::pin(inner.link.call(Request::One(&command))).await?);
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.queues().plain.send(Waiting {
            script: None,
            command,
            replicas: 0,
            reply: Some(reply),
            pending,
        });
        receive(answer).await
    }
}

/// A replaced primary goes on accepting writes, and losing them, until a Sentinel reaches it. So
/// waiting for an error is not enough.
async fn follow_sentinels(handle: Weak<Inner>, topology: Arc<Topology>) {
    let (mut sentinel, mut known) = (None, None);
    while handle.strong_count() > 0 {
        if let Ok(primary) = topology.locate_primary(&mut sentinel).await
            && let Some(inner) = handle.upgrade()
        {
            inner.link.follow(&primary);
            inner.replicated_link.follow(&primary);
            if known.replace(primary.clone()).is_some_and(|old| old != primary) {
                inner.failovers.send_replace(());
            }
        }
        tokio::time::sleep(SENTINEL_POLL).await;
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis").field("cluster", &self.is_cluster()).finish_non_exhaustive()
    }
}
