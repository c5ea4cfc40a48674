//! A payment gateway on loopback that misbehaves on a timetable, and its client.
//!
//! Like many real ones, it charges every request that it is sent. Each connection carries one line
//! each way.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize};
use staunch::{Class, Classify, Kind};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{Instant, sleep, sleep_until, timeout_at},
};

use crate::Order;

const RESTART: Range<Duration> = Duration::from_millis(600)..Duration::from_millis(680);
const OUTAGE: Range<Duration> = Duration::from_millis(1500)..Duration::from_millis(4000);

#[derive(Serialize, Deserialize)]
enum Request {
    /// `sent` is the time on the gateway's clock.
    Charge { order: u32, sent: Duration },
    /// Finds the order's charge, and voids any request for it that is still on its way.
    Settle { order: u32 },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Receipt(Option<u32>),
    TooFast(Duration),
    Unavailable(Duration),
}

/// What really happened.
#[derive(Default)]
pub struct Ledger {
    pub receipts: HashMap<u32, Vec<u32>>,
    pub calls_during_outage: u32,
    voided_before: HashMap<u32, Duration>,
}

#[derive(Clone)]
pub struct Gateway {
    address: SocketAddr,
    opened: Instant,
    pub ledger: Arc<Mutex<Ledger>>,
}

#[derive(Debug, thiserror::Error)]
pub enum PayError {
    #[error(transparent)]
    Network(#[from] io::Error),
    #[error("too many requests")]
    TooFast(Duration),
    #[error("the gateway is down")]
    Unavailable(Duration),
}

impl Classify for PayError {
    fn class(&self) -> Class {
        match self {
            // A refused connection is `Transient`, and a lost reply `Uncertain`.
            Self::Network(error) => error.class(),
            Self::TooFast(wait) => Class::Throttled { retry_after: Some(*wait) },
            Self::Unavailable(wait) => Class::Overloaded { retry_after: Some(*wait) },
        }
    }

    fn kind(&self) -> Option<Kind> {
        if let Self::Network(error) = self { Some(Kind::Io(error.kind())) } else { None }
    }
}

/// The client.
impl Gateway {
    pub async fn charge(&self, order: &Order) -> Result<u32, PayError> {
        let receipt = self.ask(Request::Charge { order: order.id, sent: self.age() }).await?;
        Ok(receipt.ok_or(io::Error::from(io::ErrorKind::InvalidData))?)
    }

    /// `None` is final: no earlier request can still charge the order.
    pub async fn settle(&self, order: &Order) -> Result<Option<u32>, PayError> {
        self.ask(Request::Settle { order: order.id }).await
    }

    pub fn age(&self) -> Duration {
        self.opened.elapsed()
    }

    async fn ask(&self, request: Request) -> Result<Option<u32>, PayError> {
        let mut stream = TcpStream::connect(self.address).await?;
        send(&mut stream, &request).await?;
        match receive(&mut stream).await? {
            Reply::Receipt(receipt) => Ok(receipt),
            Reply::TooFast(wait) => Err(PayError::TooFast(wait)),
            Reply::Unavailable(wait) => Err(PayError::Unavailable(wait)),
        }
    }
}

/// The server.
impl Gateway {
    pub fn start() -> io::Result<Self> {
        let listener = listen(([127, 0, 0, 1], 0).into())?;
        let address = listener.local_addr()?;
        let gateway = Self { address, opened: Instant::now(), ledger: Arc::default() };
        let server = gateway.clone();
        tokio::spawn(async move {
            let mut luck = StdRng::seed_from_u64(17);
            let _ =
                timeout_at(server.opened + RESTART.start, server.serve(listener, &mut luck)).await;
            sleep_until(server.opened + RESTART.end).await;
            server.serve(listen(address)?, &mut luck).await
        });
        Ok(gateway)
    }

    async fn serve(&self, listener: TcpListener, luck: &mut StdRng) -> io::Result<()> {
        loop {
            let (mut stream, gateway, luck) =
                (listener.accept().await?.0, self.clone(), luck.random());
            tokio::spawn(async move {
                let reply = gateway.handle(receive(&mut stream).await?, luck);
                sleep(Duration::from_millis(10)).await;
                match reply {
                    Some(reply) => send(&mut stream, &reply).await,
                    None => Ok(()),
                }
            });
        }
    }

    /// `None` is a reply that is lost.
    fn handle(&self, request: Request, luck: f64) -> Option<Reply> {
        let (mut ledger, now) = (self.ledger.lock().unwrap(), self.age());
        if OUTAGE.contains(&now) {
            ledger.calls_during_outage += 1;
            return Some(Reply::Unavailable(Duration::from_millis(100)));
        }
        match request {
            Request::Settle { order } => {
                ledger.voided_before.insert(order, now);
                Some(Reply::Receipt(ledger.receipts.get(&order).map(|receipts| receipts[0])))
            }
            Request::Charge { .. } if luck < 0.04 => {
                Some(Reply::TooFast(Duration::from_millis(50)))
            }
            Request::Charge { order, sent } => {
                if ledger.voided_before.get(&order).is_some_and(|voided| sent < *voided) {
                    return None;
                }
                let receipt = rand::random();
                ledger.receipts.entry(order).or_default().push(receipt);
                (luck < 0.95).then_some(Reply::Receipt(Some(receipt)))
            }
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

async fn send(stream: &mut TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await
}

async fn receive<T: serde::de::DeserializeOwned>(stream: &mut TcpStream) -> io::Result<T> {
    let line = BufReader::new(stream).lines().next_line().await?;
    Ok(serde_json::from_str(&line.ok_or(io::ErrorKind::UnexpectedEof)?)?)
}
