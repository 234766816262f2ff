//! What the core says to ranks on other nodes.

use crate::seam::link::Head;

macro_rules! frames {
    ($($(#[$doc:meta])* $name:ident { $($field:ident),* },)*) => {
        /// The head of a frame. Its first field shares a word with its kind, and so has 56 bits.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Frame {
            $($(#[$doc])* $name { $($field: u64),* },)*
        }

        enum Kind { $($name,)* }

        impl Frame {
            #[inline]
            pub(crate) fn encode(self) -> Head {
                match self {
                    $(Self::$name { $($field),* } => pack(Kind::$name, &[$($field),*]),)*
                }
            }

            #[inline]
            pub(super) fn decode(head: &Head) -> Option<Self> {
                let mut words = std::iter::once(head[0] >> 8).chain(head[1..].iter().copied());
                $(if head[0] as u8 == Kind::$name as u8 {
                    return Some(Self::$name { $($field: words.next()?),* });
                })*
                None
            }
        }
    };
}

impl Frame {
    /// Whether a call of its receiver could advance because of it.
    #[inline]
    pub(super) fn can_end_waits(self) -> bool {
        use Frame::*;
        !matches!(
            self,
            Exits {}
                | Inquire { .. }
                | Accounts { .. }
                | Deadlock { .. }
                | Flush { .. }
                | Flushed { .. }
                | Batch {}
        )
    }
}

#[inline]
fn pack(kind: Kind, fields: &[u64]) -> Head {
    let mut head = Head::default();
    head[..fields.len()].copy_from_slice(fields);
    head[0] = head[0] << 8 | kind as u64;
    head
}

// `from` is the sender's rank in `team`, and a `request` is the receiver's or, in a request, the sender's.
frames! {
    /// A message, in the body. `matched` returns credit, as in `Credit`.
    Whole { team, from, tag, matched },
    /// A message whose data stays with the sender's `transfer` until a receive matches it.
    Offer { team, from, tag, len, transfer },
    /// Asks for the data of an offer.
    Accept { team, from, transfer, request },
    /// Turns down the data of an offer.
    Release { team, from, transfer },
    /// The cost of all the receiver's whole messages that the sender has matched.
    Credit { team, from, matched },
    /// The next bytes for a request.
    Data { request },
    /// The rest of a request's bytes will never come.
    Cut { request },

    /// Asks to be told when the receiver is out of the team.
    Watch { team },
    /// The sender is out of the team, because `cause`, a rank of the team, met `exit_state`.
    Depart { team, cause, exit_state },
    /// The sender has no team left, so the end of its connection is no death.
    Farewell { exit },
    /// The body has exits of ranks, from the log of the sender's node.
    Exits {},
    /// One of the team's alarms.
    Alarm { team, kind, exit },
    /// The sender's vote in an agreement. With no body, it will take part in no more.
    Vote { team, number },
    /// The sender's last error is in the body, or it has got over it. If it `is_first`, it is one of its node's first errors.
    LastError { is_first },
    /// The sender was refused the collectives that the body gives.
    Refusal { team },

    /// Asks what the ranks on the node of `to` are doing, and how far they have come in the team. This and the next two
    /// are passed on until they reach `to`.
    Inquire { to, from, inquiry, team, purpose },
    Accounts { to, inquiry },
    /// The body has the waits on that node that are in a deadlock.
    Deadlock { to },
    /// The job is to end with this status, and no launcher will see to that.
    Abort { status },
    /// Lines for the trace file, which rank 0 has open.
    Trace {},

    /// Writes the body.
    Put { window, offset },
    /// Writes the body, and then updates a word of 64 bits.
    PutSignal { update, window, offset, flag_window, flag_offset, value },
    /// Writes the body's elements `stride` bytes apart.
    PutStrided { window, offset, element, stride },
    Get { request, window, offset, len },
    GetStrided { request, window, offset, element, stride, count },
    /// Updates a word. Unless `request` is 0, the old value comes back as `Data`.
    Atomic { request, window, offset, update, value, expected },
    /// Updates consecutive words, each with its value in the body.
    AtomicEach { update, window, offset },
    /// Asks for a `Turn` once the 32 bits of a lock's word from bit `shift` on are `ticket`.
    AwaitTurn { window, offset, shift, ticket },
    Turn {},
    /// Asks for confirmation that all before it has landed.
    Flush { writes },
    Flushed { writes },
    /// Asks for the key to native transfers.
    AskKey { window },
    Key { window },

    /// The body is other frames, which have been [gathered](super::gather).
    Batch {},
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_survives_its_encoding_and_an_unknown_kind_is_refused() {
        let (request, window) = ((1 << 56) - 1, u64::MAX);
        let frame = Frame::Atomic { request, window, offset: 3, update: 4, value: 5, expected: 6 };
        assert_eq!(Frame::decode(&frame.encode()), Some(frame));
        assert_eq!(Frame::decode(&Frame::Exits {}.encode()), Some(Frame::Exits {}));
        assert_eq!(Frame::decode(&[0xff, 0, 0, 0, 0, 0]), None);
    }
}
