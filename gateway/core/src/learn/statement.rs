//! What one reply states of one limit.

use std::time::Duration;

use super::common_headers;
use crate::model::{
    Amount, AmountSources, Kind, Limit, Method, Name, Reply, Source, Time, TimeFormat, Unit,
};
use crate::throttle::{LONGEST_WAIT, Stated, StatedCount, read_provider_count, stated_total};

const SHORTEST_WINDOW: Duration = Duration::from_millis(1);
const MAX_POOL_NAME: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statement {
    pub amount: Option<Amount>,
    pub window: Option<Duration>,
    /// No window is stated, but the reset shows that it is at least this long.
    pub least_window: Option<Duration>,
    /// What a bucket gains in a window.
    pub refill: Option<Amount>,
    pub count: Option<StatedCount>,
    /// The provider's name for the budget that the call fell in.
    pub pool: Option<Name>,
    /// Whether that is the limit's own pool, if the policy has a way to tell.
    pub is_own_pool: Option<bool>,
    /// A value was zero, negative, absurd or unreadable, and has been left out.
    pub has_bad_value: bool,
    pub is_throttle: bool,
    /// The limit's `start` or typed amount, with which the first stated one is compared.
    pub expected: Option<Amount>,
}

impl Statement {
    /// `limit` is the one that the call was admitted under.
    pub fn read(limit: &Limit, reply: Reply<'_>, now: Time) -> Statement {
        let expected = limit.auto.as_ref().and_then(|auto| auto.ceiling.or(auto.start));
        let mut statement =
            Statement { is_throttle: reply.status == 429, expected, ..Statement::default() };
        match limit.auto.as_ref().map(|auto| &auto.method) {
            Some(Method::Sources(sources)) => statement.read_sources(limit, sources, reply, now),
            Some(Method::CommonHeaders) => statement.read_common_headers(limit, reply, now),
            Some(Method::Throttles) => {}
            None => statement.read_count(limit, reply, now),
        }
        statement
    }

    pub fn states_anything(&self) -> bool {
        self.amount.is_some() || self.window.is_some() || self.refill.is_some()
    }

    fn read_sources(
        &mut self,
        limit: &Limit,
        sources: &AmountSources,
        reply: Reply<'_>,
        now: Time,
    ) {
        let first = |source: &Source| source.texts(reply).into_iter().next();
        let holds = sources.when.iter().all(|condition| condition.holds(reply));
        self.pool = sources.pool.as_ref().and_then(first).and_then(|name| pool_name(&name));
        self.is_own_pool = (!sources.when.is_empty()).then_some(holds);
        if !holds && self.pool.is_none() {
            return;
        }
        let amount = match &sources.amount {
            Some(source) => first(source).map(|text| sole_numeral(source, &text).to_owned().into()),
            None if limit.auto.as_ref().is_some_and(|auto| auto.ceiling.is_some()) => None,
            None => limit.observe.as_ref().and_then(|observe| stated_total(observe, reply)),
        };
        self.amount = self.checked(amount, |text| amount_in(&text, limit));
        if let Some((source, format)) = &sources.window {
            self.window =
                self.checked(first(source), |text| window_in(source.numeral(&text), *format));
        }
        if let (Some(period), Some(own)) = (sources.part_of, limit.window()) {
            let period = self.window.take().unwrap_or(period);
            let part = |whole: Amount| whole.as_f64() * own.as_secs_f64() / period.as_secs_f64();
            self.amount = self.amount.and_then(|whole| positive(part(whole).ceil()));
        }
        if let Some((source, factor)) = &sources.refill {
            self.refill = self.checked(first(source), |text| {
                positive(Source::parse_number(sole_numeral(source, &text))? * factor)
            });
        }
        self.read_count(limit, reply, now);
        self.drop_amount_below_count();
        if sources.window.is_none() && sources.refill.is_none() {
            self.window = self.time_to_fill(limit);
        }
        // The policy has one `per`, but each pool may have a window of its own.
        if sources.window.is_none() && self.pool.is_some() && self.is_own_pool != Some(true) {
            let is_rate = matches!(limit.kind, Kind::Rate { .. }) && self.amount.is_some();
            self.least_window =
                self.count.and_then(|it| it.lasts).filter(|it| is_rate && is_window(it));
        }
    }

