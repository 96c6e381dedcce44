//! Shared misses: one call leads, and equal calls wait for its reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::SetOnce;

use super::directives::Directives;
use super::entry::{Entry, Reuse};
use super::{Answer, Forward, Request, Sharing, Status};
use outpace_core::model::{Priority, Time};

pub struct Follower {
    flight: Arc<Flight>,
    why: Forward,
}

pub enum Followed {
    Answer(Answer),
    /// Look the call up again.
    Again(Sharing),
}

/// Tells a leader's followers that it has left the queue, so that none need overtake it.
#[derive(Clone)]
pub struct Departure(pub(super) Arc<Flight>);

pub(super) struct Flight {
    priority: Priority,
    /// The shard's count of writes when the leader looked.
    pub began: u64,
    departed: AtomicBool,
    landing: SetOnce<Landing>,
}

pub(super) enum Landing {
    Reply(Arc<Entry>),
    /// The leader left, or was refused or throttled. One follower takes its place.
    Abandoned,
    /// There is nothing to share. Each follower seeks admission.
    Unshared,
}

impl Follower {
    pub async fn landed(&self) {
        self.flight.landing.wait().await;
    }

    /// What to do once the leader has landed, or the time for waiting is over.
    pub fn outcome(self, request: &Request<'_>, now: Time) -> Followed {
        let entry = match self.flight.landing.get() {
            Some(Landing::Reply(entry)) => entry,
            Some(Landing::Abandoned) => return Followed::Again(Sharing::Share),
            Some(Landing::Unshared) | None => return Followed::Again(Sharing::Alone),
        };
        if !entry.vary.matches(request.headers) {
            return Followed::Again(Sharing::Share);
        }
        if request.rule.revalidate {
            // Only a request that left after this call came has seen every write before it.
            if entry.sent <= request.arrived {
                return Followed::Again(Sharing::Share);
            }
        } else {
            let wants = Directives::of_request(request.headers);
            let reuse = entry.reuse(request.rule, &wants, request.arrived.max(entry.sent));
            if reuse != Reuse::Yes {
                return Followed::Again(Sharing::Alone);
            }
        }
        Followed::Answer(Answer::new(entry, request, Status::Collapsed(self.why), now))
    }

    pub(super) fn new(flight: Arc<Flight>, why: Forward) -> Follower {
        Follower { flight, why }
    }
}

impl Departure {
    /// `false` when the leader is back in the queue for another attempt.
    pub fn set(&self, departed: bool) {
        self.0.departed.store(departed, Ordering::Relaxed);
    }
}

impl Flight {
    pub fn new(priority: Priority, began: u64) -> Flight {
        Flight { priority, began, departed: AtomicBool::new(false), landing: SetOnce::new() }
    }

    pub fn is_outranked_by(&self, priority: Priority) -> bool {
        priority > self.priority && !self.departed.load(Ordering::Relaxed)
    }

    /// Only the first landing counts.
    pub fn land(&self, landing: Landing) {
        self.landing.set(landing).ok();
    }
}
