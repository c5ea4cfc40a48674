use std::{
    fs::Permissions,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    port::Port,
    process::{self, Process},
};

/// A running PostgreSQL server with the superuser `postgres` and no password.
#[derive(Debug)]
pub struct Postgres {
    // Declared first, so that it stops before its directory and port go.
    process: Process,
    directory: TempDir,
    port: Port,
    settings: Vec<String>,
}

impl Postgres {
    /// Starts a server that does not sync to disk, which only a crash of the machine would show.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a server with more settings, such as `wal_level=logical` or `fsync=on`.
    pub async fn start_with(settings: &[&str]) -> Self {
        let arguments = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C"];
        Self::made_by("initdb", &arguments, settings).await
    }

    /// Starts a standby that streams from this server.
    pub async fn standby(&self) -> Self {
        let arguments = ["--write-recovery-conf", "--checkpoint=fast", "-d", &self.url()];
        Self::made_by("pg_basebackup", &arguments, &[]).await
    }

    async fn made_by(program: &str, arguments: &[&str], settings: &[&str]) -> Self {
        let (directory, port) = (process::directory(), Port::reserve());
        give_away(directory.path());
        let mut make = command(program, directory.path());
        make.args(["-D", "data", "--no-sync"]).args(arguments);
        let made = tokio::task::spawn_blocking(move || make.output());
        let made = made.await.expect("a thread").expect("cannot run a program of PostgreSQL's");
        assert!(made.status.success(), "{program}: {}", String::from_utf8_lossy(&made.stderr));

        let port_setting = format!("port={}", port.number);
        let base = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"];
        let settings: Vec<_> =
            [&base, &[&*port_setting][..], settings].concat().into_iter().map(From::from).collect();
        Self { process: Self::run(directory.path(), &settings).await, directory, port, settings }
    }

    async fn run(directory: &Path, settings: &[String]) -> Process {
        let mut postgres = command("postgres", directory);
        postgres.args(["-D", "data"]).args(settings.iter().flat_map(|setting| ["-c", setting]));
        // QUIT is as abrupt as a crash, yet ends the backends and frees shared memory.
        Process::serve(&mut postgres, Signal::QUIT, directory, "ready to accept").await
    }

    /// Restarts it to take only TLS connections, and to ask each user but `postgres` for a password.
    /// Gives the path of its self-signed certificate.
    pub async fn require_tls(&mut self) -> PathBuf {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a key");
        let rules = "hostssl all postgres all trust\nhostssl all all all md5\n";
        let data = self.directory.path().join("data");
        write_private(&data.join("server.crt"), &made.cert.pem());
        write_private(&data.join("server.key"), &made.signing_key.serialize_pem());
        write_private(&data.join("pg_hba.conf"), rules);
        self.settings.push("ssl=on".into());
        self.restart().await;
        data.join("server.crt")
    }

    /// The port on loopback.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The URL of the database `postgres`.
    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// The URL with another port, such as a [`Proxy`](crate::Proxy)'s.
    pub fn url_via(&self, port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/postgres")
    }

    /// Stops the server with no checkpoint.
    pub fn kill(&mut self) {
        self.process.stop();
    }

    /// Kills the server if it runs, and starts it on the same port and files.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = Self::run(self.directory.path(), &self.settings).await;
    }
}

/// PgBouncer in transaction mode, with two connections to a server. It does not track prepared
/// statements, unless it is a version that does so by default.
#[derive(Debug)]
pub struct PgBouncer {
    _process: Process,
    _directory: TempDir,
    port: Port,
}

impl PgBouncer {
    /// Starts it in front of `server`.
    pub async fn start(server: &Postgres) -> Self {
        let (directory, port) = (process::directory(), Port::reserve());
        give_away(directory.path());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 2\nignore_startup_parameters = extra_float_digits\n",
            server.port(),
            port.number,
        );
        write_private(&directory.path().join("pgbouncer.ini"), &settings);
        let program = process::on_path("pgbouncer").unwrap_or("/usr/sbin/pgbouncer".into());
        let mut command = unprivileged_command(&program, directory.path());
        let started = Process::serve(
            command.arg("pgbouncer.ini"),
            Signal::KILL,
            directory.path(),
            "process up",
        );
        Self { _process: started.await, _directory: directory, port }
    }

    /// The port on loopback.
    pub fn port(&self) -> u16 {
        self.port.number
    }
}

fn write_private(path: &Path, text: &str) {
    std::fs::write(path, text).expect("cannot write a file");
    std::fs::set_permissions(path, Permissions::from_mode(0o600)).expect("cannot chmod");
    give_away(path);
}

fn give_away(path: &Path) {
    if let Some((user, group)) = unprivileged() {
        std::os::unix::fs::chown(path, Some(user), Some(group)).expect("cannot chown");
    }
}

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
fn unprivileged() -> Option<(u32, u32)> {
    let id = |flag| {
        let output = Command::new("id").args([flag, "nobody"]).output().expect("cannot run id");
        String::from_utf8_lossy(&output.stdout).trim().parse().expect("there is no user `nobody`")
    };
    rustix::process::geteuid().is_root().then(|| (id("-u"), id("-g")))
}

fn command(program: &str, directory: &Path) -> Command {
    unprivileged_command(&programs().join(program), directory)
}

fn unprivileged_command(program: &Path, directory: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).env("LC_ALL", "C");
    if let Some((user, group)) = unprivileged() {
        command.uid(user).gid(group);
    }
    command
}

fn programs() -> PathBuf {
    let on_path = || Some(process::on_path("postgres")?.canonicalize().ok()?.parent()?.to_owned());
    let debian = || {
        let versions = std::fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        versions
            .map(|version| version.path().join("bin"))
            .filter(|bin| bin.join("postgres").is_file())
            .max()
    };
    on_path().or_else(debian).expect("PostgreSQL's server is missing; tests/run installs it")
}
