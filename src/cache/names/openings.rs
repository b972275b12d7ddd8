//! Which range reads open an object, and so have to ask the store for its version.

use crate::cache::base::time::Moment;

/// The two range reads with which clients open a file.
#[derive(Clone, Copy, Debug)]
pub enum Opening {
    Suffix,
    Start,
}

#[derive(Debug, Default)]
pub struct Openings {
    /// When a HEAD or a listing last named the object to a client.
    named: Moment,
    /// The last opening of each kind.
    opened: [Moment; 2],
}

impl Openings {
    pub fn named_to_client(&mut self, at: Moment) {
        self.named.advance(at);
    }

    /// A client reads the object's start or end. True if that opens it: it is not the first since the object was named.
    pub fn opens(&mut self, kind: Opening, now: Moment) -> bool {
        let previous = self.opened[kind as usize];
        self.opened[kind as usize].advance(now);
        previous >= self.named
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_answers_excuse_one_opening_of_each_kind() {
        let mut openings = Openings::default();
        assert!(openings.opens(Opening::Suffix, Moment(1)));
        openings.named_to_client(Moment(2));
        openings.named_to_client(Moment(3));
        let kinds = [Opening::Suffix, Opening::Start, Opening::Suffix, Opening::Start];
        assert_eq!(
            kinds.map(|kind| openings.opens(kind, Moment(4))),
            [false, false, true, true]
        );
    }
}
