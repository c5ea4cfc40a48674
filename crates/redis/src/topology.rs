//! From a URL to a connection: where the servers are, and which of them to talk to.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    RedisConnectionInfo, Value, aio::MultiplexedConnection, cluster::ClusterClient, cmd,
    io::tcp::TcpSettings,
};

use crate::{
    Builder, Error, ErrorKind,
    connection::Connection,
    link::{decode, within},
};

pub(crate) struct Topology {
    settings: Builder,
    /// The URL's first host, with the credentials and TLS settings of every data server.
    template: ConnectionInfo,
    /// The one server, the known Cluster nodes or the Sentinels; the last to answer comes first.
    hosts: Mutex<Vec<ConnectionAddr>>,
    mode: Mode,
}

enum Mode {
    Single,
    Cluster,
    Sentinel { service: String },
}

impl Topology {
    /// Connects for the first time, and learns from the server whether it is part of a Cluster.
    pub async fn discover(url: &str, settings: &Builder) -> Result<(Arc<Self>, Connection), Error> {
        let mut topology = Self::parse(url, settings)?;
        let mut connection = topology.open().await?;
        if matches!(topology.mode, Mode::Single) {
            if within(settings.timeout, connection.is_cluster()).await? {
                topology.mode = Mode::Cluster;
                connection = topology.open().await?;
            } else if topology.hosts.get_mut().len() > 1 {
                return Err(Error::config(
                    "the Redis URL lists several hosts, but they are not a Cluster; \
                     for Sentinel use redis+sentinel://HOSTS/SERVICE",
                ));
            }
        }
        Ok((Arc::new(topology), connection))
    }

