//! Chooses the budgets that a scrape shows, and gives scopes their labels.

use std::collections::{HashMap, HashSet, VecDeque};

use outpace_core::model::{Label, Name, Scope};
use outpace_core::policy::{ANY, Provider};

use super::inventory::{Fullest, Inventory, LimitScopes, Series};
use crate::proxy::Gateway;
use crate::telemetry::{LabelKind, OTHER};

/// A budget's capacity, reset and remainder. The provider's own count takes one more, and so does
/// the origin of a learned amount.
const LINES_PER_BUDGET: usize = 3;

/// The budgets that fit in `lines`, and how many do not. The most urgent come first, and those of
/// named accounts that have spent nothing come last.
pub fn choose(gateway: &Gateway, inventory: &Inventory, mut lines: usize) -> (Vec<Series>, usize) {
    let fullest = inventory.fullest.get_or_init(|| fullest(gateway, inventory));
    let (mut chosen, mut seen) = (Vec::new(), HashSet::new());
    let mut left_out =
        fullest.total + inventory.limits.iter().map(LimitScopes::unspent_count).sum::<usize>();
    for series in fullest.series.iter().cloned().chain(unspent(gateway, inventory)) {
        let limit = &inventory.limits[series.limit].declared;
        let more = usize::from(limit.observe.is_some() || limit.learns_pools())
            + usize::from(limit.auto.is_some());
        let Some(rest) = lines.checked_sub(LINES_PER_BUDGET + more) else {
            break;
        };
        left_out -= 1;
        // An account may be named `other`, and no two series may have the same labels.
        if seen.insert((series.limit, series.labels.clone())) {
            chosen.push(series);
            lines = rest;
        }
    }
    (chosen, left_out)
}

fn fullest(gateway: &Gateway, inventory: &Inventory) -> Fullest {
    let most = gateway.policy().server.max_metric_lines / LINES_PER_BUDGET;
    // Equals go by scope, so that the same ones are chosen each time, and under every limit.
    let order = |(a, a_urgency): &(Series, f32), (b, b_urgency): &(Series, f32)| {
        b_urgency.total_cmp(a_urgency).then_with(|| (&a.scope, a.limit).cmp(&(&b.scope, b.limit)))
    };
    let (mut kept, mut total) = (Vec::new(), 0);
    for (limit, group) in inventory.limits.iter().enumerate() {
        for (labels, (scope, urgency)) in by_labels(gateway, group) {
            total += 1;
            kept.push((Series { limit, scope: scope.clone(), labels }, *urgency));
            if kept.len() == 2 * most {
                kept.select_nth_unstable_by(most, order);
                kept.truncate(most);
            }
        }
    }
    kept.sort_unstable_by(order);
    Fullest { series: kept.into_iter().take(most).map(|(series, _)| series).collect(), total }
}

/// Labels are bounded, so several scopes may share theirs. The most urgent of those is shown.
fn by_labels<'a>(
    gateway: &Gateway,
    group: &'a LimitScopes,
) -> HashMap<[Name; 2], &'a (Scope, f32)> {
    let mut fullest = HashMap::new();
    for row in &group.scopes {
        let shown = fullest.entry(labels(gateway, &group.provider, &row.0)).or_insert(row);
        if (row.1, &row.0) > (shown.1, &shown.0) {
            *shown = row;
        }
    }
    fullest
}

/// The budgets of named accounts that have spent nothing: each limit's first account, then each
/// limit's second, and so on.
fn unspent(gateway: &Gateway, inventory: &Inventory) -> impl Iterator<Item = Series> {
    let limits = inventory.limits.iter().enumerate().filter(|(_, group)| group.unspent_count() > 0);
    let mut turns: VecDeque<_> =
        limits.map(|(limit, group)| (limit, group.unspent_accounts())).collect();
    std::iter::from_fn(move || {
        loop {
            let (limit, mut accounts) = turns.pop_front()?;
            let Some(account) = accounts.next() else { continue };
            turns.push_back((limit, accounts));
            let group = &inventory.limits[limit];
            let scope = group.unspent_scope(account);
            return Some(Series { limit, labels: labels(gateway, &group.provider, &scope), scope });
        }
    })
}

/// The `account` and `scope` labels of a scope. Values beyond a label's bound become `other`.
pub fn labels(gateway: &Gateway, provider: &Provider, scope: &Scope) -> [Name; 2] {
    let account = scope.account().map(|account| account_label(gateway, provider, &account));
    let account = account.unwrap_or_default();
    if account == OTHER || scope.pairs().any(|(_, value)| value == ANY) {
        return [account, OTHER.into()];
    }
    let is_bounded = scope.pairs().all(|(name, _)| name == "account") || provider.lists(scope);
    let label = Label { text: scope.as_str().into(), listed: is_bounded };
    [account, gateway.metrics.labels.bound(&provider.name, LabelKind::Scope, &label).into()]
}

pub fn account_label(gateway: &Gateway, provider: &Provider, account: &str) -> Name {
    if account == ANY {
        return OTHER.into();
    }
    let listed = provider.lists(&Scope::new([("account", account)]));
    let label = Label { text: account.into(), listed };
    gateway.metrics.labels.bound(&provider.name, LabelKind::Account, &label).into()
}
