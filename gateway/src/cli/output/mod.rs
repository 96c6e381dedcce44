//! What commands print, and how. These modules import no command, so any command may use them.

mod cell;
mod limits;
mod numbers;
mod streams;
mod table;

pub use self::{cell::*, limits::*, numbers::*, streams::*, table::*};
pub use crate::admin::text::escape_controls;
