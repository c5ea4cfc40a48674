//! A replication connection: logging in, plain queries, and the stream of changes.
//!
//! sqlx cannot open one. The crate that can installs a TLS provider for the whole process.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::frontend,
};
use staunch_core::BoxError;
use staunch_store::tls::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::url::Server;

type Result<T> = std::result::Result<T, BoxError>;

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    input: BytesMut,
}

/// A message of the stream. Numbers of type `u64` are places in the server's log.
pub(super) enum Event {
    Begin {
        transaction: u32,
    },
    /// Any other message of the `pgoutput` plugin.
    Change(Bytes),
    Commit {
        end: u64,
    },
    KeepAlive {
        end: u64,
    },
}

impl Connection {
    pub async fn open(server: &Server) -> Result<Self> {
        let mut connection = Self { stream: stream(server).await?, input: BytesMut::new() };
        let parameters = [
            ("user", &*server.user),
            ("database", &server.database),
            ("application_name", &server.application_name),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
        ];
        connection.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.log_in(server).await?;
        while connection.receive().await?.0 != b'Z' {}
        Ok(connection)
    }

    async fn log_in(&mut self, Server { user, password, .. }: &Server) -> Result<()> {
        let password = password.as_bytes();
        match self.challenge().await? {
            (0, _) => return Ok(()),
            (3, _) => self.send(|out| frontend::password_message(password, out)).await?,
            (5, salt) => {
                let hash = md5_hash(user.as_bytes(), password, salt[..].try_into()?);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            (10, _) => {
                let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
                self.send(|out| {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                })
                .await?;
                scram.update(&self.challenge().await?.1)?;
                self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                scram.finish(&self.challenge().await?.1)?;
            }
            _ => return Err("the server asks for a kind of login that is not supported".into()),
        }
        match self.challenge().await? {
            (0, _) => Ok(()),
            _ => Err("the server did not accept the login".into()),
        }
    }

    /// The code of the next step of the login, which is 0 at its end, and its data.
    async fn challenge(&mut self) -> Result<(u32, Bytes)> {
        let (b'R', mut body) = self.receive().await? else {
            return Err("this is not a Postgres server".into());
        };
        Ok((body.try_get_u32()?, body))
    }

    /// The first column of the first row. The connection can still be used after the server's error.
    pub async fn value(&mut self, sql: &str) -> Result<Option<String>> {
        self.send(|out| frontend::query(sql, out)).await?;
        let mut value = Ok(None);
        loop {
            match self.frame().await {
                Ok((b'Z', _)) => return value,
                Ok((b'E', fields)) => value = Err(server_error(&fields)),
                Ok((b'D', mut row)) if matches!(value, Ok(None)) => {
                    let (_columns, length) = (row.try_get_u16()?, row.try_get_i32()?);
                    let text = usize::try_from(length).ok().and_then(|length| row.get(..length));
                    value = Ok(text.map(|text| String::from_utf8_lossy(text).into_owned()));
                }
                Ok(_) => {}
                // The server's last words say more than the end of the connection does.
                Err(lost) => return value.and(Err(lost)),
            }
        }
    }

    /// Starts the stream where the slot stands. The names must need no quotes.
    pub async fn start(&mut self, slot: &str, publication: &str) -> Result<()> {
        let options = format!("proto_version '1', publication_names '\"{publication}\"'");
        let start = format!("START_REPLICATION SLOT \"{slot}\" LOGICAL 0/0 ({options})");
        self.send(|out| frontend::query(&start, out)).await?;
        while self.receive().await?.0 != b'W' {}
        Ok(())
    }

    /// Cancel safe.
    pub async fn next_event(&mut self) -> Result<Event> {
        /// Two places in the log and a time.
        const HEADER: usize = 24;
        let mut body = loop {
            match self.receive().await? {
                (b'd', body) => break body,
                (b'c' | b'C' | b'Z', _) => return Err("the stream ended".into()),
                _ => {}
            }
        };
        if body.try_get_u8()? == b'k' {
            return Ok(Event::KeepAlive { end: body.try_get_u64()? });
        }
        let message = body.slice(HEADER.min(body.len())..);
        let from = |offset| message.get(offset..).unwrap_or_default();
        Ok(match message.first() {
            Some(b'B') => Event::Begin { transaction: from(17).try_get_u32()? },
            Some(b'C') => Event::Commit { end: from(10).try_get_u64()? },
            _ => Event::Change(message),
        })
    }

    /// Ends the stream, and leaves the connection ready for queries.
    pub async fn stop(&mut self) -> Result<()> {
        self.send(|out| {
            frontend::copy_done(out);
            Ok(())
        })
        .await?;
        while self.receive().await?.0 != b'Z' {}
        Ok(())
    }

    /// Shows the server that this client lives. It does not move the slot.
    pub async fn report_received(&mut self, reached: u64) -> Result<()> {
        let mut status = vec![b'r'];
        // Received, flushed and applied; then a time, which the server only shows.
        [reached, 0, 0, 0].into_iter().for_each(|number| status.put_u64(number));
        status.push(false.into());
        self.send(|out| frontend::CopyData::new(&status[..]).map(|it| it.write(out))).await
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.stream.write_all(&message).await?;
        Ok(self.stream.flush().await?)
    }

    async fn receive(&mut self) -> Result<(u8, Bytes)> {
        match self.frame().await? {
            (b'E', fields) => Err(server_error(&fields)),
            other => Ok(other),
        }
    }

    /// The next message's kind and body. Cancel safe.
    async fn frame(&mut self) -> Result<(u8, Bytes)> {
        loop {
            if let Some(&[kind, a, b, c, d]) = self.input.first_chunk() {
                // The length counts itself.
                let length = u32::from_be_bytes([a, b, c, d]).max(4) as usize;
                if self.input.len() > length {
                    return Ok((kind, self.input.split_to(1 + length).split_off(5).freeze()));
                }
            }
            self.input.reserve(16 << 10);
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err("the server closed the connection".into());
            }
        }
    }
}

async fn stream(Server { host, port, tls, .. }: &Server) -> Result<Box<dyn Stream>> {
    #[cfg(unix)]
    if host.starts_with('/') {
        return Ok(Box::new(
            tokio::net::UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await?,
        ));
    }
    let mut socket = TcpStream::connect((host.as_str(), *port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Box::new(socket)) };
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(tls.connector()?.secure(host, socket).await?),
        _ if tls.is_required => Err("the server does not offer TLS".into()),
        _ => Ok(Box::new(socket)),
    }
}

/// Each field is a letter and a text. `M` is the message, and `C` the SQLSTATE.
fn server_error(fields: &[u8]) -> BoxError {
    let field = |letter: &[u8]| {
        let text = fields.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(letter));
        String::from_utf8_lossy(text.unwrap_or_default())
    };
    format!("{} (SQLSTATE {})", field(b"M"), field(b"C")).into()
}
