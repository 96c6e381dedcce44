//! Overloading a gateway, and telling how much of an allowance got through.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outpace_testkit::{Call, millis, secs};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// What the callers saw.
pub struct Load {
    pub start: Instant,
    pub length: Duration,
    /// Calls that ended in anything but a 200.
    pub errors: usize,
}

/// For `length`, each of `callers` sends `call(its number)` again as soon as it has an answer.
pub async fn overload(
    callers: usize,
    length: Duration,
    call: impl Fn(usize) -> Call + Send + Sync + 'static,
) -> Load {
    let (start, call) = (Instant::now(), Arc::new(call));
    let _progress = AbortOnDropHandle::new(tokio::spawn(show_progress(start, length)));
    let mut tasks = JoinSet::new();
    for caller in 0..callers {
        let call = call.clone();
        tasks.spawn(async move {
            let mut errors = 0;
            while start.elapsed() < length {
                let reply = call(caller).attempt().await;
                if !reply.as_ref().is_ok_and(|reply| reply.status == 200) {
                    errors += 1;
                    if errors == 1 {
                        eprintln!(
                            "  caller {caller} at {:?}: {:?}",
                            start.elapsed(),
                            reply.map_err(|e| format!("{e:#}"))
                        );
                    }
                    sleep(millis(100)).await;
                }
            }
            errors
        });
    }
    Load { start, length, errors: tasks.join_all().await.into_iter().sum() }
}

impl Load {
    /// The percentage used of `calls` in any `window`, from the times at which the provider
    /// accepted calls. It is the lower of two measures, since each can flatter alone.
    pub fn allowance_used(&self, accepted: &[Instant], (calls, window): (usize, Duration)) -> f64 {
        let accepted = &accepted[..accepted.partition_point(|&at| at < self.start + self.length)];

        // Sees any stall, but not a pace that lags by less than a window over the whole run.
        let allowed = calls as f64 * self.length.div_duration_f64(window).ceil();
        let by_count = accepted.len() as f64 / allowed;

        // Sees any lag: a slot can be used again after one window, and no sooner.
        let reuses: Vec<_> = accepted.windows(calls + 1).map(|run| run[calls] - run[0]).collect();
        let Some(mean) = reuses.iter().sum::<Duration>().checked_div(reuses.len() as u32) else {
            return 0.0;
        };
        100.0 * by_count.min(window.div_duration_f64(mean))
    }
}

async fn show_progress(start: Instant, length: Duration) {
    while start.elapsed() < length {
        sleep(secs(5)).await;
        eprintln!("  {} of {} s", start.elapsed().min(length).as_secs(), length.as_secs());
    }
}
