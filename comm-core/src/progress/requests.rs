//! The table of requests that could not finish at once. Each may be on the list of an owner, such as a scope, so that
//! what an owner does costs the same however many other requests there are or have been.

use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::base::label::TransferId;

pub(crate) type ListId = u32;

const NONE: u32 = u32::MAX;

struct Entry<T> {
    request: T,
    list: ListId,
    older: TransferId,
    newer: TransferId,
}

struct List<S> {
    oldest: TransferId,
    newest: TransferId,
    state: S,
}

/// Requests by number, and lists that each keep an `S`.
pub(crate) struct Requests<T, S> {
    entries: Slab<Entry<T>>,
    lists: Slab<List<S>>,
}

impl<T, S> Default for Requests<T, S> {
    fn default() -> Self {
        Self { entries: Slab::new(), lists: Slab::new() }
    }
}

impl<T, S: Default> Requests<T, S> {
    #[inline]
    pub(crate) fn open_list(&mut self) -> ListId {
        self.lists.insert(List { oldest: NONE, newest: NONE, state: S::default() }) as ListId
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The list must be empty.
    #[inline]
    pub(crate) fn close_list(&mut self, list: ListId) -> S {
        self.lists.remove(list as usize).state
    }

    /// The oldest and the newest request on a list.
    #[inline]
    pub(crate) fn ends(&self, list: ListId) -> Option<[TransferId; 2]> {
        let List { oldest, newest, .. } = self.lists[list as usize];
        (oldest != NONE).then_some([oldest, newest])
    }

    /// What the list of a request keeps, if it is on one.
    #[inline]
    pub(crate) fn state_of(&mut self, id: TransferId) -> Option<&mut S> {
        self.lists.get_mut(self.entries[id as usize].list as usize).map(|list| &mut list.state)
    }

    #[inline]
    pub(crate) fn insert(&mut self, request: T, list: Option<ListId>) -> TransferId {
        let (id, mut older) = (self.entries.vacant_key() as TransferId, NONE);
        if let Some(list) = list.map(|list| &mut self.lists[list as usize]) {
            older = std::mem::replace(&mut list.newest, id);
            *self.entries.get_mut(older as usize).map_or(&mut list.oldest, |entry| &mut entry.newer) = id;
        }
        self.entries.insert(Entry { request, list: list.unwrap_or(NONE), older, newer: NONE });
        id
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: TransferId) -> T {
        let Entry { request, list, older, newer } = self.entries.remove(id as usize);
        if let Some(list) = self.lists.get_mut(list as usize) {
            *self.entries.get_mut(older as usize).map_or(&mut list.oldest, |entry| &mut entry.newer) = newer;
            *self.entries.get_mut(newer as usize).map_or(&mut list.newest, |entry| &mut entry.older) = older;
        }
        request
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (TransferId, &T)> {
        self.entries.iter().map(|(id, entry)| (id as TransferId, &entry.request))
    }

    #[inline]
    pub(crate) fn get(&self, id: TransferId) -> Option<&T> {
        self.entries.get(id as usize).map(|entry| &entry.request)
    }
}

impl<T, S> Index<TransferId> for Requests<T, S> {
    type Output = T;

    #[inline]
    fn index(&self, id: TransferId) -> &T {
        &self.entries[id as usize].request
    }
}

impl<T, S> IndexMut<TransferId> for Requests<T, S> {
    #[inline]
    fn index_mut(&mut self, id: TransferId) -> &mut T {
        &mut self.entries[id as usize].request
    }
}
