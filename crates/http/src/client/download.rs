//! A download that goes on from where it was cut off.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream::try_unfold};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response};
use staunch_core::{Class, Classify, Error, Failure, Kind};
use staunch_retry::{Gates, Streaming};

use super::{RequestError, RequireSuccess};

/// Downloads with reqwest, and after a cut asks for the rest with `Range` and `If-Range`.
///
/// ```no_run
/// # async fn demo(policy: staunch::Policy, http: reqwest::Client) -> Result<(), staunch::BoxError> {
/// use futures_util::TryStreamExt;
/// use staunch::http::Download;
///
/// let mut chunks = policy.stream().download(http.get("https://files.example/backup.tar"));
/// while let Some(chunk) = chunks.try_next().await? {
///     println!("{} more bytes", chunk.len());
/// }
/// # Ok(()) }
/// ```
pub trait Download {
    /// Gives each byte of the file once, in order, and all from one version of it.
    fn download(
        self,
        request: RequestBuilder,
    ) -> impl Stream<Item = Result<Bytes, Error<DownloadError>>> + Send + Unpin + 'static;
}

impl<G: Gates<Pass: Send> + 'static> Download for Streaming<G> {
    fn download(
        self,
        request: RequestBuilder,
    ) -> impl Stream<Item = Result<Bytes, Error<DownloadError>>> + Send + Unpin + 'static {
        let first = Arc::new(Mutex::new(None));
        let open =
            move |end: Option<u64>| open(request.try_clone(), first.clone(), end.unwrap_or(0));
        self.resume_by(|(_, end): &(Bytes, u64)| *end, open).map_ok(|(chunk, _)| chunk)
    }
}

/// Why a [`Download`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DownloadError {
    /// A request failed, or its body was cut off.
    #[error("the download failed: {0}")]
    Request(#[from] RequestError),
    /// The response ended before the file did.
    #[error("the response ended before the file did")]
    EndedEarly,
    /// The file is no longer the one whose first part was read. Throw that part away.
    #[error("the file changed during the download")]
    Changed,
    /// The download was cut off, and there is no telling whether the file has changed since.
    #[error(
        "the download cannot be resumed, as the file has no strong ETag and no settled Last-Modified"
    )]
    NoVersion,
    /// The response is not the file, or not the part of it that was asked for.
    #[error("the server answered {0} with something other than the rest of the file")]
    WrongResponse(StatusCode),
    /// The request is not a plain GET.
    #[error("a download must be a GET with no Range header, and no body that cannot be copied")]
    Unfit,
}

impl From<reqwest::Error> for DownloadError {
    fn from(error: reqwest::Error) -> Self {
        Self::Request(error.into())
    }
}

staunch_core::known_cause!(DownloadError);

impl Classify for DownloadError {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Request(error) => error.failure(),
            Self::EndedEarly => Class::Uncertain.into(),
            Self::Changed => Class::Permanent.into(),
            Self::WrongResponse(_) => Class::Broken.into(),
            Self::NoVersion | Self::Unfit => Failure::from(Class::Permanent).local(),
        }
    }

    fn kind(&self) -> Option<Kind> {
        if let Self::Request(error) = self { error.kind() } else { None }
    }
}

/// What a response says of the whole file.
#[derive(Clone)]
struct File {
    etag: Option<HeaderValue>,
    modified: Option<HeaderValue>,
    /// What can be sent as `If-Range`.
    version: Option<HeaderValue>,
    length: Option<u64>,
    encoding: Option<HeaderValue>,
}

impl File {
    fn of(headers: &HeaderMap, length: Option<u64>) -> Self {
        let [etag, modified] =
            [header::ETAG, header::LAST_MODIFIED].map(|name| headers.get(name).cloned());
        let time = |name| httpdate::parse_http_date(headers.get(name)?.to_str().ok()?).ok();
        // A file that was written in this very second can change again under the same date.
        let is_settled = time(header::LAST_MODIFIED)
            .zip(time(header::DATE))
            .is_some_and(|(modified, now)| modified + Duration::from_secs(1) <= now);
        let strong = etag.clone().filter(|etag| !etag.as_bytes().starts_with(b"W/"));
        let version = strong.or(modified.clone().filter(|_| is_settled));
        Self {
            etag,
            modified,
            version,
            length,
            encoding: headers.get(header::CONTENT_ENCODING).cloned(),
        }
    }

