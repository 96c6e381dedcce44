//! When one token is used, fetched and given up. It has no I/O and no clock.

use std::time::Duration;

use http::HeaderValue;
use outpace_core::model::Time;

/// A token is not sent in the last tenth of its life, or in this much of it if that is less.
const MAX_MARGIN: Duration = Duration::from_secs(30);
/// The wait after a failed fetch doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A 401 causes a fetch this many times in a row, and then once in [`REJECTION_EVERY`].
const REJECTIONS_AT_ONCE: u32 = 3;
const REJECTION_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Token {
    /// As it is sent.
    pub value: HeaderValue,
    /// It must not be sent from then on.
    pub expires: Time,
}

#[derive(Default)]
pub struct TokenState {
    token: Option<Token>,
    /// No fetch begins before this.
    next_fetch: Time,
    /// The provider has answered the token with a 401, and no fetch has ended since.
    is_rejected: bool,
    /// When the rejections so far will have been paid for, at one in [`REJECTION_EVERY`].
    rejections_clear_at: Time,
    failures: u32,
}

impl TokenState {
    pub fn valid(&self, now: Time) -> Option<&Token> {
        self.token.as_ref().filter(|token| now < token.expires)
    }

    /// The token, unless a call should wait for a fetch.
    pub fn ready(&self, now: Time) -> Option<&Token> {
        self.valid(now).filter(|_| !self.is_rejected)
    }

    /// How long until a fetch should begin.
    pub fn until_fetch(&self, now: Time) -> Duration {
        self.next_fetch - now
    }

    /// The provider has answered `value` with a 401.
    pub fn reject(&mut self, value: &HeaderValue, now: Time) {
        let is_current = self.token.as_ref().is_some_and(|token| token.value == value);
        let has_room = self.rejections_clear_at - now <= REJECTION_EVERY * (REJECTIONS_AT_ONCE - 1);
        if is_current && has_room && !self.is_rejected && self.failures == 0 {
            self.rejections_clear_at = self.rejections_clear_at.max(now) + REJECTION_EVERY;
            (self.is_rejected, self.next_fetch) = (true, now);
        }
    }

    /// A token's life is counted from when it was `asked` for, since the issuer's count began no earlier.
    pub fn fetched(&mut self, value: HeaderValue, lifetime: Duration, asked: Time) {
        let expires = asked + (lifetime - MAX_MARGIN.min(lifetime / 10));
        (self.token, self.next_fetch) = (Some(Token { value, expires }), asked + lifetime * 2 / 3);
        (self.is_rejected, self.failures) = (false, 0);
    }

    /// A token that is still valid stays in use, even a rejected one: the 401 may have been about one path.
    pub fn failed(&mut self, retry_after: Duration, now: Time) {
        let backoff = (FIRST_BACKOFF * (1 << self.failures.min(10))).min(MAX_BACKOFF);
        (self.is_rejected, self.failures) = (false, self.failures.saturating_add(1));
        self.next_fetch = now + backoff.max(retry_after);
    }

    /// Whether forgetting it would change nothing that matters.
    pub fn is_idle(&self, now: Time) -> bool {
        self.valid(now).is_none() && self.next_fetch + MAX_BACKOFF < now
    }
}

#[cfg(test)]
mod tests {
    use outpace_core::testing::START;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// A call every 100 ms for ten minutes, while the issuer is down for a part of them.
        #[test]
        fn no_expired_token_is_used_and_fetches_are_bounded(
            seconds in 1..200_u64, down in (0..6000_u32, 0..2000_u32), rejects_all: bool,
        ) {
            let (mut state, lifetime) = (TokenState::default(), Duration::from_secs(seconds));
            let (mut fetches, mut issued) = (0, None);
            for step in 0..6000 {
                let now = START + Duration::from_millis(100) * step;
                if state.until_fetch(now).is_zero() {
                    fetches += 1;
                    if (down.0..down.0 + down.1).contains(&step) {
                        state.failed(Duration::ZERO, now);
                    } else {
                        state.fetched(step.into(), lifetime, now);
                        issued = Some(now);
                    }
                }
                let age = issued.map(|issued| now - issued);
                let token = state.ready(now).cloned();
                prop_assert!(token.is_none() || age < Some(lifetime));
                prop_assert!(token.is_some() || age.is_none_or(|age| age >= lifetime * 9 / 10));
                let is_recovering = (down.0..down.0 + down.1 + 51).contains(&step);
                prop_assert!(token.is_some() || is_recovering);
                token.iter().filter(|_| rejects_all).for_each(|it| state.reject(&it.value, now));
            }
            prop_assert!(fetches <= 900 / seconds + 1 + u64::from(rejects_all) * 63 + u64::from(down.1) / 50 + 5);
        }
    }
}
