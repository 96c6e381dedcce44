//! Draws a simulation's spend and queue over time, for a terminal and as SVG.

use std::ops::Range;
use std::time::Duration;

use outpace_core::model::Time;

use crate::cli::output::{self, Cell, STRONG, allowance, budget_name};
use crate::planner::Timeline;

/// Only the fullest limits are drawn.
const MAX_LIMITS: usize = 3;
const COLUMNS: u64 = 72;
const ROWS: usize = 3;
const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const POINTS: u64 = 360;

pub struct Plot {
    start: Time,
    seconds: u64,
    charts: Vec<Chart>,
}

struct Chart {
    title: String,
    /// The values are shares of a limit. Otherwise they are numbers of calls.
    shares: bool,
    /// One value for each of the terminal's `COLUMNS`.
    coarse: Vec<f64>,
    /// One value for each of the SVG's `POINTS`.
    fine: Vec<f64>,
}

impl Plot {
    pub fn new(timeline: &Timeline) -> Plot {
        let start = timeline.start;
        let seconds = (timeline.length.as_secs_f64().ceil() as u64).max(1);
        let sample = |count: u64, value: &dyn Fn(Range<u64>) -> f64| -> Vec<f64> {
            let edge = |column| column * seconds / count;
            (0..count).map(|n| value(edge(n)..edge(n + 1).max(edge(n) + 1))).collect()
        };
        let spends = timeline.budgets.iter().map(|(budget, spend)| {
            (sample(COLUMNS, &|span| spend.share_used(start, span)), budget, spend)
        });
        let mut spends: Vec<_> = spends.filter(|(values, ..)| peak(values) > 0.0).collect();
        spends.sort_by(|one, other| peak(&other.0).total_cmp(&peak(&one.0)));
        let spends = spends.into_iter().take(MAX_LIMITS).map(|(coarse, budget, spend)| Chart {
            title: format!("Spend of {}, {}", budget_name(budget), allowance(&spend.limit)),
            shares: true,
            coarse,
            fine: sample(POINTS, &|span| spend.share_used(start, span)),
        });
        let [coarse, fine] =
            [COLUMNS, POINTS].map(|count| sample(count, &|span| timeline.most_waiting(span)));
        let queue =
            Chart { title: "Queue: calls due and unsent".into(), shares: false, coarse, fine };
        Plot { start, seconds, charts: spends.chain([queue]).collect() }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for chart in &self.charts {
            let top = chart.top(&chart.coarse);
            text += &Cell::new(&chart.title).style(STRONG).line();
            for row in (0..ROWS).rev() {
                let blocks = chart.coarse.iter().map(|value| {
                    let eighths = (value / top * (ROWS * 8) as f64).ceil() as usize;
                    BLOCKS[eighths.saturating_sub(row * 8).min(8)]
                });
                let label = if row == ROWS - 1 { chart.label(top) } else { String::new() };
                text += format!("{label:>7}│{}", blocks.collect::<String>()).trim_end();
                text.push('\n');
            }
        }
        let width = COLUMNS as usize / 4;
        let ticks: String = (0..4).map(|n| format!("{:width$}", self.tick(n))).collect();
        let rule = format!("┬{}", "─".repeat(width - 1)).repeat(4);
        format!("{text}{:7}└{rule}\n{:8}{}\n\n", "", "", ticks.trim_end())
    }

    pub fn svg(&self) -> String {
        let (left, width, height, pitch) = (80.0, 720.0, 100.0, 170);
        let mut body = String::new();
        for (index, chart) in self.charts.iter().enumerate() {
            let (top, step) = (chart.top(&chart.fine), width / POINTS as f64);
            let y = |value: f64| height * (1.0 - value / top);
            let outline = chart.fine.iter().map(|value| format!("V{:.1}h{step}", y(*value)));
            let (outline, title) = (outline.collect::<String>(), xml_escaped(&chart.title));
            let colour = if chart.shares { "#2b6cb0" } else { "#c05621" };
            body += &format!("<g transform='translate({left} {})'>\n", 44 + index * pitch);
            body += &format!("<text y='-14' font-size='14' font-weight='bold'>{title}</text>\n");
            for value in [0.0, if chart.shares { 1.0 } else { top }] {
                let (y, label) = (y(value), chart.label(value));
                body += &format!("<path d='M0 {y:.1}H{width}' stroke='#aaa'/>");
                body +=
                    &format!("<text x='-8' y='{:.1}' text-anchor='end'>{label}</text>\n", y + 4.0);
            }
            for n in 0..=4 {
                let (x, tick) = (width / 4.0 * n as f64, self.tick(n));
                body += &format!("<path d='M{x} 0V105' stroke='#ddd'/>");
                body += &format!("<text x='{x}' y='120' text-anchor='middle'>{tick}</text>\n");
            }
            body += &format!("<path d='M0 {height}{outline}V{height}' fill='{colour}' ");
            body += &format!("fill-opacity='.35' stroke='{colour}'/>\n</g>\n");
        }
        let total = self.charts.len() * pitch + 16;
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 860 {total}' width='860' \
             role='img' font-family='sans-serif' font-size='12' fill='#222'>\n\
             <title>Spend and queue</title>\n<rect width='100%' height='100%' fill='#fff'/>\n\
             {body}</svg>\n"
        )
    }

    /// The time after so many quarters of the plot.
    fn tick(&self, quarters: u64) -> String {
        let time =
            (self.start + Duration::from_secs(self.seconds) * quarters as u32 / 4).timestamp();
        let form = match self.seconds {
            ..14_400 => "%H:%M:%S",
            14_400..=86_400 => "%H:%M",
            _ => "%b %d %H:%M",
        };
        format!("{}{}", time.strftime(form), if quarters == 0 { " UTC" } else { "" })
    }
}

impl Chart {
    fn top(&self, values: &[f64]) -> f64 {
        // A column that crosses the edge of a window can hold slightly more than the whole limit.
        // Rounding to 5% keeps the axis at 100% in that case.
        let top = if self.shares { (peak(values) * 20.0).round() / 20.0 } else { peak(values) };
        top.max(1.0)
    }

    fn label(&self, value: f64) -> String {
        match value {
            _ if self.shares => output::percent(value),
            ..100_000.0 => output::amount(value),
            _ => format!("{value:.1e}"),
        }
    }
}

fn peak(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

fn xml_escaped(text: &str) -> String {
    output::escape_controls(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
