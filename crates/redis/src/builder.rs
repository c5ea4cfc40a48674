use std::{fmt, time::Duration};

use redis::{ClientTlsConfig, TlsCertificates, aio::ConnectionLike};

use crate::{Error, Redis, connection::Connection, link::within, topology::Topology};

/// Settings for a [`Redis`] handle.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) max_waiting: usize,
    pub(crate) certificates: Option<TlsCertificates>,
    pub(crate) sentinel_login: Option<(String, String)>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            // Outlasts a fork or a slow disk sync, and leaves a 30 s lease many tries at renewal.
            timeout: Duration::from_secs(2),
            connect_timeout: Duration::from_secs(2),
            // About what one server can answer within the timeout.
            max_waiting: 100_000,
            certificates: None,
            sentinel_login: None,
        }
    }
}

impl Builder {
    /// How long a call may take, any reconnecting included. The default is 2 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long opening a connection to one server may take. The default is 2 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How many calls may wait at once; more are refused. The default is 100,000.
    pub fn max_waiting(mut self, calls: usize) -> Self {
        self.max_waiting = calls;
        self
    }

    /// Trusts this PEM certificate authority instead of the system's.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.certificates().root_cert = Some(pem.into());
        self
    }

    /// Presents this PEM certificate and key to the server.
    pub fn client_certificate(mut self, pem: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        let identity = ClientTlsConfig { client_cert: pem.into(), client_key: key.into() };
        self.certificates().client_tls = Some(identity);
        self
    }

    /// Credentials for the Sentinels themselves; those in the URL are the primary's. With only
    /// `requirepass` set, the user is `default`.
    pub fn sentinel_login(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.sentinel_login = Some((user.into(), password.into()));
        self
    }

    /// Connects to a URL of a form that [`Redis::connect`] lists.
    pub async fn connect(self, url: impl AsRef<str>) -> Result<Redis, Error> {
        self.check()?;
        let (topology, mut connection) = Topology::discover(url.as_ref(), &self).await?;
        within(self.timeout, connection.check_scripts()).await?;
        let cluster = matches!(connection, Connection::Cluster(_));
        Ok(Redis::start(&self, Some(topology), connection, cluster))
    }

    /// Uses a connection of your own, as [`Redis::from_connection`] describes.
    pub async fn from_connection<C>(self, connection: C) -> Result<Redis, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        self.check()?;
        let mut connection = Connection::adopt(connection);
        let cluster = within(self.timeout, connection.is_cluster()).await?;
        within(self.timeout, connection.check_scripts()).await?;
        Ok(Redis::start(&self, None, connection, cluster))
    }

    fn certificates(&mut self) -> &mut TlsCertificates {
        self.certificates.get_or_insert(TlsCertificates { client_tls: None, root_cert: None })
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

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("timeout", &self.timeout)
            .field("connect_timeout", &self.connect_timeout)
            .field("max_waiting", &self.max_waiting)
            .finish_non_exhaustive()
    }
}
