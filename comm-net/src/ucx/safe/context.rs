//! A UCX context: its configuration, its devices and the memory that is registered with them.

use std::ffi::{CString, c_void};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::{env, slice};

use comm_core::internal::without_signals;
use comm_core::{Error, Result};

use super::library::{Api, OLDEST};
use super::{descriptors, log};
use crate::ucx::raw::*;

/// What differs from UCX's own defaults, unless the user has set the variable.
pub(crate) const DEFAULTS: &[(&str, &str)] = &[
    // Every peer is on another node and all memory is the host's, so other devices would only cost memory.
    ("SHM_DEVICES", ""),
    ("ACC_DEVICES", ""),
    // On RDMA, only this check notices an idle peer's death. UCX makes it every 20 s.
    ("KEEPALIVE_INTERVAL", "2s"),
    // On UD the process acknowledges, not the card, so UCX would give a stopped peer up after 30 s. It cannot be
    // told to wait for ever, so this is a year. The link's heartbeat notices the peers that are dead.
    ("UD_TIMEOUT", "31536000s"),
    // Otherwise making an endpoint waits for the peer's machine.
    ("TCP_CONN_NB", "y"),
    // A message that needs several segments is copied once more, and each segment is a system call.
    ("TCP_TX_SEG_SIZE", "260k"),
    ("TCP_RX_SEG_SIZE", "260k"),
];

pub(crate) struct Context {
    pub(super) api: Api,
    pub(super) handle: ucp_context_h,
}

/// Memory that peers can reach, until this is dropped.
pub(crate) struct Registration {
    context: Rc<Context>,
    handle: ucp_mem_h,
}

impl Context {
    /// `options` are UCX's variables without their `UCX_`, and override the environment.
    pub(crate) fn new(api: Api, peers: usize, options: &[(&str, &str)]) -> Result<Rc<Self>> {
        log::install(&api.call);
        let parameters = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_NAME,
            features: UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            estimated_num_eps: peers,
            name: c"unicomm".as_ptr(),
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        as_a_guest(|| {
            // SAFETY: null asks for the usual prefix and no file.
            let status = unsafe { (api.call.ucp_config_read)(ptr::null(), ptr::null(), &mut config) };
            api.check(status).map_err(|failure| failure.during("read its configuration"))?;
            let modify = |&(name, value): &(&str, &str)| {
                // Until 1.17, a transport's options go by their names without its prefix.
                let name = name.strip_prefix("TCP_").filter(|_| api.version[1] < 17).unwrap_or(name);
                let (Ok(c_name), Ok(c_value)) = (CString::new(name), CString::new(value)) else {
                    return Err(Error::invalid("open_ucx", "an option has a zero byte in it"));
                };
                // SAFETY: the configuration is live, and it copies both strings.
                let status =
                    unsafe { (api.call.ucp_config_modify)(config, c_name.as_ptr(), c_value.as_ptr()) };
                api.check(status).map_err(|failure| failure.during(&format!("set {name} to {value:?}")))
            };
            // A build of UCX that lacks a transport refuses its option, and does not need it either.
            let unset = DEFAULTS.iter().filter(|(name, _)| !is_set(name));
            unset.for_each(|option| _ = modify(option));
            let started = options.iter().try_for_each(modify).and_then(|()| {
                let [major, minor] = OLDEST;
                // SAFETY: the parameters have the fields that their mask names.
                let status =
                    unsafe { (api.call.ucp_init_version)(major, minor, &parameters, config, &mut handle) };
                api.check(status).map_err(|failure| failure.during("start"))
            });
            // SAFETY: the context has its own copy.
            unsafe { (api.call.ucp_config_release)(config) };
            started
        })?;
        Ok(Rc::new(Self { api, handle }))
    }

    /// Each transport that it may use, with its device, such as `rc_mlx5/mlx5_0:1`.
    pub(crate) fn resources(&self) -> Vec<String> {
        let (mut start, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the stream is used until it is closed, which leaves `len` bytes at `start` to be freed.
        let text = unsafe {
            let stream = libc::open_memstream(&mut start, &mut len);
            if stream.is_null() {
                return Vec::new();
            }
            (self.api.call.ucp_context_print_info)(self.handle, stream);
            libc::fclose(stream);
            if start.is_null() {
                return Vec::new();
            }
            let text = String::from_utf8_lossy(slice::from_raw_parts(start.cast(), len)).into_owned();
            libc::free(start.cast());
            text
        };
        resources_in(&text)
    }

    /// Registers `memory`, and returns the packed key to it too.
    ///
    /// # Safety
    ///
    /// `memory` is not empty, and stays mapped for as long as the registration.
    pub(crate) unsafe fn register(self: &Rc<Self>, memory: NonNull<[u8]>) -> Result<(Registration, Vec<u8>)> {
        let parameters = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: memory.as_ptr().cast(),
            length: memory.len(),
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let check = |status| {
            let action = || format!("register {} bytes of symmetric memory", memory.len());
            self.api.check(status).map_err(|failure| failure.during(&action()))
        };
        let call = &self.api.call;
        let (mut handle, mut packed, mut len) = (ptr::null_mut(), ptr::null_mut::<c_void>(), 0);
        // SAFETY: the caller vouches for the memory. The packed key is copied before it is released.
        log::capturing(|| unsafe {
            check((call.ucp_mem_map)(self.handle, &parameters, &mut handle))?;
            let registration = Registration { context: Rc::clone(self), handle };
            check((call.ucp_rkey_pack)(self.handle, handle, &mut packed, &mut len))?;
            let key = slice::from_raw_parts(packed.cast::<u8>(), len).to_vec();
            (call.ucp_rkey_buffer_release)(packed);
            Ok((registration, key))
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its worker and its registrations kept it alive, so they have gone.
        log::capturing(|| unsafe { (self.api.call.ucp_cleanup)(self.handle) });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this owns the handle, and no operation names it.
        log::capturing(|| unsafe { (self.context.api.call.ucp_mem_unmap)(self.context.handle, self.handle) });
    }
}

/// Whether the user has set an option. One for UD can also be set for each of its two drivers. A segment that is sent
/// must fit one that is received, so whoever sets that size chooses both.
fn is_set(name: &str) -> bool {
    [("UD_", "UD_"), ("UD_", "UD_VERBS_"), ("UD_", "UD_MLX5_"), ("TCP_TX_", "TCP_RX_")]
        .iter()
        .any(|(part, other)| env::var_os(format!("UCX_{}", name.replace(part, other))).is_some())
}

/// Runs a step of UCX's start, such that it prints nothing, its descriptors stay from child programs,
/// and its threads never take a signal that is meant for the program.
pub(super) fn as_a_guest<R>(body: impl FnOnce() -> R) -> R {
    without_signals(|| descriptors::sealing_new(|| log::capturing(body)))
}

/// libucp has no call that lists them, but this line of its report has been the same from 1.13 to 1.22.
fn resources_in(report: &str) -> Vec<String> {
    let lines = report.lines().filter(|line| line.split_whitespace().nth(1) == Some("resource"));
    let names = lines.filter_map(|line| line.split_whitespace().find(|word| word.contains('/')));
    names.filter(|name| !name.starts_with("self/")).map(str::to_owned).collect()
}
