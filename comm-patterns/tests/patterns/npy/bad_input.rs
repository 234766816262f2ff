//! Files and arguments that are refused, on every rank.

use std::fs;
use std::io::ErrorKind;

use comm_test::random::Random;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use unicomm::Error;
use unicomm::patterns::Block;
use unicomm::patterns::npy::{self, Reader};

use super::{columns, file_of, names_in, run, scratch};

fn file_with(descr: &str, shape: &str) -> Vec<u8> {
    file_of(2, &format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"), &[0; 48])
}

#[test]
fn the_error_names_the_file_and_what_is_wrong_with_it() {
    let sound = file_with("'<f8'", "(2, 3)");
    let cases = [
        (Vec::new(), "too short: it ends after 0 bytes"),
        (sound[..30].to_vec(), "too short: it ends after 30 bytes, inside its header"),
        (
            sound[..sound.len() - 1].to_vec(),
            "too short: it has 119 bytes, and its array of [2, 3] x <f8 needs 120",
        ),
        (b"1.0,2.0\n".to_vec(), "not a .npy file"),
        (b"PK\x03\x04 and more".to_vec(), ".npz"),
        (
            Vec::from_iter(sound.split(|&byte| byte == b'\n')).join(&b"\r\n"[..]),
            "line ends have been converted",
        ),
        (Vec::from_iter(sound.split(|&byte| byte == b'\n')).join(&b'\r'), "line ends have been converted"),
        (file_of(1, "  ", &[]), "it is blank"),
        (file_of(4, "{}", &[]), "version 4.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "claims 4294967295 bytes"),
        (file_of(1, "{'descr': '<f8', 'shape': (2, 3)}", &[]), "fortran_order"),
        (file_with("'<i8'", "(2, 3)"), "the type <i8, and <f8 was asked for"),
        (file_with("'<M8[10ms]'", "(2, 3)"), "the type <M8[10ms], and <f8 was asked for"),
        (file_with("\">m8[25s]\"", "(2, 3)"), "the type >m8[25s], and <f8 was asked for"),
        (file_with("'<M8[ns]'", "(2, 3)"), "the type <M8[ns], and <f8 was asked for"),
        (file_with("'<m8'", "(2, 3)"), "the type <m8, and <f8 was asked for"),
        (file_with("'<M8[10ms]'", "(4294967296, 4294967296)"), "too large"),
        (file_with("'>f8'", "(2, 3)"), "byte order is big-endian"),
        (file_with("'|O'", "(2, 3)"), "Python objects"),
        (file_with("[('x', '<f4'), ('é', '<f4')]", "(2, 3)"), "records"),
        (file_with("'<f8'", "(3, 2)"), "the shape [3, 2], and [2, 3] was asked for"),
        (file_with("'<f8'", "(-2, 3)"), "sign"),
        (file_with("'<f8'", "(2.5, 3)"), "integer"),
        (file_with("'<f8'", "(4294967296, 4294967296)"), "too large"),
        (file_with("'<f8'", "(0xffffffffff, 0xffffffffff)"), "no decimal number"),
        (file_with("'<f8'", "(0, 2305843009213693952)"), "too large"),
        (file_with("'<f8'", "(1000000, 1000000)"), "too short"),
        (file_with("'<f8'", &format!("({})", "1,".repeat(65))), "65 dimensions"),
        (file_with("'<f8'", &format!("({})", "1,".repeat(100_000))), "the limit is 4096"),
        (file_with("'<f8'", &"[".repeat(2000)), "too many brackets"),
    ];
    let directory = scratch();
    let path = directory.path().join("bad.npy");
    run(&[0, 0], |team| {
        for (contents, complaint) in &cases {
            if team.rank() == 0 {
                fs::write(&path, contents).unwrap();
            }
            let block = columns(team, &[2, 3]);
            let error = npy::read(team, &path, &block, &mut vec![0.0; block.local_len()]).unwrap_err();
            assert!(
                matches!(&error, Error::System { cause, .. } if cause.kind() == ErrorKind::InvalidData),
                "{error}"
            );
            assert!([complaint, "bad.npy"].iter().all(|part| error.to_string().contains(part)), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_changed_header_is_refused_or_describes_what_the_file_holds() {
    let (directory, sound) = (scratch(), file_with("'<f8'", "(2, 3)"));
    let path = directory.path().join("changed.npy");
    run(&[0], |team| {
        for case in 0..400 {
            let (mut random, mut contents) = (Random::new(&[case]), sound.clone());
            for _ in 0..=case % 3 {
                let at = random.below(sound.len() - 48);
                contents[at] = random.pick(b"0123456789()[]{},:'\\ LUSe.j\0\xff");
            }
            fs::write(&path, &contents).unwrap();
            if let Ok(reader) = Reader::open(team, &path) {
                let block = Block::new(reader.shape(), &vec![0; reader.shape().len()], reader.shape())?;
                let mut local = vec![1; block.local_len() * reader.dtype().size()];
                reader.read_bytes(team, &block, reader.dtype(), &mut local)?;
                assert!(
                    contents.windows(local.len().max(1)).any(|data| data.starts_with(&local)),
                    "case {case}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn what_is_no_regular_file_is_neither_read_nor_replaced() {
    let directory = scratch();
    let (pipe, absent) = (directory.path().join("pipe"), directory.path().join("absent/a.npy"));
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    run(&[0, 0], |team| {
        let block = columns(team, &[2]);
        for (path, kind) in [
            (&*pipe, ErrorKind::InvalidData),
            (directory.path(), ErrorKind::InvalidData),
            (&absent, ErrorKind::NotFound),
            (absent.parent().unwrap().join("").as_path(), ErrorKind::NotFound),
            ("".as_ref(), ErrorKind::NotFound),
        ] {
            for outcome in [npy::read(team, path, &block, &mut [0]), npy::write(team, path, &block, &[0])] {
                assert!(
                    matches!(&outcome, Err(Error::System { cause, .. }) if cause.kind() == kind),
                    "{outcome:?}"
                );
            }
        }
        Ok(())
    });
    assert_eq!(names_in(directory.path()), ["pipe"]);
}

#[test]
fn one_ranks_bad_argument_is_an_error_on_all_and_writes_nothing() {
    let directory = scratch();
    let (path, other) = (directory.path().join("a.npy"), directory.path().join("b.npy"));
    run(&[0; 3], |team| {
        let (block, is_odd) = (columns(team, &[6]), team.rank() == 2);
        let write = |global: &[usize], start: &[usize], shape: &[usize], len: usize| match is_odd {
            true => npy::write(team, &path, &Block::new(global, start, shape)?, &vec![0; len]),
            false => npy::write(team, &path, &block, &[0; 2]),
        };
        let bytes = |dtype: &str| npy::write_bytes(team, &path, &block, &dtype.parse()?, &[0; 8]);
        for (outcome, complaint) in [
            (write(&[6], &[3], &[2], 2), "of rank 1 and [3..5] of rank 2 overlap"),
            (
                write(&[6], &[5], &[1], 1),
                "InvalidArgument: npy::write: the blocks leave a gap: they hold 5 of the 6",
            ),
            (write(&[6], &[4], &[2], 3), "the local array has 12 bytes, and [2] x <i4 takes 8"),
            (write(&[6, 1], &[4, 0], &[2, 1], 2), "Mismatch: rank 0 writes [6] x <i4"),
            (bytes(if is_odd { "<f4" } else { "<i4" }), "rank 2 writes [6] x <f4"),
            (npy::write(team, if is_odd { &other } else { &path }, &block, &[0; 2]), "b.npy"),
            (if is_odd { npy::read(team, &path, &block, &mut [0; 2]) } else { bytes("<i4") }, "rank 2 opens"),
        ] {
            let text = format!("{:?}", outcome.unwrap_err());
            let mirrored = text.contains("of rank 2 and [2..4] of rank 1 overlap");
            assert!(
                text.contains(complaint) || is_odd && mirrored && complaint.contains("overlap"),
                "{text}"
            );
        }
        Ok(())
    });
    assert!(names_in(directory.path()).is_empty());
}
