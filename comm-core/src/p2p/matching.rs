//! Pairing messages with receives, whichever comes first, each in the order of its arrival.

use super::queue::{Keyed, Place, Queue, Shape, Stamp};
use super::transfer::Offer;
use crate::base::label::{Label, Lane, TransferId};
use crate::shm::inbox::INLINE;

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    pub(crate) from: Option<usize>,
    pub(crate) tag: Option<u32>,
    pub(crate) lane: Lane,
}

impl Filter {
    #[inline]
    pub(crate) fn accepts(self, label: Label) -> bool {
        self.from.is_none_or(|from| from == label.from) && self.tag.is_none_or(|tag| tag == label.tag)
    }
}

/// A message that arrived before its receive.
pub(crate) enum Early {
    Short([u8; INLINE]),
    Long(Box<[u8]>),
    /// The data is still with the sender.
    Offered(Offer),
}

/// What [`Matcher::take_whole`] found.
pub(crate) enum Found {
    Whole(Label),
    /// A message that it left in place.
    Other,
    Nothing,
}

const BY_SOURCE: Shape = 1;
const BY_TAG: Shape = 2;

impl Label {
    #[inline(always)]
    fn key(self, shape: Shape) -> u64 {
        let from = if shape & BY_SOURCE == 0 { 0 } else { self.from as u64 };
        from << 32 | if shape & BY_TAG == 0 { 0 } else { u64::from(self.tag) }
    }
}

impl Filter {
    /// The one shape that it has, and in that the key of the messages that it accepts.
    #[inline(always)]
    fn key(self) -> (Shape, u64) {
        let shape = self.from.map_or(0, |_| BY_SOURCE) | self.tag.map_or(0, |_| BY_TAG);
        (shape, (self.from.unwrap_or(0) as u64) << 32 | u64::from(self.tag.unwrap_or(0)))
    }
}

/// A receive that waits, with the key of its filter.
struct Receive {
    shape: Shape,
    key: u64,
    id: TransferId,
}

impl Keyed for (Label, Early) {
    fn key(&self, shape: Shape) -> Option<u64> {
        Some(self.0.key(shape))
    }
}

impl Keyed for Receive {
    #[inline(always)]
    fn key(&self, shape: Shape) -> Option<u64> {
        (shape == self.shape).then_some(self.key)
    }
}

/// The messages and receives of one lane.
#[derive(Default)]
pub(crate) struct Matcher {
    receives: Queue<Receive>,
    messages: Queue<(Label, Early)>,
}

