//! How the admission code scales from one thread to two.

use outpace_testkit::Program;

use crate::peers::program;
use crate::report::{ROUNDS, Report, Target, median};

pub async fn run(report: &mut Report) {
    for (name, accounts) in [("One account", "1"), ("10,000 accounts", "10000")] {
        report.case(name);
        let mut millions = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (threads, rates) in ["1", "2"].into_iter().zip(&mut millions) {
                let ran = Program::new(program("admissions")).args([threads, accounts]).run().await;
                rates.push(ran.assert_ok().stdout.trim().parse::<f64>().expect("a rate") / 1e6);
            }
        }
        report.rounds("One thread", &millions[0], "M/s", None);
        report.rounds("Two threads", &millions[1], "M/s", None);
        // One account has one lock, which allows ten times the calls that two threads can forward.
        let target = (accounts != "1").then_some(Target::AtLeast(1.0));
        report.rounds("Gain", &[median(&millions[1]) / median(&millions[0])], "×", target);
    }
}
