//! The stages of a call. Each is a function that takes the result of the one before, so they can
//! run in this order only:
//!
//! | Stage | Gives | Does |
//! |---|---|---|
//! | [`route`] | [`Routed`] | Finds the caller, the host and the provider |
//! | [`plan`] | [`Planned`] | Finds the account, the costs and the limits |
//! | [`admit`] | `Admitted` | Waits until every limit has room |
//! | [`connect`] | [`Connected`] | Gets a connection, and makes the head to send on it, with its credential |
//! | [`send`] | `Sent` | Sends the request, and reads the reply's head |
//! | [`settle`] | [`Settled`] | Reads the reply for a throttle, costs and the provider's counts |
//! | [`reply`] | | Streams the reply to the caller |
//!
//! A plan serves all of a call's attempts, so the later stages borrow it. Dropping the result of any
//! stage gives back what the call holds and has not spent.

mod admit;
mod connect;
mod credential;
mod identify;
mod incident;
mod metering;
mod outage;
mod plan;
mod reply;
mod route;
mod send;
mod settle;
mod settlement;

pub use admit::admit;
pub use connect::{Connected, connect};
pub use identify::identify;
pub use plan::{Planned, plan, summarize_body};
pub use reply::{BodySink, discard, reply};
pub use route::{OwnRequest, Routed, Routing, route, route_stored};
pub use send::{SendError, send};
pub use settle::{Settled, settle};
