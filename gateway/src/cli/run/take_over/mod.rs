//! `outpace run --take-over`: how a new process replaces a running one.
//!
//! | Step | New process | Old process |
//! |---|---|---|
//! | 1 | Connects to the socket in `state_dir` | Sends its listening sockets, and goes on serving |
//! | 2 | Checks all that it can without the state, and says `Ready` | |
//! | 3 | | Stops accepting and admitting, closes the state, and says `Released` |
//! | 4 | Opens the state, says `Serving`, and accepts | Passes on the calls that wait |
//! | 5 | Applies each [`changes::Change`] | Finishes its calls in flight, and exits |
//!
//! The ports never close. Between steps 3 and 4, new connections wait in the kernel.

pub mod changes;
mod link;
mod new_process;
mod old_process;

pub use self::link::Link;
pub use self::new_process::{Predecessor, say_serving};
pub use self::old_process::{accept, await_start, offer};
