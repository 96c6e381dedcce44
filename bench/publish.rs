//! A report as a Markdown table and a plot, and their place in `docs/development/benchmarks.md`.

use std::fmt::Write;

use anyhow::Context;
use outpace_testkit::project_path;

use crate::report::{Figure, Report, short};

const END: &str = "<!-- end of figures -->\n";
/// A report with more kinds of figure than this gets a row for each figure.
const MAX_COLUMNS: usize = 6;

/// Replaces the report's figures in its section, whose heading ends in its name.
pub fn publish(report: &Report) -> anyhow::Result<()> {
    let (path, name) = (project_path("docs/development/benchmarks.md"), report.benchmark);
    let mut page = std::fs::read_to_string(&path)?;
    let heading =
        page.find(&format!("(`{name}`)\n")).with_context(|| format!("no section for {name}"))?;
    let end = page[heading..].find("\n## ").map_or(page.len(), |at| heading + at);
    let start = format!("\n<!-- figures from `bench/run --publish {name}` -->\n");
    let from = page[heading..end].find(&start).map_or(end, |at| heading + at);
    let mut figures = format!("{start}\n{}\n", table(report));
    if let Some((title, svg)) = plot(report) {
        std::fs::create_dir_all(project_path("docs/images"))?;
        std::fs::write(project_path(&format!("docs/images/{name}.svg")), svg)?;
        writeln!(figures, "![{title}](../images/{name}.svg)\n")?;
    }
    page.replace_range(from..end, &(figures + END));
    Ok(std::fs::write(path, page)?)
}

pub fn table(report: &Report) -> String {
    let mut columns: Vec<&str> = Vec::new();
    for figure in &report.figures {
        columns.extend((!columns.contains(&&*figure.name)).then_some(&*figure.name));
    }
    let row = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let cases = report.figures.chunk_by(|one, next| one.case == next.case);
    let (heads, rows): (Vec<&str>, String) =
        if columns.len() <= MAX_COLUMNS && cases.clone().count() > 1 {
            let rows = cases.map(|case| {
                let find = |name: &&str| case.iter().find(|figure| figure.name == *name).map(cell);
                let cells = columns.iter().map(|name| find(name).unwrap_or_default());
                row([case[0].case.clone()].into_iter().chain(cells).collect())
            });
            (columns.clone(), rows.collect())
        } else {
            let rows = cases.flat_map(|case| {
                case.iter().enumerate().map(|(at, figure)| {
                    let case = if at == 0 { figure.case.clone() } else { String::new() };
                    row(vec![case, figure.name.clone(), cell(figure)])
                })
            });
            (vec!["Figure", "Result"], rows.collect())
        };
    format!("| Case | {} |\n|{}\n{rows}", heads.join(" | "), "---|".repeat(heads.len() + 1))
}

fn cell(figure: &Figure) -> String {
    let missed =
        figure.target.filter(|_| !figure.met).map(|target| format!(" **missed: {target}**"));
    figure.to_string() + &missed.unwrap_or_default()
}

/// A bar for each case of the report's plotted figure, with a line for its spread.
pub fn plot(report: &Report) -> Option<(&str, String)> {
    let title = report.plotted?;
    let bars: Vec<_> = report.figures.iter().filter(|figure| figure.name == title).collect();
    let reach = |figure: &Figure| figure.spread.unwrap_or([figure.value; 2]);
    let scale =
        400.0 / bars.iter().map(|figure| reach(figure)[1]).fold(f64::MIN_POSITIVE, f64::max);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='740' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='#fff'/><text x='250' y='20' font-weight='bold'>{title}</text>\n",
        bars.len() * 22 + 40
    );
    for (at, figure) in bars.into_iter().enumerate() {
        let (top, [low, high]) = (32 + at * 22, reach(figure).map(|value| 250.0 + value * scale));
        let colour = if figure.case.contains("Outpace") { "#1f6feb" } else { "#9aa4b0" };
        let (case, value, unit) = (
            figure.case.replace('&', "&amp;").replace('<', "&lt;"),
            short(figure.value),
            figure.unit,
        );
        let _ = writeln!(
            svg,
            "<g transform='translate(0 {top})'><text x='242' y='13' text-anchor='end'>{case}</text>\
             <rect x='250' width='{:.0}' height='16' fill='{colour}'/><path d='M{low:.0} 8H{high:.0}' stroke='#222'/>\
             <text x='{:.0}' y='13'>{value} {unit}</text></g>",
            figure.value * scale,
            high + 6.0
        );
    }
    Some((title, svg + "</svg>\n"))
}
