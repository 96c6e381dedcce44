//! The cache settings of a provider and of its routes.

use super::common::each;
use crate::model::CacheRule;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::locations::Location;
use crate::policy::raw::{self, Either};
use crate::policy::scopes::Dimension;

/// `None` means that the cache is off.
pub fn of_provider(raw: &raw::Provider, dimensions: &[Dimension]) -> Checked<Option<CacheRule>> {
    let has_methods = matches!(&raw.cache, Some(Either::Long(it)) if it.methods.is_some());
    let cause = "only a route can say that its POSTs are reads; move this to that route's `cache`";
    ensure(!has_methods, cause).at("methods")?;
    rule(Some(CacheRule::default()), &raw.cache, dimensions)
}

pub fn of_route(
    provider: Option<CacheRule>,
    route: &raw::Route,
    dimensions: &[Dimension],
) -> Checked<Option<CacheRule>> {
    let rule = rule(provider, &route.cache, dimensions)?;
    let is_repeatable = raw::Flag::or(&route.idempotent, true);
    let cause = "a POST that is cached is a read, but this route has `idempotent: false`; \
         remove one of the two";
    ensure(is_repeatable || !rule.as_ref().is_some_and(|it| it.posts), cause).at("methods")?;
    Ok(rule.filter(|_| is_repeatable))
}

fn has_post(methods: &raw::List<raw::Text>) -> Checked<bool> {
    let is_post = |raw::Text(method): &raw::Text| match method.trim().to_uppercase().as_str() {
        "POST" => Ok(true),
        "GET" | "HEAD" => Ok(false),
        _ => Err(Mistake::new(format!("`{method}` cannot be cached; only GET, HEAD and POST can"))),
    };
    Ok(each(methods, is_post)?.contains(&true))
}

/// `base` with the settings in `raw` applied. `None` means that the cache is off.
fn rule(
    base: Option<CacheRule>,
    raw: &Option<Either<raw::Flag, raw::Cache>>,
    dimensions: &[Dimension],
) -> Checked<Option<CacheRule>> {
    let account = dimensions.first().and_then(Dimension::locations);
    let fields = account.iter().flat_map(|from| &from.list).filter_map(|location| match location {
        Location::Header(name) => Some(name.as_str().into()),
        Location::Query(name) => Some(name.clone()),
        Location::Capture(_) | Location::Body(_) | Location::Endpoint | Location::Host => None,
    });
    let was_on = base.is_some();
    let base = CacheRule { account_fields: fields.collect(), ..base.unwrap_or_default() };
    let raw = match raw {
        None => return Ok(was_on.then_some(base)),
        Some(Either::Short(on)) => return Ok(on.0.then_some(base)),
        Some(Either::Long(raw)) => raw,
    };
    let neutral = |raw::Header(name): &raw::Header| {
        let selects =
            account.is_some_and(|from| from.list.contains(&Location::Header(name.clone())));
        let cause = "this header says whose data a reply holds, so the cache must not ignore it; \
             take it off the list";
        ensure(!selects && !CacheRule::is_credential(name), cause).map(|()| name.clone())
    };
    let ignored = raw.ignore_headers.as_ref().map(|headers| each(headers, neutral));
    let span = |span: &Option<raw::Span>| span.as_ref().map(|span| span.0);
    Ok(Some(CacheRule {
        ttl: span(&raw.ttl).or(base.ttl),
        revalidate: raw::Flag::or(&raw.revalidate, base.revalidate),
        ignore_headers: ignored.transpose().at("ignore_headers")?.unwrap_or(base.ignore_headers),
        stale_when_limited: span(&raw.stale_when_limited).or(base.stale_when_limited),
        unvalidated_links: raw::Flag::or(&raw.unvalidated_links, base.unvalidated_links),
        stale_when_unreachable: span(&raw.stale_when_unreachable).or(base.stale_when_unreachable),
        posts: raw.methods.as_ref().map_or(Ok(false), has_post).at("methods")?,
        drop_cookies: raw::Flag::or(&raw.drop_cookies, base.drop_cookies),
        account_fields: base.account_fields,
    }))
}