impl Matcher {
    /// Whether nothing waits, so that a new receive would take whatever arrives next.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.receives.is_empty() && self.messages.is_empty()
    }

    #[inline]
    pub(crate) fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    fn place_of_message(&mut self, filter: Filter) -> Option<Place> {
        let (own, key) = filter.key();
        let keys = || std::array::from_fn(|shape| (shape == own).then_some(key));
        self.messages.find(|&(label, _)| filter.accepts(label), keys)
    }

    pub(crate) fn find_message(&mut self, filter: Filter) -> Option<Label> {
        self.place_of_message(filter).map(|place| self.messages.get(place).0)
    }

    pub(crate) fn take_message(&mut self, filter: Filter) -> Option<(Label, Early)> {
        self.place_of_message(filter).map(|place| self.messages.remove(place))
    }

    /// Copies the first message that matches into `into` and takes it, if its data is here and fits.
    pub(crate) fn take_whole(&mut self, filter: Filter, into: &mut [u8]) -> Found {
        let Some(place) = self.place_of_message(filter) else { return Found::Nothing };
        let (label, message) = self.messages.get(place);
        let data = match message {
            Early::Short(data) => &data[..label.bytes],
            Early::Long(data) => data,
            Early::Offered(_) => return Found::Other,
        };
        let Some(into) = into.get_mut(..data.len()) else { return Found::Other };
        into.copy_from_slice(data);
        Found::Whole(self.messages.remove(place).0)
    }

    #[inline(always)]
    pub(crate) fn take_receive(&mut self, label: Label) -> Option<TransferId> {
        self.take_receive_if(label, |_| true)
    }

    /// Takes the first receive that matches, but only if it `suits`.
    #[inline(always)]
    pub(crate) fn take_receive_if(
        &mut self,
        label: Label,
        suits: impl FnOnce(TransferId) -> bool,
    ) -> Option<TransferId> {
        let keys = || std::array::from_fn(|shape| Some(label.key(shape)));
        let place = self.receives.find(|receive| label.key(receive.shape) == receive.key, keys)?;
        suits(self.receives.get(place).id).then(|| self.receives.remove(place).id)
    }

    pub(crate) fn keep_message(&mut self, label: Label, message: Early) {
        self.messages.push((label, message));
    }

    #[inline(always)]
    pub(super) fn keep_receive(&mut self, filter: Filter, id: TransferId) -> Stamp {
        let (shape, key) = filter.key();
        self.receives.push(Receive { shape, key, id })
    }

    /// Whether some receive would take some message from `rank`.
    pub(crate) fn awaits(&self, rank: usize) -> bool {
        self.receives.iter().any(|receive| receive.shape & BY_SOURCE == 0 || receive.key >> 32 == rank as u64)
    }

    pub(super) fn forget_receive(&mut self, stamp: Stamp) {
        self.receives.remove(self.receives.place_of(stamp));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A message whose length is its name.
    fn label(from: usize, tag: u32, bytes: usize) -> Label {
        Label { from, tag, lane: Lane::User, contents: 0, bytes }
    }

    proptest! {
        #[test]
        fn matches_are_those_of_a_scan_in_order(
            steps in prop::collection::vec((0..9u8, 0..3usize, 0..6u32, 0..8u8), 0..600),
        ) {
            let (mut matcher, mut messages, mut receives) = (Matcher::default(), Vec::new(), Vec::new());
            for (name, &(action, from, tag, wild)) in steps.iter().enumerate() {
                let label = label(from, tag, name);
                let (from, tag) = ((wild & 3 != 0).then_some(from), (wild > 1).then_some(tag));
                let filter = Filter { from, tag, lane: Lane::User };
                // The queues grow in the first half and drain in the second.
                let keeps = action % 4 < if name < steps.len() / 2 { 3 } else { 1 };
                match action {
                    0..4 if keeps => {
                        matcher.keep_message(label, Early::Long(Box::default()));
                        messages.push(label);
                    }
                    0..4 => {
                        let first = messages.iter().position(|&label| filter.accepts(label));
                        let taken = matcher.take_message(filter).map(|(label, _)| label.bytes);
                        prop_assert_eq!(taken, first.map(|at| messages.remove(at).bytes));
                    }
                    4..8 if keeps => {
                        receives.push((filter, name as TransferId, matcher.keep_receive(filter, name as TransferId)));
                    }
                    4..8 => {
                        let first = receives.iter().position(|(filter, ..)| filter.accepts(label));
                        prop_assert_eq!(matcher.take_receive(label), first.map(|at| receives.remove(at).1));
                    }
                    _ if receives.is_empty() => {}
                    _ => matcher.forget_receive(receives.remove(name % receives.len()).2),
                }
                prop_assert_eq!(matcher.has_receives(), !receives.is_empty());
            }
        }
    }

    #[test]
    fn a_message_that_is_never_received_keeps_no_room_for_those_after_it() {
        let mut matcher = Matcher::default();
        for tag in [0, 1] {
            matcher.keep_message(label(0, tag, 0), Early::Long(Box::default()));
        }
        for tag in 1..10_000 {
            matcher.keep_message(label(0, tag + 1, 0), Early::Long(Box::default()));
            assert!(matcher.take_message(Filter { from: None, tag: Some(tag), lane: Lane::User }).is_some());
            assert!(matcher.messages.places() < 64);
        }
    }
}
