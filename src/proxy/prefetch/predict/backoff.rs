//! Stops a kind of prefetch where it keeps going unused.

/// Enough for a client that opens this many files before it reads any.
const ALLOWED_UNUSED: u32 = 16;
/// Even then one prefetch in this many is made, to notice when they pay again.
const RETRY_EVERY: u32 = 32;

#[derive(Debug, Default)]
pub struct Backoff {
    unused: u32,
    refused: u32,
}

impl Backoff {
    /// Whether to prefetch. It counts as unused until [`Self::used`].
    pub fn allows(&mut self) -> bool {
        if self.unused < ALLOWED_UNUSED {
            self.unused += 1;
            return true;
        }
        self.refused = (self.refused + 1) % RETRY_EVERY;
        self.refused == 0
    }

    /// It makes up for an unused one too, so prefetches go on while half of them are used.
    pub fn used(&mut self) {
        self.unused = self.unused.saturating_sub(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_prefetches_dry_up_and_used_ones_come_back() {
        let mut backoff = Backoff::default();
        assert_eq!((0..336).filter(|_| backoff.allows()).count(), 26);
        assert!(
            (0..336)
                .filter(|_| backoff.allows().then(|| backoff.used()).is_some())
                .count()
                > 300
        );
    }
}
