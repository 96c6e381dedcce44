//! Reads a request under its route: its account, its values and its model.

use std::borrow::Cow;
use std::sync::Arc;

use compact_str::format_compact;
use http::Method;
use smallvec::SmallVec;

use super::allow;
use super::locations::{Location, RequestParts};
use super::path::{endpoint, routing_path};
use super::provider::{Matcher, RouteRules};
use super::routes::RoutePattern;
use super::scopes::{Dimension, Reader};
use super::usage::UsageRules;
use super::{BodySummary, Call, Provider, Request};
use crate::model::{JsonPath, Label, Name, Reason, Refusal, SecretKeys};

/// A request whose route is known, before its body is read.
pub struct RouteMatch<'a> {
    request: Request<'a>,
    provider: &'a Arc<Provider>,
    path: Cow<'a, str>,
    matcher: Option<&'a Matcher>,
    rules: &'a Arc<RouteRules>,
    /// For a POST, or a call that `usage.match` has, with that pattern.
    usage: Option<(&'a UsageRules, Option<&'a RoutePattern>)>,
}

impl Provider {
    pub fn route<'a>(self: &'a Arc<Self>, request: Request<'a>) -> RouteMatch<'a> {
        let mut path = routing_path(request.path);
        let mut matcher = self.tree.find(request.method, &path).map(|index| &self.patterns[index]);
        if let Some(tree) = &self.caseless_tree {
            let split = self.paths.split_keys(&path).into_owned();
            let other = tree
                .find(request.method, &split.to_ascii_lowercase())
                .map(|index| &self.patterns[index]);
            if other.map(|it| it.pattern.specificity()) > matcher.map(|it| it.pattern.specificity())
            {
                (path, matcher) = (split.into(), other);
            }
        }
        let rules = matcher.map_or(&self.unrouted, |matcher| &matcher.rules);
        let usage = self.usage.as_deref().and_then(|usage| {
            let pattern =
                usage.tree.find(request.method, &path).map(|index| &usage.patterns[index]);
            // Where models are in paths, other calls are to other APIs, whose bodies need not be read.
            let may_name_model = request.method == Method::POST
                && !usage.model.list.iter().any(|it| matches!(it, Location::Capture(_)));
            (pattern.is_some() || may_name_model).then_some((usage, pattern))
        });
        RouteMatch { request, provider: self, path, matcher, rules, usage }
    }
}

