//! From a URL to a connection: where the servers are, and which of them to talk to.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{
    ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, Value, cluster::ClusterClient, cmd,
};
use staunch_store::tls::{Check, Connector, Roots};

use crate::{
    Builder, Error, ErrorKind,
    connection::{Connection, Layout},
    node::{Dialer, Node},
    wire::{decode, within},
};

pub(crate) struct Topology {
    pub layout: Arc<Layout>,
    /// For the data servers.
    pub dialer: Arc<Dialer>,
    /// The one server, the known Cluster nodes or the Sentinels; the last to answer comes first.
    hosts: Mutex<Vec<ConnectionAddr>>,
    sentinels: Option<Sentinels>,
    timeout: Duration,
    connect_timeout: Duration,
}

struct Sentinels {
    service: String,
    dialer: Arc<Dialer>,
}

impl Topology {
    pub fn new(url: &str, settings: &Builder) -> Result<Arc<Self>, Error> {
        // The URL holds the password, so no error quotes any part of it.
        let invalid = || {
            Error::config(
                "the Redis URL is not redis[s]://[USER:PASSWORD@]HOST[:PORT][,…][/DB], \
                 redis[s]+sentinel://[USER:PASSWORD@]HOST:PORT[,…]/SERVICE[/DB] or unix://PATH \
                 (percent-encode any of /?#@ in a password)",
            )
        };
        let (scheme, rest) = url.split_once("://").ok_or_else(invalid)?;
        let (authority, mut path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if !authority.is_empty() && path.contains('@') {
            return Err(invalid());
        }
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let (scheme, service) = match scheme.strip_suffix("+sentinel") {
            Some(scheme) => {
                let named = path.strip_prefix('/').ok_or_else(invalid)?;
                let service;
                (service, path) = named.split_at(named.find(['/', '?']).unwrap_or(named.len()));
                if service.is_empty() {
                    return Err(invalid());
                }
                (scheme, Some(service.to_owned()))
            }
            None => (scheme, None),
        };
        let (scheme, tls) = match scheme {
            "rediss" | "valkeys" => ("redis", Some(tls(settings)?)),
            _ if settings.root_certificate.is_none() && settings.identity.is_none() => {
                (scheme, None)
            }
            _ => {
                return Err(Error::config(
                    "certificates are set, but the URL's scheme is not rediss",
                ));
            }
        };
        let hosts = hosts
            .split(',')
            .map(|host| format!("{scheme}://{login}{host}{path}").into_connection_info())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| invalid())?;
        let login = hosts.first().ok_or_else(invalid)?.redis_settings().clone();
        let Builder { timeout, connect_timeout, .. } = *settings;
        let dialer =
            |login, credentials| Dialer::new(login, credentials, tls.clone(), connect_timeout);
        let sentinels = service.map(|service| {
            let login = settings
                .sentinel_login
                .iter()
                .fold(RedisConnectionInfo::default(), |it, (user, password)| {
                    it.set_username(user).set_password(password)
                });
            Sentinels { service, dialer: dialer(login, None) }
        });
        Ok(Arc::new(Self {
            layout: Arc::default(),
            dialer: dialer(login, settings.credentials.clone()),
            hosts: Mutex::new(hosts.iter().map(|host| host.addr().clone()).collect()),
            sentinels,
            timeout,
            connect_timeout,
        }))
    }

    pub fn has_sentinels(&self) -> bool {
        self.sentinels.is_some()
    }

    pub async fn open(&self) -> Result<Connection, Error> {
        match self.layout.is_cluster() {
            Some(true) => self.open_cluster().await,
            Some(false) => Ok(Connection::Node(self.open_node().await?)),
            None => self.discover().await,
        }
    }

    /// Connects for the first time, and learns the layout from the server.
    async fn discover(&self) -> Result<Connection, Error> {
        let mut connection = Connection::Node(self.open_node().await?);
        let cluster =
            !self.has_sentinels() && within(self.timeout, connection.is_cluster()).await?;
        if !cluster && !self.has_sentinels() && self.hosts.lock().len() > 1 {
            return Err(Error::config(
                "the Redis URL lists several hosts, but they are not a Cluster; \
                 for Sentinel use redis+sentinel://HOSTS/SERVICE",
            ));
        }
        self.layout.learn(cluster, within(self.timeout, connection.check_scripts()).await?);
        if cluster { self.open_cluster().await } else { Ok(connection) }
    }

