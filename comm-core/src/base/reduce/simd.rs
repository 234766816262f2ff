//! The instruction sets that reductions can use, and which of them this processor has.

use std::fmt;

/// An instruction set for reductions. All give the same bits, so ranks need not agree on one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Simd {
    /// One element at a time, with whatever the build's target guarantees.
    Scalar,
    /// Arm's Advanced SIMD.
    Neon,
    /// AVX2, with F16C for `f16`.
    Avx2,
    /// The AVX-512 subsets F, BW, DQ and VL.
    Avx512,
}

impl Simd {
    /// Every instruction set, narrowest first.
    pub(crate) const ALL: [Self; 4] = [Self::Scalar, Self::Neon, Self::Avx2, Self::Avx512];

    /// The widest set that this processor has.
    #[doc(hidden)]
    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|simd| simd.is_available()).unwrap_or(Self::Scalar)
    }

    /// Whether this processor has the set.
    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Scalar => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            _ => false,
        }
    }
}

/// Prints the name that `UNICOMM_SIMD` accepts.
impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
