//! Fingerprints beside RFC 8785 (serde_jcs) and SHA-256.

use std::{hint::black_box, time::Instant};

use benchkit::{Contender, Table};
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use staunch_idempotency::Fingerprint;

#[derive(Serialize)]
struct Order {
    id: u64,
    customer: &'static str,
    note: String,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    sku: String,
    quantity: u32,
    price: f64,
    gift: bool,
}

fn order(lines: u32, note: usize) -> Order {
    let line = |n| Line {
        sku: format!("SKU-{n:08}"),
        quantity: n % 9,
        price: f64::from(n % 5000) / 100.0,
        gift: n % 7 == 0,
    };
    Order {
        id: 1_234_567,
        customer: "ada@example.com",
        note: "x".repeat(note),
        lines: (0..lines).map(line).collect(),
    }
}

fn timed<'a, T>(name: &str, mut operation: impl FnMut() -> T + 'a) -> Contender<'a> {
    Contender::new(name, move |count| {
        let started = Instant::now();
        (0..count).for_each(|_| _ = black_box(operation()));
        started.elapsed()
    })
}

fn jcs(value: &impl Serialize) -> [u8; 32] {
    Sha256::digest(serde_jcs::to_vec(value).unwrap()).into()
}

pub fn run() {
    let mut table = Table::new("Fingerprints");
    for (size, order, count) in [
        ("200 B", order(2, 16), 10_000),
        ("10 kB", order(160, 16), 200),
        ("1 MB", order(16_000, 16), 2),
        ("1 MB in one string", order(0, 1_000_000), 10),
    ] {
        let (order, text) = (&order, &serde_json::to_vec(&order).unwrap());
        let ours = timed("staunch", || Fingerprint::of(black_box(order)).unwrap());
        let peer = timed("serde_jcs", || jcs(black_box(order)));
        table.row(&format!("A value, {size}"), count, Some(2.0), vec![ours, peer]);
        let ours = timed("staunch", || Fingerprint::of_json(black_box(text)).unwrap());
        let peer =
            timed("serde_jcs", || jcs(&serde_json::from_slice::<Value>(black_box(text)).unwrap()));
        table.row(&format!("JSON text, {size}"), count, Some(2.0), vec![ours, peer]);
    }
}
