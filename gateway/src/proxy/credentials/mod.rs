//! Adds a provider's credential to each attempt, and takes out what the caller sent in its place.

mod headers;
mod issuer;
mod signing;
mod token_state;
mod tokens;

pub use headers::{add, remove_from_links, remove_keys, remove_login};
pub use issuer::IssuerClient;
pub use signing::{BodyHash, needs_body, sign};
pub use token_state::Token;
pub use tokens::{TokenRequest, Tokens};
