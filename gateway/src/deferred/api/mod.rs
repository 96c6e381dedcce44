//! What callers see of deferred calls: submitting them, asking after them, and changing them.

mod list;
mod lookup;
mod replace;
mod status;
mod submit;
mod waiting;

pub use lookup::look_up;
pub use submit::{is_asked_for, submit, validate};
