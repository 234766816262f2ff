//! What is written and read, byte for byte.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, Instant};

use comm_test::random::Random;
use unicomm::patterns::Block;
use unicomm::patterns::npy::{self, Dtype, Reader};
use unicomm::{Complex, f16};

use super::{columns, file_of, names_in, run, scratch};
use crate::{cases, indices};

const GHOST: u8 = 0xee;

fn flat(index: &[usize], shape: &[usize]) -> usize {
    index.iter().zip(shape).fold(0, |flat, (index, len)| flat * len + index)
}

/// The local array of `block` in the row-major array `whole`.
fn local_of(block: &Block, whole: &[u8], size: usize) -> Vec<u8> {
    let mut local = vec![GHOST; block.local_len() * size];
    for index in indices(block.shape()) {
        let at = |origin: &[usize], shape| {
            size * flat(&Vec::from_iter(index.iter().zip(origin).map(|(a, b)| a + b)), shape)
        };
        local[at(block.ghosts(), block.local_shape())..][..size]
            .copy_from_slice(&whole[at(block.start(), block.global_shape())..][..size]);
    }
    local
}

fn with_any_ghosts(random: &mut Random, block: &Block) -> Block {
    block.with_ghosts(&Vec::from_iter(block.shape().iter().map(|_| random.pick(&[0, 0, 0, 1, 2])))).unwrap()
}

/// Cuts the array anywhere, so that blocks are uneven, in no order and often empty.
fn any_tiling(random: &mut Random, global: &[usize], ranks: usize) -> Vec<Block> {
    let mut boxes = vec![(vec![0; global.len()], global.to_vec())];
    while boxes.len() < ranks {
        let (which, d) = (random.below(boxes.len()), random.below(global.len()));
        let (mut start, mut shape) = boxes[which].clone();
        let cut = random.below(shape[d] + 1);
        (boxes[which].1[d], start[d], shape[d]) = (cut, start[d] + cut, shape[d] - cut);
        boxes.push((start, shape));
    }
    random.shuffle(&mut boxes);
    boxes
        .iter()
        .map(|(start, shape)| with_any_ghosts(random, &Block::new(global, start, shape).unwrap()))
        .collect()
}

fn any_box(random: &mut Random, global: &[usize]) -> Block {
    let start = Vec::from_iter(global.iter().map(|&len| random.below(len / 2 + 1)));
    let shape = Vec::from_iter(global.iter().zip(&start).map(|(len, start)| random.below(len - start + 1)));
    with_any_ghosts(random, &Block::new(global, &start, &shape).unwrap())
}

#[test]
fn any_tiling_writes_the_serial_file_and_any_blocks_read_it_in_both_orders() {
    let directory = scratch();
    let (written, given) = (directory.path().join("written.npy"), directory.path().join("given.npy"));
    for nodes in [&[0][..], &[0, 0], &[0, 1, 0], &[0; 5]] {
        run(nodes, |team| {
            for case in 0..cases(20) {
                let random = &mut Random::new(&[team.size(), case]);
                let dimensions = if team.size() == 1 { case % 5 } else { 1 + case % 4 };
                let global =
                    Vec::from_iter((0..dimensions).map(|_| random.pick(&[0, 1, 2, 3, 4, 5, 5, 6, 7, 7])));
                let dtype: Dtype =
                    random.pick(&["|b1", "<f2", "|S3", "<i4", "<f8", "<c16", "<M8[ns]"]).parse()?;
                let (size, cells) = (dtype.size(), indices(&global));
                let whole = Vec::from_iter((0..cells.len() * size).map(|_| random.next() as u8));

                let block = &any_tiling(random, &global, team.size())[team.rank()];
                npy::write_bytes(team, &written, block, &dtype, &local_of(block, &whole, size))?;
                let file = fs::read(&written).unwrap();
                assert_eq!(file[128..], whole, "case {case}: {block:?}");

                let (version, reversed) =
                    (1 + (case % 3) as u8, Vec::from_iter(global.iter().rev().copied()));
                if team.rank() == 0 {
                    let element = |mut index: Vec<usize>| {
                        index.reverse();
                        whole[flat(&index, &global) * size..][..size].to_vec()
                    };
                    let lens = String::from_iter(global.iter().map(|len| format!("{len}, ")));
                    let text = format!("{{'descr': '{dtype}', 'fortran_order': True, 'shape': ({lens}), }}");
                    let data = Vec::from_iter(indices(&reversed).into_iter().flat_map(element));
                    fs::write(&given, file_of(version, &text, &data)).unwrap();
                }
                let tile = any_tiling(random, &global, team.size()).swap_remove(team.rank());
                let part = any_box(&mut Random::new(&[case, team.rank()]), &global);
                for path in [&written, &given] {
                    let reader = Reader::open(team, path)?;
                    assert_eq!((reader.shape(), reader.dtype()), (&global[..], &dtype));
                    for block in [&tile, &part] {
                        let mut local = vec![GHOST; block.local_len() * size];
                        reader.read_bytes(team, block, &dtype, &mut local)?;
                        assert_eq!(
                            local,
                            local_of(block, &whole, size),
                            "case {case}: {block:?} of {path:?}"
                        );
                    }
                }
            }
            Ok(())
        });
    }
    assert_eq!(names_in(directory.path()), ["given.npy", "written.npy"]);
}

