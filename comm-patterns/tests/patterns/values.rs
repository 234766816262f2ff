//! Serializable values, alone and in mailboxes.

use std::collections::BTreeMap;

use comm_test::random::Random;
use serde::{Deserialize, Serialize, Serializer};
use unicomm::patterns::{Mailbox, broadcast_value, gather_value, recv_value, send_value};

use crate::{LAYOUTS, assert_fails, run};

/// It has what formats commonly refuse or lose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Awkward {
    optional: Option<Result<(), ()>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    skipped: Vec<String>,
    wide: (i128, f32),
    pairs: BTreeMap<(u8, u8), char>,
    tagged: Tagged,
    json: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Unit,
    Address {
        address: std::net::Ipv4Addr,
    },
    Flat {
        #[serde(flatten)]
        rest: BTreeMap<String, u64>,
    },
}

fn awkward(key: usize) -> Awkward {
    let mut random = Random::new(&[key]);
    let rest = BTreeMap::from([(key.to_string(), random.next())]);
    Awkward {
        optional: random.pick(&[None, Some(Ok(()))]),
        skipped: vec!["é".repeat(random.any_scale(1..2000)); random.below(3)],
        wide: (i128::MIN + key as i128, f32::INFINITY),
        pairs: (0..random.below(3) as u8).map(|index| ((index, 0), 'x')).collect(),
        tagged: [Tagged::Unit, Tagged::Flat { rest }, Tagged::Address { address: [1, 2, 3, 4].into() }]
            [key % 3]
            .clone(),
        json: if random.one_in(2) { serde_json::json!({ "a": [key, null, -1.5, {}] }) } else { key.into() },
    }
}

#[derive(Debug, Deserialize)]
struct Unserializable(bool);

impl Serialize for Unserializable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0 {
            Err(serde::ser::Error::custom("it is busy"))
        } else {
            serializer.serialize_newtype_struct("Unserializable", &false)
        }
    }
}

#[test]
fn values_arrive_as_they_were() {
    for layout in LAYOUTS {
        run(layout, |team| {
            let (me, ranks) = (team.rank(), team.size());
            for root in 0..ranks {
                assert_eq!(broadcast_value(team, Some(awkward(me)), root)?, awkward(root));
                assert_eq!(
                    gather_value(team, &awkward(me), root)?,
                    (me == root).then(|| (0..ranks).map(awkward).collect())
                );
            }
            if me == 0 {
                (0..ranks).try_for_each(|to| send_value(team, &awkward(100 + to), to, 7))?;
            }
            let (value, status) = recv_value::<Awkward>(team, None, None)?;
            assert_eq!((value, status.source, status.tag), (awkward(100 + me), 0, 7));
            Ok(())
        });
    }
}

#[test]
fn so_do_the_items_of_a_mailbox_even_if_they_have_no_bytes() {
    run(&[0, 1, 0], |team| {
        let (me, mut mailbox, mut got) = (team.rank(), Mailbox::serialized(team)?, Vec::new());
        let mut phase = mailbox.phase(|(value, is_reply): (Awkward, bool), from, outbox| {
            if is_reply {
                got.push(value);
                return Ok(());
            }
            outbox.send((value, true), from)
        });
        let sent = Vec::from_iter((0..100 * me).map(awkward));
        sent.iter()
            .enumerate()
            .try_for_each(|(index, value)| phase.send((value.clone(), false), index % 3))?;
        phase.finish()?;
        got.sort_by_key(|value| value.wide.0);
        assert!(got == sent);

        let (mut mailbox, mut count) = (Mailbox::serialized(team)?, 0);
        let mut phase = mailbox.phase(|(), _, _| {
            count += 1;
            Ok(())
        });
        (0..30).try_for_each(|index| phase.send((), index % 3))?;
        phase.finish().map(|()| assert_eq!(count, 30))
    });
}

#[test]
fn what_does_not_decode_names_its_sender() {
    run(&[0, 0, 0], |team| {
        let is_odd = team.rank() == 2;
        if is_odd {
            send_value(team, "text", 0, 0)?;
            send_value(team, &300, 0, 0)?;
            team.send(&[1_u8], 0, 0)?;
        } else if team.rank() == 0 {
            for words in ["rank 2 sent as u8: ", "300", "rank 2 sent as u8: it was not sent as a serialized"]
            {
                assert_fails(recv_value::<u8>(team, None, 0), "System", words);
            }
        }
        let gathered = if is_odd {
            gather_value(team, &-1, 0).map(drop)
        } else {
            gather_value(team, &1_u8, 0).map(drop)
        };
        assert_fails(gathered, "System", "what rank 2 sent");
        let told = if is_odd {
            broadcast_value(team, Some(-1), 2).map(drop)
        } else {
            broadcast_value::<u8>(team, None, 2).map(drop)
        };
        assert_fails(told, "System", "what rank 2 sent");

        if is_odd {
            let mut mailbox = Mailbox::serialized(team)?;
            let mut phase = mailbox.phase(|_, _, _| Ok(()));
            assert_fails(
                phase.send(String::from("text"), 0).and_then(|()| phase.finish()),
                "PeerLost",
                "rank 0",
            );
        } else {
            let outcome = Mailbox::serialized(team)?.phase(|_: u8, _, _| Ok(())).finish();
            let (variant, words) =
                if team.rank() == 0 { ("System", "what rank 2 sent") } else { ("PeerLost", "rank 0") };
            assert_fails(outcome, variant, words);
        }
        Ok(())
    });
}

#[test]
fn what_does_not_encode_is_an_error_that_ends_nothing() {
    run(&[0, 0], |team| {
        assert_fails(
            gather_value(team, &Unserializable(team.rank() == 1), 0),
            "InvalidArgument",
            "it is busy",
        );
        assert_fails(broadcast_value(team, Some(Unserializable(true)), 1), "InvalidArgument", "it is busy");
        assert_fails(broadcast_value::<u8>(team, None, 0), "InvalidArgument", "the root must give a value");
        assert_fails(send_value(team, &Unserializable(true), 0, 0), "InvalidArgument", "it is busy");

        let mut mailbox = Mailbox::serialized(team)?;
        let mut count = 0;
        let mut phase = mailbox.phase(|_, _, _| {
            count += 1;
            Ok(())
        });
        assert_fails(phase.send(Unserializable(true), 0), "InvalidArgument", "it is busy");
        phase.send(Unserializable(false), 1)?;
        phase.finish().map(|()| assert_eq!(count, 2 * team.rank()))
    });
}

#[test]
fn an_empty_some_arrives_or_is_refused_and_never_becomes_none() {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapper(Option<()>);

    run(&[0], |team| {
        for value in [None, Some(Wrapper(None)), Some(Wrapper(Some(())))] {
            send_value(team, &(vec![value; 2], "after"), 0, 0)?;
            assert_eq!(
                recv_value::<(Vec<Option<Wrapper>>, String)>(team, 0, 0)?.0,
                (vec![value; 2], "after".into())
            );
        }
        for key in 0..6 {
            let echo = send_value(team, &(Some(()), awkward(key)), 0, 0);
            let echo = echo.and_then(|()| recv_value::<(Option<()>, Awkward)>(team, 0, 0));
            assert_fails(echo, "", "use an enum in place of that option");
        }
        Ok(())
    });
}