    fn read_common_headers(&mut self, limit: &Limit, reply: Reply<'_>, now: Time) {
        let Some(headers) = common_headers::read(reply.headers, now) else { return };
        self.amount = self
            .checked(headers.amount, |text| amount_in(text, limit).filter(|_| !text.contains(',')));
        self.window = self.checked(headers.window, |window| Some(window).filter(is_window));
        (self.count, self.pool) = (headers.count, headers.pool.and_then(pool_name));
        if self.window.is_some() {
            return;
        }
        self.drop_amount_below_count();
        // A reset is rounded up to a whole second, so the window may be nearly that much shorter.
        let second = Duration::from_secs(1);
        let reset = self.count.and_then(|count| count.lasts);
        self.least_window = reset.map(|reset| reset.saturating_sub(second).max(second));
        if self.least_window.is_none() {
            // With no window and no reset, neither figure says when calls may go.
            (self.amount, self.count) = (None, None);
        }
    }

    fn read_count(&mut self, limit: &Limit, reply: Reply<'_>, now: Time) {
        let capacity = self.amount.unwrap_or(limit.capacity);
        self.count =
            limit.observe.as_ref().and_then(|it| read_provider_count(it, capacity, reply, now));
    }

    /// More cannot remain than the limit has, so one of the two is wrong. Following the count alone
    /// does no harm.
    fn drop_amount_below_count(&mut self) {
        let remaining = self.count.map(|count| count.remaining).unwrap_or_default();
        self.has_bad_value |= self.amount.take_if(|amount| *amount < remaining).is_some();
    }

    /// A bucket's reset is the time until it is full, which gives its window. OpenAI states some
    /// amounts for a day under the headers that usually mean a minute. The figure is rough, so it
    /// only chooses between the declared window, an hour and a day.
    fn time_to_fill(&self, limit: &Limit) -> Option<Duration> {
        let Kind::Bucket { refill: Amount::ZERO, per } = limit.auto.as_ref()?.kind else {
            return None;
        };
        let count = self.count.filter(|count| count.resets_at.is_none())?;
        let (amount, reset) = (self.amount?.as_f64(), count.lasts?.as_secs_f64());
        let seconds = reset * amount / (amount - count.remaining.as_f64());
        let longer = [3600, 86_400].map(Duration::from_secs).into_iter().filter(|it| *it > per);
        longer.chain([per]).find(|window| (seconds / window.as_secs_f64() - 1.0).abs() < 0.05)
    }

    fn checked<T, V>(&mut self, given: Option<T>, read: impl Fn(T) -> Option<V>) -> Option<V> {
        let value = read(given?);
        self.has_bad_value |= value.is_none();
        value
    }
}

/// Empty for a list such as `200,2000`. It could also be `1,000`, and a wrong amount would hold calls back.
fn sole_numeral<'a>(source: &Source, text: &'a str) -> &'a str {
    let numeral = source.numeral(text);
    let is_list =
        text.split(';').next().is_some_and(|item| item.contains(',')) && !numeral.contains(',');
    if is_list { "" } else { numeral }
}

fn positive(number: f64) -> Option<Amount> {
    (number >= 1e-6 && number < Amount::MAX.as_f64()).then(|| Amount::from_f64(number))
}

fn amount_in(text: &str, limit: &Limit) -> Option<Amount> {
    let number = Source::parse_number(text)?;
    positive(if limit.unit == Unit::Requests { number.floor() } else { number })
}

fn window_in(text: &str, format: TimeFormat) -> Option<Duration> {
    let Stated::For(window) = Stated::read(text, format)? else { return None };
    Some(window).filter(is_window)
}

fn is_window(window: &Duration) -> bool {
    (SHORTEST_WINDOW..=LONGEST_WAIT).contains(window)
}

fn pool_name(text: &str) -> Option<Name> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic());
    (is_plain && (1..=MAX_POOL_NAME).contains(&text.len())).then(|| text.into())
}
