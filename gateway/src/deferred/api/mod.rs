//! What callers see of deferred calls: submitting one, asking after it, and cancelling it.

mod lookup;
mod status;
mod submit;

pub use lookup::look_up;
pub use submit::{is_asked_for, submit, validate};
