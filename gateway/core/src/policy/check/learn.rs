//! Adds the limits of `learn: true` to a provider, as if the policy had them.

use crate::learn::{INFERRED, POOL, STATED};
use crate::model::Mode;
use crate::policy::error::{At, Checked, ensure};
use crate::policy::raw::{self, Allowance, Flag, Learns, Text};

pub fn add_limits(provider: &mut raw::Provider) -> Checked<()> {
    if !Flag::or(&provider.learn, provider.mode == Some(Mode::Watch)) {
        return Ok(());
    }
    for (name, learns) in [(STATED, Learns::FromCommonHeaders), (INFERRED, Learns::FromThrottles)] {
        let is_free = !provider.limits.contains_key(name);
        // Learning that was not asked for must not make a valid policy invalid.
        let has_pool =
            provider.throttle.pause.iter().flat_map(|it| it.iter()).any(|it| it.0 == POOL);
        if provider.learn.is_none() && (!is_free || (name == STATED && has_pool)) {
            continue;
        }
        ensure(is_free, "`learn` adds a limit of this name; rename yours").at(name).at("limits")?;
        let limit = raw::Limit {
            rate: Some(Allowance(None)),
            per: Some(Text("1s".into())),
            by: provider.throttle.pause.clone(),
            learns: Some(learns),
            ..raw::Limit::default()
        };
        provider.limits.insert(name.into(), limit);
    }
    Ok(())
}
