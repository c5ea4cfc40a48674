//! A TCP proxy on loopback that breaks one conversation at one point.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
    task::JoinSet,
};

/// What is done to one message, which is whatever one read of a socket gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Harm {
    /// Not a message, but the connection of that number.
    Refuse,
    /// The connection is reset in its place. New connections work.
    Reset,
    /// After this many tenths of it the connection is closed, and new ones are refused.
    Cut { tenths: usize },
    /// It is dropped, as is all that follows.
    Silence,
}

/// A harm, and the number from 0 of what it is done to.
pub(super) type Plan = Option<(Harm, usize)>;

/// Where a plan struck.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hit {
    harm: Harm,
    number: usize,
    is_reply: bool,
}

impl fmt::Display for Hit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = if self.is_reply { "server" } else { "client" };
        let message = format!("message {}, from the {from},", self.number + 1);
        match self.harm {
            Harm::Refuse => write!(f, "connection {} was refused", self.number + 1),
            Harm::Reset => write!(f, "{message} was lost to a reset"),
            Harm::Cut { tenths } => write!(f, "{message} was cut off after {}%", tenths * 10),
            Harm::Silence => write!(f, "{message} was lost in silence"),
        }
    }
}

pub(super) struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    /// Dropping it closes every socket.
    _task: JoinSet<()>,
}

struct Shared {
    server: SocketAddr,
    state: Mutex<State>,
    /// Tells the task to open or close its port.
    changed: Notify,
    /// It has done so.
    obeyed: Notify,
}

struct State {
    plan: Plan,
    connections: usize,
    messages: usize,
    is_down: bool,
    hit: Option<Hit>,
}

impl Proxy {
    pub async fn start(server: SocketAddr, plan: Plan) -> io::Result<Self> {
        let state = State { plan, connections: 0, messages: 0, is_down: false, hit: None };
        let shared = Arc::new(Shared {
            server,
            state: state.into(),
            changed: Notify::new(),
            obeyed: Notify::new(),
        });
        let socket = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let (address, mut task) = (socket.local_addr()?, JoinSet::new());
        let serving = shared.clone();
        task.spawn(async move { _ = serving.serve(socket, address).await });
        shared.obeyed.notified().await;
        Ok(Self { address, shared, _task: task })
    }

    /// How many connections it has accepted, and how many messages it has seen.
    pub fn seen(&self) -> (usize, usize) {
        let state = self.shared.state.lock();
        (state.connections, state.messages)
    }

    /// Does no more harm, and takes connections again. Gives where it did any.
    pub async fn mend(&self) -> Option<Hit> {
        let (was_down, hit) = {
            let mut state = self.shared.state.lock();
            state.plan = None;
            (state.is_down, state.hit)
        };
        if was_down {
            self.shared.set_down(false).await;
        }
        hit
    }
}

/// A socket that is bound and not listening refuses connections, and keeps the port ours.
fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).map(|()| socket)
}

impl Shared {
    async fn set_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
        self.changed.notify_one();
        self.obeyed.notified().await;
    }

    async fn serve(self: Arc<Self>, mut socket: TcpSocket, address: SocketAddr) -> io::Result<()> {
        let (mut relays, mut is_asked) = (JoinSet::new(), true);
        loop {
            if self.is_down() {
                is_asked.then(|| self.obeyed.notify_one());
                self.changed.notified().await;
                is_asked = true;
                continue;
            }
            let listener = socket.listen(128)?;
            is_asked.then(|| self.obeyed.notify_one());
            is_asked = self.accept(listener, &mut relays).await?;
            socket = bind(address)?;
        }
    }

    /// Accepts until the port must close. Returns whether it was asked to close it.
    async fn accept(
        self: &Arc<Self>,
        listener: TcpListener,
        relays: &mut JoinSet<io::Result<()>>,
    ) -> io::Result<bool> {
        while !self.is_down() {
            tokio::select! {
                () = self.changed.notified() => return Ok(true),
                accepted = listener.accept() => relays.spawn(self.clone().relay(accepted?.0)),
            };
            self.state.lock().connections += 1;
        }
        Ok(false)
    }

    /// Whether the next connection is to be refused.
    fn is_down(&self) -> bool {
        let mut state = self.state.lock();
        let connection = state.connections;
        if state.plan.take_if(|plan| *plan == (Harm::Refuse, connection)).is_some() {
            state.is_down = true;
            state.hit = Some(Hit { harm: Harm::Refuse, number: connection, is_reply: false });
        }
        state.is_down
    }

    fn harm_next(&self, is_reply: bool) -> Option<Harm> {
        let mut state = self.state.lock();
        let number = state.messages;
        state.messages += 1;
        let (harm, _) = state.plan.take_if(|(harm, at)| *harm != Harm::Refuse && *at == number)?;
        state.hit = Some(Hit { harm, number, is_reply });
        Some(harm)
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        loop {
            let (message, is_reply) = tokio::select! {
                length = client.read(&mut request) => (&request[..length?], false),
                length = server.read(&mut reply) => (&reply[..length?], true),
            };
            if message.is_empty() {
                return Ok(());
            }
            let to = if is_reply { &mut client } else { &mut server };
            match self.harm_next(is_reply) {
                None | Some(Harm::Refuse) => to.write_all(message).await?,
                Some(Harm::Reset) => return client.set_zero_linger(),
                Some(Harm::Silence) => {
                    return tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop);
                }
                Some(Harm::Cut { tenths }) => {
                    self.set_down(true).await;
                    return to.write_all(&message[..message.len() * tenths / 10]).await;
                }
            }
        }
    }
}
