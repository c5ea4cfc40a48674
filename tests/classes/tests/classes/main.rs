//! The classes that staunch ships, checked through a proxy that breaks each exchange at each point.

mod advice;
mod check;
mod http;
mod stores;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use staunch::testing::{CheckError, ClassCheck};

#[derive(Clone, Default)]
struct Effects(Arc<AtomicU64>);

impl Effects {
    fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    async fn count(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// For a client with no long timeout of its own to wait for.
fn quick_check(server: SocketAddr) -> ClassCheck {
    ClassCheck::new(server).patience(std::time::Duration::ZERO)
}

/// A refusal, and five harms to each of a request and its reply, are the fewest faults possible.
#[track_caller]
fn passed(outcome: Result<u32, CheckError>) {
    let faults = outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(faults >= 11, "only {faults} faults were tried");
}
