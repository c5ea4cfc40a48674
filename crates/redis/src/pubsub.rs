//! A subscription that comes back by itself, and says when it may have missed something.

use std::time::Duration;

use futures_util::StreamExt;
use redis::aio::{PubSub, PubSubSink};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Redis, topology::Topology, wire::within};

const BACKLOG: usize = 16_384;
const PING_INTERVAL: Duration = Duration::from_secs(1);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(250);

/// What a [`Subscription`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A published message.
    Message(Vec<u8>),
    /// The subscription is back after a break or an overflow, and messages may have been missed.
    Gap,
}

/// The messages of one channel. Dropping it closes its connection.
#[derive(Debug)]
pub struct Subscription {
    notices: mpsc::Receiver<Notice>,
    _task: AbortOnDropHandle<()>,
}

impl Subscription {
    /// The next notice; `None` once the runtime that subscribed has stopped. Cancel safe.
    pub async fn next(&mut self) -> Option<Notice> {
        self.notices.recv().await
    }
}

impl Redis {
    /// Whether the handle was made from a URL, and so can open connections, as to subscribe.
    pub fn has_url(&self) -> bool {
        self.0.topology.is_some()
    }

    /// Subscribes on a connection of its own. It hears whatever is published after it returns, on
    /// any node, or else reports a [`Notice::Gap`].
    pub async fn subscribe(&self, channel: &str) -> Result<Subscription, Error> {
        let no_url = || Error::config("subscribing needs a handle made from a URL");
        let topology = self.0.topology.clone().ok_or_else(no_url)?;
        let (channel, timeout) = (channel.to_owned(), self.0.timeout);
        let mut failovers = self.0.failovers.subscribe();
        let mut connection = open(&topology, &channel, timeout).await?;
        let (sender, notices) = mpsc::channel(BACKLOG);
        let task = tokio::spawn(async move {
            loop {
                let (sink, mut messages) = connection.split();
                let backlog = &sender;
                let forward = async move {
                    while let Some(message) = messages.next().await
                        && backlog
                            .try_send(Notice::Message(message.get_payload_bytes().into()))
                            .is_ok()
                    {}
                };
                tokio::select! {
                    () = forward => {}
                    () = until_silent(sink, timeout) => {}
                    Ok(()) = failovers.changed() => {}
                }
                // Waits for room first, so that nothing piles up behind a reader that is stuck.
                let Ok(room) = sender.reserve().await else { return };
                connection = loop {
                    tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
                    if let Ok(connection) = open(&topology, &channel, timeout).await {
                        break connection;
                    }
                };
                room.send(Notice::Gap);
            }
        });
        Ok(Subscription { notices, _task: AbortOnDropHandle::new(task) })
    }
}

async fn open(topology: &Topology, channel: &str, timeout: Duration) -> Result<PubSub, Error> {
    let node = topology.open_node().await?;
    within(timeout, async {
        let mut connection = topology.dialer.pubsub(node.address()).await?;
        connection.subscribe(channel).await?;
        Ok(connection)
    })
    .await
}

async fn until_silent(mut sink: PubSubSink, timeout: Duration) {
    while let Ok(Ok(_)) = tokio::time::timeout(timeout, sink.ping::<redis::Value>()).await {
        tokio::time::sleep(PING_INTERVAL).await;
    }
}
