//! The host's structures and numbers against their twins in device code.

use comm_core::{Cmp, Op};
use comm_gpu::internal::kernels::*;

#[test]
fn the_twins_agree() {
    let mut conditions = layouts();
    let constants = [
        ("sizeof(Vector)", VECTOR),
        ("MOST_MEMBERS", MOST_MEMBERS),
        ("EVERY_MEMBER", EVERY_MEMBER as usize),
        ("LANES", LANES),
        ("LANE_BYTES", LANE_BYTES),
        ("INLINE_MESSAGES", INLINE_MESSAGES),
        ("MOST_MESSAGES", MOST_MESSAGES),
        ("flag_offset(3, 0, 0)", FINISHED_BYTES),
        ("channel_offset(3, 3, 0)", flag_bytes(3)),
        ("LOCK_ROW * 3 * 8", lock_row(3)),
        ("ROWS * 3 * 8", work_bytes(3)),
        ("MOST_BLOCKS", MOST_BLOCKS),
        ("CONTEXTS", CONTEXTS),
        ("REQUEST_SLOTS", REQUEST_SLOTS),
        ("ORDER_ABORT", ORDER_ABORT as usize),
        ("ORDER_SERVE", ORDER_SERVE as usize),
    ];
    conditions.extend(constants.map(|(name, value)| format!("{name} == {value}")));

    let operators = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
    conditions.extend(operators.map(|op| format!("u32(Op::{op:?}) == {}", operator(op).unwrap())));
    let comparisons = [Cmp::Eq, Cmp::Ne, Cmp::Lt, Cmp::Le, Cmp::Gt, Cmp::Ge];
    conditions.extend(comparisons.map(|cmp| format!("u32(Cmp::{cmp:?}) == {}", comparison(cmp).unwrap())));
    let faults = (0..32).filter_map(|code| Fault::decode(code << 32));
    conditions.extend(faults.map(|(fault, _)| format!("u32(Fault::{fault:?}) == {}", fault as u32)));

    let checks: String =
        conditions.iter().map(|condition| format!("static_assert({condition});\n")).collect();
    let arguments =
        concat!(include_str!("../../kernels/arguments.h"), include_str!("../../kernels/clique.h"));
    comm_test::gpu::cpu::build(&format!("{arguments}namespace unicomm::detail {{\n{checks}}}\n"));
}

#[test]
fn the_joined_header_has_every_part_in_order() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/include");
    let included = include_str!("../../include/unicomm.h").lines().filter_map(|line| line.split('"').nth(1));
    let parts: String =
        included.map(|part| std::fs::read_to_string(format!("{directory}/{part}")).unwrap()).collect();
    assert!(parts.len() > 10_000 && HEADER.contains(&parts));
}

#[test]
fn no_kernel_keeps_anything_in_local_memory() {
    assert!(!PTX.contains(".local"), "an array with a variable index has left the registers");
}

#[test]
fn every_shape_is_within_the_limits() {
    let grids = [1, 40, 304].map(|room| Kernel::Collective.shape(Kernel::resident_bytes(room)).0);
    assert_eq!(grids, [1, 20, 64]);
    for kernel in Kernel::ALL {
        assert!(PTX.contains(&format!(".entry {}(", kernel.name().to_str().unwrap())), "{kernel:?}");
        for bytes in [0, 1, 8, 4097, 1 << 16, 1 << 40] {
            let (blocks, threads) = kernel.shape(bytes);
            assert!(blocks >= 1 && (1..=MOST_THREADS).contains(&(threads as usize)));
            assert!(kernel != Kernel::Collective || blocks as usize <= MOST_BLOCKS);
        }
    }
}
