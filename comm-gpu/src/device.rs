//! One GPU, kept alive and made current.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_core::{Error, Result};

use crate::driver::{DeviceInfo, Driver, RawContext, Vendor, choose};

/// One GPU, through the primary context that the vendor's runtime and libraries use too.
///
/// Clones refer to the same device, and whatever is made on it keeps it open.
#[derive(Clone)]
pub struct Device(Arc<Retained>);

struct Retained {
    driver: &'static dyn Driver,
    number: usize,
    context: RawContext,
}

/// The GPUs that this process can see, in the order of their numbers. The error says why there is none.
pub fn devices() -> Result<&'static [DeviceInfo]> {
    Ok(choose(&Settings::from_env()?)?.devices())
}

impl Device {
    /// Opens a GPU for work that needs no team. A [`Gpu`](crate::Gpu) opens its own.
    pub fn open(number: usize) -> Result<Self> {
        Self::on(choose(&Settings::from_env()?)?, number)
    }

    /// Opens the device that `driver` knows as `number`.
    #[doc(hidden)]
    pub fn on(driver: &'static dyn Driver, number: usize) -> Result<Self> {
        let count = driver.devices().len();
        if number >= count {
            let vendor = driver.vendor();
            let detail = format!(
                "there is no {vendor} device {number}: this process sees {count}, numbered from 0; {}",
                match vendor {
                    Vendor::Cuda => "CUDA_VISIBLE_DEVICES may hide others",
                    Vendor::Hip => "HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES may hide others",
                }
            );
            return Err(Error::invalid("opening a GPU", detail));
        }
        Ok(Self(Arc::new(Retained { driver, number, context: driver.retain(number)? })))
    }

    /// Whose driver serves it.
    pub fn vendor(&self) -> Vendor {
        self.0.driver.vendor()
    }

    /// Its number among the devices that this process can see.
    pub fn number(&self) -> usize {
        self.0.number
    }

    /// Its name, UUID and size.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.driver.devices()[self.0.number]
    }

    /// For the calls that need no current device.
    pub(crate) fn driver(&self) -> &'static dyn Driver {
        self.0.driver
    }

    #[doc(hidden)]
    pub fn context(&self) -> RawContext {
        self.0.context
    }

    /// Makes it the thread's current device until the result is dropped.
    #[doc(hidden)]
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context is retained for as long as `self` is borrowed.
        let previous = unsafe { self.0.driver.make_current(self.0.context) }?;
        Ok(Current { driver: self.0.driver, previous, thread: PhantomData })
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this undoes the one `retain`, and every handle of the context holds a `Device`.
        _ = unsafe { self.driver.release(self.number) };
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (self.vendor(), self.number()) == (other.vendor(), other.number())
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {} ({})", self.vendor(), self.number(), self.info().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The driver, with a device current on this thread. Dropping it puts back the program's own.
#[derive(Debug)]
pub struct Current<'a> {
    driver: &'static dyn Driver,
    previous: Option<RawContext>,
    thread: PhantomData<(&'a Device, *const ())>,
}

impl Deref for Current<'_> {
    type Target = dyn Driver;

    fn deref(&self) -> &Self::Target {
        self.driver
    }
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread a moment ago, so its owner is keeping it alive.
            _ = unsafe { self.driver.make_current(previous) };
        }
    }
}
