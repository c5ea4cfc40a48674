//! Reading commands, and waiting for replies.

use std::time::Duration;

use redis::{Arg, Cmd, FromRedisValue, Value};
use tokio::sync::oneshot;

use crate::{Error, ErrorKind};

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(timed_out(limit)))
}

pub(crate) fn timed_out(limit: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format_args!("Redis did not answer within {limit:?}"))
}

pub(crate) fn decode<T: FromRedisValue>(reply: Value) -> Result<T, Error> {
    T::from_redis_value(reply.extract_error()?).map_err(|_| Error::unexpected_reply())
}

pub(crate) type Answer = oneshot::Receiver<Result<Value, Error>>;

pub(crate) async fn receive<T: FromRedisValue>(answer: Answer) -> Result<T, Error> {
    decode(answer.await.map_err(|_| {
        Error::new(ErrorKind::ConnectionLost, "the runtime of the Redis handle's tasks has stopped")
    })??)
}

pub(crate) fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().map(|word| if let Arg::Simple(bytes) = word { bytes } else { &[] })
}
