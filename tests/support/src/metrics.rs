//! A reading of `/metrics`.

/// In Prometheus's text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series of `name` that have all these labels; 0 if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let samples = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        samples
            .filter(|(series, _)| {
                let (own_name, own_labels) = series.split_once('{').unwrap_or((series, ""));
                let own_labels = format!(",{own_labels}");
                let has = |(key, value): &(_, _)| own_labels.contains(&format!(",{key}={value:?}"));
                own_name == name && labels.iter().all(has)
            })
            .map(|(_, value)| value.parse::<f64>().expect("a sample's value"))
            .sum()
    }
}
