//! Makes the disk full, read-only, broken or silent.

use std::io::{self, ErrorKind};

use parking_lot::{Condvar, Mutex};

use crate::cache::disk::folder::Access;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    Full,
    ReadOnly,
    Broken,
    Hanging,
}

/// Stands before every call to the filesystem.
#[derive(Default)]
pub struct Injector {
    condition: Mutex<Condition>,
    changed: Condvar,
}

impl Injector {
    pub fn enter(&self, access: Access) -> io::Result<()> {
        let mut condition = self.condition.lock();
        self.changed
            .wait_while(&mut condition, |condition| *condition == Condition::Hanging);
        match (*condition, access) {
            (Condition::Full, Access::Write) => Err(ErrorKind::StorageFull.into()),
            (Condition::ReadOnly, Access::Write | Access::Delete) => Err(ErrorKind::ReadOnlyFilesystem.into()),
            (Condition::Broken, _) => Err(rustix::io::Errno::IO.into()),
            _ => Ok(()),
        }
    }

    pub fn hangs(&self) -> bool {
        *self.condition.lock() == Condition::Hanging
    }

    pub fn set(&self, condition: Condition) {
        *self.condition.lock() = condition;
        self.changed.notify_all();
    }
}
