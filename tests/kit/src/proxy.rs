use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{JoinHandle, JoinSet},
};

/// A TCP proxy on loopback that fails on demand. It runs on the runtime that started it.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    cut: bool,
    /// Counts cuts, so that even a short one closes every connection.
    cuts: u64,
    hold_requests: bool,
    hold_replies: bool,
    /// Connections with a lower number pass nothing, ever again.
    silent_below: u64,
}

#[derive(Debug)]
struct Shared {
    faults: watch::Sender<Faults>,
    /// The chance of losing a reply, and the dice.
    loss: Mutex<(f64, StdRng)>,
    lose_next: AtomicBool,
    connections: AtomicU64,
    round_trips: AtomicU64,
    lost_replies: AtomicU64,
}

impl Proxy {
    /// Forwards a new port to `upstream`, a port on loopback. `seed` decides which replies are lost.
    pub async fn start(upstream: u16, seed: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("cannot listen");
        let port = listener.local_addr().expect("no address").port();
        let shared = Arc::new(Shared {
            faults: watch::Sender::default(),
            loss: Mutex::new((0.0, StdRng::seed_from_u64(seed))),
            lose_next: AtomicBool::default(),
            connections: AtomicU64::default(),
            round_trips: AtomicU64::default(),
            lost_replies: AtomicU64::default(),
        });
        let serving = Arc::clone(&shared);
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while relays.try_join_next().is_some() {}
                let number = serving.connections.fetch_add(1, SeqCst);
                relays.spawn(Arc::clone(&serving).relay(client, upstream, number));
            }
        });
        Self { port, shared, task }
    }

    /// The port to give clients.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Closes every connection, and each new one, until [`restore`](Self::restore).
    pub fn cut(&self) {
        self.shared
            .faults
            .send_modify(|faults| (faults.cut, faults.cuts) = (true, faults.cuts + 1));
    }

    /// Holds back bytes in both directions until [`restore`](Self::restore).
    pub fn stall(&self) {
        self.shared.faults.send_modify(|f| (f.hold_requests, f.hold_replies) = (true, true));
    }

    /// Lets requests through but holds back replies until [`restore`](Self::restore).
    pub fn stall_replies(&self) {
        self.shared.faults.send_modify(|faults| faults.hold_replies = true);
    }

    /// Silences the open connections for good, as a firewall that forgot them would. New ones work.
    pub fn silence_open_connections(&self) {
        self.shared.faults.send_modify(|faults| faults.silent_below = self.connections());
    }

    /// With this chance, closes a connection instead of passing on what the server sent.
    pub fn drop_replies(&self, chance: f64) {
        self.shared.loss.lock().unwrap().0 = chance;
    }

    /// Closes a connection instead of passing on the next thing that the server sends.
    pub fn drop_next_reply(&self) {
        self.shared.lose_next.store(true, SeqCst);
    }

    /// Ends a cut, a stall and the dropping of replies. Bytes that were held are delivered.
    pub fn restore(&self) {
        self.drop_replies(0.0);
        self.shared.lose_next.store(false, SeqCst);
        self.shared.faults.send_modify(|faults| {
            (faults.cut, faults.hold_requests, faults.hold_replies) = (false, false, false);
        });
    }

    /// How many times a server began to answer after a client had spoken.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(SeqCst)
    }

    /// How many connections clients have opened.
    pub fn connections(&self) -> u64 {
        self.shared.connections.load(SeqCst)
    }

    /// How many replies were dropped.
    pub fn dropped_replies(&self) -> u64 {
        self.shared.lost_replies.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    async fn relay(
        self: Arc<Self>,
        mut client: TcpStream,
        upstream: u16,
        number: u64,
    ) -> io::Result<()> {
        let mut faults = self.faults.subscribe();
        let Faults { cut: false, cuts, .. } = *faults.borrow() else { return Ok(()) };
        let mut server = TcpStream::connect(("127.0.0.1", upstream)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let asked = AtomicBool::new(false);
        let pass_request = || {
            asked.store(true, SeqCst);
            true
        };
        let pass_reply = || {
            self.round_trips.fetch_add(asked.swap(false, SeqCst).into(), SeqCst);
            let (chance, dice) = &mut *self.loss.lock().unwrap();
            let lost =
                self.lose_next.swap(false, SeqCst) || (*chance > 0.0 && dice.random_bool(*chance));
            self.lost_replies.fetch_add(lost.into(), SeqCst);
            !lost
        };
        let hold_request = |faults: &Faults| faults.hold_requests || number < faults.silent_below;
        let hold_reply = |faults: &Faults| faults.hold_replies || number < faults.silent_below;
        tokio::select! {
            biased;
            _ = faults.wait_for(|faults| faults.cuts != cuts) => Ok(()),
            end = self.pump(from_client, to_server, hold_request, pass_request) => end,
            end = self.pump(from_server, to_client, hold_reply, pass_reply) => end,
        }
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        hold: impl Fn(&Faults) -> bool,
        pass: impl Fn() -> bool,
    ) -> io::Result<()> {
        let (mut faults, mut buffer) = (self.faults.subscribe(), vec![0; 64 * 1024]);
        loop {
            let length = from.read(&mut buffer).await?;
            drop(faults.wait_for(|faults| !hold(faults)).await);
            if length == 0 || !pass() {
                return Ok(());
            }
            to.write_all(&buffer[..length]).await?;
        }
    }
}
