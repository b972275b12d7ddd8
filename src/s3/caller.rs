//! The configured key behind a request.

use super::{Name, climbs};

#[derive(Debug)]
pub struct Caller {
    /// The key's name in `auth.keys`.
    pub name: String,
    /// Each is `BUCKET/PREFIX`. A key with none may use every name.
    pub paths: Vec<String>,
}

impl Caller {
    pub fn may_reach(&self, name: &Name) -> bool {
        let is_within = self.paths.iter().any(|path| name.as_str().starts_with(path));
        self.paths.is_empty() || is_within && !climbs(name.key())
    }
}
