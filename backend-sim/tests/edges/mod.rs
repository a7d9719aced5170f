#[allow(unsafe_code)]
pub mod rig;
pub mod scenarios;
