//! Checks the keys that point at a part of a reply.

use crate::model::{JsonPath, Source};
use crate::policy::error::{Checked, Mistake, ensure};
use crate::policy::raw;

pub fn source(location: raw::ReplyLocation<'_>) -> Checked<Source> {
    let raw::ReplyLocation { header: headers, item, member, json, form, pattern } = location;
    ensure(json.is_none() || form.is_none(), "it has `json` or `form`, not both")?;
    let field = json.map(|it| it.0.clone()).or(form.map(|name| JsonPath::form(&name.0)));
    let in_header = |name: &raw::Header| {
        let members = member.iter().map(|member| member.0.clone()).collect();
        Source::in_header(name.0.clone(), item.map(|item| item.0.clone()), members)
    };
    let header = match headers {
        [] => None,
        [only] => Some(in_header(only)),
        several => Some(Source::FirstOf(several.iter().map(in_header).collect())),
    };
    let whole = match (header, field) {
        (Some(header), None) => header,
        (Some(header), Some(field)) => Source::Inside(Box::new(header), field),
        (None, Some(field)) if item.is_none() && member.is_empty() => Source::Body(field),
        (None, _) => {
            let needs =
                "it needs `header` (with an optional `item` and `member`), `json` or `form`";
            return Err(Mistake::new(needs));
        }
    };
    Ok(match pattern {
        Some(pattern) => Source::Captured(Box::new(whole), pattern.0.clone()),
        None => whole,
    })
}
