//! FNV-1a, for hashes that must be the same in every build.

/// The 64-bit hash of `bytes`.
pub(crate) fn narrow(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul((1 << 40) + 0x1b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// The 128-bit hash of `bytes`, for names that must not collide by accident.
pub(crate) fn wide(bytes: &[u8]) -> u128 {
    let step = |hash: u128, byte: &u8| (hash ^ u128::from(*byte)).wrapping_mul((1 << 88) + 0x13b);
    bytes.iter().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, step)
}

#[cfg(test)]
mod tests {
    #[test]
    fn they_give_the_published_values() {
        assert_eq!(super::narrow(b"foobar"), 0x8594_4171_f739_67e8);
        assert_eq!(super::wide(b"foobar"), 0x343e_1662_793c_64bf_6f0d_3597_ba44_6f18);
    }
}