    /// Some servers ignore `If-Range`, so their answer is checked too.
    fn differs_from(&self, other: &Self) -> bool {
        fn differ<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_some() && other.is_some() && one != other
        }
        let by_date = self.version == self.modified;
        // A part must repeat the ETag, but may leave the other headers out.
        (self.etag.is_some() && self.etag != other.etag)
            || (other.encoding.is_some() && self.encoding != other.encoding)
            || differ(&self.length, &other.length)
            || (by_date && differ(&self.modified, &other.modified))
    }

    fn has_version(&self, version: &HeaderValue) -> bool {
        [&self.etag, &self.modified].into_iter().flatten().any(|own| own == version)
    }
}

/// The rest of the file, with the offset at which each chunk ends.
async fn open(
    request: Option<RequestBuilder>,
    first: Arc<Mutex<Option<File>>>,
    from: u64,
) -> Result<impl Stream<Item = Result<(Bytes, u64), DownloadError>>, DownloadError> {
    let (client, request) = request.ok_or(DownloadError::Unfit)?.build_split();
    let mut request = request?;
    if request.method() != Method::GET || request.headers().contains_key(header::RANGE) {
        return Err(DownloadError::Unfit);
    }
    // Offsets count the bytes that are sent, so the client must not be unpacking them.
    request
        .headers_mut()
        .entry(header::ACCEPT_ENCODING)
        .or_insert(HeaderValue::from_static("identity"));
    let request = RequestBuilder::from_parts(client, request);
    let known = first.lock().clone().filter(|_| from > 0);
    let body = match known {
        Some(file) => rest(request, &file, from).await?,
        None => {
            let response = request.send().await?.require_success()?;
            if response.status() != StatusCode::OK {
                return Err(DownloadError::WrongResponse(response.status()));
            }
            let length = response.content_length();
            *first.lock() = Some(File::of(response.headers(), length));
            Body { response: Some(response), at: 0, from, length }
        }
    };
    Ok(try_unfold(body, Body::next))
}

async fn rest(request: RequestBuilder, file: &File, from: u64) -> Result<Body, DownloadError> {
    let nothing = Body { response: None, at: from, from, length: None };
    if file.length == Some(from) {
        return Ok(nothing);
    }
    let version = file.version.as_ref().ok_or(DownloadError::NoVersion)?;
    let request = request.header(header::RANGE, format!("bytes={from}-"));
    let response = request.header(header::IF_RANGE, version).send().await?;
    let (start, length) = content_range(response.headers());
    let is_whole = match response.status() {
        // The cut came just after the last byte of a file whose length was not given.
        StatusCode::RANGE_NOT_SATISFIABLE if length == Some(from) && file.length.is_none() => {
            return Ok(nothing);
        }
        StatusCode::RANGE_NOT_SATISFIABLE | StatusCode::PRECONDITION_FAILED => {
            return Err(DownloadError::Changed);
        }
        status => status != StatusCode::PARTIAL_CONTENT,
    };
    let response = response.require_success()?;
    let (start, length) =
        if is_whole { (Some(0), response.content_length()) } else { (start, length) };
    let status = response.status();
    let is_file = !is_whole || status == StatusCode::OK;
    let at = start
        .filter(|start| is_file && *start <= from)
        .ok_or(DownloadError::WrongResponse(status))?;
    let now = File::of(response.headers(), length);
    // The whole of the same version comes from a server that has no ranges.
    if file.differs_from(&now) || (is_whole && !now.has_version(version)) {
        return Err(DownloadError::Changed);
    }
    Ok(Body { response: Some(response), at, from, length: now.length.or(file.length) })
}

/// The first byte's offset and the file's length, from `bytes 100-199/1000` or `bytes */1000`.
fn content_range(headers: &HeaderMap) -> (Option<u64>, Option<u64>) {
    let text = headers.get(header::CONTENT_RANGE).and_then(|it| it.to_str().ok());
    let parts = text.and_then(|text| text.strip_prefix("bytes ")?.split_once('/'));
    let Some((range, length)) = parts else { return (None, None) };
    (range.split_once('-').and_then(|(start, _)| start.parse().ok()), length.parse().ok())
}

struct Body {
    response: Option<Response>,
    /// The offset of the response's next byte.
    at: u64,
    /// Bytes before this offset have been given already.
    from: u64,
    length: Option<u64>,
}

impl Body {
    async fn next(mut self) -> Result<Option<((Bytes, u64), Self)>, DownloadError> {
        while let Some(response) = &mut self.response
            && let Some(chunk) = response.chunk().await?
        {
            let start = self.at;
            self.at += chunk.len() as u64;
            if self.at > self.from.max(start) {
                let new = chunk.slice(self.from.saturating_sub(start) as usize..);
                return Ok(Some(((new, self.at), self)));
            }
        }
        let is_whole = self.at >= self.length.unwrap_or(self.from);
        if is_whole { Ok(None) } else { Err(DownloadError::EndedEarly) }
    }
}
