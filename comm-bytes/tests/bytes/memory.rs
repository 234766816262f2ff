//! Alignment, typed views, and when a conversion copies.

use bytemuck::{Pod, Zeroable};
use comm_bytes::{Backing, Bytes};

#[test]
fn buffers_cross_threads() {
    fn shareable<T: Send + Sync + Clone>(value: T) -> T {
        value
    }
    let bytes = shareable(Bytes::from_static(b"abc"));
    assert_eq!(std::thread::spawn(move || bytes).join().unwrap(), b"abc");
}

#[test]
fn heap_memory_is_zeroed_and_keeps_its_alignment_through_a_private_copy() {
    for len in [0, 1, 5000, (4 << 20) + 1] {
        let zeros = vec![0; len];
        for alignment in [1, 16, 64, 4096, 1 << 21] {
            let original = Bytes::zeroed_aligned(len, alignment).unwrap();
            let mut copy = original.clone();
            copy.modify().unwrap().fill(7);
            for bytes in [&original, &copy] {
                assert_eq!(bytes.read().unwrap().as_ptr().addr() % alignment, 0);
                assert!(bytes.alignment() >= alignment);
            }
            assert!(original == zeros);
        }
    }
    assert_eq!(Bytes::zeroed(100).unwrap().slice(24..).unwrap().alignment(), 8);
}

#[test]
fn a_vec_goes_in_and_comes_out_without_a_copy() {
    let mut vec = Vec::with_capacity(10);
    vec.extend([1.0f32, 2.0, 3.0, 4.0]);
    let address = vec.as_ptr().addr();
    let mut bytes = Bytes::from_vec(vec);
    bytes.view_mut::<f32>().unwrap()[0] = 0.5;
    assert_eq!((bytes.backing(), bytes.len()), (Backing::Vec, 16));

    let (front, back) = bytes.split_at(8).unwrap();
    assert_eq!(back.into_vec::<f32>().unwrap(), [3.0, 4.0]);
    let pairs = front.into_vec::<[u32; 2]>().unwrap();
    assert_eq!(pairs, [[0.5f32.to_bits(), 2.0f32.to_bits()]]);
    assert_eq!((pairs.as_ptr().addr(), pairs.capacity()), (address, 5));
}

/// The allocator of these tests ends them if a `Vec` frees a block with the wrong layout.
#[test]
fn into_vec_copies_when_a_vec_could_not_free_the_block() {
    let words = || Bytes::from_vec(vec![0x0101_0101_0101_0101u64; 4]);
    assert_eq!(words().into_vec::<u8>().unwrap(), [1; 32]);
    assert_eq!(Bytes::from_vec(vec![1u8; 8]).into_vec::<u32>().unwrap(), [0x0101_0101; 2]);
    let three_of_four = words().split_at(24).unwrap().0;
    assert_eq!(three_of_four.into_vec::<[u64; 3]>().unwrap(), [[0x0101_0101_0101_0101; 3]]);
    assert!(Bytes::zeroed(4 << 20).unwrap().into_vec::<u8>().unwrap() == vec![0; 4 << 20]);

    let kept = words();
    kept.clone().into_vec::<u64>().unwrap().fill(0);
    assert_eq!(kept, [1; 32]);
}

#[test]
fn elements_of_any_alignment_and_size_work() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(C, align(256))]
    struct Tile([u8; 256]);
    // SAFETY: an array of bytes that fills the whole struct.
    unsafe impl Zeroable for Tile {}
    // SAFETY: as above.
    unsafe impl Pod for Tile {}

    let tiles = [Tile([1; 256]), Tile([2; 256])];
    assert_eq!(Bytes::copy_from_slice(&tiles).unwrap().view::<Tile>().unwrap(), tiles);
    assert_eq!(Bytes::from_vec(vec![2u8; 257]).slice(1..).unwrap().into_vec::<Tile>().unwrap(), tiles[1..]);
    assert_eq!(Bytes::new().view::<Tile>().unwrap(), []);
    assert_eq!(Bytes::new().into_vec::<Tile>().unwrap(), []);

    assert!(Bytes::from_vec(vec![(); 5]).into_vec::<()>().unwrap().is_empty());
    assert!(Bytes::copy_from_slice(&[(); 5]).unwrap().is_empty());
}

#[test]
fn shards_are_cut_at_whole_units() {
    let rows = Bytes::from_static(b"aaabbbccc");
    let shards: Vec<_> = (0..4).map(|index| rows.shard(index, 4, 3).unwrap()).collect();
    assert_eq!(shards, [&b"aaa"[..], b"bbb", b"ccc", b""]);
    assert_eq!(rows.shard(usize::MAX - 1, usize::MAX, 1).unwrap(), b"");
    assert_eq!(Bytes::new().shard(1, 2, 0).unwrap(), b"");
}
