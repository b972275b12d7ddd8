//! Makes the disk full, read-only, broken or silent, for tests.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::faults::Access;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    Full,
    ReadOnly,
    Broken,
    Hanging,
}

/// Stands in front of every call to the filesystem.
#[derive(Default)]
pub struct Injector {
    condition: Mutex<Condition>,
    changed: Condvar,
}

impl Injector {
    pub fn enter(&self, access: Access) -> io::Result<()> {
        let mut condition = self.condition.lock();
        while *condition == Condition::Hanging && access != Access::ReadCached {
            self.changed.wait(&mut condition);
        }
        match (*condition, access) {
            (Condition::Hanging, _) => Err(ErrorKind::WouldBlock.into()),
            (Condition::Full, Access::Write) => Err(ErrorKind::StorageFull.into()),
            (Condition::ReadOnly, Access::Write | Access::Delete) => Err(ErrorKind::ReadOnlyFilesystem.into()),
            (Condition::Broken, _) => Err(rustix::io::Errno::IO.into()),
            _ => Ok(()),
        }
    }

    /// Holds a blocking task for as long as `read` takes, since only that keeps a paused clock from running ahead.
    pub async fn around<T>(self: &Arc<Self>, read: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (tell_entered, entered) = oneshot::channel();
        let (_held_until_read, released) = std::sync::mpsc::sync_channel::<()>(0);
        let injector = self.clone();
        tokio::task::spawn_blocking(move || {
            _ = tell_entered.send(injector.enter(Access::Read));
            _ = released.recv();
        });
        entered.await.map_err(io::Error::other)??;
        read.await
    }

    pub fn hangs(&self) -> bool {
        *self.condition.lock() == Condition::Hanging
    }

    pub fn set(&self, condition: Condition) {
        *self.condition.lock() = condition;
        self.changed.notify_all();
    }
}
