//! The cache, in process and on real servers.

mod changes;
mod filter;
mod in_process;
mod on_redis;
mod outages;
mod proof;
mod slow_loads;
mod transactions;

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use staunch_cache::{Builder, Cache, Cacheable};
use staunch_core::events::{Event, What};
use staunch_redis::Redis;

const HOUR: Duration = Duration::from_secs(3600);
const LONG: Duration = Duration::from_secs(20);

/// A row of a database, which counts its reads.
#[derive(Default)]
struct Source {
    value: AtomicU64,
    loads: AtomicU64,
}

impl Source {
    fn set(&self, value: u64) {
        self.value.store(value, SeqCst);
    }

    fn loads(&self) -> u64 {
        self.loads.load(SeqCst)
    }

    async fn load(&self) -> io::Result<Option<u64>> {
        self.loads.fetch_add(1, SeqCst);
        Ok(Some(self.value.load(SeqCst)))
    }

    async fn read(&self, cache: &Cache<u64>, key: &str) -> u64 {
        cache.get_or_load(key, || self.load()).await.unwrap().unwrap()
    }
}

async fn connect(url: String) -> Redis {
    Redis::builder().timeout(LONG).connect_timeout(LONG).connect(url).await.unwrap()
}

/// A cache with its own connections, as another process would have. Nothing in it times out or
/// expires by itself during a test.
async fn on_redis<V: Cacheable>(url: String) -> Builder<V> {
    Cache::builder("test", HOUR)
        .redis(connect(url).await)
        .redis_timeout(LONG)
        .local_ttl(HOUR)
        .lease(HOUR)
}

#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<What>>>);

impl Events {
    fn listener(&self) -> impl Fn(&Event) + Send + Sync + 'static {
        let events = self.clone();
        move |event| events.0.lock().unwrap().push(event.what.clone())
    }

    fn count(&self, what: What) -> usize {
        self.0.lock().unwrap().iter().filter(|seen| **seen == what).count()
    }
}
