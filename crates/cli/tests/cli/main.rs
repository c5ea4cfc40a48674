//! The command, run as a program against real stores.

mod checks;
mod doubts;
mod parked;

use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Ran {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }
}

/// `words` are split at spaces.
async fn staunch(store: &str, words: &str) -> Ran {
    run(Command::new(env!("CARGO_BIN_EXE_staunch"))
        .env("STAUNCH_STORE", store)
        .args(words.split(' ')))
    .await
}

async fn run(command: &mut Command) -> Ran {
    let output = command.stdin(Stdio::null()).output().await.unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap(), out, err }
}
