//! Pairing messages with receives, whichever comes first, each in the order of its arrival.

use std::collections::VecDeque;

use super::inbox::INLINE;
use super::transfer::{Offer, TransferId};

/// Messages of different lanes never match each other's receives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Lane {
    #[default]
    User,
    /// The steps of collectives in a team on several nodes.
    Collective,
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    pub(crate) from: Option<usize>,
    pub(crate) tag: Option<u32>,
    pub(crate) lane: Lane,
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Label {
    pub(crate) from: usize,
    pub(crate) tag: u32,
    pub(crate) lane: Lane,
    pub(crate) bytes: usize,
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

/// The messages and receives of one lane.
#[derive(Default)]
pub(crate) struct Matcher {
    receives: VecDeque<(Filter, TransferId)>,
    messages: VecDeque<(Label, Early)>,
}

impl Matcher {
    /// Whether a new receive would be the first in line for whatever arrives next.
    #[inline]
    pub(crate) fn is_next_in_line(&self, filter: Filter) -> bool {
        self.receives.is_empty() && (self.messages.is_empty() || self.find_message(filter).is_none())
    }

    #[inline]
    pub(crate) fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    pub(crate) fn find_message(&self, filter: Filter) -> Option<Label> {
        self.messages.iter().map(|&(label, _)| label).find(|&label| filter.accepts(label))
    }

    pub(crate) fn take_message(&mut self, filter: Filter) -> Option<(Label, Early)> {
        let index = self.messages.iter().position(|&(label, _)| filter.accepts(label))?;
        self.messages.remove(index)
    }

    pub(crate) fn take_receive(&mut self, label: Label) -> Option<TransferId> {
        self.take_receive_if(label, |_| true)
    }

    /// Takes the first receive that matches, but only if it `suits`.
    #[inline]
    pub(crate) fn take_receive_if(
        &mut self,
        label: Label,
        suits: impl FnOnce(TransferId) -> bool,
    ) -> Option<TransferId> {
        let index = self.receives.iter().position(|(filter, _)| filter.accepts(label))?;
        suits(self.receives[index].1).then(|| self.receives.remove(index))?.map(|(_, id)| id)
    }

    pub(crate) fn keep_message(&mut self, label: Label, message: Early) {
        self.messages.push_back((label, message));
    }

    pub(crate) fn keep_receive(&mut self, filter: Filter, id: TransferId) {
        self.receives.push_back((filter, id));
    }

    pub(crate) fn forget_receive(&mut self, id: TransferId) {
        self.receives.retain(|&(_, kept)| kept != id);
    }
}