    fn parse(url: &str, settings: &Builder) -> Result<Self, Error> {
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
        let (scheme, mode) = match scheme.strip_suffix("+sentinel") {
            Some(scheme) => {
                let named = path.strip_prefix('/').ok_or_else(invalid)?;
                let service;
                (service, path) = named.split_at(named.find(['/', '?']).unwrap_or(named.len()));
                if service.is_empty() {
                    return Err(invalid());
                }
                (scheme, Mode::Sentinel { service: service.to_owned() })
            }
            None => (scheme, Mode::Single),
        };
        let hosts = hosts
            .split(',')
            .map(|host| format!("{scheme}://{login}{host}{path}").into_connection_info())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| invalid())?;
        let template = hosts.first().ok_or_else(invalid)?.clone();
        if matches!(template.addr(), ConnectionAddr::TcpTls { .. }) {
            // rustls panics if a build enables two providers and the program has chosen neither.
            #[allow(deprecated, reason = "a program that needs another provider installs it first")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        } else if settings.certificates.is_some() {
            return Err(Error::config("certificates are set, but the URL's scheme is not rediss"));
        }
        Ok(Self {
            settings: settings.clone(),
            template: template.set_tcp_settings(TcpSettings::default().set_nodelay(true)),
            hosts: Mutex::new(hosts.iter().map(|host| host.addr().clone()).collect()),
            mode,
        })
    }

    pub fn has_sentinels(&self) -> bool {
        matches!(self.mode, Mode::Sentinel { .. })
    }

    pub async fn open(&self) -> Result<Connection, Error> {
        match self.mode {
            Mode::Cluster => self.open_cluster().await,
            _ => {
                let (client, node) = self.open_node().await?;
                Ok(Connection::Node(node, Arc::new(client.get_connection_info().addr().clone())))
            }
        }
    }

    /// Connects to the primary, or in a Cluster to any node.
    pub async fn open_node(&self) -> Result<(Client, MultiplexedConnection), Error> {
        if !self.has_sentinels() {
            return self.first_host(|host| self.dial(self.template.clone().set_addr(host))).await;
        }
        let primary = self.locate_primary(&mut None).await?;
        let (client, node) = self.dial(self.template.clone().set_addr(primary.clone())).await?;
        let mut connection = Connection::Node(node.clone(), Arc::new(primary.clone()));
        let check_role = async {
            match connection.hello("role").await?.as_str() {
                "master" => Ok(()),
                _ => Err(Error::new(ErrorKind::Unavailable, "it is not the primary any more")),
            }
        };
        let checked = within(self.settings.connect_timeout, check_role).await;
        checked.map_err(|error| error.while_connecting(primary))?;
        Ok((client, node))
    }

    /// Asks the Sentinels for the primary, starting with the one connected in `kept`.
    pub async fn locate_primary(
        &self,
        kept: &mut Option<MultiplexedConnection>,
    ) -> Result<ConnectionAddr, Error> {
        if let Some(sentinel) = kept
            && let Ok(primary) = self.ask(sentinel).await
        {
            return Ok(primary);
        }
        let mut login = RedisConnectionInfo::default();
        if let Some((user, password)) = &self.settings.sentinel_login {
            login = login.set_username(user).set_password(password);
        }
        let template = &self.template.clone().set_redis_settings(login);
        let ask = |host: ConnectionAddr| async move {
            let (_, mut sentinel) = self.dial(template.clone().set_addr(host.clone())).await?;
            let primary = self.ask(&mut sentinel).await.map_err(|e| e.while_connecting(host))?;
            Ok((primary, sentinel))
        };
        let (primary, sentinel) = self.first_host(ask).await?;
        *kept = Some(sentinel);
        Ok(primary)
    }

    async fn ask(&self, sentinel: &mut MultiplexedConnection) -> Result<ConnectionAddr, Error> {
        let Mode::Sentinel { service } = &self.mode else {
            return Err(Error::config("this handle has no Sentinels"));
        };
        let mut question = cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let answer = async { Ok(question.query_async(sentinel).await?) };
        match within(self.settings.connect_timeout, answer).await? {
            Some((host, port)) => Ok(self.address(host, port)),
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

    async fn dial(&self, server: ConnectionInfo) -> Result<(Client, MultiplexedConnection), Error> {
        let address = server.addr().clone();
        let client = match self.settings.certificates.clone() {
            Some(certificates) => Client::build_with_tls(server, certificates),
            None => Client::open(server),
        };
        let client = client.map_err(|error| Error::config(Error::from(error)))?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(self.settings.connect_timeout))
            .set_response_timeout(None)
            .set_pipeline_buffer_size(1024);
        match client.get_multiplexed_async_connection_with_config(&config).await {
            Ok(connection) => Ok((client, connection)),
            Err(error) => Err(Error::from(error).while_connecting(address)),
        }
    }

    async fn open_cluster(&self) -> Result<Connection, Error> {
        let seeds = self.hosts.lock().clone();
        let nodes = seeds.iter().map(|host| self.template.clone().set_addr(host.clone()));
        let mut client = ClusterClient::builder(nodes)
            .connection_timeout(self.settings.connect_timeout)
            .tcp_settings(self.template.tcp_settings().clone())
            // The library's waits start above a second, which is longer than a slot takes to move.
            .min_retry_wait(5)
            .max_retry_wait(200)
            .retry_wait_formula(5, 2);
        if let Some(certificates) = self.settings.certificates.clone() {
            client = client.certs(certificates);
        }
        let open = async {
            let mut connection = Connection::Cluster(client.build()?.get_async_connection().await?);
            // The hosts in the URL may all be gone by the time of the next reconnect.
            let learned = connection.primaries().await?;
            let mut hosts = self.hosts.lock();
            for (host, port) in learned {
                let node = self.address(host, port);
                if !hosts.contains(&node) {
                    hosts.push(node);
                }
            }
            Ok(connection)
        };
        // The library waits out a silent node once as a seed and once as an owner of slots.
        let limit = self.settings.connect_timeout * 3 + Duration::from_secs(1);
        within(limit, open).await.map_err(|error| error.while_connecting("the Redis Cluster"))
    }

    fn address(&self, host: String, port: u16) -> ConnectionAddr {
        match self.template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        }
    }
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
