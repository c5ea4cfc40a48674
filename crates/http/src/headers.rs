//! The headers that staunch reads and writes.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, header};

/// Names one operation, so that a repeat of its request has no second effect.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// `true` on a response that was stored earlier.
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// How long the caller will wait, in whole milliseconds.
pub const TIMEOUT_MS: HeaderName = HeaderName::from_static("x-timeout-ms");
/// How long a gRPC caller will wait.
pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Sent by Azure's and OpenAI's servers, in place of `Retry-After` or beside it.
const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");

const GRPC_UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

/// The wait that `retry-after-ms` asks for, or else `Retry-After`, in seconds or as a date in any of
/// HTTP's three forms. A fraction is rounded up. A date counts from the response's own `Date`, if
/// it has one, since clocks differ.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    if let Some(millis) = headers.get(RETRY_AFTER_MS).and_then(rounded_up) {
        return Some(Duration::from_millis(millis));
    }
    let date = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
    let value = headers.get(header::RETRY_AFTER)?;
    rounded_up(value).map(Duration::from_secs).or_else(|| {
        let now = headers.get(header::DATE).and_then(date).unwrap_or_else(SystemTime::now);
        Some(date(value)?.duration_since(now).unwrap_or_default())
    })
}

/// A number with no sign, and perhaps a fraction.
fn rounded_up(value: &HeaderValue) -> Option<u64> {
    let text = value.to_str().ok()?.trim_ascii();
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    Some(digits(whole.as_bytes())?.saturating_add(digits(fraction.as_bytes())?.min(1)))
}

/// Whether the header `name` is there, and says `word`.
pub(crate) fn says(headers: &HeaderMap, name: impl header::AsHeaderName, word: &str) -> bool {
    headers.get(name).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
}

/// The code of a gRPC error, if these headers or trailers hold one.
pub(crate) fn grpc_error(headers: &HeaderMap) -> Option<u64> {
    digits(headers.get("grpc-status")?.as_bytes()).filter(|code| *code != 0)
}

/// Reads a `grpc-timeout`: one to eight digits, then a unit.
pub fn parse_grpc_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, count) = value.split_last().filter(|(_, count)| count.len() <= 8)?;
    let (_, nanos) = GRPC_UNITS.iter().find(|(letter, _)| letter == unit)?;
    Some(Duration::from_nanos(*nanos) * digits(count)? as u32)
}

/// Writes a `grpc-timeout` in the finest unit that fits, rounded down.
pub fn grpc_timeout(timeout: Duration) -> String {
    let counts = GRPC_UNITS.map(|(unit, nanos)| (timeout.as_nanos() / u128::from(nanos), unit));
    let (count, unit) =
        counts.into_iter().find(|it| it.0 <= 99_999_999).unwrap_or((99_999_999, b'H'));
    format!("{count}{}", char::from(unit))
}

/// Reads an `Idempotency-Key`, bare or as a quoted string (RFC 9651).
///
/// # Errors
/// What is wrong with it.
pub fn parse_idempotency_key(value: &[u8]) -> Result<String, &'static str> {
    let value = value.trim_ascii();
    if !value.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return Err("the Idempotency-Key must be printable ASCII");
    }
    let key = match value {
        [b'"', quoted @ ..] => unquote(quoted).ok_or("the Idempotency-Key is badly quoted")?,
        bare => bare.iter().copied().map(char::from).collect(),
    };
    match key.len() {
        0 => Err("the Idempotency-Key is empty"),
        1..=255 => Ok(key),
        _ => Err("the Idempotency-Key is longer than 255 characters"),
    }
}

/// Reads what follows an opening quote.
fn unquote(quoted: &[u8]) -> Option<String> {
    let (mut bytes, mut text) = (quoted.iter(), String::new());
    loop {
        text.push(match *bytes.next()? {
            b'"' => return bytes.next().is_none().then_some(text),
            b'\\' => char::from(*bytes.next().filter(|byte| matches!(byte, b'"' | b'\\'))?),
            byte => char::from(byte),
        });
    }
}

/// A number with no sign, point or blank. One that is too large saturates.
pub(crate) fn digits(text: &[u8]) -> Option<u64> {
    let digit = |number: u64, byte: &u8| {
        Some(number.saturating_mul(10).saturating_add(char::from(*byte).to_digit(10)?.into()))
    };
    text.iter().try_fold(0, digit).filter(|_| !text.is_empty())
}
