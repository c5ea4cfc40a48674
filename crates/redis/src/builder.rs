use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use staunch_core::BoxError;
use staunch_store::tls::Identity;

/// Gives a user and a password.
pub(crate) type Credentials =
    Arc<dyn Fn() -> BoxFuture<'static, Result<(String, String), BoxError>> + Send + Sync>;

/// Settings for a [`Redis`](crate::Redis) handle.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) max_waiting: usize,
    pub(crate) root_certificate: Option<Vec<u8>>,
    pub(crate) identity: Option<Identity>,
    pub(crate) credentials: Option<Credentials>,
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
            root_certificate: None,
            identity: None,
            credentials: None,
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
        self.root_certificate = Some(pem.into());
        self
    }

    /// Presents this PEM certificate and key to the server.
    pub fn client_certificate(mut self, pem: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.identity = Some(Identity { certificate: pem.into(), key: key.into() });
        self
    }

    /// For credentials that rotate, such as a cloud's tokens. `current` gives the user and the
    /// password for each new connection, in place of the URL's, within `connect_timeout`.
    pub fn credentials<F, E>(mut self, current: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.credentials = Some(Arc::new(move || current().map_err(E::into).boxed()));
        self
    }

    /// Credentials for the Sentinels themselves; those in the URL are the primary's. With only
    /// `requirepass` set, the user is `default`.
    pub fn sentinel_login(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.sentinel_login = Some((user.into(), password.into()));
        self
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
