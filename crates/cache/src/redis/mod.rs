//! The shared tier on Redis, behind a breaker and a short timeout.

mod filter;
mod runs;
mod tier;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use staunch_breaker::Breaker;
use staunch_core::{
    SettingError,
    events::{Emitter, Event},
};
use staunch_redis::{Notice, Redis, Subscription, key};
use staunch_store::{background::Daemon, lease::Owner};
use tier::RedisTier;
use tokio::time::{sleep, timeout};

use crate::{Cache, Cacheable, builder, inner::Inner, settings};

/// How long a server that does not answer can hold up a service's start.
const FIRST_SUBSCRIPTION: Duration = Duration::from_secs(2);

type Listener = Arc<dyn Fn(&Event) + Send + Sync>;

pub(crate) struct Settings {
    pub handle: Option<Redis>,
    pub local_ttl: Duration,
    pub timeout: Duration,
    pub breaker: Breaker,
    /// The cache's listeners, which also hear the breaker.
    pub listeners: Vec<Listener>,
    pub replicas: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            handle: None,
            local_ttl: Duration::from_secs(5),
            // Hundreds of usual round trips, and still short beside a slow query.
            timeout: Duration::from_millis(250),
            // While it is open the database takes the load, so it should not stay open for long.
            breaker: Breaker::new()
                .min_span(Duration::from_secs(1))
                .open_for(Duration::from_secs(1))
                .max_open_for(Duration::from_secs(5)),
            listeners: Vec::new(),
            replicas: 0,
        }
    }
}

pub(crate) async fn build<V: Cacheable>(
    redis: Redis,
    own: Settings,
    mut settings: settings::Settings,
    ttl_of: Option<settings::TtlOf<V>>,
    events: Emitter,
) -> Result<Cache<V>, SettingError> {
    builder::check_time("redis_timeout", own.timeout)?;
    builder::check_time("lease", settings.lease)?;
    settings.local_ttl = Some(own.local_ttl.min(settings.ttl));
    let listeners = own.listeners.into_iter();
    let breaker = listeners
        .fold(own.breaker, |breaker, listener| breaker.listener(move |event| listener(event)));
    let tier = Arc::new(RedisTier {
        circuit: breaker.build(events.name())?,
        channel: key("cache-news", &[events.name()], &[]),
        filter: key("cache-filter", &[events.name()], &[]),
        writes: key("cache-writes", &[events.name()], &[]),
        runs: runs::Runs::default(),
        sender: Owner::random(),
        timeout: own.timeout,
        replicas: own.replicas,
        lease: settings.lease,
        events: events.clone(),
        redis,
    });
    // Before the first read, so that a healthy cache misses no message.
    let subscribed = timeout(FIRST_SUBSCRIPTION, tier.redis.subscribe(&tier.channel)).await;
    let cache = Cache(Inner::start(settings, ttl_of, events, Some(tier.clone()), tier.clone()));
    if tier.redis.has_url() {
        let (weak, task) = (Arc::downgrade(&cache.0), Daemon::default());
        task.keep_running(|| {
            listen(weak.clone(), tier.clone(), subscribed.ok().and_then(Result::ok))
        });
        let keep_listening = move || task.keep_running(|| listen(weak.clone(), tier.clone(), None));
        let _ = cache.0.keep_listening.set(Box::new(keep_listening));
    }
    Ok(cache)
}

/// Forgets what other processes invalidate. This makes it prompt; `local_ttl` makes it certain.
async fn listen<V: Cacheable>(
    cache: Weak<Inner<V>>,
    tier: Arc<RedisTier>,
    mut subscribed: Option<Subscription>,
) {
    let mut subscription = loop {
        if let Some(subscription) = subscribed {
            break subscription;
        }
        subscribed = tier.redis.subscribe(&tier.channel).await.ok();
        match (&subscribed, cache.upgrade()) {
            // It has missed the messages until now.
            (Some(_), Some(cache)) => cache.local.forget_all(),
            (_, cache) => {
                drop(cache);
                sleep(Duration::from_secs(1)).await;
            }
        }
    };
    while let Some(notice) = subscription.next().await
        && let Some(cache) = cache.upgrade()
    {
        let news = match &notice {
            Notice::Message(message) => message.split_first_chunk(),
            Notice::Gap => None,
        };
        match news {
            Some((sender, _)) if *sender == tier.sender.0 => {}
            Some((_, [tier::ONE_KEY, key @ ..])) => {
                cache.local.forget(&String::from_utf8_lossy(key))
            }
            _ => cache.local.forget_all(),
        }
    }
}
