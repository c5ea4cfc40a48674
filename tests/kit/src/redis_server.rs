use std::{io::Write, process::Command};

use redis::{FromRedisValue, RedisResult};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    port::Port,
    process::{self, Process},
};

/// True if `tests/run` found no Valkey and said so, which it never does in CI. A test on Valkey
/// returns early then; this prints that it did, past the test runner's capture.
pub fn valkey_is_left_out() -> bool {
    let left_out = std::env::var_os("STAUNCH_TEST_WITHOUT_VALKEY").is_some();
    if left_out {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let _ = writeln!(std::io::stderr(), "LEFT OUT, for want of valkey-server: {test}");
    }
    left_out
}

/// How to start a Redis server. The default keeps nothing on disk.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RedisConfig {
    pub(crate) valkey: bool,
    pub(crate) password: Option<String>,
    /// The PEM certificate and its key.
    pub(crate) tls: Option<(String, String)>,
    lines: Vec<String>,
}

impl RedisConfig {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs `valkey-server` instead. See [`valkey_is_left_out`].
    pub fn valkey(mut self) -> Self {
        self.valkey = true;
        self
    }

    /// Adds a line to the configuration file.
    pub fn set(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.lines.push(format!("{name} {value}"));
        self
    }

    /// Puts every write on disk before it is answered.
    pub fn durable(self) -> Self {
        self.set("appendonly", "yes").set("appendfsync", "always")
    }

    /// Requires a password, which the URLs then hold.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self.set("requirepass", format!("{password:?}")).set("masterauth", format!("{password:?}"))
    }

    /// Serves TLS with a new self-signed certificate: see [`RedisServer::certificate`].
    pub fn tls(mut self) -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a key");
        self.tls = Some((made.cert.pem(), made.signing_key.serialize_pem()));
        self
    }

    /// Starts one server.
    pub async fn start(self) -> RedisServer {
        RedisServer::launch(self, false).await
    }

    pub(crate) fn url(&self, scheme_suffix: &str, rest: &str) -> String {
        let scheme = if self.tls.is_some() { "rediss" } else { "redis" };
        format!("{scheme}{scheme_suffix}://{}{rest}", self.login())
    }

    fn login(&self) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let login =
            |password: &String| format!(":{}@", String::from_iter(password.bytes().map(escape)));
        self.password.as_ref().map(login).unwrap_or_default()
    }
}

/// A running Redis or Valkey server.
#[derive(Debug)]
pub struct RedisServer {
    // Declared first, so that it stops before its directory and ports go.
    process: Process,
    directory: TempDir,
    config: RedisConfig,
    sentinel: bool,
    /// [`query`](Self::query) uses this port even when clients use TLS.
    plain_port: Port,
    tls_port: Option<Port>,
}

impl RedisServer {
    /// Starts a server that keeps nothing on disk. [`RedisConfig`] starts any other.
    pub async fn start() -> Self {
        RedisConfig::new().start().await
    }

    pub(crate) async fn launch(config: RedisConfig, sentinel: bool) -> Self {
        let directory = process::directory();
        let write = |name, text: &str| {
            std::fs::write(directory.path().join(name), text).expect("cannot write a file");
        };
        let (plain_port, tls_port) =
            (Port::reserve(), config.tls.as_ref().map(|_| Port::reserve()));
        let mut text = format!("bind 127.0.0.1\nport {}\n", plain_port.number);
        if !sentinel {
            text += "save \"\"\nrepl-diskless-sync-delay 0\n";
        }
        if let (Some((certificate, key)), Some(port)) = (&config.tls, &tls_port) {
            write("cert.pem", certificate);
            write("key.pem", key);
            text += &format!(
                "tls-port {}\ntls-cert-file cert.pem\ntls-key-file key.pem\n\
                 tls-ca-cert-file cert.pem\ntls-auth-clients no\n\
                 tls-replication yes\ntls-cluster yes\n",
                port.number
            );
        }
        write("server.conf", &(text + &config.lines.join("\n") + "\n"));
        let process = Self::run(&config, sentinel, &directory).await;
        Self { process, directory, config, sentinel, plain_port, tls_port }
    }

    async fn run(config: &RedisConfig, sentinel: bool, directory: &TempDir) -> Process {
        let mut command =
            Command::new(if config.valkey { "valkey-server" } else { "redis-server" });
        command.arg(directory.path().join("server.conf")).args(sentinel.then_some("--sentinel"));
        let ready = if sentinel { "+monitor" } else { "eady to accept connections" };
        Process::serve(&mut command, Signal::KILL, directory.path(), ready).await
    }

    /// The port that clients use.
    pub fn port(&self) -> u16 {
        self.tls_port.as_ref().unwrap_or(&self.plain_port).number
    }

    /// The URL that clients use.
    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// The URL with another port, such as a [`Proxy`](crate::Proxy)'s.
    pub fn url_via(&self, port: u16) -> String {
        self.config.url("", &format!("127.0.0.1:{port}"))
    }

    /// The PEM certificate that a TLS client must trust.
    pub fn certificate(&self) -> &str {
        &self.config.tls.as_ref().expect("this server has no TLS").0
    }

    /// Sends one command on a connection of its own.
    pub async fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let url = format!("redis://{}127.0.0.1:{}", self.config.login(), self.plain_port.number);
        let patient = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(crate::PATIENCE))
            .set_response_timeout(Some(crate::PATIENCE));
        let client = redis::Client::open(url)?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&patient).await?;
        redis::Cmd::new().arg(words).query_async(&mut connection).await
    }

    /// Sends one command, which must succeed.
    pub async fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_query(words).await.unwrap_or_else(|error| panic!("{words:?} failed: {error}"))
    }

    /// Sends one command, which must succeed, and ignores its reply.
    pub async fn execute(&self, words: &[&str]) {
        self.query::<redis::Value>(words).await;
    }

    /// One field of `INFO everything`; empty if there is none.
    pub async fn info(&self, field: &str) -> String {
        let info: String = self.query(&["INFO", "everything"]).await;
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().to_owned()
    }

    /// How many times the server has run a command, named in lower case.
    pub async fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}")).await;
        stats.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse().expect("a count"))
    }

    /// Starts a replica of this server and waits until it acknowledges writes.
    pub async fn start_replica(&self) -> Self {
        let of_this = format!("127.0.0.1 {}", self.port());
        let replica = self.config.clone().set("replicaof", of_this).start().await;
        self.wait_for_replica(&replica).await;
        replica
    }

    pub(crate) async fn wait_for_replica(&self, replica: &Self) {
        crate::wait_until("a replica to catch up", || async {
            let info: String = self.query(&["INFO", "replication"]).await;
            // A primary streams nothing until the replica's first acknowledgement, which shows
            // as an offset; publishing makes sure that there is one to show.
            self.execute(&["PUBLISH", "testkit", ""]).await;
            info.contains(&format!("port={},state=online", replica.port()))
                && !info.contains(&format!("port={},state=online,offset=0,", replica.port()))
                && replica.info("master_link_status").await == "up"
        })
        .await;
    }

    /// Kills the server with no chance to save.
    pub fn kill(&mut self) {
        self.process.stop();
    }

    /// Kills the server if it runs, and starts it on the same port and files.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = Self::run(&self.config, self.sentinel, &self.directory).await;
    }

    /// Freezes the server. Its connections stay open.
    pub fn pause(&mut self) {
        self.process.signal(Signal::STOP);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self) {
        self.process.signal(Signal::CONT);
    }
}
