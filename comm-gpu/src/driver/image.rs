//! Finds the names of a module's kernels, for which CUDA before 12.4 and HIP have no call.

use std::collections::BTreeSet;
use std::ffi::CString;

/// The names in PTX or in either vendor's machine code. Those of other functions may be among them.
pub(super) fn kernel_names(image: &[u8]) -> Vec<CString> {
    let is_separator = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"_$.".contains(byte);
    let (mut names, mut last) = (BTreeSet::new(), &[][..]);
    for word in image.split(is_separator).filter(|word| !word.is_empty()) {
        // NVIDIA gives each kernel a section, and AMD gives each a descriptor.
        let in_code = word.strip_prefix(b".text.").or_else(|| word.strip_suffix(b".kd"));
        names.extend(if last == b".entry" { Some(word) } else { in_code });
        last = word;
    }
    names.into_iter().filter(|name| !name.is_empty()).filter_map(|name| CString::new(name).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::kernel_names;
    use crate::kernels::{Kernel, PTX};

    #[test]
    fn every_form_of_module_gives_its_kernels() {
        let mut ours = Kernel::ALL.map(|kernel| kernel.name().to_owned());
        ours.sort();
        assert_eq!(kernel_names(PTX.as_bytes()), ours);
        for image in [
            &b".visible .entry\n\t_Z1fPi (\n"[..],
            b"\0.text\0.text._Z1fPi\0.nv.info._Z1fPi\0",
            b"\0_Z1fPi.kd\0",
        ] {
            assert_eq!(kernel_names(image), [c"_Z1fPi".to_owned()]);
        }
    }
}
