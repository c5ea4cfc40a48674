use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

/// Waits for its input to close, which happens when this process dies, however it dies.
const WATCHDOG: &str =
    r#"read -r _; kill -CONT "$1"; kill -"$2" "$1"; [ -z "$3" ] || { sleep 1; rm -rf "$3"; }"#;

/// A child that ends when it is dropped or when this process dies.
#[derive(Debug)]
pub(crate) struct Process {
    pub child: Child,
    stop: Signal,
    watchdog: Child,
}

impl Process {
    pub fn spawn(command: &mut Command, stop: Signal, directory: Option<&Path>) -> Self {
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("cannot start {:?} ({error}); tests/run installs it", command.get_program())
        });
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG, "watchdog", &child.id().to_string(), &stop.as_raw().to_string()])
            .args(directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of the reach of Ctrl-C.
            .process_group(0)
            .spawn()
            .expect("cannot start sh");
        Self { child, stop, watchdog }
    }

    /// Starts a server and waits for `ready` in its own log, so that no other server can pass
    /// for it.
    pub async fn serve(command: &mut Command, stop: Signal, directory: &Path, ready: &str) -> Self {
        let path = directory.join("log");
        let log = File::create(&path).expect("cannot create the server's log");
        command.current_dir(directory).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("cannot share the log")).stderr(log);
        let mut server = Self::spawn(command, stop, Some(directory));
        crate::wait_until("a server to start", || {
            let exited = server.has_exited();
            let log = std::fs::read_to_string(&path).unwrap_or_default();
            assert!(!exited, "{:?} did not start:\n{log}", command.get_program());
            std::future::ready(log.contains(ready))
        })
        .await;
        server
    }

    pub fn has_exited(&mut self) -> bool {
        let exited = self.child.try_wait().expect("cannot wait for a child").is_some();
        if exited {
            // The ID is free for reuse now, so nothing may signal it.
            let _ = self.watchdog.kill();
        }
        exited
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_exited() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    pub fn stop(&mut self) {
        self.signal(self.stop);
        self.signal(Signal::CONT);
        let _ = self.watchdog.kill();
        let _ = self.child.wait();
        let _ = self.watchdog.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(crate) fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub(crate) fn directory() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("staunch-test-").tempdir().expect("cannot create a directory")
}
