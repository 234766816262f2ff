//! The checks on what others depend on: the API, the packages, the features and the platforms.

pub(crate) mod api;
pub(crate) mod features;
mod manifests;
pub(crate) mod outside;
pub(crate) mod platforms;
