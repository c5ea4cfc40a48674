//! Load and goodput over time, one panel for each kind of client.

use std::path::Path;

use plotters::prelude::*;
use simulator::{Capacity, Report, Scenario};

const LOAD: RGBColor = RGBColor(213, 94, 0);
const GOODPUT: RGBColor = RGBColor(0, 114, 178);

pub fn draw(path: &Path, scenario: &Scenario, runs: &[(&str, Report)]) -> anyhow::Result<()> {
    let (Some(outage), Capacity::Queue { per_second: most, .. }) =
        (&scenario.outage, scenario.capacity)
    else {
        anyhow::bail!("the chart is of an outage of a service with a queue");
    };
    let (outage, seconds) = (&outage.during, scenario.length.as_secs() as usize);
    let page = SVGBackend::new(path, (960, 320)).into_drawing_area();
    page.fill(&WHITE)?;
    let peak = runs.iter().flat_map(|(_, run)| &run.load).max().unwrap_or(&0);
    let top = most.max(*peak) * 13 / 10;

    for (index, ((name, run), panel)) in
        runs.iter().zip(page.split_evenly((1, runs.len()))).enumerate()
    {
        let mut chart = ChartBuilder::on(&panel)
            .caption(name, ("sans-serif", 20))
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(55)
            .build_cartesian_2d(0..seconds, 0..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().x_labels(7).y_labels(6).label_style(("sans-serif", 15));
        mesh.x_desc("seconds").y_desc(if index == 0 { "per second" } else { "" }).draw()?;

        let (from, to) = (outage.start.as_secs() as usize, outage.end.as_secs() as usize);
        chart.draw_series([Rectangle::new([(from, 0), (to, top)], BLACK.mix(0.08).filled())])?;
        chart.draw_series([Text::new("outage", (from + 1, top * 98 / 100), ("sans-serif", 13))])?;
        let capacity = [(0, most), (seconds, most)];
        chart.draw_series(DashedLineSeries::new(capacity, 4, 4, BLACK.mix(0.5).into()))?;
        chart.draw_series([Text::new("capacity", (1, most + top / 18), ("sans-serif", 13))])?;

        let lines = [
            (&run.load, LOAD, 4, "attempts sent"),
            (&run.goodput, GOODPUT, 2, "calls that succeed"),
        ];
        for (counts, colour, width, label) in lines {
            let style = colour.stroke_width(width);
            let line =
                chart.draw_series(LineSeries::new(counts.iter().copied().enumerate(), style))?;
            line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        if index == 0 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::MiddleRight)
                .label_font(("sans-serif", 14))
                .draw()?;
        }
    }
    Ok(page.present()?)
}
