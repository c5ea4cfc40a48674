//! Times staunch and its peers side by side and prints the ratios as a Markdown table.
//!
//! Contenders take turns in short rounds, so a change in the machine's speed hits them all alike,
//! and each is given its median round. `cargo bench -- WORDS` runs only the rows whose table title
//! or name holds all the words, and `BENCH_SCALE=10` makes each round ten times as large.

use std::time::Duration;

const ROUNDS: usize = 9;

/// How many times the usual size to run at.
pub fn scale() -> u32 {
    let scale = std::env::var("BENCH_SCALE");
    scale.map_or(1, |scale| scale.parse().expect("BENCH_SCALE is a whole number"))
}

/// One implementation of a row's work.
pub struct Contender<'a> {
    name: String,
    run: Box<dyn FnMut(u64) -> Duration + 'a>,
}

impl<'a> Contender<'a> {
    /// `run` does the given number of operations and returns how long they took, without set-up.
    pub fn new(name: impl Into<String>, run: impl FnMut(u64) -> Duration + 'a) -> Self {
        Self { name: name.into(), run: Box::new(run) }
    }
}

/// A table of comparisons, printed row by row.
pub struct Table {
    title: String,
    filter: Vec<String>,
    started: bool,
}

impl Table {
    /// A table that prints its title above its first row.
    pub fn new(title: impl Into<String>) -> Self {
        let filter = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
        Self { title: title.into(), filter, started: false }
    }

    /// Whether the command line asks for this row, so that costly set-up can be skipped.
    pub fn wants(&self, row: &str) -> bool {
        self.filter.iter().all(|word| self.title.contains(word) || row.contains(word))
    }

    /// Times `operations` a round for each contender. The first is staunch; the fastest of the
    /// others is its rival. `target` is the least acceptable ratio of the rival's time to ours.
    pub fn row(
        &mut self,
        name: &str,
        operations: u64,
        target: Option<f64>,
        mut contenders: Vec<Contender<'_>>,
    ) {
        if !self.wants(name) {
            return;
        }
        let times = median_nanos(&mut contenders, operations * u64::from(scale()));
        let mut peers: Vec<_> = contenders.iter().zip(&times).skip(1).collect();
        peers.sort_by(|a, b| a.1.total_cmp(b.1));
        let ratio = peers.first().map(|(_, rival)| *rival / times[0]);
        let verdict = match (ratio, target) {
            (Some(ratio), Some(target)) if ratio >= target => format!("{target:.2}× met"),
            (Some(_), Some(target)) => format!("{target:.2}× **missed**"),
            _ => String::new(),
        };
        let peers: Vec<_> =
            peers.iter().map(|(peer, time)| format!("{} {}", peer.name, show(**time))).collect();
        let ratio = ratio.map(|ratio| format!("{ratio:.2}×")).unwrap_or_default();
        self.print([name, &show(times[0]), &peers.join(", "), &ratio, &verdict]);
    }

    /// Prints a figure that is not a time, such as a size.
    pub fn figure(&mut self, name: &str, ours: &str, peers: &str) {
        if self.wants(name) {
            self.print([name, ours, peers, "", ""]);
        }
    }

    fn print(&mut self, cells: [&str; 5]) {
        if !std::mem::replace(&mut self.started, true) {
            println!("\n### {}\n", self.title);
            println!("| Row | staunch | Peers, fastest first | Speed ratio | Target |");
            println!("|---|---|---|---|---|");
        }
        println!("| {} |", cells.join(" | "));
    }
}

fn median_nanos(contenders: &mut [Contender<'_>], operations: u64) -> Vec<f64> {
    let mut rounds = vec![Vec::new(); contenders.len()];
    // The extra first round warms caches and connections, and is left out.
    for _ in 0..=ROUNDS {
        for (contender, times) in contenders.iter_mut().zip(&mut rounds) {
            times.push((contender.run)(operations));
        }
    }
    let median = |times: &mut Vec<Duration>| *times[1..].select_nth_unstable(ROUNDS / 2).1;
    rounds.iter_mut().map(|times| median(times).as_nanos() as f64 / operations as f64).collect()
}

fn show(nanos: f64) -> String {
    match nanos {
        ..100.0 => format!("{nanos:.1} ns"),
        ..1e3 => format!("{nanos:.0} ns"),
        ..1e6 => format!("{:.2} µs", nanos / 1e3),
        _ => format!("{:.2} ms", nanos / 1e6),
    }
}
