//! The parts of the engine's state. Each owns its fields, and knows nothing of the engine.

pub(super) mod budgets;
pub(super) mod channel;
pub(super) mod channels;
pub(super) mod listeners;
pub(super) mod local_addresses;
pub(super) mod mailbox;
pub(super) mod op_queue;
pub(super) mod poll_schedule;
pub(super) mod properties;
pub(super) mod receive_pools;
#[allow(unsafe_code)]
pub(super) mod regions;
pub(super) mod timers;
