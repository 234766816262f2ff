//! The cache, and the real compilers where `cargo xtask gpu-check` names them.

use std::cell::Cell;
use std::fs;

use comm_test::bindings::named;

use super::*;
use crate::kernels::{Kernel, SOURCE};

#[test]
fn the_cache_gives_back_only_whole_code_of_the_same_key() {
    let scratch = tempfile::tempdir().unwrap();
    let (directory, made) = (scratch.path().join("new/kernels"), Cell::new(0));
    let get = |directory: &Path, key: &[&str]| {
        let make = || Ok(vec![made.replace(made.get() + 1); 100]);
        cache::get_or_make(Some(directory), key, make).unwrap()[99]
    };
    assert_eq!([get(&directory, &["ab", "c"]), get(&directory, &["ab", "c"])], [0, 0]);

    let file = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
    fs::write(&file, &fs::read(&file).unwrap()[1..]).unwrap();
    assert_eq!([get(&directory, &["ab", "c"]), get(&directory, &["ab", "c"])], [1, 1]);
    assert_eq!(get(&directory, &["a", "bc"]), 2);
    // Nothing can be made under a file.
    assert_eq!([get(&file, &["a"]), get(&file, &["a"])], [3, 4]);
}

fn builds_everything(compiler: &Compiler) {
    let architectures = std::env::var("XTASK_ARCHITECTURES").unwrap();
    let library_kernels = Kernel::ALL.map(Kernel::name);
    let programs: [(&str, &[&CStr]); 3] = [
        (SOURCE, &library_kernels),
        (include_str!("../../tests/kernels/header.cu"), &[c"header_calls", c"header_faults"]),
        (include_str!("../../../examples/gpu_heat/relax.cu"), &[c"relax"]),
    ];
    let mut results = std::collections::HashSet::new();
    for architecture in architectures.split(' ') {
        for (source, kernels) in programs {
            let code =
                compiler.compile_cached(None, architecture, source).unwrap_or_else(|error| panic!("{error}"));
            let holds = |part: &[u8]| code.windows(part.len()).any(|window| window == part);
            assert!(holds(b"\x7fELF"));
            assert!(kernels.iter().all(|name| holds(name.to_bytes())), "{kernels:?} for {architecture}");
            assert!(results.insert(code), "the compiler ignored the architecture {architecture}");
        }
    }
    let architecture = architectures.split(' ').next().unwrap();
    let error = compiler.compile_cached(None, architecture, "int broken = undeclared_name;").unwrap_err();
    assert!(error.to_string().contains("undeclared_name"), "{error}");
}

#[cfg(feature = "cuda")]
#[test]
fn nvrtc_builds_all_device_code() {
    let Some(library) = named("XTASK_LIBNVRTC") else { return };
    builds_everything(&Compiler::nvrtc(Some(&library), crate::nvidia::CudaSupport::ALL).unwrap());
}

#[cfg(feature = "hip")]
#[test]
fn hiprtc_builds_all_device_code() {
    let Some(runtime) = named("XTASK_LIBHIP") else { return };
    let major = runtime.extension().and_then(|major| major.to_str()?.parse().ok()).unwrap();
    builds_everything(&Compiler::hiprtc(&runtime, major).unwrap());

    // HIP 6 also has the separate library, which is the only one in HIP 7.
    if major >= 6 {
        let beside = Compiler::hiprtc(&runtime.with_file_name("absent.so"), major).unwrap();
        assert!(beside.library.path().to_string_lossy().contains("libhiprtc"));
        assert!(beside.compile_cached(None, "gfx942", SOURCE).unwrap().starts_with(b"\x7fELF"));
    }
}
