//! Downloads that resume. They have a process of their own, so that its memory can be measured.

use std::sync::{
    Arc, LazyLock, Mutex,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use futures_util::TryStreamExt;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Client;
use staunch::{
    Error, Policy,
    http::{Download, DownloadError},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

/// The file is this, over and over. Its length is prime, so no slip of an offset goes unseen.
static BLOCK: LazyLock<Vec<u8>> =
    LazyLock::new(|| StdRng::seed_from_u64(1).random_iter().take(1_000_003).collect());

/// Up to `most` bytes of the file, from `offset`.
fn piece(offset: u64, most: u64) -> &'static [u8] {
    let rest = &BLOCK[(offset % BLOCK.len() as u64) as usize..];
    &rest[..rest.len().min(most as usize)]
}

/// A status line and headers, and the bytes of the file that are sent before the socket is closed.
type Reply = (String, std::ops::Range<u64>);

struct Server {
    url: String,
    sent: Arc<AtomicU64>,
    requests: Arc<Mutex<Vec<String>>>,
}

/// `reply` is given the start of the range that was asked for.
async fn serve(mut reply: impl FnMut(Option<u64>) -> Reply + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = Server { url, sent: Arc::default(), requests: Arc::default() };
    let (sent, requests) = (server.sent.clone(), server.requests.clone());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut socket, mut request) = (BufReader::new(socket), String::new());
            while socket.read_line(&mut request).await.unwrap() > 2 {}
            let range = request.lines().find_map(|line| line.strip_prefix("range: bytes="));
            let (head, mut bytes) =
                reply(range.map(|it| it.trim_end_matches('-').parse().unwrap()));
            requests.lock().unwrap().push(request);
            let head = format!("HTTP/1.1 {head}\nconnection: close\n\n").replace('\n', "\r\n");
            socket.write_all(head.as_bytes()).await.unwrap();
            while !bytes.is_empty()
                && let Ok(count) = socket.write(piece(bytes.start, bytes.end - bytes.start)).await
            {
                bytes.start += count as u64;
                sent.fetch_add(count as u64, SeqCst);
            }
        }
    });
    server
}

fn whole(length: u64, version: &str) -> String {
    format!("200 OK\ncontent-length: {length}\n{version}")
}

fn part(from: u64, until: u64, length: u64, version: &str) -> String {
    let (count, last) = (until - from, until - 1);
    format!(
        "206 Partial\ncontent-length: {count}\ncontent-range: bytes {from}-{last}/{length}\n{version}"
    )
}

/// Checks each byte, and gives their number.
async fn download(server: &Server) -> Result<u64, Error<DownloadError>> {
    let request = Client::builder().no_proxy().build().unwrap().get(&server.url);
    let (mut chunks, mut offset) = (Policy::standard("test").stream().download(request), 0);
    while let Some(mut chunk) = chunks.try_next().await? {
        while !chunk.is_empty() {
            let expected = piece(offset, chunk.len() as u64);
            assert!(chunk.split_to(expected.len()) == expected, "wrong bytes at {offset}");
            offset += expected.len() as u64;
        }
    }
    Ok(offset)
}

const V1: &str = "etag: \"1\"";

#[tokio::test]
async fn a_gibibyte_through_a_hundred_cuts_arrives_identical_in_little_memory() {
    const LENGTH: u64 = 1 << 30;
    let mut cuts = Vec::from_iter(
        StdRng::seed_from_u64(2).random_iter::<u64>().map(|it| it % LENGTH).take(100),
    );
    cuts.sort_by(|one, other| other.cmp(one));
    let server = serve(move |from| {
        let head = from.map_or(whole(LENGTH, V1), |from| part(from, LENGTH, LENGTH, V1));
        (head, from.unwrap_or(0)..cuts.pop().unwrap_or(LENGTH))
    })
    .await;
    assert_eq!(download(&server).await.unwrap(), LENGTH);
    let (requests, again) = (server.requests.lock().unwrap(), server.sent.load(SeqCst) - LENGTH);
    assert!(requests.len() == 101 && requests[1..].iter().all(|it| it.contains("if-range: \"1\"")));
    assert!(again < LENGTH / 100);
    if let Ok(status) = std::fs::read_to_string("/proc/self/status") {
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
        println!("{again} bytes were sent again; the peak was {kib} KiB");
        assert!(kib < 100_000);
    }
}

