//! What the report says about GPUs: each vendor's devices, or why it has none.

use comm_core::Choice;
use comm_core::internal::Settings;
use comm_gpu::internal::nccl::Nccl;
use comm_gpu::internal::{Driver, VENDORS, driver};
use comm_gpu::{DeviceInfo, Vendor};
use serde::Serialize;

use super::report::Variable;

#[derive(Serialize)]
pub(super) struct Gpus {
    vendor: String,
    path: Option<String>,
    version: Option<String>,
    devices: Vec<Device>,
    /// Why there are none.
    reason: Option<String>,
    /// It is looked for only where there are devices.
    between_nodes: Option<BetweenNodes>,
    variables: Vec<Variable>,
}

/// What carries the data of GPUs on different nodes.
#[derive(Serialize)]
struct BetweenNodes {
    /// "NCCL", "RCCL" or "host", or nothing if a library is asked for and missing.
    through: Option<&'static str>,
    path: Option<String>,
    version: Option<String>,
    /// Why no library does.
    reason: Option<String>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    architecture: String,
    memory_bytes: usize,
    uuid: String,
}

pub(super) fn survey(settings: &Settings) -> Vec<Gpus> {
    let survey = |&vendor: &Vendor| {
        let (found, reason) =
            driver(vendor, settings).map_or_else(|error| (None, Some(error)), |found| (Some(found), None));
        let names: &[_] = match vendor {
            Vendor::Cuda => &["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_DEVICE_MAX_CONNECTIONS"],
            _ => &["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_ENABLE_IPC_MODE_LEGACY"],
        };
        let variable =
            |&name| Some(Variable { name, value: std::env::var_os(name)?.to_string_lossy().into_owned() });
        Gpus {
            vendor: vendor.to_string(),
            path: found.map(|found| found.path().display().to_string()),
            version: found.map(|found| found.version()),
            devices: found.iter().flat_map(|found| found.devices()).map(Device::of).collect(),
            reason: reason.map(|reason| reason.to_string()),
            between_nodes: found.map(|found| BetweenNodes::of(found, settings)),
            variables: names.iter().filter_map(variable).collect(),
        }
    };
    VENDORS.iter().map(survey).collect()
}

impl BetweenNodes {
    fn of(driver: &dyn Driver, settings: &Settings) -> Self {
        let without = |through, reason| Self { through, path: None, version: None, reason: Some(reason) };
        if settings.gpu_nccl == Choice::Off {
            return without(Some("host"), "UNICOMM_GPU_NCCL is off".to_owned());
        }
        match Nccl::find(driver, settings) {
            Ok(Nccl { name, version, path, .. }) => Self {
                through: Some(name),
                path: Some(path.display().to_string()),
                version: Some(version.to_string()),
                reason: None,
            },
            Err(error) => without((!Nccl::is_asked_for(settings)).then_some("host"), error.to_string()),
        }
    }

    fn text(&self) -> Vec<String> {
        let title = match self {
            Self { through: Some(name), path: Some(path), version: Some(version), .. } => {
                format!("{name} {version}, from {path}")
            }
            Self { through: Some(_), .. } => "through the host's memory, which is much slower".to_owned(),
            Self { through: None, .. } => {
                "nothing, so a team on several nodes cannot open its GPUs".to_owned()
            }
        };
        let reason = self.reason.iter().flat_map(|reason| reason.lines()).map(|line| format!("  {line}"));
        [format!("between nodes: {title}")].into_iter().chain(reason).collect()
    }
}

impl Device {
    fn of(info: &DeviceInfo) -> Self {
        Self {
            name: info.name.clone(),
            architecture: info.architecture.clone(),
            memory_bytes: info.memory,
            uuid: format!("{:032x}", u128::from_be_bytes(info.uuid)),
        }
    }
}

impl Gpus {
    /// Why a job on several nodes would fail.
    pub(super) fn error(&self) -> Option<String> {
        self.between_nodes.as_ref().filter(|found| found.through.is_none())?.reason.clone()
    }

    /// A title and its rows.
    pub(super) fn text(&self) -> (String, Vec<String>) {
        let devices = self.devices.iter().enumerate().map(
            |(number, Device { name, architecture, memory_bytes, uuid })| {
                format!("device {number}: {name}, {architecture}, {} MiB, UUID {uuid}", memory_bytes >> 20)
            },
        );
        let rows = (self.version.iter().map(|version| format!("version: {version}")))
            .chain(devices)
            .chain(self.between_nodes.iter().flat_map(BetweenNodes::text))
            .chain(self.reason.iter().flat_map(|reason| reason.lines()).map(str::to_owned))
            .chain(self.variables.iter().map(|variable| format!("{}={}", variable.name, variable.value)));
        (format!("GPUs, {}: {}", self.vendor, self.path.as_deref().unwrap_or("none")), rows.collect())
    }
}
