//! How much of a reply a provider may send ahead of its caller.
//!
//! A stream's window is what the gateway must hold if the caller stops reading. It is also the most
//! that can come in one round trip. So windows start small, and a connection that carries a fast
//! download gets larger ones, out of an amount that all connections share.

use std::sync::atomic::{AtomicUsize, Ordering};

pub const SMALL_WINDOW: usize = 64 << 10;
pub const MAX_WINDOW: usize = 1 << 20;
/// What all streams together may have beyond [`SMALL_WINDOW`].
const EXTRA_IN_ALL: usize = 24 << 20;

/// The bytes of [`EXTRA_IN_ALL`] that no stream has.
pub struct SpareWindow(AtomicUsize);

impl Default for SpareWindow {
    fn default() -> SpareWindow {
        SpareWindow(AtomicUsize::new(EXTRA_IN_ALL))
    }
}

impl SpareWindow {
    pub fn take(&self, bytes: usize) -> bool {
        let less = |spare: usize| spare.checked_sub(bytes);
        bytes == 0 || self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less).is_ok()
    }

    /// Takes an equal amount for each of `streams`, and returns that amount. It leaves at least half
    /// of what is spare to other connections, and takes nothing that would not double a window.
    pub fn take_for_each(&self, streams: usize) -> Option<usize> {
        let each = (self.0.load(Ordering::Relaxed) / 2).checked_div(streams)?;
        let each = each.min(MAX_WINDOW - SMALL_WINDOW);
        (each >= SMALL_WINDOW && self.take(each * streams)).then_some(each)
    }

    pub fn give_back(&self, bytes: usize) {
        if bytes > 0 {
            self.0.fetch_add(bytes, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_download_gets_the_largest_window_and_many_stay_within_the_bound() {
        let spare = SpareWindow::default();
        assert_eq!(spare.take_for_each(1), Some(MAX_WINDOW - SMALL_WINDOW));
        spare.give_back(MAX_WINDOW - SMALL_WINDOW);

        let taken: usize = (0..1000).filter_map(|_| Some(spare.take_for_each(3)? * 3)).sum();
        assert!((EXTRA_IN_ALL * 9 / 10..=EXTRA_IN_ALL).contains(&taken), "{taken}");
        assert!(!spare.take(MAX_WINDOW));
    }
}