/// The bytes and the system calls that this thread has read and written.
fn io_counts() -> [usize; 4] {
    let text = fs::read_to_string("/proc/thread-self/io").unwrap();
    let mut counts = text.lines().map(|line| line.split(' ').nth(1).unwrap().parse().unwrap());
    std::array::from_fn(|_| counts.next().unwrap())
}

#[test]
fn each_rank_moves_as_much_as_its_block_in_few_calls() {
    let directory = scratch();
    let path = directory.path().join("large.npy");
    // The first has runs of 800 bytes and more than one round. The second has runs longer than one write.
    for (global, ghosts) in [([3001, 301], [0, 0]), ([2, 900_001], [0, 1]), ([20_000, 3], [1, 1])] {
        run(&[0; 3], |team| {
            let block = columns(team, &global).with_ghosts(&ghosts)?;
            let mut local = vec![0; block.local_len()];
            for (first, cells) in block.rows() {
                local[cells].iter_mut().zip(first..).for_each(|(cell, value)| *cell = value);
            }
            let (mut again, before) = (vec![0; local.len()], io_counts());
            npy::write(team, &path, &block, &local)?;
            npy::read(team, &path, &block, &mut again)?;
            let (after, bytes) = (io_counts(), 8 * block.shape().iter().product::<usize>());
            let [read, written, reads, writes] = std::array::from_fn(|index| after[index] - before[index]);
            assert!(again == local, "{block:?}");
            assert!(
                [read, written].iter().all(|moved| (bytes..bytes + 1000).contains(moved)),
                "{read} and {written}"
            );
            assert!(reads < 20 && writes < 6, "{reads} reads and {writes} writes for {block:?}");
            Ok(())
        });
        let values: Vec<usize> = bytemuck::pod_collect_to_vec(&fs::read(&path).unwrap()[128..]);
        assert!(values == Vec::from_iter(0..global[0] * global[1]));
    }
}

#[test]
fn the_header_is_the_one_that_numpy_writes() {
    let directory = scratch();
    let path = directory.path().join("a.npy");
    for (shape, tuple) in [(&[][..], "()"), (&[1], "(1,)"), (&[1, 1], "(1, 1)")] {
        run(&[0], |team| {
            npy::write(team, &path, &Block::new(shape, &vec![0; shape.len()], shape)?, &[1.5_f32])
        });
        let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {tuple}, }}");
        assert_eq!(fs::read(&path).unwrap(), file_of(1, &format!("{text:117}"), &1.5_f32.to_le_bytes()));
    }
    let dtypes = [Dtype::of::<i8>(), Dtype::of::<usize>(), Dtype::of::<f16>(), Dtype::of::<Complex<f32>>()];
    assert_eq!(dtypes.map(|dtype| dtype.to_string()), ["|i1", "<u8", "<f2", "<c8"]);
}

#[test]
fn headers_are_read_as_other_writers_spell_them() {
    let directory = scratch();
    let path = directory.path().join("a.npy");
    let padded = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': (1, 2)}}{}", " ".repeat(70_000));
    for (version, text, data) in [
        (1, "{'descr': '|u1', 'fortran_order': False, 'shape': (1L, 2L), }", &[7, 8][..]),
        (1, "{\"shape\":(1,2,),\r\n \"fortran_order\":False,\"descr\":\"<u1\"}", &[7, 8]),
        (2, &padded, &[7, 8]),
        (3, "{'descr': '>u1', 'fortran_order': False, 'shape': (1, 2), }", b"\x07\x08 and another array"),
    ] {
        fs::write(&path, file_of(version, text, data)).unwrap();
        let cells = run(&[0, 0], |team| {
            let mut cell = [0_u8];
            npy::read(team, &path, &columns(team, &[1, 2]), &mut cell).map(|()| cell)
        });
        assert_eq!(cells, [[7], [8]]);
    }
}

#[test]
fn a_write_keeps_links_and_permissions_and_takes_the_longest_name() {
    for nodes in [[0, 0], [0, 1]] {
        let (directory, name) = (scratch(), "n".repeat(255));
        let (link, file) = (directory.path().join("link"), directory.path().join(&name));
        symlink(&name, &link).unwrap();
        let write = |value: u8| run(&nodes, |team| npy::write(team, &link, &columns(team, &[2]), &[value]));
        write(1);
        for mode in [0o400, 0o666] {
            fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
            write(2);
            assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, mode);
        }
        assert!(link.is_symlink() && fs::read(&file).unwrap().ends_with(&[2, 2]));
        assert_eq!(names_in(directory.path()), ["link", &name]);
    }
}

#[test]
fn a_replaced_file_is_let_go_of() {
    let (directory, deadline) = (scratch(), Instant::now() + Duration::from_secs(60));
    let path = directory.path().canonicalize().unwrap().join("a.npy");
    run(&[0, 0], |team| (0..3).try_for_each(|value| npy::write(team, &path, &columns(team, &[2]), &[value])));
    let open_files =
        || fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|it| fs::read_link(it.path()));
    while let Some(file) = open_files().find(|file| file.parent() == path.parent()) {
        assert!(Instant::now() < deadline, "{file:?} is still open");
        std::thread::sleep(Duration::from_millis(1));
    }
}