/// A file of 1,000 bytes, which is cut off after 400. `rest` answers the later requests.
async fn cut_then(
    version: &'static str,
    rest: impl Fn(u64) -> Reply + Send + 'static,
) -> Result<u64, Error<DownloadError>> {
    download(&serve(move |from| from.map_or((whole(1000, version), 0..400), &rest)).await).await
}

const OLD: &str =
    "last-modified: Mon, 01 Jan 2024 00:00:00 GMT\ndate: Mon, 01 Jan 2024 09:00:00 GMT";
const FRESH: &str =
    "last-modified: Mon, 01 Jan 2024 09:00:00 GMT\ndate: Mon, 01 Jan 2024 09:00:00 GMT";

#[tokio::test]
async fn it_copes_with_each_way_in_which_a_server_may_answer_a_range() {
    for version in [V1, OLD] {
        let exact = cut_then(version, move |from| (part(from, 1000, 1000, version), from..1000));
        let no_ranges = cut_then(version, move |_| (whole(1000, version), 0..1000));
        let earlier = cut_then(version, move |_| (part(256, 1000, 1000, version), 256..1000));
        let short = cut_then(version, move |from| {
            (part(from, from + 100, 1000, version), from..from + 100)
        });
        for outcome in <[_; 4]>::from(tokio::join!(exact, no_ranges, earlier, short)) {
            assert_eq!(outcome.unwrap(), 1000);
        }
    }
}

#[tokio::test]
async fn a_changed_file_is_an_error_even_if_the_server_ignores_if_range() {
    let replies = [
        (V1, (whole(1000, "etag: \"2\""), 0..1000)),
        (V1, (whole(1000, "x: no version"), 0..1000)),
        (V1, (part(400, 1000, 1000, "etag: \"2\""), 400..1000)),
        (V1, (part(400, 2000, 2000, "x: no version"), 400..2000)),
        (V1, ("416 No\ncontent-length: 0\ncontent-range: bytes */400".into(), 0..0)),
        (V1, (part(400, 1000, 1000, "x: no version"), 400..1000)),
        (V1, (part(400, 1000, 1000, "etag: \"1\"\ncontent-encoding: gzip"), 400..1000)),
        (OLD, (part(400, 1000, 1000, FRESH), 400..1000)),
    ];
    for (version, reply) in replies {
        let error = cut_then(version, move |_| reply.clone()).await.unwrap_err();
        assert!(matches!(error.last(), Some(DownloadError::Changed)), "{error}");
    }
}

#[tokio::test]
async fn what_cannot_be_resumed_safely_is_an_error() {
    for version in ["x: no version", "etag: W/\"1\"", FRESH] {
        let error = cut_then(version, |_| panic!("it must not ask")).await.unwrap_err();
        assert!(matches!(error.last(), Some(DownloadError::NoVersion)), "{error}");
    }
    let gap = cut_then(V1, |_| (part(500, 1000, 1000, V1), 500..1000)).await.unwrap_err();
    assert!(matches!(gap.last(), Some(DownloadError::WrongResponse(_))), "{gap}");

    for status in ["202 Accepted", "206 Partial", "302 Found", "304 Not Modified"] {
        let server = serve(move |_| (format!("{status}\ncontent-length: 4"), 0..4)).await;
        let error = download(&server).await.unwrap_err();
        assert!(matches!(error.last(), Some(DownloadError::WrongResponse(_))), "{error}");
    }

    let (server, http) = (serve(|_| panic!("it must not ask")).await, Client::new());
    for request in [http.post(&server.url), http.get(&server.url).header("range", "bytes=5-")] {
        let error =
            Policy::standard("test").stream().download(request).try_next().await.unwrap_err();
        assert!(matches!(error.last(), Some(DownloadError::Unfit)), "{error}");
    }
}
