//! Runs many cells of the grid, and prints the worst of each property for each client.
//!
//! `cargo run --release -p staunch-simulator -- [CELLS [FIRST_SEED]]`
//!
//! It fails if the standard policy is over a limit in any cell.

use std::{cell::LazyCell, process::ExitCode};

use staunch_simulator::{
    Client,
    grid::{self, MOST_CALLS, Property},
    simulate,
};

/// One property of one client, over all the cells.
#[derive(Default)]
struct Tally {
    cells: u32,
    over_limit: u32,
    /// The measure, and its cell's seed.
    worst: Option<(f64, u64)>,
}

fn main() -> Result<ExitCode, staunch::BoxError> {
    let argument =
        |position, default| std::env::args().nth(position).map_or(Ok(default), |it| it.parse());
    let (cells, first): (u64, u64) = (argument(1, 10_000)?, argument(2, 0)?);
    let clients = [
        ("staunch", Client::standard()),
        ("plain retry", Client::plain_retry()),
        ("tower", Client::Tower),
    ];
    let mut tallies = Property::ALL.map(|_| clients.each_ref().map(|_| Tally::default()));

    for seed in first..first + cells {
        let cell = grid::cell(seed, MOST_CALLS);
        let no_policy = LazyCell::new(|| {
            simulate(&cell, &Client::no_policy()).expect("its settings are valid")
        });
        for (index, (name, client)) in clients.iter().enumerate() {
            let report = simulate(&cell, client)?;
            for (property, tallies) in Property::ALL.iter().zip(&mut tallies) {
                let Some(measure) = property.measure(&cell, &report, || &no_policy) else {
                    continue;
                };
                let (tally, is_over) = (&mut tallies[index], measure > property.limit());
                tally.cells += 1;
                tally.over_limit += u32::from(is_over);
                if tally.worst.is_none_or(|(worst, _)| measure > worst) {
                    tally.worst = Some((measure, seed));
                }
                if is_over && index == 0 {
                    eprintln!("{name}: {property:?} is {measure:.2} in cell {seed}: {cell}");
                }
            }
        }
    }

    println!(
        "| Property | Client | Cells over the limit | Worst | Its cell |\n|---|---|---|---|---|"
    );
    for (property, tallies) in Property::ALL.iter().zip(&tallies) {
        for ((name, _), Tally { cells, over_limit, worst }) in clients.iter().zip(tallies) {
            let Some((worst, seed)) = worst else { continue };
            let cell = grid::cell(*seed, MOST_CALLS);
            println!(
                "| {property:?} | {name} | {over_limit} of {cells} | {worst:.2} | {seed}: {cell} |"
            );
        }
    }
    let holds = tallies.iter().all(|[staunch, ..]| staunch.over_limit == 0);
    Ok(if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
