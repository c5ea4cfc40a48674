//! Runs a test again in other processes, which can be killed and paused.
//!
//! ```no_run
//! # use testkit::{Worker, worker};
//! // In the module `counting` of a test binary:
//! async fn two_processes_take_turns() {
//!     if let Some(orders) = worker::orders() {
//!         return worker::say(format!("did {orders}"));
//!     }
//!     let mut worker = Worker::spawn("counting::two_processes_take_turns", "this");
//!     assert_eq!(worker.hear().await.unwrap(), "did this");
//!     worker.finish().await;
//! }
//! ```

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use rustix::process::Signal;
use tokio::sync::mpsc;

use crate::process::Process;

const ORDERS: &str = "TESTKIT_WORKER_ORDERS";
/// Tells a worker's lines from the test runner's.
const MARK: &str = "@worker ";

/// In a worker, the text that it was spawned with; `None` in the test itself.
pub fn orders() -> Option<String> {
    std::env::var(ORDERS).ok()
}

/// In a worker, sends a line to [`Worker::hear`].
pub fn say(line: impl std::fmt::Display) {
    // One write, so that a kill never leaves half a line.
    let _ = std::io::stdout().write_all(format!("{MARK}{line}\n").as_bytes());
}

/// In a worker, waits for a line from [`Worker::tell`].
pub async fn listen() -> Option<String> {
    tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok()).await.ok()?
}

/// A worker process, killed when dropped.
#[derive(Debug)]
pub struct Worker {
    process: Process,
    lines: mpsc::UnboundedReceiver<String>,
}

impl Worker {
    /// Runs the test of this binary that the runner lists as `test`, with [`orders`] set.
    pub fn spawn(test: &str, orders: impl AsRef<str>) -> Self {
        let mut command = Command::new(std::env::current_exe().expect("no path to this program"));
        command.args([test, "--exact", "--nocapture"]).env(ORDERS, orders.as_ref());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn(&mut command, Signal::KILL, None);
        let output = BufReader::new(process.child.stdout.take().expect("a pipe"));
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                if line == "running 0 tests" {
                    let _ = sender.send(line);
                } else if let Some((_, said)) = line.split_once(MARK) {
                    let _ = sender.send(said.to_owned());
                }
            }
        });
        Self { process, lines }
    }

    /// The next line that the worker said, or `None` once it has ended and all were heard.
    pub async fn hear(&mut self) -> Option<String> {
        let line = tokio::time::timeout(crate::PATIENCE * 5, self.lines.recv()).await;
        let line = line.expect("a worker said nothing for five minutes");
        assert_ne!(line.as_deref(), Some("running 0 tests"), "the worker's test does not exist");
        line
    }

    /// The lines said so far and not yet heard.
    pub fn heard(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.lines.try_recv().ok()).collect()
    }

    /// Sends a line to [`listen`].
    pub fn tell(&mut self, line: impl std::fmt::Display) {
        writeln!(self.process.child.stdin.as_mut().expect("a pipe"), "{line}").expect("no worker");
    }

    /// Whether the process has ended.
    pub fn has_exited(&mut self) -> bool {
        self.process.has_exited()
    }

    /// Kills the process at once. What it said can still be heard.
    pub fn kill(&mut self) {
        self.process.stop();
    }

    /// Freezes the process.
    pub fn pause(&mut self) {
        self.process.signal(Signal::STOP);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self) {
        self.process.signal(Signal::CONT);
    }

    /// Waits for the worker to end, which it must do without failing, and gives its unheard lines.
    pub async fn finish(mut self) -> Vec<String> {
        let mut lines = Vec::new();
        while let Some(line) = self.hear().await {
            lines.push(line);
        }
        let status = self.process.child.wait().expect("cannot wait for a worker");
        assert!(status.success(), "a worker failed: {status}");
        lines
    }
}
