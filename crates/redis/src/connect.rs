//! Making a handle from its settings.

use std::{sync::Arc, time::Duration};

use redis::aio::ConnectionLike;

use crate::{
    Builder, Error, Redis,
    connection::{Connection, Layout},
    topology::Topology,
    wire::within,
};

impl Builder {
    /// Connects to a URL of a form that [`Redis::connect`] lists.
    pub async fn connect(self, url: impl AsRef<str>) -> Result<Redis, Error> {
        self.check()?;
        let topology = Topology::new(url.as_ref(), &self)?;
        let connection = topology.open().await?;
        Ok(Redis::start(&self, topology.layout.clone(), Some(topology), Some(connection)))
    }

    /// As [`Redis::connect_lazy`].
    pub fn connect_lazy(self, url: impl AsRef<str>) -> Result<Redis, Error> {
        self.check()?;
        let topology = Topology::new(url.as_ref(), &self)?;
        Ok(Redis::start(&self, topology.layout.clone(), Some(topology), None))
    }

    /// Uses a connection of your own, as [`Redis::from_connection`] describes.
    pub async fn from_connection<C>(self, connection: C) -> Result<Redis, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        self.check()?;
        let mut connection = Connection::adopt(connection);
        let cluster = within(self.timeout, connection.is_cluster()).await?;
        let sharded = within(self.timeout, connection.check_scripts()).await?;
        let layout = Arc::<Layout>::default();
        layout.learn(cluster, sharded);
        Ok(Redis::start(&self, layout, None, Some(connection)))
    }

    fn check(&self) -> Result<(), Error> {
        let sensible = Duration::from_millis(2)..=Duration::from_secs(3600);
        for (name, value) in [("timeout", self.timeout), ("connect_timeout", self.connect_timeout)]
        {
            if !sensible.contains(&value) {
                return Err(Error::config(format_args!("{name} must be 2 ms to 1 h: {value:?}")));
            }
        }
        if self.max_waiting == 0 {
            return Err(Error::config("max_waiting must be at least 1"));
        }
        Ok(())
    }
}
