//! Chooses a driver, and loads each at most once.

use std::path::PathBuf;
use std::sync::Mutex;

use comm_core::internal::Settings;
use comm_core::{Error, GpuChoice, Result};

use super::{Driver, Vendor};
use crate::tracker::{lock, report_leaks_at_exit};

/// The vendors that this build has, in the order in which they are tried.
pub const VENDORS: &[Vendor] = &[
    #[cfg(feature = "cuda")]
    Vendor::Cuda,
    #[cfg(feature = "hip")]
    Vendor::Hip,
];

/// The driver that the settings ask for.
pub fn choose(settings: &Settings) -> Result<&'static dyn Driver> {
    match settings.gpu {
        GpuChoice::Cuda => return driver(Vendor::Cuda, settings),
        GpuChoice::Hip => return driver(Vendor::Hip, settings),
        _ => {}
    }
    // Naming a library asks for its vendor.
    match (&settings.libcuda, &settings.libhip) {
        (Some(_), None) => return driver(Vendor::Cuda, settings),
        (None, Some(_)) => return driver(Vendor::Hip, settings),
        _ => {}
    }
    let mut errors = Vec::new();
    for &vendor in VENDORS {
        match driver(vendor, settings) {
            Ok(driver) => return Ok(driver),
            Err(error) => errors.push(error),
        }
    }
    let all = errors.iter().map(Error::to_string).collect::<Vec<_>>().join("\n");
    // A driver that is there and does not work says more than one that is absent.
    Err(match errors.iter().find(|error| !matches!(error, Error::Library { .. })) {
        Some(&Error::Backend { library, kind, code, .. }) => Error::backend(library, kind, code, all),
        _ => Error::library("GPU", format!("no GPU can be used.\n{all}")),
    })
}

/// One vendor's driver. A process keeps the first copy that works.
pub fn driver(vendor: Vendor, settings: &Settings) -> Result<&'static dyn Driver> {
    static LOADED: Mutex<Vec<(&'static dyn Driver, Option<PathBuf>)>> = Mutex::new(Vec::new());
    let (setting, named) = match vendor {
        Vendor::Cuda => ("UNICOMM_LIBCUDA", &settings.libcuda),
        Vendor::Hip => ("UNICOMM_LIBHIP", &settings.libhip),
    };
    let mut loaded = lock(&LOADED);
    match loaded.iter().find(|(driver, _)| driver.vendor() == vendor) {
        Some((driver, first)) if named.is_none() || named == first => Ok(*driver),
        Some((driver, _)) => {
            Err(Error::setting(setting, format!("this process already uses {}", driver.path().display())))
        }
        None => {
            let driver = Box::leak(load(vendor, settings)?);
            loaded.push((driver, named.clone()));
            if settings.gpu_report_leaks {
                report_leaks_at_exit();
            }
            Ok(driver)
        }
    }
}

fn load(vendor: Vendor, _settings: &Settings) -> Result<Box<dyn Driver>> {
    match vendor {
        #[cfg(feature = "cuda")]
        Vendor::Cuda => Ok(Box::new(super::cuda::load(_settings)?)),
        #[cfg(feature = "hip")]
        Vendor::Hip => Ok(Box::new(super::hip::load(_settings)?)),
        #[allow(unreachable_patterns, reason = "a build may have every vendor")]
        _ => {
            let feature = vendor.to_string().to_lowercase();
            let detail =
                format!("this program was built without {vendor}; add unicomm's feature `{feature}`");
            Err(Error::library("GPU", detail))
        }
    }
}
