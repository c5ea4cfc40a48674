use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::{
    port::Port,
    process::{self, Process},
};

/// How many tests of one program can each have a database on the shared server.
const SHARED_DATABASES: u32 = 60;

/// Which server to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    /// MariaDB.
    MariaDb,
    /// MySQL. Where `tests/run` could not install it, and has said so, MariaDB stands in.
    MySql,
}

impl Flavor {
    /// Both.
    pub const ALL: [Self; 2] = [Self::MariaDb, Self::MySql];

    /// MySQL's program, which has the same name as one of MariaDB's.
    fn mysqld(self) -> Option<PathBuf> {
        let path = std::env::var_os("STAUNCH_TEST_MYSQLD").filter(|_| self == Self::MySql);
        path.filter(|path| !path.is_empty()).map(Into::into)
    }

    /// An empty database on a server that this program's tests share, because one is slow to make.
    pub async fn database(self) -> MySqlDatabase {
        static SERVERS: [(OnceCell<MySql>, AtomicU32); 2] =
            [const { (OnceCell::const_new(), AtomicU32::new(0)) }; 2];
        let (server, taken) = &SERVERS[self as usize];
        let server = server.get_or_init(|| MySql::make(self, &[], SHARED_DATABASES)).await;
        let number = taken.fetch_add(1, Relaxed);
        assert!(number < SHARED_DATABASES, "raise SHARED_DATABASES");
        MySqlDatabase { port: server.port.number, number }
    }
}

/// One database. The user `app` has every right in it, and none over the server.
#[derive(Clone, Copy, Debug)]
pub struct MySqlDatabase {
    port: u16,
    number: u32,
}

impl MySqlDatabase {
    /// The server's port on loopback.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The URL for `app`.
    pub fn url(&self) -> String {
        self.url_via(self.port)
    }

    /// The URL with another port, such as a [`Proxy`](crate::Proxy)'s.
    pub fn url_via(&self, port: u16) -> String {
        format!("mysql://app@127.0.0.1:{port}/test{}?ssl-mode=disabled", self.number)
    }

    /// The URL for a user who may do anything.
    pub fn admin_url(&self) -> String {
        self.url().replacen("app@", "admin@", 1)
    }
}

/// A running MySQL or MariaDB server of a test's own. It dereferences to its one database.
#[derive(Debug)]
pub struct MySql {
    // Declared first, so that it stops before its directory and port go.
    process: Process,
    directory: TempDir,
    port: Port,
    database: MySqlDatabase,
    flavor: Flavor,
    settings: Vec<String>,
}

impl MySql {
    /// Starts a server that does not sync to disk, which only a crash of the machine would show.
    pub async fn start(flavor: Flavor) -> Self {
        Self::start_with(flavor, &[]).await
    }

    /// Starts a server with more settings, such as `--innodb-flush-log-at-trx-commit=1`.
    pub async fn start_with(flavor: Flavor, settings: &[&str]) -> Self {
        Self::make(flavor, settings, 1).await
    }

    async fn make(flavor: Flavor, settings: &[&str], databases: u32) -> Self {
        let (directory, port) = (process::directory(), Port::reserve());
        let (mut make, own) = match flavor.mysqld() {
            Some(mysqld) => {
                let own = ["--mysqlx=OFF", "--skip-log-bin", "--performance-schema=OFF"];
                (command(&mysqld, directory.path(), &["--initialize-insecure"]), own.to_vec())
            }
            None => {
                let more = ["--auth-root-authentication-method=normal", "--skip-test-db"];
                (command(Path::new("mariadb-install-db"), directory.path(), &more), Vec::new())
            }
        };
        let made = tokio::task::spawn_blocking(move || make.output());
        let made =
            made.await.expect("a thread").expect("MariaDB is missing; tests/run installs it");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));

        let mut script = "CREATE USER IF NOT EXISTS app, admin;\nGRANT ALL ON `test%`.* TO app;\n\
                          GRANT ALL ON *.* TO admin WITH GRANT OPTION;\n"
            .to_owned();
        script
            .extend((0..databases).map(|it| format!("CREATE DATABASE IF NOT EXISTS test{it};\n")));
        let init = directory.path().join("init.sql");
        std::fs::write(&init, script).expect("cannot write a file");
        let paths = [
            format!("--init-file={}", init.display()),
            format!("--socket={}", directory.path().join("socket").display()),
            format!("--port={}", port.number),
        ];
        let base = ["--bind-address=127.0.0.1", "--skip-name-resolve", "--max-connections=500"];
        let settings =
            [&base[..], &own, settings].concat().into_iter().map(From::from).chain(paths);
        let (settings, database) =
            (Vec::from_iter(settings), MySqlDatabase { port: port.number, number: 0 });
        let process = Self::run(flavor, directory.path(), &settings).await;
        Self { process, directory, port, database, flavor, settings }
    }

    async fn run(flavor: Flavor, directory: &Path, settings: &[String]) -> Process {
        let mariadb = || process::on_path("mariadbd").unwrap_or("/usr/sbin/mariadbd".into());
        let mut server = command(&flavor.mysqld().unwrap_or_else(mariadb), directory, &[]);
        Process::serve(server.args(settings), Signal::KILL, directory, "ready for connections")
            .await
    }

    /// Kills the server, and starts it on the same port and files.
    pub async fn restart(&mut self) {
        self.process.stop();
        self.process = Self::run(self.flavor, self.directory.path(), &self.settings).await;
    }
}

impl std::ops::Deref for MySql {
    type Target = MySqlDatabase;

    fn deref(&self) -> &MySqlDatabase {
        &self.database
    }
}

fn command(program: &Path, directory: &Path, more: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.arg("--no-defaults").arg(format!("--datadir={}", directory.join("data").display()));
    // Two servers that start together would clear each other's temporary files.
    command.arg(format!("--tmpdir={}", directory.display()));
    command.args(["--innodb-flush-log-at-trx-commit=2", "--innodb-use-native-aio=0"]).args(more);
    if rustix::process::geteuid().is_root() {
        command.arg("--user=root");
    }
    command
}
