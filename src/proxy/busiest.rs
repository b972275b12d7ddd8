//! The folders that serve most bytes, estimated in a small fixed table.

use parking_lot::Mutex;

use crate::s3::Name;

const COUNTERS: usize = 64;
const SHOWN: usize = 10;
/// Of smaller reads, a sample in proportion to their size is counted, so that hits rarely meet at the lock.
const ALWAYS_COUNTED: u64 = 1 << 20;

/// The Space-Saving algorithm: a newcomer takes the smallest counter, so every busy folder ends up with one.
#[derive(Default)]
pub struct Busiest(Mutex<Vec<Counter>>);

struct Counter {
    folder: String,
    bytes: u64,
    /// What the counter held when this folder took it.
    inherited: u64,
}

impl Busiest {
    pub fn note(&self, name: &Name, bytes: u64) {
        if bytes < ALWAYS_COUNTED && fastrand::u64(..ALWAYS_COUNTED) >= bytes {
            return;
        }
        let (folder, bytes) = (name.folder(), bytes.max(ALWAYS_COUNTED));
        let mut counters = self.0.lock();
        if let Some(counter) = counters.iter_mut().find(|counter| counter.folder == folder) {
            counter.bytes += bytes;
        } else if counters.len() < COUNTERS {
            counters.push(Counter {
                folder: folder.to_owned(),
                bytes,
                inherited: 0,
            });
        } else if let Some(least) = counters.iter_mut().min_by_key(|counter| counter.bytes) {
            *least = Counter {
                folder: folder.to_owned(),
                bytes: least.bytes + bytes,
                inherited: least.bytes,
            };
        }
    }

    pub fn top(&self) -> Vec<(String, u64)> {
        let mut top: Vec<_> = self
            .0
            .lock()
            .iter()
            .map(|each| (each.folder.clone(), each.bytes - each.inherited))
            .collect();
        top.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        top.truncate(SHOWN);
        top
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_folder_stands_out_among_many() {
        let busiest = Busiest::default();
        for number in 0..1000 {
            busiest.note(&Name::new("b", &format!("{number}/k")).unwrap(), ALWAYS_COUNTED);
            busiest.note(&Name::new("b", "hot/k").unwrap(), ALWAYS_COUNTED);
        }
        assert_eq!(busiest.top()[0], ("b/hot/".to_owned(), 1000 * ALWAYS_COUNTED));
    }
}