    /// Connects to the primary, or in a Cluster to any node.
    pub async fn open_node(&self) -> Result<Node, Error> {
        if !self.has_sentinels() {
            return self.first_host(|host| self.dialer.node(host)).await;
        }
        let node = self.dialer.node(self.locate_primary(&mut None).await?).await?;
        let check_role = async {
            match Connection::Node(node.clone()).hello("role").await?.as_str() {
                "master" => Ok(()),
                _ => Err(Error::new(ErrorKind::Unavailable, "it is not the primary any more")),
            }
        };
        let checked = within(self.connect_timeout, check_role).await;
        checked.map_err(|error| error.while_connecting(node.address()))?;
        Ok(node)
    }

    /// Asks the Sentinels for the primary, starting with the one connected in `kept`.
    pub async fn locate_primary(&self, kept: &mut Option<Node>) -> Result<ConnectionAddr, Error> {
        let sentinels =
            self.sentinels.as_ref().ok_or_else(|| Error::config("this handle has no Sentinels"))?;
        if let Some(sentinel) = kept
            && let Ok(primary) = self.ask(sentinel, &sentinels.service).await
        {
            return Ok(primary);
        }
        let ask = |host: ConnectionAddr| async move {
            let mut sentinel = sentinels.dialer.node(host.clone()).await?;
            let primary = self.ask(&mut sentinel, &sentinels.service).await;
            Ok((primary.map_err(|error| error.while_connecting(host))?, sentinel))
        };
        let (primary, sentinel) = self.first_host(ask).await?;
        *kept = Some(sentinel);
        Ok(primary)
    }

    async fn ask(&self, sentinel: &mut Node, service: &str) -> Result<ConnectionAddr, Error> {
        let mut question = cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let answer = async { Ok(question.query_async(sentinel).await?) };
        match within(self.connect_timeout, answer).await? {
            Some((host, port)) => Ok(ConnectionAddr::Tcp(host, port)),
            None => Err(Error::config(format_args!("the Sentinel knows no service {service:?}"))),
        }
    }

    async fn first_host<T, F>(&self, attempt: impl Fn(ConnectionAddr) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut outcome = Err(Error::config("the Redis URL names no host"));
        let hosts = self.hosts.lock().clone();
        for host in hosts {
            outcome = attempt(host.clone()).await;
            if outcome.is_ok() {
                self.hosts.lock().sort_by_key(|other| *other != host);
                break;
            }
        }
        outcome
    }

    async fn open_cluster(&self) -> Result<Connection, Error> {
        let client = ClusterClient::builder(self.hosts.lock().clone())
            .username(&self.dialer.id)
            // The library's waits start above a second, which is longer than a slot takes to move.
            .min_retry_wait(5)
            .max_retry_wait(200)
            .retry_wait_formula(5, 2);
        let open = async {
            let mut connection =
                Connection::Cluster(client.build()?.get_async_generic_connection().await?);
            // The hosts in the URL may all be gone by the time of the next reconnect.
            let learned = connection.primaries().await?;
            let mut hosts = self.hosts.lock();
            for (host, port) in learned {
                let node = ConnectionAddr::Tcp(host, port);
                if !hosts.contains(&node) {
                    hosts.push(node);
                }
            }
            Ok(connection)
        };
        // The library waits out a silent node once as a seed and once as an owner of slots.
        let limit = self.connect_timeout * 3 + Duration::from_secs(1);
        within(limit, open).await.map_err(|error| error.while_connecting("the Redis Cluster"))
    }
}

fn tls(settings: &Builder) -> Result<Connector, Error> {
    let roots = settings.root_certificate.clone().map_or(Roots::System, Roots::Pem);
    Connector::new(&roots, Check::AuthorityAndName, settings.identity.as_ref())
        .map_err(Error::config)
}

impl Connection {
    /// The primaries of a Cluster that own slots, in a stable order.
    pub async fn primaries(&mut self) -> Result<Vec<(String, u16)>, Error> {
        let ranges: Vec<Vec<Value>> = decode(self.send(cmd("CLUSTER").arg("SLOTS")).await?)?;
        let mut primaries = Vec::new();
        for range in ranges {
            let node = range.into_iter().nth(2).ok_or_else(Error::unexpected_reply)?;
            let mut node: Vec<Value> = decode(node)?;
            node.truncate(2);
            primaries.push(decode(Value::Array(node))?);
        }
        primaries.sort();
        primaries.dedup();
        Ok(primaries)
    }
}
