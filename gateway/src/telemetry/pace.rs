//! How fast one caller spends a budget, judged from what it spent in each of the latest steps.

use std::iter::Sum;
use std::time::Duration;

/// A long average is taken over this many steps.
const LONG_STEPS: usize = 15;
/// The present pace is taken over this much time at most, so it follows a change that soon.
const PRESENT: Duration = Duration::from_secs(120);
/// A caller that has spent in this many steps in a row is expected to go on.
const SUSTAINED_STEPS: usize = 3;
/// The shortest time from which a pace is worked out.
const LEAST_AGE: Duration = Duration::from_secs(5);

/// In units a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pace {
    pub present: f64,
    /// As `present` for spend that is sustained. A single burst is spread over a long average.
    pub proven: f64,
    /// As `present`, but higher in the first step of a history, where `present` takes the rest of the
    /// step as idle.
    pub highest: f64,
}

/// The steps of a history at one moment.
#[derive(Clone, Copy)]
pub struct Timing {
    pub step: Duration,
    /// What is left of the last step.
    pub unfilled: Duration,
    /// The time since the first spend.
    pub age: Duration,
}

impl Pace {
    /// `steps` are oldest first, and there are at least [`LONG_STEPS`].
    pub fn of(steps: &[f32], timing: Timing) -> Pace {
        let latest = &steps[steps.len() - LONG_STEPS..];
        let spent = |count: usize| {
            latest[LONG_STEPS - count..].iter().fold(0.0, |sum, it| sum + f64::from(*it))
        };
        let count = match is_intermittent(latest) {
            true => LONG_STEPS,
            false => (PRESENT.div_duration_f64(timing.step) as usize).min(LONG_STEPS),
        };
        let span = timing.span_of(count);
        let present = spent(count) / span.as_secs_f64();
        // The last step has only just begun, perhaps, so it may still be empty.
        let mut lately = latest[LONG_STEPS - SUSTAINED_STEPS - 1..].windows(SUSTAINED_STEPS);
        let is_sustained = lately.any(|steps| steps.iter().all(|spent| *spent > 0.0));
        let average = spent(LONG_STEPS) / (timing.step * (LONG_STEPS as u32 - 1)).as_secs_f64();
        Pace {
            present,
            proven: if is_sustained { present } else { present.min(average) },
            highest: spent(count) / span.min(timing.age.max(LEAST_AGE)).as_secs_f64(),
        }
    }
}

impl Sum for Pace {
    fn sum<I: Iterator<Item = Pace>>(all: I) -> Pace {
        all.fold(Pace::default(), |sum, one| Pace {
            present: sum.present + one.present,
            proven: sum.proven + one.proven,
            highest: sum.highest + one.highest,
        })
    }
}

impl Timing {
    /// How much time the last `steps` steps cover. It is at least one step, so that a first call
    /// does not look like a very high pace.
    pub fn span_of(self, steps: usize) -> Duration {
        (self.step * steps as u32).saturating_sub(self.unfilled).min(self.age).max(self.step)
    }
}

/// Whether the spend comes in repeated bursts, as from a job that runs every five minutes. The last two
/// minutes say little about such a caller. That ends when it is busy or idle for longer than before.
fn is_intermittent(steps: &[f32]) -> bool {
    let from_first = &steps[steps.iter().position(|spent| *spent > 0.0).unwrap_or(steps.len())..];
    let runs = || from_first.chunk_by(|a, b| (*a > 0.0) == (*b > 0.0)).map(<[f32]>::len);
    let earlier = runs().count().saturating_sub(1) / 2;
    // Bursts and gaps alternate. One that straddles two steps may be a step longer than the others.
    [0, 1].into_iter().all(|first| {
        let mut lengths = runs().skip(first).step_by(2);
        let longest = lengths.by_ref().take(earlier).max();
        longest.is_some_and(|longest| lengths.all(|last| last <= longest + 1))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// The last of `minutes` is half over.
    fn pace(minutes: &[f32]) -> Pace {
        let steps = [&[0.0; LONG_STEPS], minutes].concat();
        let age = MINUTE * minutes.len() as u32 - MINUTE / 2;
        Pace::of(&steps, Timing { step: MINUTE, unfilled: MINUTE / 2, age })
    }

    #[test]
    fn it_follows_a_start_and_a_stop_within_two_minutes() {
        assert_eq!(pace(&[500.0, 0.0, 0.0]).present, 0.0);
        assert_eq!(pace(&[120.0, 120.0, 120.0, 120.0, 0.0, 0.0]).proven, 0.0);
        for before in [&[0.0; 6], &[500.0, 0.0, 0.0, 0.0, 0.0, 0.0]] {
            let started = pace(&[&before[..], &[60.0, 120.0, 60.0]].concat());
            assert_eq!((started.present, started.proven), (2.0, 2.0));
        }
    }

    #[test]
    fn a_job_that_runs_every_five_minutes_has_its_average_pace_between_runs() {
        let job = [300.0, 0.0, 0.0, 0.0, 0.0].repeat(6);
        for end in 20..job.len() {
            assert!((0.9..1.1).contains(&pace(&job[..end]).proven), "{end}");
        }
        assert_eq!(pace(&[&job[..], &[0.0; 2]].concat()).present, 0.0);
    }

    #[test]
    fn a_first_burst_is_not_proven() {
        assert_eq!(pace(&[840.0]), Pace { present: 14.0, proven: 1.0, highest: 28.0 });
    }
}
