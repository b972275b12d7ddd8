//! Under `run`: which of the user's AWS profiles name another store than the one that the proxy fronts.
//!
//! The variables that `run` sets win over every profile's endpoint, so only its key shows where a request was meant to go.

use std::collections::{BTreeMap, BTreeSet};

/// How the ids of AWS's temporary keys begin.
const TEMPORARY_ON_AWS: &str = "ASIA";

#[derive(Clone, Debug, Default)]
pub struct Profiles {
    pub is_store_aws: bool,
    /// The ids of the keys that are meant for this store.
    pub own_keys: BTreeSet<String>,
    /// Those of other stores, each with its profile.
    pub other_keys: BTreeMap<String, String>,
    /// A profile of another store that gets its keys when it is used, so that any unknown key may be its own.
    pub other_with_unknown_keys: Option<String>,
}

impl Profiles {
    pub fn name_another_store(&self) -> bool {
        !self.other_keys.is_empty() || self.other_with_unknown_keys.is_some()
    }

    /// The profile of another store that this key is from, or may be.
    pub fn other_for(&self, access_key_id: &str) -> Option<&str> {
        if self.own_keys.contains(access_key_id) {
            return None;
        }
        let is_from_this_store = self.is_store_aws && access_key_id.starts_with(TEMPORARY_ON_AWS);
        let unknown = self.other_with_unknown_keys.as_ref().filter(|_| !is_from_this_store);
        self.other_keys.get(access_key_id).or(unknown).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_is_refused_only_if_another_stores_profile_may_have_it() {
        let mut profiles = Profiles {
            own_keys: ["own".into(), "both".into()].into(),
            other_keys: ["other", "both"].map(|id| (id.into(), "static".into())).into(),
            ..Profiles::default()
        };
        let refused =
            |profiles: &Profiles| ["own", "both", "other", "new", "ASIA1"].map(|id| profiles.other_for(id).is_some());
        assert_eq!(refused(&profiles), [false, false, true, false, false]);
        profiles.other_with_unknown_keys = Some("sso".into());
        assert_eq!(refused(&profiles), [false, false, true, true, true]);
        profiles.is_store_aws = true;
        assert_eq!(refused(&profiles), [false, false, true, true, false]);
    }
}
