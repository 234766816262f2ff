//! Start-up of a parallel job under any launcher.
