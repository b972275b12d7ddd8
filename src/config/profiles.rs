//! Under `run`: which of the user's AWS profiles name another store than the one that the proxy fronts.
//!
//! The variables that `run` sets win over every profile's endpoint, so only its key shows where a request was meant to go.

use std::collections::{BTreeMap, BTreeSet};

/// How the ids of the keys that AWS issues begin.
const AWS_KEYS: [&str; 2] = ["AKIA", "ASIA"];

#[derive(Clone, Debug, Default)]
pub struct Profiles {
    /// The ids of the keys that are meant for this store.
    pub own_keys: BTreeSet<String>,
    /// Those of other stores, each with its profile.
    pub other_keys: BTreeMap<String, String>,
    /// Profiles of other stores that get their keys when they are used, so that any unknown key may be theirs.
    pub keyless_on_aws: Option<String>,
    pub keyless_elsewhere: Option<String>,
}

impl Profiles {
    pub fn name_another_store(&self) -> bool {
        !self.other_keys.is_empty() || self.keyless_on_aws.is_some() || self.keyless_elsewhere.is_some()
    }

    /// The profile of another store that this key is from, or may be.
    pub fn other_for(&self, access_key_id: &str) -> Option<&str> {
        if self.own_keys.contains(access_key_id) {
            return None;
        }
        let keyless = match AWS_KEYS.iter().any(|start| access_key_id.starts_with(start)) {
            true => &self.keyless_on_aws,
            false => &self.keyless_elsewhere,
        };
        self.other_keys
            .get(access_key_id)
            .or(keyless.as_ref())
            .map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_is_refused_only_if_another_stores_profile_may_have_it() {
        let refused = |keyless_on_aws, keyless_elsewhere| {
            let profiles = Profiles {
                own_keys: ["own".into(), "both".into()].into(),
                other_keys: ["other", "both"].map(|id| (id.into(), "static".into())).into(),
                keyless_on_aws,
                keyless_elsewhere,
            };
            Vec::from_iter(
                ["own", "both", "other", "new", "ASIA1"]
                    .into_iter()
                    .filter(|id| profiles.other_for(id).is_some()),
            )
        };
        assert_eq!(refused(None, None), ["other"]);
        assert_eq!(refused(Some("sso".into()), None), ["other", "ASIA1"]);
        assert_eq!(refused(None, Some("process".into())), ["other", "new"]);
    }
}
