//! The plans that requests name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::RwLock;

use super::locations::{Locations, RequestParts};
use crate::model::{Name, Refusal};

/// The plans of at least this many accounts are remembered, however low `max_scopes` is.
const MIN_ACCOUNTS: usize = 100_000;

/// What a provider has if its `account` has `plan`.
pub(super) struct RequestedPlans {
    pub locations: Locations,
    pub names: Vec<Name>,
    /// The accounts that have a plan in the policy, which no request changes.
    pub fixed: HashSet<Name>,
    /// The plan of each account's last call. A store and the admin API have only a scope to go by,
    /// and find its amounts through this. A reload hands it on.
    pub last: Arc<RwLock<HashMap<Name, Name>>>,
}

impl RequestedPlans {
    /// Makes the plan that a request names its account's. One that the policy lacks counts as none.
    pub fn note(
        &self,
        account: &Name,
        parts: &RequestParts<'_>,
        max_accounts: usize,
    ) -> Result<(), Refusal> {
        let given = self.locations.read(parts)?.map(|(_, value)| value).unwrap_or_default();
        let given = self.locations.claims_of_key(&given).map_or(given, Into::into);
        let exact = self.names.iter().find(|name| *name == &*given);
        let plan =
            exact.or_else(|| self.names.iter().find(|name| name.eq_ignore_ascii_case(&given)));
        if self.last.read().get(account) == plan {
            return Ok(());
        }
        let mut last = self.last.write();
        let Some(plan) = plan else {
            last.remove(account);
            return Ok(());
        };
        if last.len() >= max_accounts.max(MIN_ACCOUNTS) {
            // Each account's next call names its plan again.
            last.retain(|_, _| fastrand::bool());
        }
        last.insert(account.clone(), plan.clone());
        Ok(())
    }

    pub fn of(&self, account: &str) -> Option<Name> {
        self.last.read().get(account).filter(|_| !self.fixed.contains(account)).cloned()
    }
}
