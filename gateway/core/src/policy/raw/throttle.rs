//! A provider's `throttle` section as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Either, Field, Header, Item, List, Number, Regex, Span, Statuses, Text};
use crate::model::{TimeFormat, Unreadable};

/// How the provider says stop, and how calls come back.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Throttle {
    /// The scope that a throttle pauses. Default: [account].
    pub pause: Option<List<Text>>,
    pub backoff: Backoff,
    /// How long the pace takes to climb back after a pause. Default: 3s.
    pub ramp: Option<Span>,
    /// What a Retry-After that cannot be read does. Default: backoff.
    pub unreadable: Option<Unreadable>,
    /// The first that matches a reply decides.
    pub rules: List<Rule>,
}

/// The least pause, which doubles with each throttled probe.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Backoff {
    /// Default: 1s.
    pub first: Option<Span>,
    /// Default: 60s.
    pub max: Option<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Shown in incidents. Default: rule-1, rule-2 and so on.
    pub name: Option<Text>,
    /// Default: any.
    pub status: List<Statuses>,
    /// Default: any.
    pub routes: Option<List<Text>>,
    /// All must hold.
    pub when: List<Condition>,
    /// Default: throttled.
    pub outcome: Option<Outcome>,
    /// How often an exhausted scope is tried. Default: 5m.
    pub probe: Option<Span>,
    /// Default: throttle.pause.
    pub pause: Option<List<Text>>,
    /// The first that gives a wait is used. A duration is for a reply that states none.
    pub wait: List<Either<Span, Wait>>,
    /// A longer wait is cut to this, even one in Retry-After.
    pub max_pause: Option<Span>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Throttled,
    Exhausted,
    Ignore,
}

/// Declares a struct with the keys that point at a part of a reply, followed by its own.
macro_rules! with_reply_location {
    ($(#[$meta:meta])* $name:ident { $($rest:tt)* }) => {
        $(#[$meta])*
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            /// A header or trailer of the reply. Of several, the first that is there.
            #[serde(default)]
            pub header: List<Header>,
            /// One item of that header, which is a list: its name, or its position from 1.
            pub item: Option<Item>,
            /// A name=value member of that header, or a parameter of the item. Several are other spellings.
            #[serde(default)]
            pub member: List<Text>,
            /// A field of the reply's JSON body, or with header, of the JSON in that.
            pub json: Option<Field>,
            /// The same, for a form.
            pub form: Option<Text>,
            /// Take only what this captures.
            pub pattern: Option<Regex>,
            $($rest)*
        }

        impl $name {
            pub fn location(&self) -> ReplyLocation<'_> {
                ReplyLocation {
                    header: &self.header,
                    item: self.item.as_ref(),
                    member: &self.member,
                    json: self.json.as_ref(),
                    form: self.form.as_ref(),
                    pattern: self.pattern.as_ref(),
                }
            }
        }
    };
}

pub struct ReplyLocation<'a> {
    pub header: &'a [Header],
    pub item: Option<&'a Item>,
    pub member: &'a [Text],
    pub json: Option<&'a Field>,
    pub form: Option<&'a Text>,
    pub pattern: Option<&'a Regex>,
}

with_reply_location! {
    /// A header, a part of one, or a field of the body.
    Source {}
}

with_reply_location! {
    /// Holds if the reply has a value there that fits.
    Condition {
        /// Patterns in which * is anything and letter case is ignored. Default: any value.
        pub matches: Option<List<Text>>,
    }
}

with_reply_location! {
    /// A wait that the reply states, or a limit's reset.
    Wait {
        /// Default: seconds.
        pub format: Option<TimeFormat>,
        /// Wait until the limit of this name starts afresh.
        pub reset: Option<Text>,
        /// With refill: what the budget has left. Default: 0.
        pub left: Option<Source>,
        /// The source is what the call needs, and this is what the budget gains each second.
        pub refill: Option<Source>,
    }
}

with_reply_location! {
    /// A window that the reply states.
    WindowSource {
        /// seconds (the default), milliseconds or duration.
        pub format: Option<TimeFormat>,
    }
}

with_reply_location! {
    /// A refill that the reply states.
    RefillSource {
        /// A factor. Default: 1.
        pub weight: Option<Number>,
    }
}
