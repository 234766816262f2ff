//! Finding a driver and a device, and the strictness of the stand-in itself.

use std::path::{Path, PathBuf};
use std::process::Command;

use comm_gpu::internal::{Allocation, CUDA_SYMBOLS, Memory};
use unicomm::gpu::Gpu;
use unicomm::{BackendErrorKind, Choice, Config, Error, Result};

use crate::support::*;

/// A library whose `symbols` all answer as the toolkit's stub does.
fn stub(folder: &Path, symbols: &[&std::ffi::CStr]) -> PathBuf {
    let text: String =
        symbols.iter().map(|name| format!("int {}() {{ return 34; }}\n", name.to_str().unwrap())).collect();
    let [source, library] = ["c", "so"].map(|end| folder.join(format!("stub{}.{end}", symbols.len())));
    std::fs::write(&source, text).unwrap();
    assert!(Command::new("cc").args(["-shared", "-o"]).args([&library, &source]).status().unwrap().success());
    library
}

#[test]
fn each_way_to_lack_a_driver_has_its_own_error() -> Result<()> {
    if is_real() {
        return leave_out("it builds libraries of its own");
    }
    let folder = tempfile::tempdir().unwrap();
    let failure = |library: PathBuf| {
        let errors = Config::new().libcuda(library).threads(2, |team| {
            let error = Gpu::new(&team).unwrap_err();
            team.barrier().map(|()| error)
        });
        errors.unwrap().swap_remove(1)
    };
    let error = failure(folder.path().join("absent.so"));
    assert!(matches!(error, Error::Library { .. }) && error.to_string().contains("absent.so"), "{error:?}");
    let error = failure(stub(folder.path(), &CUDA_SYMBOLS[..5]));
    assert!(
        matches!(error, Error::Library { .. }) && error.to_string().contains("lacks the symbol cu"),
        "{error:?}"
    );
    let error = failure(stub(folder.path(), CUDA_SYMBOLS));
    assert!(
        matches!(error, Error::Backend { kind: BackendErrorKind::Unsupported, code: 34, .. }),
        "{error:?}"
    );
    assert!(error.to_string().contains("stub"), "{error}");
    Ok(())
}

#[test]
fn a_rank_with_no_driver_fails_all() -> Result<()> {
    let Some(mut config) = config(Way::Sharing, 2) else { return Ok(()) };
    if is_rank(1) {
        config = config.libcuda("/absent/libcuda.so").libhip("/absent/libamdhip64.so");
    }
    config.processes(2, |team| {
        let error = Gpu::new(&team).unwrap_err();
        assert!(matches!(error, Error::Library { .. }) && error.to_string().contains("/absent"), "{error:?}");
        assert_eq!(error.to_string().contains("on rank 1"), team.rank() == 0, "{error}");
        assert_nothing_is_left();
        team.finalize()
    })
}

#[test]
fn a_rank_with_no_device_fails_all() -> Result<()> {
    let Some(config) = config(Way::Sharing, 2) else { return Ok(()) };
    config.processes(2, |team| {
        if team.rank() == 1 {
            ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"].iter().for_each(|name| set_variable(name, "-1"));
        }
        let (error, expected) =
            (Gpu::new(&team).unwrap_err(), [BackendErrorKind::PeerFailed, BackendErrorKind::NotFound]);
        assert!(matches!(error, Error::Backend { kind, .. } if kind == expected[team.rank()]), "{error:?}");
        assert!(error.to_string().contains("no device"), "{error}");
        assert_nothing_is_left();
        team.finalize()
    })
}

#[test]
fn devices_are_dealt_out_in_turn_and_known_by_uuid() -> Result<()> {
    if is_real() {
        return leave_out("it needs the stand-in's four devices");
    }
    // What each rank sees, the setting, the devices of the machine that they get, and whom rank 0 maps.
    let cases = [
        (["3,2,1", "3,2,1", "3,2"], Choice::Auto, [3, 2, 3], [true, false, true]),
        (["0,1", "0,1", "3"], Choice::Auto, [0, 1, 3], [true, true, false]),
        (["0", "1", "2"], Choice::On, [0, 1, 2], [true, true, true]),
    ];
    for (visible, map, devices, mapped) in cases {
        let Some(config) = config(Way::Spinning, 3) else { return Ok(()) };
        config.gpu_spin(Choice::Auto).gpu_map(map).processes(3, |team| {
            set_variable("CUDA_VISIBLE_DEVICES", visible[team.rank()]);
            let gpu = Gpu::new(&team)?;
            assert_eq!(gpu.device().info().uuid, [devices[team.rank()] + 1; 16]);
            assert_eq!(gpu.is_mapped(0), mapped[team.rank()]);
            gpu.finalize()
        })?;
    }
    Ok(())
}

#[test]
fn a_refused_mapping_is_staged_unless_mapping_was_asked_for() -> Result<()> {
    if is_real() {
        return leave_out("it needs the stand-in to refuse");
    }
    for map in [Choice::Auto, Choice::On] {
        let Some(config) = config(Way::Sharing, 2) else { return Ok(()) };
        config.gpu_map(map).processes(2, |team| {
            if team.rank() == 0 {
                set_variable("STAND_IN_REFUSE_IMPORTS", "1");
            }
            match Gpu::new(&team) {
                Ok(gpu) => {
                    assert!(map == Choice::Auto && !gpu.is_mapped(1 - team.rank()));
                    gpu.finalize()?;
                }
                Err(error) => {
                    assert!(map == Choice::On && error.to_string().contains("IpcOpenMemHandle"), "{error}")
                }
            }
            assert_nothing_is_left();
            team.finalize()
        })?;
    }
    Ok(())
}

#[test]
fn the_stand_in_aborts_on_what_the_vendors_forbid() -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    let Some(config) = config(Way::Sharing, 2) else { return Ok(()) };
    for misuse in ["none", "own handle", "middle", "free first", "use after free", "context"] {
        let outcome = config.processes(2, |team| {
            let (gpu, other) = (Gpu::new(&team)?, Gpu::with_device(&team, 1)?);
            let (stream, memory) =
                (gpu.device().stream()?, Allocation::new(gpu.device(), 512, Memory::Device)?);
            let (driver, base) = (gpu.device().enter()?, memory.start());
            // SAFETY: the stand-in ends the process before a misuse has any effect.
            unsafe {
                let mut handle = [driver.export(base)?];
                team.broadcast(&mut handle, 0)?;
                let import = (team.rank() == 1).then(|| driver.import(&handle[0])).transpose()?;
                team.barrier()?;
                match (team.rank(), misuse) {
                    (0, "own handle") => _ = driver.import(&handle[0]),
                    (0, "middle") => _ = driver.export(base + 256),
                    (0, "free first") => _ = driver.free(base, Memory::Device),
                    (0, "use after free") => {
                        let freed = driver.allocate(8, Memory::Device)?;
                        driver.free(freed, Memory::Device)?;
                        _ = driver.copy(base, freed, 8, stream.raw());
                    }
                    (0, "context") => _ = other.device().enter()?.copy(base, base + 8, 8, stream.raw()),
                    _ => {}
                }
                team.barrier()?;
                import.map(|import| driver.close(import)).transpose()?;
            }
            team.barrier()
        });
        match outcome {
            Ok(()) => assert_eq!(misuse, "none"),
            Err(error) => {
                assert!(misuse != "none" && error.to_string().contains("SIGABRT"), "{misuse}: {error:?}")
            }
        }
    }
    Ok(())
}
