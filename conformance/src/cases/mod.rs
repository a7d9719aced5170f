//! The cases, by the line of the contract that they check, and the one list of them.

mod back_pressure;
mod closing;
mod completion;
mod connecting;
mod lifetime;
mod memory;
mod messages;
mod rma;
mod sleeping;

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use evfab_api::provider::{RegistrationFailure, errno};
use evfab_api::*;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::side::Side;
use crate::steps::*;
use crate::verdict::{Failure, Verdict};
use crate::{Case, Role};

/// Calls the macro `$callback` with the name of every case, to make one test of each.
///
/// ```
/// macro_rules! count {
///     ($($case:ident)*) => { [$(stringify!($case)),*].len() };
/// }
/// assert_eq!(evfab_conformance::with_cases!(count), evfab_conformance::cases().len());
/// ```
#[macro_export]
macro_rules! with_cases {
    ($callback:ident) => {
        $callback! {
            sends_complete_once_with_their_buffer_and_token
            receives_complete_once_with_their_buffer_and_token
            a_send_before_connected_returns_its_buffer
            memory_of_another_transport_or_without_the_right_is_refused
            events_carry_their_channels_context
            counters_match_the_traffic
            full_queues_on_64_channels_survive_a_second_without_polling
            an_injected_completion_error_returns_the_buffer_and_closes
            messages_of_every_size_arrive_intact
            small_and_large_messages_keep_their_order
            a_very_large_message_arrives_intact
            both_directions_flow_at_once
            channels_keep_their_messages_apart
            a_batch_arrives_as_separate_messages
            parts_are_gathered_and_scattered_as_one_message
            a_received_buffer_becomes_bytes_without_a_copy
            messages_wait_for_late_receives
            receives_posted_before_connected_are_filled
            a_message_longer_than_its_buffer_closes_the_channel
            messages_before_an_overlong_one_are_delivered
            a_full_send_queue_says_so_and_then_has_room
            a_full_receive_queue_says_so_and_then_has_room
            a_receiver_without_receives_stalls_the_sender
            injected_messages_do_not_queue_without_bound
            a_flood_fills_the_queue_and_leaves_memory_flat
            channels_share_the_transports_budget_and_all_get_room
            a_burst_of_try_again_loses_nothing
            endless_try_again_closes_the_channel
            an_abort_returns_every_buffer_before_closed_on_both_ends
            a_dropped_channel_closes_on_both_ends
            a_channel_with_nothing_posted_learns_of_the_close
            a_killed_peer_ends_every_operation_once
            an_injected_event_queue_error_closes_a_live_channel
            closed_follows_the_last_message
            a_graceful_close_delivers_to_a_late_receiver
            a_graceful_close_delivers_to_a_late_receiver_that_is_sending
            a_graceful_close_delivers_to_a_receiver_that_polls_late
            an_abort_keeps_the_messages_that_the_peer_saw_confirmed
            a_graceful_close_goes_on_after_the_handle_is_dropped
            a_graceful_close_reports_a_missed_deadline
            a_closing_channel_takes_nothing_new
            both_ends_can_close_at_once
            an_abort_does_not_wait_for_the_peer
            a_failed_channel_leaves_the_others_working
            a_stalled_channel_leaves_the_others_working
            a_failed_acceptor_leaves_its_channels_working
            connect_and_accept_data_arrive
            data_over_the_limit_is_refused_locally
            a_port_with_no_listener_refuses
            rejections_bring_their_own_data
            a_rejection_without_data_is_no_refusal
            rejected_and_dropped_requests_are_all_answered
            a_dropped_acceptor_answers_its_requests_and_frees_its_port
            an_unanswered_request_times_out
            accepting_a_peer_that_gave_up_ends_in_closed
            retries_reach_a_listener_that_starts_later
            retries_end_at_the_deadline_with_the_refusal
            a_port_in_use_is_reported_as_that
            injected_connect_errors_are_told_apart
            a_write_lands_at_its_offset_and_nowhere_else
            writes_and_reads_of_every_size_are_intact
            writes_land_in_order_and_before_later_messages
            a_read_fills_several_parts_in_order
            what_a_handle_rules_out_is_refused_locally
            a_write_with_a_wrong_key_fails_and_changes_nothing
            a_write_one_byte_past_the_end_fails_and_changes_nothing
            a_write_without_the_right_fails_and_changes_nothing
            a_read_without_the_right_fails_and_reveals_nothing
            notifications_come_once_and_after_their_data
            a_notification_uses_up_no_receive
            a_write_after_deregistration_fails_and_changes_nothing
            memory_is_still_once_deregistered_in_the_middle_of_a_write
            memory_is_still_once_deregistered_with_traffic_both_ways
            deregistration_waits_for_buffers_and_returns_the_memory
            large_reads_and_writes_finish_while_both_ends_sleep
            an_undeclared_capability_is_unsupported
            a_ring_sends_in_place_and_frees_in_order
            a_read_only_mapping_can_be_sent_but_not_received_into
            a_failed_registration_gives_the_memory_back
            unpinnable_memory_goes_through_a_staged_region
            the_cap_on_regions_is_named_and_frees_up
            a_shared_pool_serves_every_channel_in_order
            a_shared_pool_keeps_a_buffer_for_a_late_channel
            a_shared_pool_waits_behind_a_full_queue_of_own_receives
            a_buffer_that_returns_to_an_empty_pool_is_lent_again
            handles_drop_in_any_order_with_work_in_flight
            handles_that_outlive_their_transport_refuse_work
            many_connections_leak_no_descriptor_or_registration
            a_sleeper_is_woken_by_a_request_a_message_and_a_close
            timers_wake_a_sleeper_in_order_and_never_early
            the_waker_and_a_new_operation_end_a_sleep
            an_idle_transport_sleeps
            a_message_that_waits_for_a_receive_causes_no_spin
            a_sender_stalled_by_back_pressure_sleeps
        }
    };
}

/// Every case, in the order of the contract's lines.
pub fn cases() -> &'static [Case] {
    use self::{
        back_pressure::*, closing::*, completion::*, connecting::*, lifetime::*, memory::*,
        messages::*, rma::*, sleeping::*,
    };

    macro_rules! build {
        ($($name:ident)*) => { vec![$($name().named(stringify!($name))),*] };
    }
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
        let mut cases = with_cases!(build);
        cases.sort_by_key(Case::line);
        cases
    });
    &CASES
}

/// The case with this name.
pub fn case(name: &str) -> Option<&'static Case> {
    cases().iter().find(|case| case.name() == name)
}

const PEER_GONE: &[ErrorKind] = &[ErrorKind::PeerClosed];

/// A side that only keeps its channel open.
async fn hold_channel(side: &mut Side) -> Verdict {
    side.channel().await.map(drop)
}

/// A side that posts nothing, and waits for its peer to go.
async fn expect_peer_gone(side: &mut Side) -> Verdict {
    let channel = side.channel().await?;
    fails_with(side.closed_after(&channel, 0..0, 0..0).await?, PEER_GONE).map(drop)
}

/// Checks that the process has no more descriptors than `before`, once closing has had its time.
async fn check_files(side: &mut Side, before: Option<usize>) -> Verdict {
    for _ in 0..20 {
        if side.open_files() <= before {
            return Ok(());
        }
        side.idle(A_WHILE).await?;
    }
    fail!("expected at most {before:?} open descriptors, observed {:?}", side.open_files())
}