impl RouteMatch<'_> {
    /// The JSON fields of the request's body that `call` needs.
    pub fn body_fields(&self) -> Vec<JsonPath> {
        let mut fields = self.rules.body_fields.clone();
        if self.provider.prices.is_some() {
            add_new(&mut fields, self.usage_fields());
        }
        fields
    }

    /// The same, and those that only the history wants. For those, a body is read only if that is easy.
    pub fn all_body_fields(&self) -> Vec<JsonPath> {
        let mut fields = self.rules.body_fields.clone();
        add_new(&mut fields, self.usage_fields().chain(&self.rules.optional_fields));
        fields
    }

    fn usage_fields(&self) -> impl Iterator<Item = &JsonPath> {
        self.usage
            .iter()
            .flat_map(|(usage, _)| usage.model.json_paths().chain(&usage.estimate_fields))
    }

    /// Whether `call` needs the body itself, for the caller's `allow`.
    pub fn needs_whole_body(&self) -> bool {
        let allowed = self.provider.allowed.get(&self.request.caller.name.text);
        allowed.is_some_and(|allowed| allowed.reads_body(&self.request, &self.provider.dimensions))
    }

    /// Whether `call` needs the size of the request's body.
    pub fn needs_body_size(&self) -> bool {
        self.rules.needs_body_size
    }

    /// Reads the request's values and estimates its costs. It fails if the call is denied or a
    /// value is ambiguous. [`fits`] checks separately that the costs can ever be admitted.
    pub fn call(self, body: &BodySummary, keys: &SecretKeys) -> Result<Call, Refusal> {
        let RouteMatch { request, provider, matcher, rules, .. } = self;
        let (pattern, route) = (matcher.map(|it| &it.pattern), matcher.map(|it| &it.route.name));
        let (path, paths, fields) = (&*self.path, provider.paths, &body.fields);
        let parts = RequestParts {
            request,
            path,
            paths,
            pattern,
            keeps_verb: false,
            route,
            model: None,
            fields,
            keys,
        };
        let model = self.usage.and_then(|(usage, pattern)| {
            Some(usage.model.read(&RequestParts { pattern, ..parts }).ok()??.1)
        });
        let parts = RequestParts { model: model.as_deref(), ..parts };
        let bill =
            self.usage.and_then(|(_, pattern)| provider.bill(parts.model, pattern.is_some(), body));
        let allowed = provider.allowed.get(&request.caller.name.text);
        if request.caller.has_allow {
            allow::check((&provider.name, &provider.dimensions), allowed, &parts, &body.whole)?;
        }
        let Dimension { reader: Reader::Account(accounts), listed, .. } = &provider.dimensions[0]
        else {
            return Err(Refusal::new(Reason::Denied, "the provider has no accounts"));
        };
        let account = accounts.find(&parts, listed)?;
        let credentials = provider.credentials.as_ref();
        let credential =
            credentials.map_or(Ok(None), |it| it.for_call(&request, &account, allowed))?;
        if let Some(plans) = &provider.requested_plans {
            plans.note(&account.label.text, &parts, provider.max_scopes)?;
        }
        let mut values = self.values(&account.label, &parts)?;
        // A preset may have begun to tell `model` from `model:verb` after a policy named the whole, or a
        // pause was stored for it. Both still hold.
        let has_verb = pattern.is_some_and(|pattern| pattern.has_verb());
        let with_verbs = has_verb
            .then(|| self.values(&account.label, &RequestParts { keeps_verb: true, ..parts }))
            .transpose()?;
        for (value, whole) in values.iter_mut().zip(with_verbs.iter().flatten()) {
            if whole.listed && !value.listed {
                *value = whole.clone();
            }
        }
        let keyed = || {
            let header = provider.retry.idempotency_header.as_ref();
            header.and_then(|name| request.headers.get(name)).is_some_and(|key| !key.is_empty())
        };
        let mut call = Call::new(
            provider,
            matcher,
            request.caller,
            request.priority,
            values,
            (body, Some(&parts)),
            bill,
        );

        if let Some(values) = &with_verbs {
            let scopes = &mut Arc::make_mut(&mut call.budget_request).pause_scopes;
            let values = provider.stored_values(values);
            for scope in provider.pause_names.iter().map(|names| names.scope(&values)) {
                scopes.extend((!scopes.contains(&scope)).then_some(scope));
            }
        }
        if call.budget_request.claims.iter().any(|claim| claim.limit.learns_pools()) {
            Arc::make_mut(&mut call.budget_request).endpoint = self.endpoint();
        }
        call.credential = credential;
        let is_read = rules.cache.as_ref().is_some_and(|rule| rule.covers(request.method));
        call.idempotent =
            rules.idempotent.unwrap_or(is_read || request.method.is_idempotent() || keyed());
        Ok(call)
    }

    /// See [`BudgetRequest::endpoint`].
    fn endpoint(&self) -> Name {
        match self.matcher.filter(|it| !it.route.template.ends_with("**")) {
            Some(matcher) => format_compact!("{} {}", self.request.method, matcher.route.template),
            None => endpoint(self.request.method, &self.path),
        }
    }

    fn values(
        &self,
        account: &Label,
        parts: &RequestParts<'_>,
    ) -> Result<SmallVec<[Label; 3]>, Refusal> {
        let dimensions = self.provider.dimensions.iter().zip(&self.rules.needs).skip(1);
        let labels = dimensions.map(|(dimension, needed)| match needed {
            true => dimension.label(parts),
            // Only the history wants it, which is no reason to refuse a call.
            false if dimension.declared().is_some_and(|it| it.is_shown()) => {
                Ok(dimension.label(parts).unwrap_or_default())
            }
            false => Ok(Label::default()),
        });
        [Ok(account.clone())].into_iter().chain(labels).collect()
    }
}

fn add_new<'a>(fields: &mut Vec<JsonPath>, more: impl Iterator<Item = &'a JsonPath>) {
    more.for_each(|path| fields.extend((!fields.contains(path)).then(|| path.clone())));
}
